"""The layers' operations for which torch_npu has fused operators: norms, activations and experts."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from node_runtime.models.config import Activation, MoEConfig
from node_runtime.models.kernels import ExpertWeights, Kernels, route
from node_runtime.models.quantization.packed import PackedWeight, row_pieces
from node_runtime.models.quantization.schemes import INT4, MXFP4, NVFP4
from node_runtime.models.quantization.unquantized import UnquantizedMethod
from node_runtime.models.shard import as_slice

_MOST_EXPERTS = 1024  # that one grouped GEMM takes
# The router's operator pads each group to a multiple of 32 experts, and takes so many in all.
_MOST_PADDED_EXPERTS = 2048
_WIDENED_OUTPUTS = 32  # a piece of a packed stack has a multiple of so many
_COUNTS = 1  # a list of groups gives each one's size, and not a running total
_BY_TOKEN = 2  # no token is dropped, and a token's places are adjacent in their list

# Multiplies rows that are sorted by expert. It also takes each expert's number of rows, in int64.
GroupedGemm = Callable[[Tensor, Tensor], Tensor]


def rms_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """The operator takes one dtype, so a weight in float32 makes it compute in that."""
    return torch_npu.npu_rms_norm(states.to(weight.dtype).contiguous(), weight, epsilon)[0].to(states.dtype)


class NpuKernels(Kernels):
    def __init__(self) -> None:
        self.expert_kernels = {
            UnquantizedMethod.name: self._unquantized_experts,
            **{each.format: self._packed_experts for each in (INT4, MXFP4, NVFP4)},
        }

    def fuses_experts(self, moe: MoEConfig) -> bool:
        return 1 < moe.num_experts <= _MOST_EXPERTS

    def add_norm(self, update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if update is None or weight.dtype != residual.dtype:
            return rms_norm(residual if update is None else residual.add_(update), weight, epsilon)
        normed, _, total = torch_npu.npu_add_rms_norm(update, residual, weight, epsilon)
        residual.copy_(total)
        return normed

    def norm(self, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rms_norm(states, weight, epsilon)

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        return torch_npu.npu_swiglu(gate_and_up)

    def activate(self, activation: Activation, inner: Tensor) -> Tensor:
        if activation.kind == "gelu_tanh":
            return torch_npu.npu_geglu(inner, approximate=1, activate_left=True)[0]
        if activation.kind == "clamped_silu":
            return torch_npu.npu_clipped_swiglu(
                inner, alpha=activation.slope, limit=activation.limit, interleaved=False
            )
        return super().activate(activation, inner)

    def _unquantized_experts(self, moe: MoEConfig, weights: ExpertWeights, use: Tensor) -> NpuExperts:
        gemms = (
            _grouped_gemm(weights.gate_and_up, weights.vectors.gate_and_up_bias),
            _grouped_gemm(weights.down),
        )
        return NpuExperts(self, moe, weights, len(weights.down), *gemms, use)

    def _packed_experts(self, moe: MoEConfig, weights: ExpertWeights, use: Tensor) -> NpuExperts | None:
        if getattr(weights.down, "order", None) is not None:
            return None
        gemms = (
            functools.partial(_widening_gemm, weights.gate_and_up, weights.vectors.gate_and_up_bias),
            functools.partial(_widening_gemm, weights.down, None),
        )
        return NpuExperts(self, moe, weights, len(weights.down.values), *gemms, use)


def _widening_gemm(stack: PackedWeight, bias: Tensor | None, rows: Tensor, counts: Tensor) -> Tensor:
    """Widens a few outputs of every expert at a time, or only of each row's expert if that is less."""
    (outputs, inputs), experts = stack.shape, None
    if len(rows) < len(counts):
        places = torch.arange(len(rows), device=rows.device)
        experts = (places[:, None] >= counts.cumsum(0)).sum(1).clamp_(max=len(counts) - 1)
        counts = torch.ones_like(experts)

    def own(some: slice, tensor: Tensor) -> Tensor:
        return tensor[:, some].contiguous() if experts is None else tensor[:, some].index_select(0, experts)

    results = []
    for some in map(
        as_slice, row_pieces(range(outputs), inputs * len(counts), rows.device, _WIDENED_OUTPUTS)
    ):
        matrices = stack.map(functools.partial(own, some)).dequantize(rows.dtype)
        results.append(_grouped_gemm(matrices, None if bias is None else own(some, bias))(rows, counts))
    return torch.cat(results, 1)


