"""A CUDA device. Steps run on a stream of their own, so that KV copies on others run beside them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from types import MappingProxyType

import numpy as np
import torch

from node_runtime.models.base import Model
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.forward_batch import SlotTables
from node_runtime.models.hybrid_config import RecurrentLayer
from node_runtime.models.kernels import Kernels
from node_runtime.models.kv_pool import KVPool
from node_runtime.models.latent_config import LatentConfig
from node_runtime.models.lora_slots import LoraLinear
from node_runtime.models.parallel_experts import MOST_RECEIVED_TOKENS
from node_runtime.platforms.base import Device, ForwardPass, StepKinds
from node_runtime.platforms.cuda import latent, layer_kernels, norm_kernels, recurrent
from node_runtime.platforms.cuda.block_kernels import fill_blocks
from node_runtime.platforms.cuda.experts import EXPERT_KERNELS
from node_runtime.platforms.cuda.forward import TritonForwardPass
from node_runtime.platforms.cuda.gated_gemm import unfused_bytes
from node_runtime.platforms.cuda.gemms import DEQUANTIZED_BYTES
from node_runtime.platforms.cuda.linear import LINEAR_KERNELS, CudaLinear
from node_runtime.platforms.cuda.lora import TritonLoraSlots
from node_runtime.platforms.cuda.memory import CudaMemory
from node_runtime.platforms.cuda.pinned_buffers import PinnedBuffers
from node_runtime.platforms.cuda.sampler import sample_tokens
from node_runtime.platforms.cuda.shapes import MOST_GRAPHED_TOKENS, padded_sizes
from node_runtime.platforms.cuda.side_stream import overlapped
from node_runtime.platforms.sampling import LogitAdjustments, SamplingMetadata
from node_runtime.settings import EngineSettings

# Graphs hold the pool's address, so their memory cannot be measured before the pool is sized.
_GRAPH_BYTES_A_LAYER = 11 << 20
# transformers' modules launch about this many kernels for each one of a fused model's.
_UNFUSED_KERNELS = 4
# LoRA adds 8 kernels to a fused layer, which has about as many itself, and 14 to one of transformers'.
_LORA_KERNELS, _UNFUSED_LORA_KERNELS = 1, 2
_LATE_KERNEL_BYTES = 128 << 20
# torch takes memory from the driver in segments, the last of which are partly empty.
_SEGMENT_SLACK_BYTES = 64 << 20


class TritonKernels(Kernels):
    linear_kernels = MappingProxyType(LINEAR_KERNELS)
    expert_kernels = MappingProxyType(EXPERT_KERNELS)
    lora_slots = TritonLoraSlots
    add_norm = staticmethod(norm_kernels.add_norm)
    norm_add = staticmethod(norm_kernels.norm_add)
    norm = staticmethod(norm_kernels.norm)
    norm_runs = staticmethod(norm_kernels.norm_runs)
    activate = staticmethod(layer_kernels.activate)
    apply_gate = staticmethod(layer_kernels.apply_gate)
    soft_cap = staticmethod(layer_kernels.soft_cap)
    gated_silu = staticmethod(layer_kernels.gated_silu)
    overlapped = staticmethod(overlapped)
    sigmoid_gate = staticmethod(layer_kernels.sigmoid_gate)


def cuda_quantization_obstacle(name: str, device: torch.device) -> str | None:
    least, cards = ((8, 9), "8.9 (Ada, Hopper)") if name.startswith("fp8") else ((8, 0), "8.0 (Ampere)")
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) >= least:
        return None
    return f"its compute capability is {major}.{minor}, and {name.upper()} needs {cards} or later"


class CudaDevice(Device):
    pipeline_depth = 2
    default_max_num_seqs = 256
    default_max_num_batched_tokens = 8192
    memory_advice = (
        "Raise --gpu-memory-utilization, lower --max-num-batched-tokens or --max-num-seqs, "
        "run fewer processes on the device, or use a smaller model."
    )

    def __init__(self, settings: EngineSettings, index: int) -> None:
        self.torch_device = torch.device("cuda", index)
        self.kernels = TritonKernels()
        torch.cuda.set_device(index)
        # TF32 would change float32's greedy tokens.
        torch.set_float32_matmul_precision("highest")
        if settings.threads:
            torch.set_num_threads(settings.threads)
        self.uses_graphs = not settings.enforce_eager
        # The graphs share their working memory, as only one runs at a time.
        self._graph_memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(self.torch_device)
        self._pinned = PinnedBuffers(self.pipeline_depth + settings.pipeline_parallel_size)
        self._memory = CudaMemory(self.torch_device, settings)
        self._driver_allowance = _LATE_KERNEL_BYTES
        self._has_lora = settings.enable_lora

    def quantization_obstacle(self, name: str) -> str | None:
        return cuda_quantization_obstacle(name, self.torch_device)

    def default_dtype(self, saved_dtype: str | None) -> str:
        has_bfloat16 = torch.cuda.get_device_capability(self.torch_device) >= (8, 0)
        return "bfloat16" if has_bfloat16 and saved_dtype != "float16" else "float16"

    def bind(
        self, model: Model, pool: KVPool, tables: SlotTables, max_tokens: int, kinds: StepKinds
    ) -> ForwardPass:
        return TritonForwardPass(self, model, pool, tables, max_tokens, kinds)

    def padded_sizes(self, largest: int) -> list[int]:
        return padded_sizes(largest)

    def capture(self, run: Callable[[], object]) -> Callable[[], object]:
        # torch.cuda.graph() would collect garbage and empty the allocator's cache for every graph.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._graph_memory, capture_error_mode="thread_local")
        try:
            run()
        finally:
            graph.capture_end()
        graph.replay()  # the first replay sends a graph to the device, which takes time and memory
        return graph.replay

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        torch.cuda.set_device(self.torch_device)
        self._pinned.begin_step()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._pinned.end_step(self._stream)

    def upload(self, array: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        staged = self._pinned.outgoing(array)
        if into is None:
            return staged.to(self.torch_device, non_blocking=True)
        return into.copy_(staged, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> np.ndarray:
        return self._pinned.incoming(tensor)

    def copy_blocks(self, pool: KVPool, pairs: Sequence[tuple[int, int]]) -> None:
        if pool.has_states:
            fill_blocks(pool, self.upload(np.array(pairs, np.int64)))
        else:
            super().copy_blocks(pool, pairs)

    def zero_blocks(self, pool: KVPool, blocks: Sequence[int]) -> None:
        if pool.has_states:
            fill_blocks(pool, self.upload(np.array(blocks, np.int64)))
        else:
            super().zero_blocks(pool, blocks)

    def fence(self) -> Callable[[], None]:
        # A blocking event lets the waiting thread sleep instead of spinning on a core.
        event = torch.cuda.Event(blocking=True)
        event.record(self._stream)

        def wait() -> None:
            # A new thread starts on device 0, where waiting would create a context and take memory.
            torch.cuda.set_device(self.torch_device)
            event.synchronize()

        return wait

    def sample(
        self, logits: torch.Tensor, metadata: SamplingMetadata, state: LogitAdjustments, tokens: torch.Tensor
    ) -> torch.Tensor:
        return sample_tokens(self, logits, metadata, state, tokens)

    def memory_for_weights(self) -> int:
        return self._memory.room()

    def memory_for_kv(
        self, model: Model, weights: int, max_tokens: int, run_largest_step: Callable[[], None]
    ) -> int:
        self._memory.measure(run_largest_step)
        if inner := len(model.shard.features(model.config.intermediate_size)):
            self._memory.working_bytes += unfused_bytes(inner, max_tokens, self.torch_device)
        graph_activations = 0
        if self.uses_graphs:
            config = model.config
            kernels = 1 if isinstance(model, CausalLM) else _UNFUSED_KERNELS
            if self._has_lora:
                kernels += _LORA_KERNELS if isinstance(model, CausalLM) else _UNFUSED_LORA_KERNELS
            self._driver_allowance += (
                len(model.shard.stages[model.shard.stage]) * kernels * _GRAPH_BYTES_A_LAYER
            )
            features = 4 * len(model.shard.features(config.intermediate_size)) + 12 * config.hidden_size
            if config.moe:
                layout = model.shard.layout  # the experts get other replicas' tokens too
                received = min(layout.data, math.ceil(MOST_RECEIVED_TOKENS / MOST_GRAPHED_TOKENS))
                sharers = 1 if layout.expert_parallel else layout.expert_ranks
                features += (1 + received) * config.moe.activations(config.hidden_size, sharers)
            mixers = (each for each in model.cache_layers if isinstance(each, RecurrentLayer))
            features += max(map(recurrent.working_features, mixers), default=0)
            graph_activations = MOST_GRAPHED_TOKENS * features * model.embeddings.itemsize
            if isinstance(config, LatentConfig):
                heads, itemsize = len(model.shard.query_heads), model.embeddings.itemsize
                graph_activations += latent.working_bytes(config, heads, MOST_GRAPHED_TOKENS, itemsize)
            layers = model.layers if isinstance(model, CausalLM) else []
            gemms = (getattr(each, "gemm", None) for layer in layers for each in layer.walk())
            gemms = (each.base if isinstance(each, LoraLinear) else each for each in gemms)
            if any(isinstance(gemm, CudaLinear) and gemm.dequantizes for gemm in gemms):
                graph_activations += DEQUANTIZED_BYTES
        later = self._memory.working_bytes + graph_activations + self._driver_allowance
        return self._memory.room() - later - _SEGMENT_SLACK_BYTES

    def default_pool_bytes(self, room: int, context_bytes: int, max_num_seqs: int) -> int:
        return room

    def finish_start(self, run_largest_step: Callable[[], None]) -> None:
        with self.step():
            self._memory.reserve_working_memory()
        run_largest_step()
        self._memory.count_graphs(self._driver_allowance)

    def watch_memory(self) -> Callable[[], int]:
        return self._memory.watch()

    def total_memory(self) -> int:
        return self._memory.total

    def held_memory(self) -> int:
        return self._memory.held()
