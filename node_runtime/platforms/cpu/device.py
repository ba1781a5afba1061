"""The host as a device: work is done by the time that it has been queued."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import psutil
import torch

from node_runtime.hardware.host_limits import available_host_memory, usable_cores
from node_runtime.models.base import Model
from node_runtime.models.forward_batch import SlotTables
from node_runtime.models.kernels import Kernels
from node_runtime.models.kv_pool import KVPool
from node_runtime.models.quantization.int4 import Int4Method
from node_runtime.models.quantization.unquantized import UnquantizedMethod
from node_runtime.platforms.base import Device, ForwardPass, StepKinds
from node_runtime.platforms.cpu import single_token
from node_runtime.platforms.cpu.forward import CpuForwardPass
from node_runtime.platforms.cpu.int4_linear import pack_int4
from node_runtime.platforms.cpu.linear import pack_linear
from node_runtime.platforms.cpu.sampler import sample_tokens
from node_runtime.platforms.sampling import LogitAdjustments, SamplingMetadata
from node_runtime.settings import EngineSettings

_MODEST_POOL_BYTES = 1 << 30
_LARGEST_DEFAULT_POOL_BYTES = 4 << 30
# Other programs share the host's memory, so a pool that nobody sized takes only a part of it.
_DEFAULT_SHARE_OF_AVAILABLE = 0.5


class CpuKernels(Kernels):
    def __init__(self, exact: bool = True) -> None:
        """Unless `exact`, a GEMM with 4-bit integers takes its input in 16 bits, as on a GPU."""
        int4 = functools.partial(pack_int4, exact=exact)
        self.linear_kernels = {UnquantizedMethod.name: pack_linear, Int4Method.name: int4}

    def add_norm(
        self, update: torch.Tensor | None, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
    ) -> torch.Tensor:
        if residual.shape[0] == 1 and residual.dtype is torch.float32:
            return single_token.add_norm(update, residual, weight, epsilon)
        return super().add_norm(update, residual, weight, epsilon)


class CpuDevice(Device):
    pipeline_depth = 1
    default_max_num_seqs = 64
    default_max_num_batched_tokens = 512
    memory_advice = "Free some memory, run fewer nodes on this host, or use a smaller model."

    def __init__(self, settings: EngineSettings) -> None:
        self.torch_device = torch.device("cpu")
        self.kernels = CpuKernels(exact=settings.dtype in ("float32", "float16"))
        self._budget = settings.memory_budget_bytes
        self._process = psutil.Process()
        self._total = psutil.virtual_memory().total
        torch.set_num_threads(settings.threads or usable_cores())

    def quantization_obstacle(self, name: str) -> str | None:
        """Every format has a plain torch form."""
        return None

    def default_dtype(self, saved_dtype: str | None) -> str:
        # Most CPUs multiply 16-bit matrices several times slower.
        return "float32"

    def bind(
        self, model: Model, pool: KVPool, tables: SlotTables, max_tokens: int, kinds: StepKinds
    ) -> ForwardPass:
        return CpuForwardPass(model, pool, tables)

    def step(self) -> AbstractContextManager[object]:
        return nullcontext()

    def upload(self, array: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor if into is None else into.copy_(tensor)

    def download(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.numpy().copy()

    def fence(self) -> Callable[[], None]:
        return lambda: None

    def sample(
        self, logits: torch.Tensor, metadata: SamplingMetadata, state: LogitAdjustments, tokens: torch.Tensor
    ) -> torch.Tensor:
        return sample_tokens(logits, metadata, state, tokens)

    def memory_for_weights(self) -> int:
        return self._room(held=0)

    def memory_for_kv(
        self, model: Model, weights: int, max_tokens: int, run_largest_step: Callable[[], None]
    ) -> int:
        # An estimate, because the largest step takes seconds here and the pool seldom fills the memory.
        config = model.config
        activations = 4 * max_tokens * (4 * config.intermediate_size + 8 * config.hidden_size)
        return self._room(held=weights) - activations

    def default_pool_bytes(self, room: int, context_bytes: int, max_num_seqs: int) -> int:
        wanted = max(_MODEST_POOL_BYTES, min(context_bytes, _LARGEST_DEFAULT_POOL_BYTES))
        share = int(available_host_memory() * _DEFAULT_SHARE_OF_AVAILABLE)
        return min(wanted, context_bytes * max_num_seqs, share, room)

    def finish_start(self, run_largest_step: Callable[[], None]) -> None:
        """The host's allocator gives and takes back memory as steps need it."""

    def total_memory(self) -> int:
        return self._total

    def held_memory(self) -> int:
        return self._process.memory_info().rss

    def _room(self, held: int) -> int:
        available = available_host_memory()
        return available if self._budget is None else min(available, self._budget - held)