def _grouped_gemm(stack: Tensor, bias: Tensor | None = None) -> GroupedGemm:
    biases = None if bias is None else [bias.float() if bias.dtype == torch.bfloat16 else bias]
    options = {"split_item": 2, "group_type": 0, "group_list_type": _COUNTS}  # one result, grouped by rows

    def gemm(rows: Tensor, counts: Tensor) -> Tensor:
        return torch_npu.npu_grouped_matmul([rows], [stack.mT], bias=biases, group_list=counts, **options)[0]

    return gemm


class NpuExperts:
    """Sorts the tokens by expert, runs two grouped GEMMs and sums each token's results, on the device."""

    def __init__(
        self,
        kernels: Kernels,
        moe: MoEConfig,
        weights: ExpertWeights,
        experts: int,
        gate_and_up: GroupedGemm,
        down: GroupedGemm,
        use: Tensor,
    ) -> None:
        """The GEMMs have `experts` matrices each. `gate_and_up` adds its own bias, and `down` does not."""
        self._moe, self._vectors, self._use = moe, weights.vectors, use
        self._router = weights.router.float()  # rounded router logits would tie far more often
        self._experts, self._gate_and_up, self._down = experts, gate_and_up, down
        self._activate = functools.partial(kernels.activate, moe.activation)
        self._groups, self._top_groups = (
            (moe.groups, moe.top_groups) if moe.top_groups < moe.groups else (1, 1)
        )
        size = moe.num_experts // self._groups
        fits = size > 2 and -(-size // 32) * 32 * self._groups <= _MOST_PADDED_EXPERTS
        # The operator always renormalises sigmoid scores.
        self._fuses_routing = fits and (moe.scoring == "softmax" or moe.renormalize)

    def __call__(self, states: Tensor, blocks: Tensor | None, router_states: Tensor | None = None) -> Tensor:
        return self.run(states, *self.route(states if router_states is None else router_states, blocks))

    def run(self, states: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """If the stacks hold only some experts, `chosen` counts from their first, and may miss them."""
        experts, is_partial = self._experts, self._experts < self._moe.num_experts
        if is_partial:  # the others count as one more expert, which is not active
            is_skipped = (chosen < 0) | (chosen >= experts)
            chosen, weights = chosen.masked_fill(is_skipped, experts), weights.masked_fill(is_skipped, 0)
        rows, places, counts, _ = torch_npu.npu_moe_init_routing_v2(
            states,
            chosen,
            active_num=chosen.numel(),
            expert_num=experts + is_partial,
            expert_tokens_num_type=_COUNTS,
            expert_tokens_num_flag=True,
            active_expert_range=[0, experts],
        )
        self._use[0].add_(1)
        self._use[1].add_((counts > 0).sum())
        results = self._down(self._activate(self._gate_and_up(rows, counts)), counts)
        if is_partial:  # if any pair is skipped, nothing has written the last row, so they all read that
            results[-1].masked_fill_(is_skipped.any(), 0)
            places, chosen = places.masked_fill(places < 0, len(places) - 1), chosen.clamp(max=experts - 1)
        return torch_npu.npu_moe_finalize_routing(
            results, None, None, self._vectors.down_bias, weights.to(results.dtype), places, chosen, _BY_TOKEN
        )

    def route(self, states: Tensor, blocks: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token's weights, and its experts in int32. Padding tokens are routed like any others."""
        moe, vectors = self._moe, self._vectors
        # Nothing says which experts NaN would choose. Such a token's output is NaN in any case.
        logits = functional.linear(states.float(), self._router).nan_to_num_()
        if not self._fuses_routing:
            weights, chosen = route(moe, logits, vectors)
            return weights, chosen.int()
        is_sigmoid = moe.scoring == "sigmoid"
        weights, chosen, _ = torch_npu.npu_moe_gating_top_k(
            logits if vectors.router_bias is None else logits.add_(vectors.router_bias),
            moe.top_k,
            bias=vectors.choice_bias,
            k_group=self._top_groups,
            group_count=self._groups,
            group_select_mode=int(is_sigmoid),
            norm_type=int(is_sigmoid),
            routed_scaling_factor=moe.scale,
        )
        if moe.renormalize and not is_sigmoid:
            weights = weights * (moe.scale / weights.sum(-1, keepdim=True))
        if vectors.expert_scales is not None:
            weights = weights * vectors.expert_scales.index_select(0, chosen.view(-1)).view_as(weights)
        return weights, chosen
