"""Launches a layer's experts: five kernels for a few tokens, and nothing that the host must wait for."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from node_runtime.models.config import Activation, MoEConfig
from node_runtime.models.kernels import ExpertWeights
from node_runtime.models.quantization.fp8 import Fp8Tensor
from node_runtime.platforms.cuda import expert_routing, fp8_quantize
from node_runtime.platforms.cuda.expert_kernels import combine_kernel, grouped_gemm_kernel, list_pairs_kernel
from node_runtime.platforms.cuda.pdl import is_hopper, pdl_options


class Tiling(NamedTuple):
    pairs: int
    rows: int
    inputs: int
    warps: int
    stages: int


# Tuned on an H100, in bf16. A row has the most pairs an average expert may get, and the two GEMMs' tilings.
TILINGS = (
    (8, Tiling(16, 64, 128, 4, 5), Tiling(16, 64, 128, 4, 4)),
    (24, Tiling(32, 128, 128, 4, 4), Tiling(32, 64, 128, 4, 4)),
    (56, Tiling(64, 128, 64, 4, 4), Tiling(64, 64, 64, 4, 4)),
    (math.inf, Tiling(128, 256, 64, 8, 4), Tiling(128, 128, 64, 8, 3)),
)
# These fit any device's shared memory, even in float32.
_MODEST_TILINGS = (
    (16, Tiling(16, 64, 64, 4, 2), Tiling(16, 64, 64, 4, 2)),
    (math.inf, Tiling(64, 64, 32, 4, 3), Tiling(64, 64, 32, 4, 3)),
)
# So many tokens fit every tiling's pairs, and need no lists.
_FEW_TOKENS = 16
_LISTED_TOKENS = (128, 1024)  # at a time, in a small step and in a large one
_COMBINE_TILE = 1024


class Pairs(NamedTuple):
    chosen: Tensor  # [token, top_k]
    counts: Tensor | None = None  # [expert]
    lists: Tensor | None = None  # [expert, token]


class TritonExperts:
    def __init__(self, moe: MoEConfig, weights: ExpertWeights, use: Tensor) -> None:
        self._moe = moe
        self._weights = weights
        self._use = use
        self._count = len(weights.down.values if isinstance(weights.down, Fp8Tensor) else weights.down)

    def __call__(self, states: Tensor, blocks: Tensor | None, router_states: Tensor | None = None) -> Tensor:
        return self.run(states, *self.route(states if router_states is None else router_states, blocks))

    def route(self, states: Tensor, blocks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weights and the numbers of each token's experts. A padding token's numbers are -1."""
        return expert_routing.route(self._moe, self._weights.router, self._weights.vectors, states, blocks)

    def run(self, states: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """`chosen` numbers the experts in this layer's stacks. It skips any number that is outside them."""
        (tokens, hidden), moe, (_, gate_and_up, down, vectors) = states.shape, self._moe, self._weights
        load = tokens * moe.top_k / moe.num_experts
        table = TILINGS if is_hopper(states.device) and states.itemsize == 2 else _MODEST_TILINGS
        first, second = next(tilings for most, *tilings in table if load <= most)
        pairs = list_pairs(chosen, self._count)
        inner = grouped_gemm(states, gate_and_up, vectors.gate_and_up_bias, pairs, first, moe.activation)
        outputs = grouped_gemm(inner, down, vectors.down_bias, pairs, second, use=self._use)
        result = torch.empty_like(states)
        combine_kernel[(tokens, triton.cdiv(hidden, _COMBINE_TILE))](
            outputs, weights, chosen, self._use, result, self._count, moe.top_k, hidden, _COMBINE_TILE,
            **pdl_options(states),
        )  # fmt: skip
        return result


def list_pairs(chosen: Tensor, experts: int) -> Pairs:
    tokens, top_k = chosen.shape
    if tokens <= _FEW_TOKENS:
        return Pairs(chosen)
    pairs = Pairs(
        chosen, *(chosen.new_empty(size, dtype=torch.int32) for size in (experts, experts * tokens))
    )
    tile = _LISTED_TOKENS[tokens > _LISTED_TOKENS[0]]
    list_pairs_kernel[(experts,)](*pairs, tokens, top_k, tile, num_warps=8, **pdl_options(chosen))
    return pairs


def grouped_gemm(
    states: Tensor,
    weights: Tensor | Fp8Tensor,
    bias: Tensor | None,
    pairs: Pairs,
    tiling: Tiling,
    activation: Activation | None = None,
    use: Tensor | None = None,
) -> Tensor:
    """A row for each pair. With an activation, `states` has a row for each token, and else for each pair."""
    left: tuple[Tensor, Tensor | None]
    right: tuple[Tensor, Tensor | None]
    if isinstance(weights, Fp8Tensor):
        left, right = weights, fp8_quantize.quantize(states)
        tiling = tiling._replace(inputs=2 * tiling.inputs)  # as many bytes
    else:
        left, right = (weights, None), (states, None)
    (experts, rows, inputs), (tokens, top_k) = left[0].shape, pairs.chosen.shape
    tiles = count = tokens * top_k
    if pairs.lists is not None:  # only an expert's last tile can be partly empty
        tiles = (count + min(count, experts) * (tiling.pairs - 1)) // tiling.pairs
    result = states.new_empty(count, rows // 2 if activation and activation.gated else rows)
    grouped_gemm_kernel[(tiles * triton.cdiv(rows, tiling.rows),)](
        *right, *left, bias, *pairs, use, result, tokens, experts, top_k, rows, result.shape[1], inputs,
        *((activation.kind, activation.limit, activation.slope) if activation else (None, None, None)),
        tiling.pairs, tiling.rows, tiling.inputs,
        num_warps=tiling.warps, num_stages=tiling.stages, **pdl_options(states),
    )  # fmt: skip
    return result
