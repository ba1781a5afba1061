"""The floor of a step on a GPU: its GEMMs alone, the cache and state that it moves at the rate of a plain
copy, and its prompt attention at the best rate known. A child process.
"""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from kvrelay.launch.child import Parent
from kvrelay.tools.bench.copy_rate import copy_rate
from node_runtime.kv_cache.spec import AttentionSpec, IndexerSpec, LatentSpec, StateSpec
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.latent_attention import Indexer, LatentAttention
from node_runtime.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from node_runtime.models.registry import FusedArchitecture, is_fused, resolve_architecture
from node_runtime.models.shard import Shard

# cuDNN's causal attention at 16k tokens on an H100, in bf16.
_ATTENTION_FLOPS = 600e12
_RUNS = 15
_LONG_ENOUGH_SECONDS = 1.5


class _Attention(NamedTuple):
    token_bytes: int
    pair_flops: int  # for one query and one key
    most_tokens: int  # that a query reads, or 0 for all


class StepWork:
    """What a step of a dense model cannot do without, counted from the model's layers."""

    def __init__(self, model: CausalLM, dtype: str) -> None:
        self.gemm_shapes: list[tuple[int, int]] = []
        self._attentions: list[_Attention] = []
        for layer in (each for outer in model.layers for each in outer.walk()):
            if isinstance(layer, ColumnParallelLinear | RowParallelLinear):
                self.gemm_shapes.append(layer.shape)
            elif isinstance(layer, SelfAttention):
                (spec,) = layer.layer.cache_specs(dtype)
                assert isinstance(spec, AttentionSpec)
                flops = 4 * model.config.query_heads * spec.head_dim
                self._attentions.append(_Attention(spec.page_bytes(1), flops, layer.layer.window))
            elif isinstance(layer, LatentAttention):
                (spec,), sizes = layer.layer.cache_specs(dtype), layer.layer.config
                assert isinstance(spec, LatentSpec)
                self.gemm_shapes.append(
                    (sizes.query_heads * (sizes.nope_dim + sizes.value_dim), sizes.kv_rank)
                )
                flops = 2 * sizes.query_heads * (sizes.nope_dim + sizes.head_dim + sizes.value_dim)
                self._attentions.append(_Attention(spec.page_bytes(1), flops, spec.top_k))
            elif isinstance(layer, Indexer):
                (spec,) = layer.layer.cache_specs(dtype)
                assert isinstance(spec, IndexerSpec)
                self._attentions.append(
                    _Attention(spec.page_bytes(1), 2 * layer.layer.config.heads * spec.dim, 0)
                )
        specs = (spec for layer in model.cache_layers for spec in layer.cache_specs(dtype))
        self._state_bytes = sum(spec.nbytes for spec in specs if isinstance(spec, StateSpec))

    def cache_bytes(self, context: int, new: int) -> int:
        """Of one sequence. A token reads its pages, and reads and writes its state. A prompt writes one."""
        if new > 1:
            return self._state_bytes
        pages = sum(each.token_bytes * min(each.most_tokens or context, context) for each in self._attentions)
        return pages + 2 * self._state_bytes

    def attention_flops(self, new: int) -> float:
        if new == 1:
            return 0
        unread = (max(0, new - (each.most_tokens or new)) for each in self._attentions)
        return sum(
            each.pair_flops * (new**2 - tokens**2) / 2
            for each, tokens in zip(self._attentions, unread, strict=True)
        )


class _Floors:
    def __init__(self, model: CausalLM, dtype: str) -> None:
        self._config = config = model.config
        dtype = "bfloat16" if dtype == "auto" else dtype
        self._work, self._dtype = StepWork(model, dtype), getattr(torch, dtype)
        self._matrices = [self._random(*shape) for shape in self._work.gemm_shapes]
        self._head = self._random(config.vocab_size, config.hidden_size)
        self._bytes_a_second = copy_rate(torch.device("cuda"))

    def seconds(self, sequences: int, context: int, new: int) -> float:
        config = self._config
        inputs = {size: self._random(sequences * new, size) for size in {m.shape[1] for m in self._matrices}}

        def gemms() -> None:
            for matrix in self._matrices:
                torch.nn.functional.linear(inputs[matrix.shape[1]], matrix)
            torch.nn.functional.linear(inputs[config.hidden_size][:sequences], self._head)

        gemms()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            gemms()
        cache = self._work.cache_bytes(context, new) / self._bytes_a_second
        return _seconds(graph.replay) + sequences * (
            cache + self._work.attention_flops(new) / _ATTENTION_FLOPS
        )

    def _random(self, rows: int, columns: int) -> torch.Tensor:
        # Not zeros, which draw less power and so run faster than real weights.
        return torch.empty(rows, columns, dtype=self._dtype, device="cuda").normal_(std=0.02)


def _seconds(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _RUNS and (len(times) < _RUNS // 2 or sum(times) < _LONG_ENOUGH_SECONDS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return statistics.median(times[3:])


def model_with_floor(folder: Path) -> CausalLM | None:
    """A generic model's GEMMs are unknown. A mixture's depend on its routing: see the experts suite."""
    fused = resolve_architecture(folder) if is_fused(folder) else None
    if not isinstance(fused, FusedArchitecture) or fused.config.moe:
        return None
    return fused.family(fused.config, Shard.of(fused.config))


def main() -> None:
    parent = Parent()
    parent.when_gone(lambda: os._exit(0))
    model, steps = model_with_floor(Path(parent.orders["folder"])), parent.orders["steps"]
    floors = _Floors(model, parent.orders["dtype"]) if model else None
    seconds = [floors.seconds(*step) if floors else None for step in steps]
    parent.report(device=torch.cuda.get_device_name(), seconds=seconds)


if __name__ == "__main__":
    main()
