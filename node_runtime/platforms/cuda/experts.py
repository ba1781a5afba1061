"""Launches a layer's experts: five kernels (seven in FP8), and nothing that the host must wait for."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from node_runtime.models.config import MoEConfig
from node_runtime.models.kernels import ExpertWeights
from node_runtime.models.quantization.fp8 import Fp8Tensor
from node_runtime.platforms.cuda import fp8_quantize
from node_runtime.platforms.cuda.expert_kernels import (
    combine_kernel,
    grouped_gemm_kernel,
    router_kernel,
    top_k_kernel,
)
from node_runtime.platforms.cuda.pdl import is_hopper, pdl_options


class Tiling(NamedTuple):
    pairs: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# Tuned on an H100, in bf16. A row has the most pairs an average expert may get, and the two GEMMs' tilings.
TILINGS = (
    (8, Tiling(16, 64, 128, 4, 4), Tiling(16, 64, 128, 4, 4)),
    (24, Tiling(32, 64, 128, 4, 4), Tiling(32, 64, 128, 4, 4)),
    (56, Tiling(64, 64, 64, 4, 4), Tiling(64, 64, 64, 4, 4)),
    (math.inf, Tiling(128, 128, 64, 8, 4), Tiling(128, 128, 64, 8, 3)),
)
# These fit any device's shared memory, even in float32.
_MODEST_TILINGS = (
    (16, Tiling(16, 64, 64, 4, 2), Tiling(16, 64, 64, 4, 2)),
    (math.inf, Tiling(64, 64, 32, 4, 3), Tiling(64, 64, 32, 4, 3)),
)
_ROUTER_TOKENS = 32
_ROUTER_WEIGHT_BYTES = 16 << 10  # of a tile
_MOST_ROUTER_PARTS = 16
_MOST_TOKENS_ROUTED_IN_PARTS = 512
_COMBINE_TILE = 1024


class Routing(NamedTuple):
    counts: Tensor  # [expert], padded with zeros
    lists: Tensor  # [expert, token]
    routing_weights: Tensor  # [token, top_k]


class TritonExperts:
    def __init__(self, moe: MoEConfig, weights: ExpertWeights, use: Tensor) -> None:
        self._moe = moe
        self._weights = weights
        self._use = use
        self._expert_tile = max(32, triton.next_power_of_2(moe.num_experts))
        tuned = is_hopper(weights.router.device) and weights.router.itemsize == 2
        self._tilings = TILINGS if tuned else _MODEST_TILINGS

    def __call__(self, states: Tensor, blocks: Tensor | None, router_states: Tensor | None = None) -> Tensor:
        (tokens, hidden), moe = states.shape, self._moe
        if blocks is None:
            blocks = states.new_zeros(tokens, dtype=torch.int32)
        load = tokens * moe.top_k / moe.num_experts
        first, second = next(tilings for most, *tilings in self._tilings if load <= most)
        routing = self.route(states if router_states is None else router_states, blocks)
        inner = grouped_gemm(states, self._weights.gate_and_up, routing, first, gated=True)
        outputs = grouped_gemm(inner, self._weights.down, routing, second, gated=False)
        result = torch.empty_like(states)
        combine_kernel[(tokens + 1, triton.cdiv(hidden, _COMBINE_TILE))](
            outputs, routing.routing_weights, blocks, routing.counts, self._use, result,
            self._expert_tile, moe.top_k, hidden, _COMBINE_TILE, **pdl_options(states),
        )  # fmt: skip
        return result

    def route(self, states: Tensor, blocks: Tensor) -> Routing:
        (tokens, hidden), moe, expert_tile = states.shape, self._moe, self._expert_tile
        input_tile = max(16, min(128, _ROUTER_WEIGHT_BYTES // (expert_tile * states.itemsize)))
        parts = 1
        if tokens <= _MOST_TOKENS_ROUTED_IN_PARTS:
            parts = min(_MOST_ROUTER_PARTS, triton.next_power_of_2(triton.cdiv(hidden, input_tile)))
        logits = states.new_empty(tokens, parts, expert_tile, dtype=torch.float32)
        routing = Routing(
            states.new_empty(expert_tile, dtype=torch.int32),
            states.new_empty(moe.num_experts, tokens, dtype=torch.int32),
            states.new_empty(tokens, moe.top_k, dtype=torch.float32),
        )
        sizes = (moe.num_experts, expert_tile)
        router_kernel[(triton.cdiv(tokens, _ROUTER_TOKENS), parts)](
            states, self._weights.router, logits, routing.counts, tokens,
            *sizes, hidden, parts, _ROUTER_TOKENS, input_tile, **pdl_options(states),
        )  # fmt: skip
        top_k_kernel[(tokens,)](
            logits, blocks, *routing, *sizes, parts, moe.top_k, moe.renormalize,
            num_warps=1, **pdl_options(states),
        )  # fmt: skip
        return routing


def grouped_gemm(
    states: Tensor, weights: Tensor | Fp8Tensor, routing: Routing, tiling: Tiling, gated: bool
) -> Tensor:
    """A row for each pair. `states` has a row for each token if `gated`, and otherwise for each pair."""
    left: tuple[Tensor, Tensor | None]
    right: tuple[Tensor, Tensor | None]
    if isinstance(weights, Fp8Tensor):
        left, right = weights, fp8_quantize.quantize(states)
        tiling = tiling._replace(inputs=2 * tiling.inputs)  # as many bytes
    else:
        left, right = (weights, None), (states, None)
    (experts, rows, inputs), (tokens, top_k) = left[0].shape, routing.routing_weights.shape
    pairs, outputs = tokens * top_k, rows // 2 if gated else rows
    # Only an expert's last tile can be partly empty.
    most_tiles = (pairs + min(pairs, experts) * (tiling.pairs - 1)) // tiling.pairs
    result = states.new_empty(pairs, outputs)
    grouped_gemm_kernel[(most_tiles * triton.cdiv(outputs, tiling.outputs),)](
        *right,
        *left,
        routing.counts,
        routing.lists,
        result,
        tokens,
        EXPERT_TILE=len(routing.counts),
        OUTPUTS=outputs,
        INPUTS=inputs,
        PAIRS_A_ROW=top_k if gated else 1,
        GATED=int(gated),
        PAIR_TILE=tiling.pairs,
        OUTPUT_TILE=tiling.outputs,
        INPUT_TILE=tiling.inputs,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **pdl_options(states),
    )
    return result
