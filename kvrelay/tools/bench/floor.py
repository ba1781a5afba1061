"""Counts what a model's steps cannot do without, and times that on the device. A child process."""

from __future__ import annotations

import dataclasses
import os
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from kvrelay.launch.child import Parent
from kvrelay.tools.bench.copy_rate import copy_rate
from kvrelay.tools.bench.engine import Floor
from kvrelay.tools.model_operations import ModelOperations, without_weights
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.quantization.schemes import QuantConfig
from node_runtime.models.registry import FusedArchitecture, is_fused, resolve_architecture

# cuDNN's causal attention at 16k tokens on an H100, in bf16.
_ATTENTION_FLOPS = 600e12
_FEWEST_RUNS, _MOST_RUNS = 3, 15
_LONG_ENOUGH_SECONDS = 1.5
_LARGE_GEMM = 8192


class StepWork:
    """What a step cannot do without, counted from the model's layers."""

    def __init__(self, model: CausalLM, dtype: str, quantization: QuantConfig | None = None) -> None:
        self.config, self.dtype, self.quantization = model.config, getattr(torch, dtype), quantization
        operations = ModelOperations(model, dtype, quantization)
        gemms = [each for layer in operations.layers for each in layer.gemms]
        experts = [layer.expert for layer in operations.layers if layer.expert]
        self.gemm_shapes = [(each.outputs, each.inputs) for each in gemms]  # not the head's or the experts'
        self.weight_bytes = sum(each.weight_bytes for each in (*gemms, operations.head))
        # Of one expert in every layer, for one token.
        self.expert_bytes = sum(each.weight_bytes for each in experts)
        self.expert_flops = sum(each.token_flops for each in experts)
        self._attentions = [each for layer in operations.layers for each in layer.attentions]
        self._state_bytes = sum(each.state_bytes for layer in operations.layers for each in layer.recurrences)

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
            each.prefill_flops * (new**2 - tokens**2) / 2
            for each, tokens in zip(self._attentions, unread, strict=True)
        )

    def floor(self, sequences: int, context: int, new: int, bytes_a_second: float) -> Floor:
        """All of a step's floor that needs no GEMM to be timed."""
        moe = self.config.moe
        return Floor(
            bytes_a_second,
            self.weight_bytes,
            sequences * self.cache_bytes(context, new),
            self.expert_bytes,
            min(moe.num_experts, sequences * new * moe.top_k) if moe else 0,
            sequences * self.attention_flops(new) / _ATTENTION_FLOPS,
        )


class _Gemms:
    """Times a step's GEMMs in cuBLAS."""

    def __init__(self, work: StepWork) -> None:
        self._work, config = work, work.config
        self._matrices = [self._random(*shape) for shape in work.gemm_shapes]
        self._head = self._random(config.vocab_size, config.hidden_size)
        self._expert_seconds = 0.0  # for each token
        if config.moe:
            square = self._random(_LARGE_GEMM, _LARGE_GEMM)
            flops_a_second = 2 * _LARGE_GEMM**3 / _seconds(lambda: square @ square.t())
            self._expert_seconds = config.moe.top_k * work.expert_flops / flops_a_second

    def add_to(self, floor: Floor, sequences: int, new: int) -> Floor:
        tokens, hidden = sequences * new, self._work.config.hidden_size
        inputs = {
            size: self._random(tokens, size) for size in {hidden, *(m.shape[1] for m in self._matrices)}
        }

        def gemms(matrices: Iterable[torch.Tensor]) -> None:
            for matrix in matrices:
                torch.nn.functional.linear(inputs[matrix.shape[1]], matrix)
            torch.nn.functional.linear(inputs[hidden][:sequences], self._head)

        gemms({matrix.shape: matrix for matrix in self._matrices}.values())  # cuBLAS loads its kernels
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            gemms(self._matrices)
        return dataclasses.replace(
            floor, gemm_seconds=_seconds(graph.replay), expert_gemm_seconds=tokens * self._expert_seconds
        )

    def _random(self, rows: int, columns: int) -> torch.Tensor:
        # Not zeros, which draw less power and so run faster than real weights.
        return torch.empty(rows, columns, dtype=self._work.dtype, device="cuda").normal_(std=0.02)


def _seconds(work: Callable[[], object]) -> float:
    """The first third of the runs warm the device up."""
    times: list[float] = []
    while len(times) < (_MOST_RUNS if sum(times) < _LONG_ENOUGH_SECONDS else _FEWEST_RUNS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return statistics.median(times[len(times) // 3 :])


def work_of(
    folder: Path, dtype: str, quantization: str | None = None, fp8_kv: bool = False
) -> StepWork | None:
    """None for a generic model, whose GEMMs are unknown."""
    fused = resolve_architecture(folder) if is_fused(folder) else None
    if not isinstance(fused, FusedArchitecture):
        return None
    return StepWork(without_weights(fused, 1, fp8_kv), dtype, fused.quantization(quantization))


def main() -> None:
    parent = Parent()
    parent.when_gone(lambda: os._exit(0))
    orders = parent.orders
    on_gpu = orders["on_gpu"]
    dtype = orders["dtype"] if orders["dtype"] != "auto" else "bfloat16" if on_gpu else "float32"
    work = work_of(Path(orders["folder"]), dtype, orders["quantization"], orders["fp8_kv"])
    floors = []
    if work:
        bytes_a_second = copy_rate(torch.device("cuda" if on_gpu else "cpu"))
        gemms = _Gemms(work) if on_gpu and not work.quantization else None
        for sequences, context, new in orders["steps"]:
            floor = work.floor(sequences, context, new, bytes_a_second)
            floors.append(dataclasses.asdict(gemms.add_to(floor, sequences, new) if gemms else floor))
    parent.report(device=torch.cuda.get_device_name() if on_gpu else None, floors=floors)


if __name__ == "__main__":
    main()
