"""Gives a model a KV pool on its device, and runs the scheduler's steps."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path

import torch

from kvrelay_common.cache_sizes import CacheSizes
from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1.node_pb2 import ExpertUse, MemoryUse
from node_runtime.distributed.group import RankGroup
from node_runtime.grammar.worker_client import Vocabulary
from node_runtime.memory.region import allocate_region
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.kv_pool import KVPool
from node_runtime.models.registry import FusedArchitecture, check_quantization, resolve_architecture
from node_runtime.models.transformers.loading import refusing_on_failure
from node_runtime.models.transformers.model import TransformersModel
from node_runtime.platforms.base import Device, ForwardPass, StepKinds
from node_runtime.platforms.selection import open_device
from node_runtime.scheduler.output import SchedulerOutput, Speculation
from node_runtime.settings import EngineSettings
from node_runtime.worker import limits
from node_runtime.worker.input_batch import InputBatch
from node_runtime.worker.lora import RankLora
from node_runtime.worker.model_loader import LoadedModel, load_fused, load_transformers
from node_runtime.worker.pending_step import PendingStep
from node_runtime.worker.rank_launcher import PipelineDriverLauncher, StageLauncher, launcher_class
from node_runtime.worker.self_check import SelfCheck
from node_runtime.worker.speculation.loading import SpeculationLoader, choose_method
from node_runtime.worker.speculation.proposers import Binding, Proposer
from node_runtime.worker.speculation.verifier import Verifier
from node_runtime.worker.step_launcher import StepLauncher
from node_runtime.worker.warmup import dummy_drafts, dummy_step, single_token_step, whole_table_blocks

_SELF_CHECK_BLOCKS = 4  # in each cache group
_PROBE_CANDIDATES = 4


class ModelRunner:
    """The thread that builds it launches its steps, with at most `pipeline_depth` unfinished at once."""

    def __init__(
        self,
        folder: Path,
        settings: EngineSettings,
        progress: Callable[[str], None] = lambda phrase: None,
        *,
        device: Device | None = None,
        ranks: RankGroup | None = None,
        kv_blocks: Callable[[CacheSizes], int] | None = None,
    ) -> None:
        """`kv_blocks` replaces that setting, for a caller that must first know the model's cache groups."""
        limits.check_settings(settings)
        self.parallel = settings.layout
        if self.parallel.ranks > 1 and not ranks:
            raise StartupError(f"a shard of {self.parallel.ranks} cannot run without the node's other ranks.")
        self._ranks = ranks
        self._architecture = resolve_architecture(folder, settings)
        config = self._architecture.config
        self.max_model_len = limits.longest_sequence(settings, config)
        self._settings = settings
        self._device = device = device or open_device(settings)
        device.check_model(config)
        check_quantization(self._architecture, settings, device.torch_device, device.quantization_obstacle)
        self._method = choose_method(folder, settings, progress)
        self.speculation: Speculation | None = None
        self._bind_proposer: Callable[[Binding], Proposer] | None = None
        self.vocabulary: Vocabulary | None = None
        if not (ranks and ranks.is_worker):  # only a replica's first rank samples
            self.vocabulary = Vocabulary.read(
                folder, config.vocab_size, next(iter(config.end_token_ids), None)
            )

        self.vocab_size = config.vocab_size
        self.moe = config.moe
        self.device_name = str(device.torch_device)
        self.pipeline_depth = device.pipeline_depth + self.parallel.pipeline - 1
        self.max_num_seqs = settings.max_num_seqs or device.default_max_num_seqs
        self.max_num_batched_tokens = settings.max_num_batched_tokens or device.default_max_num_batched_tokens
        try:
            if ranks:
                ranks.join(device, has_experts=config.moe is not None)
            self._load(progress)
            if kv_blocks:
                self._settings = settings.replace(kv_blocks=kv_blocks(self.cache_sizes))
            self._allocate_pool(progress)
            self._warm_up(progress)
        except RuntimeError as error:
            if "out of memory" not in str(error):  # the driver's own error has no class of its own
                raise
            cause = ". ".join(str(error).splitlines()[0].split(". ")[:2])
            raise StartupError(f"too little memory: {cause}. {device.memory_advice}") from None

    def launch(self, plan: SchedulerOutput) -> PendingStep:
        """Queues a step. It waits only for the grammar masks, and only after the forward pass is queued."""
        return self._launcher.launch(plan)

    @property
    def launcher(self) -> StepLauncher:
        return self._launcher

    @property
    def steps_in_lockstep(self) -> bool:
        return bool(self._ranks and self._ranks.exchanges_tokens)

    @property
    def send_ahead(self) -> Callable[[SchedulerOutput], None] | None:
        """With pipeline stages, a function for any thread that gives them a plan before it is launched."""
        return self._launcher.send_ahead if isinstance(self._launcher, PipelineDriverLauncher) else None

    def most_in_replicas(self, *numbers: int) -> list[int]:
        """Lets replicas that step together take one decision. All must call it, on the launching thread."""
        return (
            self._ranks.most_in_replicas(*numbers)
            if self._ranks and self.steps_in_lockstep
            else list(numbers)
        )

    @property
    def layers_run(self) -> int:
        return self.model.layers_run

    def memory_use(self) -> MemoryUse:
        return MemoryUse(
            total=self._device.total_memory(),
            weights=self._weight_bytes,
            kv_pool=self.array_blocks * self._block_bytes,
            held=self._device.held_memory(),
            loading_peak=self._loading_peak,
        )

    def expert_use(self) -> ExpertUse | None:
        """Any thread may ask. The read is not on the steps' stream, so neither waits for the other."""
        if self.model.expert_use is None:
            return None
        layers_run, experts_read = self.model.expert_use.tolist()
        return ExpertUse(layers_run=layers_run, experts_read=experts_read)

    def _load(self, progress: Callable[[str], None]) -> None:
        architecture, device, settings = self._architecture, self._device, self._settings
        with device.step():
            peak = device.watch_memory()
            limited = settings.replace(max_num_batched_tokens=self.max_num_batched_tokens)
            slots = device.kernels.lora_slots(limited, device.torch_device) if settings.enable_lora else None
            if isinstance(architecture, FusedArchitecture):
                loaded = load_fused(
                    architecture, limited, device, self.max_model_len, self._ranks, progress, slots
                )
            else:
                loaded = load_transformers(architecture, settings, device, progress)
            if self._method and self.max_num_batched_tokens > 1:
                loader = SpeculationLoader(limited, device, self._ranks, self.max_model_len, progress)
                self.speculation, self._bind_proposer = loader.load(self._method, loaded)
            self._loading_peak = peak()
            self.model, self._weight_bytes = loaded.model, loaded.weight_bytes
            self.lora = RankLora(device, slots, loaded, settings) if slots else None
            self._weight_bytes += slots.weights.nbytes if slots else 0
            self._describe_cache(loaded)
            self._input_batch = InputBatch(
                device,
                self.max_num_seqs,
                self.max_model_len,
                self.cache_sizes,
                self.vocab_size,
                bool(self.speculation),
            )
        if isinstance(self.model, TransformersModel) and settings.kv_cache_dtype == "fp8":
            # FP8's rounding would hide a fault from the self-check, so that runs first, on a pool of its own.
            blocks = _SELF_CHECK_BLOCKS * len(self.cache_groups)
            self._self_check(self._bind_temporary_pool(blocks)[0], blocks, progress)
            with device.step():
                # Nothing bounds the keys and values of an unknown model, so they are stored unscaled.
                loaded.use_fp8_kv(torch.ones(self.layout.layers, 2, self.layout.kv_heads))
            self._describe_cache(loaded)

    def _describe_cache(self, loaded: LoadedModel) -> None:
        block_size = self._settings.block_size
        self.pool_plan, self.layout = loaded.describe_cache(block_size, self._device.page_order)
        self.node_layout = loaded.describe_node_cache(self.pool_plan, self.layout)
        self.cache_groups, self._block_bytes = self.pool_plan.groups, self.pool_plan.block_bytes
        self.cache_sizes = CacheSizes(self.cache_groups, block_size)

    def _self_check(self, forward: ForwardPass, blocks: int, progress: Callable[[str], None]) -> None:
        architecture, model = self._architecture, self.model
        if not isinstance(architecture, FusedArchitecture) and isinstance(model, TransformersModel):
            progress("comparing with transformers")
            sizes = (self.cache_sizes, blocks, self.max_num_batched_tokens, self.max_model_len)
            with refusing_on_failure(architecture):
                if reason := SelfCheck(self._device, forward, self._input_batch, *sizes).obstacle(model):
                    raise architecture.refusal(reason)

    def _allocate_pool(self, progress: Callable[[str], None]) -> None:
        device, one_block = self._device, self._block_bytes
        progress("measuring memory")
        room = device.memory_for_kv(
            self.model, self._weight_bytes, self.max_num_batched_tokens, self._profile_run
        )
        room -= device.spare_blocks * one_block
        if self.speculation:
            room -= Verifier.reserved_bytes(device, self.speculation, self.model)
        self.num_blocks = limits.count_blocks(
            self._settings, device, room, one_block, self.cache_sizes, self.max_model_len, self.max_num_seqs
        )
        if self._ranks:
            (self.num_blocks,) = self._ranks.least_in_node(self.num_blocks)
        self.array_blocks = self.num_blocks + device.spare_blocks
        self.max_model_len = min(self.max_model_len, self.cache_sizes.tokens_in(self.num_blocks))
        progress("allocating the KV pool")
        self.region = allocate_region(self.array_blocks * one_block, device.torch_device)

    def _warm_up(self, progress: Callable[[str], None]) -> None:
        device = self._device
        progress("warming up")
        self.pool = pool = device.view_pool(self.region.bytes, self.pool_plan, self.layout)
        with device.step():
            forward = self._bind(pool)
            forward.prepare(progress)
        if not self.layout.kv_scales:
            self._self_check(forward, self.num_blocks, progress)
        self._launcher = self._make_launcher(forward, pool)
        with device.step():
            if self._launcher.verifier:
                self._launcher.verifier.prepare()
            if self._launcher.proposer:
                self._launcher.proposer.prepare(progress)
        device.finish_start(functools.partial(self._largest_dummy_run, self._launcher, self.num_blocks))
        self._dummy_run(
            self._launcher, self.num_blocks, tokens=min(2, self.max_num_batched_tokens), samples=1
        )
        self.probe_token = self._find_probe_token()
        self.launch(SchedulerOutput(copies=[(0, self.num_blocks - 1)])).result()
        # Bytes that one group has left behind may be NaN in another's dtype.
        used = range(whole_table_blocks(self.cache_sizes, 1))
        self.launch(SchedulerOutput(zeroed_blocks=[*used, self.num_blocks - 1])).result()

    def _bind(self, pool: KVPool) -> ForwardPass:
        speculation = self.speculation
        kinds = StepKinds(speculation.most_drafts, speculation.most_verified) if speculation else StepKinds()
        return self._device.bind(
            self.model, pool, self._input_batch.tables, self.max_num_batched_tokens, kinds
        )

    def _make_launcher(self, forward: ForwardPass, pool: KVPool) -> StepLauncher:
        device, input_batch = self._device, self._input_batch
        parts = device, forward, pool, input_batch
        if self._ranks:
            assert isinstance(self.model, CausalLM)  # the others are refused at start
            launcher: StepLauncher = launcher_class(self._ranks)(self._ranks, self.model, *parts)
        else:
            launcher = StepLauncher(*parts)
        launcher.lora = self.lora
        if not (speculation := self.speculation) or isinstance(launcher, StageLauncher):
            return launcher
        shared = launcher.shared_tokens
        launcher.verifier = Verifier(device, self.model, forward, input_batch, shared, speculation)
        if self._bind_proposer:
            with device.step():
                binding = Binding(device, self.model, pool, input_batch, shared, speculation)
                launcher.proposer = self._bind_proposer(binding)
        return launcher

    def _find_probe_token(self) -> int:
        """A one-token prompt with finite logits. Running it again tells a faulty device from an overflow."""
        finite = []
        for part in range(_PROBE_CANDIDATES):  # all of them, since the ranks must take the same steps
            token = part * self.vocab_size // _PROBE_CANDIDATES
            if not self.launch(single_token_step(token, self.cache_sizes)).result().overflowed_rows:
                finite.append(token)
        if not finite:
            raise StartupError(
                "the model computes NaN or infinity for every prompt that was tried. Check its weights "
                "and the device, or use --dtype bfloat16 or float32."
            )
        return finite[0]

    def _profile_run(self) -> None:
        """Runs the largest step before there is a pool, so that the device can measure its memory."""
        device, tokens, sizes = self._device, self.max_num_batched_tokens, self.cache_sizes
        blocks = whole_table_blocks(sizes, 1)
        if device.writes_each_place_once:
            rows = min(self.max_num_seqs, math.ceil(tokens / self.max_model_len))
            blocks = rows * blocks + tokens // sizes.block_size * sizes.paged_groups
        forward, pool = self._bind_temporary_pool(blocks)
        self._largest_dummy_run(self._make_launcher(forward, pool), blocks)

    def _largest_dummy_run(self, launcher: StepLauncher, blocks: int) -> None:
        self._dummy_run(launcher, blocks, self.max_num_batched_tokens, self.max_num_seqs)

    def _dummy_run(self, launcher: StepLauncher, blocks: int, tokens: int, samples: int) -> None:
        sizes = self.max_model_len, self.cache_sizes, blocks if self._device.writes_each_place_once else 0
        launcher.launch(dummy_step(tokens, samples, *sizes)).result()
        if self.speculation and (plan := dummy_drafts(self.speculation, tokens, samples, *sizes)).drafts:
            launcher.launch(plan).result()

    def _bind_temporary_pool(self, blocks: int) -> tuple[ForwardPass, KVPool]:
        device = self._device
        with device.step():
            size = (blocks + device.spare_blocks) * self._block_bytes
            memory = torch.zeros(size, dtype=torch.uint8, device=device.torch_device)
            pool = device.view_pool(memory, self.pool_plan, self.layout)
            return self._bind(pool), pool
