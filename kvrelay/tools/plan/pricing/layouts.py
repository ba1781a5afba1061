"""Makes a cost profile for each layout in which a model fits a kind of GPU."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from kvrelay.tools.doctor.model_source import configuration_folder
from kvrelay.tools.gpus import WORKING_BYTES
from kvrelay.tools.model_operations import ModelOperations, declare_fp8_cache, without_weights
from kvrelay.tools.plan.pricing.rates import GPUS_A_HOST, Rates
from kvrelay.tools.plan.pricing.step_costs import StagePrices
from kvrelay_common.cost_model.cache_shape import group_sizes, read_limits
from kvrelay_common.cost_model.profile import CostProfile
from kvrelay_common.parallel import ParallelLayout
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_common.settings.sections import EngineSection, layout_values
from kvrelay_proto.errors import Reason, RelayError, StartupError
from kvrelay_proto.layout import token_bytes
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.kv_cache.groups import PoolPlan
from node_runtime.models.registry import FusedArchitecture, resolve_architecture
from node_runtime.models.shard import Shard
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_loader import LoadedModel
from node_runtime.worker.speculation.loading import expects_mtp_head

_TENSOR_SIZES, _PIPELINE_SIZES, _DATA_SIZES = (1, 2, 4, 8, 16), (2, 4), (2, 4, 8, 16, 32, 64)
_MOST_RANKS = 64
# A CUDA node's defaults.
_BLOCK_SIZE, _MAX_NUM_SEQS, _STEP_TOKENS, _STEPS_IN_FLIGHT = 16, 256, 8192, 2
_COLLECTIVE_BYTES = 1 << 30  # a guess at NCCL's buffers
_FEWEST_TOKENS = 8192
# As `kvrelay calibrate` measures it beside an H100.
_REQUEST_SECONDS = 0.004
# A guess at the host's round trip, for which a pipeline's stream waits after each token.
_PIPELINE_TURNAROUND_SECONDS = 0.0005


def price_layouts(settings: ClusterSettings, rates: Rates, searches_precision: bool) -> list[CostProfile]:
    architecture, precisions = read_architecture(settings), [settings]
    if searches_precision:
        weights = settings.quantization if architecture.saved_quantization else settings.quantization or "fp8"
        precisions += [
            settings.replace(quantization=weights, kv_cache_dtype=each) for each in ("auto", "fp8")
        ]
    profiles = []
    for each in {(each.quantization, each.kv_cache_dtype): each for each in precisions}.values():
        for tensor in filter(architecture.config.divides_among, _TENSOR_SIZES):
            pricer = LayoutPricer(architecture, each, rates, tensor)
            for layout in _layouts(architecture, tensor):
                with contextlib.suppress(StartupError):  # a node would refuse this layout
                    profiles.append(pricer.profile(layout))
    least = min(_FEWEST_TOKENS, architecture.config.max_positions)
    if fitting := [each for each in profiles if each.tokens_held >= least]:
        return fitting
    raise RelayError(
        Reason.BAD_REQUEST,
        f"{settings.model} fits no node of up to {_MOST_RANKS} {rates.gpu.name} cards. Use a larger card, or "
        "a quantised checkpoint.",
    )


def read_architecture(settings: ClusterSettings) -> FusedArchitecture:
    with configuration_folder(settings) as folder:
        architecture = resolve_architecture(folder)
    if not isinstance(architecture, FusedArchitecture):
        raise RelayError(
            Reason.BAD_REQUEST,
            f"{settings.model} runs on the generic path, whose steps cannot be priced. Measure it with "
            "`kvrelay calibrate`, and give --profile in place of --model.",
        )
    return architecture


class LayoutPricer:
    """For the layouts of one tensor-parallel size."""

    def __init__(
        self, architecture: FusedArchitecture, settings: ClusterSettings, rates: Rates, tensor: int = 1
    ) -> None:
        self._architecture, self._settings, self._rates = architecture, settings, rates
        dtype = "float16" if architecture.config.saved_dtype == "float16" else "bfloat16"
        model = without_weights(architecture, tensor, settings.kv_cache_dtype == "fp8")
        self._operations = ModelOperations(model, dtype, architecture.quantization(settings.quantization))
        self._model = LoadedModel(model, "", 0, dtype)
        self._cache = self._model.describe_cache(_BLOCK_SIZE, "")

    def profile(self, layout: ParallelLayout) -> CostProfile:
        """With the MTP head that such a node loads by default."""
        plain, settings = self._priced(layout, *self._cache), self._settings
        engine = EngineSettings().replace(**settings.values_of(EngineSection) | layout_values(layout))
        if not expects_mtp_head(self._architecture, engine):
            return plain
        head_bytes, caches = self._operations.mtp_head()
        if settings.kv_cache_dtype == "fp8":
            declare_fp8_cache(caches)
        cache = dataclasses.replace(self._model, drafter_caches=caches).describe_cache(_BLOCK_SIZE, "")
        return self._priced(layout, *cache, head_bytes).model_copy(update={"without_mtp": plain})

    def _priced(
        self, layout: ParallelLayout, pool: PoolPlan, kv: KvLayout, mtp_bytes: int = 0
    ) -> CostProfile:
        layout.check_hosts()
        settings, config, gpu = self._settings, self._architecture.config, self._rates.gpu
        layers = Shard.in_layout(config, layout).stages
        stages = [StagePrices(self._operations, each, layout, self._rates) for each in layers]
        slowest = max(stages, key=lambda stage: stage.seconds(_MAX_NUM_SEQS))
        weights = max(stage.weight_bytes for stage in stages) + mtp_bytes
        room = gpu.memory_bytes * settings.gpu_memory_utilization - weights - WORKING_BYTES
        room -= _COLLECTIVE_BYTES * (layout.ranks > 1)
        block_bytes = pool.block_bytes * max(map(len, layers)) / config.layers
        return CostProfile(
            model=settings.model,
            hardware=gpu.name,
            dtype=self._operations.dtype,
            quantization=settings.quantization,
            kv_cache_dtype=settings.kv_cache_dtype,
            devices=layout.ranks,
            layout=layout,
            weight_bytes=weights,
            block_size=_BLOCK_SIZE,
            kv_blocks=max(1, int(room / block_bytes)),
            kv_bytes_per_token=max(1, token_bytes(kv)),
            cache_groups=group_sizes(kv),
            max_model_len=config.max_positions,
            max_num_seqs=_MAX_NUM_SEQS,
            step_tokens=_STEP_TOKENS,
            pipeline_depth=_STEPS_IN_FLIGHT,
            request_seconds=_REQUEST_SECONDS,
            turnaround_seconds=_PIPELINE_TURNAROUND_SECONDS * (layout.pipeline > 1),
            costs=slowest.cost_model(read_limits(kv)),
            shared_seconds=slowest.shared_seconds(),
        )


def _layouts(architecture: FusedArchitecture, tensor: int) -> Iterator[ParallelLayout]:
    """Replicas of a dense model share nothing, so they are nodes of their own."""
    layouts = [ParallelLayout(tensor, pipeline) for pipeline in (1, *_PIPELINE_SIZES)]
    if architecture.config.moe:
        layouts += [dataclasses.replace(each, expert_parallel=True) for each in layouts if tensor > 1]
        layouts += [ParallelLayout(tensor, 1, data, expert_parallel=True) for data in _DATA_SIZES]
    for layout in layouts:
        if layout.ranks <= _MOST_RANKS:
            yield dataclasses.replace(layout, hosts=-(-layout.ranks // GPUS_A_HOST))
