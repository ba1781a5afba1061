"""An Ascend NPU. Steps run on a stream of their own, so that KV copies on others run beside them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch_npu import npu

from kvrelay_proto.layout import ASCEND_ORDER
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.kv_cache.groups import PoolPlan
from node_runtime.models.base import Model
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import ModelConfig
from node_runtime.models.forward_batch import SlotTables
from node_runtime.models.kv_pool import KVPool
from node_runtime.platforms.base import Device, ForwardPass, StepKinds
from node_runtime.platforms.npu.forward import NpuForwardPass
from node_runtime.platforms.npu.kernels import NpuKernels
from node_runtime.platforms.npu.limits import check_npu_model, npu_quantization_obstacle
from node_runtime.platforms.npu.pool import AscendPool
from node_runtime.platforms.npu.sampler import sample_tokens
from node_runtime.platforms.sampling import LogitAdjustments, SamplingMetadata
from node_runtime.settings import EngineSettings

# Allowances for what cannot be measured before the pool is sized: CANN's runtime with the kernels that
# it loads later, and the graphs, which hold the pool's address.
_RUNTIME_BYTES = 1 << 30
_GRAPH_BYTES = 1 << 30
# Smaller steps fragment the working memory differently from the largest.
_WORKING_MARGIN = 1.25


class NpuDevice(Device):
    pipeline_depth = 2
    applies_offsets = False  # its attention takes the contexts' lengths from the host
    default_max_num_seqs = 256
    default_max_num_batched_tokens = 8192
    memory_advice = (
        "Raise --gpu-memory-utilization, lower --max-num-batched-tokens or --max-num-seqs, "
        "run fewer processes on the device, or use a smaller model."
    )
    page_order = ASCEND_ORDER
    # The scatter has no way to skip a token, so a graph's padding rows need a place to write to.
    spare_blocks = 1
    writes_each_place_once = True

    def __init__(self, settings: EngineSettings, index: int) -> None:
        # Steps of many sizes would otherwise leave the allocator's cache in pieces.
        os.environ.setdefault("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
        self.torch_device = torch.device("npu", index)
        self.kernels = NpuKernels()
        npu.set_device(index)
        # CANN's prebuilt kernels take any shape. The alternative compiles one for each new shape.
        npu.set_compile_mode(jit_compile=False)
        # KV is moved as bytes, so no tensor may be kept in one of Ascend's private formats.
        npu.config.allow_internal_format = False
        if settings.threads:
            torch.set_num_threads(settings.threads)
        # LoRA's plain torch form launches other operations for each mix of adapters.
        self._uses_graphs = not (settings.enforce_eager or settings.enable_lora)
        self._stream = npu.Stream(self.torch_device)
        self._total: int = npu.mem_get_info(self.torch_device)[1]
        self._budget = settings.memory_budget_bytes or int(settings.gpu_memory_utilization * self._total)
        self._pool_bytes, self._most_pool_bytes = 0, math.inf

    def check_model(self, config: ModelConfig) -> None:
        check_npu_model(config)

    def quantization_obstacle(self, name: str) -> str | None:
        return npu_quantization_obstacle(name)

    def default_dtype(self, saved_dtype: str | None) -> str:
        return "float16" if saved_dtype == "float16" else "bfloat16"

    def view_pool(self, memory: torch.Tensor, plan: PoolPlan, layout: KvLayout) -> KVPool:
        pool = AscendPool(memory, plan, layout)
        self._pool_bytes, self._most_pool_bytes = memory.nbytes, pool.most_bytes()
        return pool

    def bind(
        self, model: Model, pool: KVPool, tables: SlotTables, max_tokens: int, kinds: StepKinds
    ) -> ForwardPass:
        assert isinstance(model, CausalLM) and isinstance(pool, AscendPool)  # others are refused at start
        graphs = self._uses_graphs and not model.may_wait_for_device
        return NpuForwardPass(self, model, pool, tables, max_tokens, graphs)

    def copy_blocks(self, pool: KVPool, pairs: Sequence[tuple[int, int]]) -> None:
        sources, targets = self.upload(np.array(pairs, np.int64).T.copy())
        for words in _plane_words(pool):
            words.index_copy_(0, targets, words.index_select(0, sources))

    def zero_blocks(self, pool: KVPool, blocks: Sequence[int]) -> None:
        targets = self.upload(np.array(blocks, np.int64))
        for words in _plane_words(pool):
            words.index_copy_(0, targets, words.new_zeros(len(targets), words.shape[1]))

    def step(self) -> AbstractContextManager[object]:
        npu.set_device(self.torch_device)
        return npu.stream(self._stream)

    def upload(self, array: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        source = torch.from_numpy(array)
        # torch_npu reuses pinned memory only when the copies from it are done.
        staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source)
        if into is None:
            into = torch.empty(source.shape, dtype=source.dtype, device=self.torch_device)
        return into.copy_(staged, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> np.ndarray:
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return staged.copy_(tensor, non_blocking=True).numpy()

    def fence(self) -> Callable[[], None]:
        event = npu.Event()
        event.record(self._stream)

        def wait() -> None:
            npu.set_device(self.torch_device)  # each thread needs CANN's context
            event.synchronize()

        return wait

    def sample(
        self, logits: torch.Tensor, metadata: SamplingMetadata, state: LogitAdjustments, tokens: torch.Tensor
    ) -> torch.Tensor:
        return sample_tokens(self, logits, metadata, state, tokens)

    def memory_for_weights(self) -> int:
        return self._room()

    def memory_for_kv(
        self, model: Model, weights: int, max_tokens: int, run_largest_step: Callable[[], None]
    ) -> int:
        npu.reset_peak_memory_stats(self.torch_device)
        run_largest_step()
        peak = npu.max_memory_allocated(self.torch_device) - npu.memory_allocated(self.torch_device)
        working = int((peak - self._pool_bytes) * _WORKING_MARGIN)
        npu.empty_cache()
        room = self._room() - working - (_GRAPH_BYTES if self._uses_graphs else 0)
        return int(min(room, self._most_pool_bytes))

    def default_pool_bytes(self, room: int, context_bytes: int, max_num_seqs: int) -> int:
        return room

    def finish_start(self, run_largest_step: Callable[[], None]) -> None:
        run_largest_step()

    def total_memory(self) -> int:
        return self._total

    def held_memory(self) -> int:
        return int(npu.memory_reserved(self.torch_device))

    def _room(self) -> int:
        free: int = npu.mem_get_info(self.torch_device)[0]
        return min(self._budget - self.held_memory(), free) - _RUNTIME_BYTES


def _plane_words(pool: KVPool) -> list[torch.Tensor]:
    assert isinstance(pool, AscendPool)
    return [plane.view(torch.int32) for plane in pool.planes]
