"""Gives a model a KV pool on its device, and runs the scheduler's plans."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path

import torch

from kvrelay_proto.errors import StartupError
from kvrelay_proto.layout import block_bytes, pool_shape
from kvrelay_proto.v1.node_pb2 import ExpertUse, MemoryUse
from node_runtime.distributed.group import RankGroup
from node_runtime.grammar.worker_client import Vocabulary
from node_runtime.kv_cache.spec import layout_groups
from node_runtime.memory.region import allocate_region
from node_runtime.models.config import ModelConfig, is_fused, read_config
from node_runtime.models.transformers.architecture import read_architecture
from node_runtime.models.transformers.loading import refusing_on_failure
from node_runtime.models.transformers.model import TransformersModel
from node_runtime.platforms.base import Device, ForwardPass
from node_runtime.platforms.selection import open_device
from node_runtime.scheduler.output import BlockWrite, SamplingSpec, SchedulerOutput, SlotLoad
from node_runtime.settings import EngineSettings
from node_runtime.worker import limits
from node_runtime.worker.input_batch import InputBatch
from node_runtime.worker.launcher import StepLauncher
from node_runtime.worker.model_loader import ModelLoader
from node_runtime.worker.pending_step import PendingStep
from node_runtime.worker.precision import check_fp8_pool, use_fp8_pool
from node_runtime.worker.rank_launchers import step_launcher
from node_runtime.worker.self_check import SelfCheck
from node_runtime.worker.warmup import dummy_step

_SELF_CHECK_BLOCKS = 4
_PROBE_CANDIDATES = 4


class ModelRunner:
    """The thread that builds it launches its plans, with at most `pipeline_depth` unfinished at once."""

    def __init__(
        self,
        folder: Path,
        settings: EngineSettings,
        progress: Callable[[str], None] = lambda phrase: None,
        *,
        device: Device | None = None,
        ranks: RankGroup | None = None,
    ) -> None:
        limits.check_settings(settings)
        if settings.tensor_parallel_size > 1 and not ranks:
            raise StartupError(
                f"a shard of {settings.tensor_parallel_size} cannot run without the node's other ranks."
            )
        self._ranks = ranks
        self._generic = None if is_fused(folder) else read_architecture(folder)
        if self._generic:
            self._generic.check_settings(settings)
        config = self._generic.config if self._generic else read_config(folder)
        self.max_model_len = limits.longest_sequence(settings, config)
        self._settings = settings
        self._device = device = device or open_device(settings)
        device.check_model(config)
        check_fp8_pool(settings, device)
        self.vocabulary: Vocabulary | None = None
        if not (ranks and ranks.rank):  # only rank 0 samples
            self.vocabulary = Vocabulary.read(
                folder, config.vocab_size, next(iter(config.end_token_ids), None)
            )

        self.vocab_size = config.vocab_size
        self.moe = config.moe
        self.device_name = str(device.torch_device)
        self.pipeline_depth = device.pipeline_depth
        self.max_num_seqs = settings.max_num_seqs or device.default_max_num_seqs
        self.max_num_batched_tokens = settings.max_num_batched_tokens or device.default_max_num_batched_tokens
        try:
            if ranks:
                ranks.join(device)
            self._load(folder, config, progress)
            self._allocate_pool(progress)
            self._warm_up(progress)
        except RuntimeError as error:
            if "out of memory" not in str(error):  # the driver's own error has no class of its own
                raise
            cause = ". ".join(str(error).splitlines()[0].split(". ")[:2])
            raise StartupError(f"too little memory: {cause}. {device.memory_advice}") from None

    def launch(self, plan: SchedulerOutput) -> PendingStep:
        """Queues a plan. It waits for nothing but the plan's masks, once the forward pass is queued."""
        return self._launcher.launch(plan)

    @property
    def layers_run(self) -> int:
        return self.model.layers_run

    def memory_use(self) -> MemoryUse:
        return MemoryUse(
            total=self._device.total_memory(),
            weights=self._weight_bytes,
            kv_pool=self.array_blocks * block_bytes(self.layout),
            held=self._device.held_memory(),
            loading_peak=self._loading_peak,
        )

    def expert_use(self) -> ExpertUse | None:
        """Any thread may ask. The read is not on the steps' stream, so neither waits for the other."""
        if self.model.expert_use is None:
            return None
        layers_run, experts_read = self.model.expert_use.tolist()
        return ExpertUse(layers_run=layers_run, experts_read=experts_read)

    def _load(self, folder: Path, config: ModelConfig, progress: Callable[[str], None]) -> None:
        device, settings = self._device, self._settings
        loader = ModelLoader(settings, device, config, progress)
        with device.step():
            peak = device.watch_memory()
            self.model, self.layout, self._weight_bytes = (
                loader.generic(self._generic)
                if self._generic
                else loader.fused(folder, self.max_model_len, self._ranks)
            )
            self._loading_peak = peak()
            self._slots = InputBatch(
                device, self.max_num_seqs, self.max_model_len, settings.block_size, self.vocab_size
            )
        if isinstance(self.model, TransformersModel) and settings.kv_cache_dtype == "fp8":
            self._narrow_generic_pool(self.model, progress)

    def _narrow_generic_pool(self, decoder: TransformersModel, progress: Callable[[str], None]) -> None:
        """The self-check comes first, on a pool of its own, since FP8's rounding would hide a fault."""
        device, layout = self._device, self.layout
        with device.step():
            size = _SELF_CHECK_BLOCKS * block_bytes(layout)
            pool = self._as_pool(torch.zeros(size, dtype=torch.uint8, device=device.torch_device))
            forward = device.bind(decoder, pool, self._slots.tables, self.max_num_batched_tokens)
        self._self_check(forward, _SELF_CHECK_BLOCKS, progress)
        with device.step():
            # Nothing bounds the keys and values of an unknown model, so they are stored as they are.
            use_fp8_pool(decoder, layout, torch.ones(layout.layers, 2, layout.kv_heads))

    def _self_check(self, forward: ForwardPass, blocks: int, progress: Callable[[str], None]) -> None:
        if self._generic and isinstance(self.model, TransformersModel):
            progress("comparing with transformers")
            sizes = (self.layout.block_size, blocks, self.max_num_batched_tokens, self.max_model_len)
            with refusing_on_failure(self._generic):
                if reason := SelfCheck(self._device, forward, self._slots, *sizes).obstacle(self.model):
                    raise self._generic.refusal(reason)

    def _allocate_pool(self, progress: Callable[[str], None]) -> None:
        device, one_block = self._device, block_bytes(self.layout)
        progress("measuring memory")
        room = device.memory_for_kv(
            self.model, self._weight_bytes, self.max_num_batched_tokens, self._rehearse_without_pool
        )
        room -= device.spare_blocks * one_block
        self.num_blocks = limits.count_blocks(
            self._settings, device, room, one_block, self.max_model_len, self.max_num_seqs
        )
        if self._ranks:
            self.num_blocks = self._ranks.all_reduce_min(self.num_blocks)
        self.cache_groups = layout_groups(self.layout)
        self.array_blocks = self.num_blocks + device.spare_blocks
        self.max_model_len = min(self.max_model_len, self.num_blocks * self.layout.block_size)
        progress("allocating the KV pool")
        self.region = allocate_region(self.array_blocks * one_block, device.torch_device)

    def _warm_up(self, progress: Callable[[str], None]) -> None:
        device = self._device
        progress("warming up")
        pool = self._as_pool(self.region.bytes)
        with device.step():
            forward = device.bind(self.model, pool, self._slots.tables, self.max_num_batched_tokens)
            forward.prepare(progress)
        if not self.layout.kv_scales:
            self._self_check(forward, self.num_blocks, progress)
        self._launcher = step_launcher(self._ranks, device, forward, pool, self._slots)
        device.finish_start(functools.partial(self._rehearse_largest, self._launcher, self.num_blocks))
        self._rehearse(self._launcher, self.num_blocks, tokens=min(2, self.max_num_batched_tokens), samples=1)
        self.probe_token = self._find_probe_token()
        self.launch(SchedulerOutput(copies=[(0, self.num_blocks - 1)])).result()
        self.launch(SchedulerOutput(zeroed_blocks=[0, self.num_blocks - 1])).result()

    def _find_probe_token(self) -> int:
        """A prompt of one token with finite logits, by which a faulty device is told from an overflow."""
        sound = []
        for part in range(_PROBE_CANDIDATES):  # all of them, since the ranks must take the same steps
            token = part * self.vocab_size // _PROBE_CANDIDATES
            plan = SchedulerOutput(
                [SlotLoad(0, [token], 1, SamplingSpec(), choice=0)], [BlockWrite(0, 0, [0])]
            )
            plan.slots, plan.starts, plan.counts, plan.sample_rows, plan.sample_slots = (
                [0],
                [0],
                [1],
                [0],
                [0],
            )
            if not self.launch(plan).result().overflowed_rows:
                sound.append(token)
        if not sound:
            raise StartupError(
                "the model computes NaN or infinity for every prompt that was tried. Check its weights "
                "and the device, or use --dtype bfloat16 or float32."
            )
        return sound[0]

    def _rehearse_without_pool(self) -> None:
        device, tokens, blocks = self._device, self.max_num_batched_tokens, 1
        if device.writes_each_place_once:
            rows = min(self.max_num_seqs, math.ceil(tokens / self.max_model_len))
            blocks = rows + tokens // self.layout.block_size
        with device.step():
            size = (blocks + device.spare_blocks) * block_bytes(self.layout)
            pool = self._as_pool(torch.zeros(size, dtype=torch.uint8, device=device.torch_device))
            forward = device.bind(self.model, pool, self._slots.tables, tokens)
        self._rehearse_largest(step_launcher(self._ranks, device, forward, pool, self._slots), blocks)

    def _rehearse_largest(self, launcher: StepLauncher, blocks: int) -> None:
        self._rehearse(launcher, blocks, self.max_num_batched_tokens, self.max_num_seqs)

    def _rehearse(self, launcher: StepLauncher, blocks: int, tokens: int, samples: int) -> None:
        own_blocks = blocks if self._device.writes_each_place_once else 0
        plan = dummy_step(tokens, samples, self.max_model_len, self.layout.block_size, own_blocks)
        launcher.launch(plan).result()

    def _as_pool(self, memory: torch.Tensor) -> torch.Tensor:
        numbers = memory.view(getattr(torch, self.layout.dtype))
        return numbers.view(pool_shape(self.layout, len(memory) // block_bytes(self.layout)))
