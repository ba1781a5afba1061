"""The floor of a step on a GPU: its GEMMs alone, the KV that it reads at the rate of a plain
copy, and its prompt attention at the best rate known. A child process.
"""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable
from pathlib import Path

import torch

from kvrelay.launch.child import Parent
from kvrelay.tools.bench.copy_rate import copy_rate
from node_runtime.models.config import ModelConfig
from node_runtime.models.registry import is_fused, read_config

# cuDNN's causal attention at 16k tokens on an H100, in bf16.
_ATTENTION_FLOPS = 600e12
_RUNS = 15
_LONG_ENOUGH_SECONDS = 1.5


class _Floors:
    def __init__(self, config: ModelConfig, dtype: str) -> None:
        self._config = config
        self._dtype = getattr(torch, "bfloat16" if dtype == "auto" else dtype)
        hidden, inner, queries = config.hidden_size, config.intermediate_size, self._query_size
        shapes = [
            (queries + 2 * config.kv_heads * config.head_dim, hidden),
            (hidden, queries),
            (2 * inner, hidden),
            (hidden, inner),
        ]
        self._matrices = [self._random(*shape) for shape in shapes * config.layers]
        self._head = self._random(config.vocab_size, hidden)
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
        if new == 1:
            kv_bytes = context * 2 * config.kv_heads * config.head_dim * self._dtype.itemsize
            attention = kv_bytes / self._bytes_a_second
        else:
            attention = 2 * new * new * self._query_size / _ATTENTION_FLOPS
        return _seconds(graph.replay) + config.layers * sequences * attention

    @property
    def _query_size(self) -> int:
        return self._config.query_heads * self._config.head_dim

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


def config_with_floor(folder: Path) -> ModelConfig | None:
    """A generic model's GEMMs are unknown. A mixture's depend on its routing: see the experts suite."""
    config = read_config(folder) if is_fused(folder) else None
    # A family with a config class of its own has other GEMMs or caches than those counted here.
    return config if type(config) is ModelConfig and not config.moe else None


def main() -> None:
    parent = Parent()
    parent.when_gone(lambda: os._exit(0))
    config, steps = config_with_floor(Path(parent.orders["folder"])), parent.orders["steps"]
    floors = _Floors(config, parent.orders["dtype"]) if config else None
    seconds = [floors.seconds(*step) if floors else None for step in steps]
    parent.report(device=torch.cuda.get_device_name(), seconds=seconds)


if __name__ == "__main__":
    main()
