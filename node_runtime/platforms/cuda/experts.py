"""Launches a layer's experts: five kernels for a few tokens, and nothing that the host must wait for."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from node_runtime.models.config import Activation, MoEConfig
from node_runtime.models.kernels import ExpertKernel, ExpertWeights
from node_runtime.models.loader import QUANT_METHODS
from node_runtime.models.quantization import schemes
from node_runtime.models.quantization.fp8 import StaticFp8Weight
from node_runtime.models.quantization.int4 import Int4Weight
from node_runtime.platforms.cuda import expert_routing, fp8_quantize
from node_runtime.platforms.cuda.expert_kernels import combine_kernel, grouped_gemm_kernel, list_pairs_kernel
from node_runtime.platforms.cuda.fp8_quantize import InputScheme
from node_runtime.platforms.cuda.gemm_weight import GemmWeight, has_odd_blocks, input_scheme, repack
from node_runtime.platforms.cuda.pdl import is_hopper, pdl_options


class Tiling(NamedTuple):
    pairs: int
    rows: int
    inputs: int
    stages: int
    warps: int = 4
    widens: bool = False  # whether FP8 weights take their input in 16 bits, which saves quantising it
    apart: bool = False  # whether gate and up have a loop each, in which all rows share their block scales


# Tuned on an H200. A row has the most pairs that an average expert may get, and the two GEMMs' tilings.
_Tilings = tuple[tuple[float, Tiling, Tiling], ...]
_UNQUANTIZED: _Tilings = (
    (1 / 16, Tiling(16, 32, 256, 4, 2), Tiling(16, 64, 128, 4)),
    (8, Tiling(16, 64, 128, 4), Tiling(16, 128, 128, 3)),
    (24, Tiling(32, 128, 128, 4), Tiling(32, 64, 128, 4)),
    (56, Tiling(64, 128, 64, 4), Tiling(64, 64, 64, 4)),
    (math.inf, Tiling(128, 256, 64, 4, 8), Tiling(128, 128, 64, 3)),
)
_WIDENING = (1 / 16, Tiling(16, 32, 256, 4, 2, widens=True), Tiling(16, 64, 128, 4, widens=True))
_ROW_FP8: _Tilings = (
    _WIDENING,
    (8, Tiling(16, 64, 256, 4), Tiling(16, 128, 128, 4)),
    (24, Tiling(32, 64, 256, 4), Tiling(32, 128, 128, 4)),
    (56, Tiling(64, 128, 128, 4), Tiling(64, 64, 128, 4)),
    (math.inf, Tiling(128, 256, 128, 4, 8), Tiling(128, 128, 128, 3)),
)
_BLOCK_FP8: _Tilings = (
    _WIDENING,
    (8, Tiling(16, 64, 128, 4), Tiling(16, 128, 128, 4)),
    (24, Tiling(32, 64, 128, 4), Tiling(32, 128, 128, 4)),
    (56, Tiling(64, 256, 128, 3, apart=True), Tiling(64, 128, 128, 3)),
    (math.inf, Tiling(128, 256, 128, 4, 8, apart=True), Tiling(64, 128, 128, 3)),
)
_FP4: _Tilings = (
    (1 / 8, Tiling(16, 64, 256, 4), Tiling(16, 64, 256, 6)),
    (16, Tiling(16, 64, 128, 3), Tiling(16, 64, 256, 3)),
    (28, Tiling(32, 64, 128, 4), Tiling(32, 64, 128, 4)),
    (56, Tiling(64, 128, 64, 4), Tiling(64, 128, 64, 4)),
    (192, Tiling(128, 128, 128, 3), Tiling(128, 128, 128, 3)),
    (math.inf, Tiling(128, 128, 128, 3), Tiling(256, 128, 128, 3, 8)),
)
# For 4-bit integers, and for FP8 weights whose inputs are never quantised.
_WEIGHTS_ONLY: _Tilings = (
    (1 / 8, Tiling(16, 64, 256, 4), Tiling(16, 64, 256, 6)),
    (16, Tiling(16, 64, 256, 3), Tiling(16, 128, 128, 3)),
    (28, Tiling(32, 64, 128, 4), Tiling(32, 64, 128, 4)),
    (56, Tiling(64, 128, 64, 4), Tiling(64, 128, 64, 4)),
    (192, Tiling(128, 128, 64, 3), Tiling(128, 128, 64, 3)),
    (math.inf, Tiling(256, 128, 64, 4, 8), Tiling(256, 128, 64, 4, 8)),
)
# These fit any device's shared memory, in any format and dtype.
_MODEST: _Tilings = (
    (16, Tiling(16, 64, 64, 2), Tiling(16, 64, 64, 2)),
    (math.inf, Tiling(64, 64, 64, 2), Tiling(64, 64, 64, 2)),
)
# So many tokens fit every tiling's pairs, and need no lists.
_FEW_TOKENS = 16
_LISTED_TOKENS = (128, 1024)  # at a time, in a small step and in a large one
_COMBINE_TILE = 1024


class Pairs(NamedTuple):
    chosen: Tensor  # [token, top_k]
    counts: Tensor | None = None  # [expert]
    lists: Tensor | None = None  # [expert, token]


def list_pairs(chosen: Tensor, experts: int) -> Pairs:
    tokens, top_k = chosen.shape
    if tokens <= _FEW_TOKENS:
        return Pairs(chosen)
    counts, lists = (chosen.new_empty(size, dtype=torch.int32) for size in (experts, experts * tokens))
    tile = _LISTED_TOKENS[tokens > _LISTED_TOKENS[0]]
    list_pairs_kernel[(experts,)](
        chosen, counts, lists, tokens, top_k, tile, num_warps=8, **pdl_options(chosen)
    )
    return Pairs(chosen, counts, lists)


def _values(stack: Any) -> Tensor:
    if isinstance(stack, StaticFp8Weight):
        return stack.weight.values
    return stack if isinstance(stack, Tensor) else stack.values


def _tuned_tilings(weight: GemmWeight, scheme: InputScheme | None) -> _Tilings:
    if has_odd_blocks(weight):
        return _MODEST
    if scheme:
        return _BLOCK_FP8 if scheme.group else _ROW_FP8
    return {"plain": _UNQUANTIZED, "fp4": _FP4}.get(weight.kind.value, _WEIGHTS_ONLY)


class GroupedGemm:
    """One of a layer's two GEMMs, over a stack of matrices in any format."""

    def __init__(
        self, stack: Any, bias: Tensor | None, activation: Activation | None, weights_only: bool
    ) -> None:
        """Only the first GEMM has an activation."""
        self.experts, self._rows, _ = _values(stack).shape
        self._scheme = None if weights_only else input_scheme(stack)
        self._order = stack.order if isinstance(stack, Int4Weight) else None
        self._weight, self._bias, self._activation = repack(stack), bias, activation
        self._tuned = _tuned_tilings(self._weight, self._scheme)

    def tiling(self, load: float, states: Tensor) -> Tiling:
        """`load` is the number of pairs that an average expert gets."""
        table = self._tuned if is_hopper(states.device) and states.itemsize == 2 else _MODEST
        return next(first if self._activation else second for most, first, second in table if load <= most)

    def __call__(self, states: Tensor, pairs: Pairs, tiling: Tiling, use: Tensor | None = None) -> Tensor:
        """A row for each pair. It adds the number of experts that it read to `use[1]`."""
        (tokens, top_k), rows, activation = pairs.chosen.shape, self._rows, self._activation
        states = states.contiguous() if self._order is None else states.index_select(1, self._order)
        inputs: tuple[Tensor, Tensor | None] = states, None
        if self._scheme and not tiling.widens:
            inputs = fp8_quantize.quantize(states, self._scheme)
        tiles = count = tokens * top_k
        if pairs.lists is not None:  # only an expert's last tile can be partly empty
            tiles = (count + min(count, self.experts) * (tiling.pairs - 1)) // tiling.pairs
        result = states.new_empty(count, rows // 2 if activation and activation.gated else rows)
        grouped_gemm_kernel[(tiles * triton.cdiv(rows, tiling.rows),)](
            *inputs, self._weight, self._bias, *pairs, use, result, tokens,
            self.experts, top_k, rows, result.shape[1],
            *((activation.kind, activation.limit, activation.slope) if activation else (None, None, None)),
            tiling.pairs, tiling.rows, tiling.inputs, tiling.stages, tiling.apart,
            num_warps=tiling.warps, num_stages=tiling.stages, **pdl_options(states),
        )  # fmt: skip
        return result


class TritonExperts:
    def __init__(
        self, moe: MoEConfig, weights: ExpertWeights, use: Tensor, weights_only: bool = False
    ) -> None:
        """With `weights_only`, the inputs of FP8 weights are never quantised."""
        self._moe, self._use, self._router, self._vectors = moe, use, weights.router, weights.vectors
        _, gate_and_up, down, vectors = weights
        self.gate_and_up = GroupedGemm(gate_and_up, vectors.gate_and_up_bias, moe.activation, weights_only)
        self.down = GroupedGemm(down, vectors.down_bias, None, weights_only)

    def __call__(self, states: Tensor, blocks: Tensor | None, router_states: Tensor | None = None) -> Tensor:
        return self.run(states, *self.route(states if router_states is None else router_states, blocks))

    def route(self, states: Tensor, blocks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weights and the numbers of each token's experts. A padding token's numbers are -1."""
        return expert_routing.route(self._moe, self._router, self._vectors, states, blocks)

    def run(self, states: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """`chosen` numbers the experts in this layer's stacks. It skips any number that is outside them."""
        (tokens, hidden), moe, experts = states.shape, self._moe, self.down.experts
        load, pairs = tokens * moe.top_k / moe.num_experts, list_pairs(chosen, experts)
        inner = self.gate_and_up(states, pairs, self.gate_and_up.tiling(load, states))
        outputs = self.down(inner, pairs, self.down.tiling(load, states), self._use)
        result = torch.empty_like(states)
        combine_kernel[(tokens, triton.cdiv(hidden, _COMBINE_TILE))](
            outputs, weights, chosen, self._use, result, experts, moe.top_k, hidden, _COMBINE_TILE,
            **pdl_options(states),
        )  # fmt: skip
        return result


EXPERT_KERNELS: dict[str, ExpertKernel] = {
    name: functools.partial(TritonExperts, weights_only=name == schemes.FP8_WEIGHTS.format)
    for name in (schemes.UNQUANTIZED.format, *QUANT_METHODS)
}
