"""A mixture of experts: a router sends each token through a few of a layer's many small MLPs."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from node_runtime.models.base import ForwardContext
from node_runtime.models.config import ModelConfig
from node_runtime.models.layers.decoder_layer import ResidualBranch
from node_runtime.models.layers.linear import ReplicatedLinear
from node_runtime.models.layers.mlp import PROJECTIONS, DenseMLP
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.shard import ExpertParts, MatrixPart, Shard, VectorPart

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.checkpoint import Checkpoint
    from node_runtime.models.kernels import Experts, ExpertVectors
    from node_runtime.models.loader import WeightLoader


class MoENames(NamedTuple):
    """How a checkpoint stores a layer's router and experts. All names follow `prefix` and a dot."""

    prefix: str
    router: str = "gate"
    choice_bias: str = "gate.e_score_correction_bias"
    expert_scales: str = "router.per_expert_scale"
    # The matrices of one expert, under "experts.N".
    projections: tuple[str, str, str] = PROJECTIONS
    # Or else two tensors that stack all experts. Their biases have the same names, and then "_bias".
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    # Whether the stacks are [expert, input, output]. None means that their shapes tell.
    transposed: bool | None = False
    interleaved: bool = False  # whether the gate's and up's features alternate in the first stack


class FusedMoE(ResidualBranch):
    """Every rank has the whole router, and some of the experts or some features of every expert."""

    def __init__(
        self,
        config: ModelConfig,
        shard: Shard,
        *namings: MoENames,
        shared: DenseMLP | None = None,
        shared_gate: str | None = None,
    ) -> None:
        """`namings` are the ways in which checkpoints store the layer.

        Every token goes through `shared` too, whose output the sigmoid of the linear `shared_gate` scales.
        """
        assert config.moe
        self._moe, self._hidden, self._namings = config.moe, config.hidden_size, namings
        self._shard, self._own_experts = shard, shard.experts(config.moe.num_experts)
        self._own = shard.expert_features(config.moe.intermediate_size)
        # Some checkpoints store a sigmoid router in float32, whose bits its close scores need.
        self._float32_router = config.moe.scoring == "sigmoid"
        self.shared = shared
        self.shared_gate = None
        if shared_gate:
            self.shared_gate = ReplicatedLinear(config.hidden_size, {shared_gate: 1}, quantize=False)

    def weight_bytes(self, loader: WeightLoader) -> int:
        router, experts = self.find_parts(loader.checkpoint)
        parts = _matrices(experts)
        router_bytes = math.prod(router.shape) * (4 if self._float32_router else loader.dtype.itemsize)
        return router_bytes + loader.method_for(parts).weight_bytes(parts) + super().weight_bytes(loader)

    def load(self, loader: WeightLoader) -> None:
        from node_runtime.models.kernels import TorchExperts  # these import torch
        from node_runtime.models.parallel_experts import ParallelExperts

        super().load(loader)
        router, experts = self.find_parts(loader.checkpoint)
        method = loader.method_for(_matrices(experts))
        router_weight = loader.read_tensor(router.name, router.shape, exact=self._float32_router)
        vectors = self._read_vectors(loader, router, experts[0])
        own = method.experts(self._moe, router_weight, experts, vectors, loader.expert_use)
        self.may_wait_for_device = isinstance(own, TorchExperts)
        self.experts: Experts | ParallelExperts = own
        if loader.token_exchange or len(experts) < self._moe.num_experts:
            no_states = router_weight.new_empty(0, self._moe.latent_size or self._hidden, dtype=loader.dtype)
            self.experts = parallel = ParallelExperts(
                own, self._moe, self._shard, loader.token_exchange, no_states
            )
            self.run_idle = parallel.run_idle
        self._format, self._all_reduce = method.name, loader.all_reduce
        self._kernels = loader.kernels

    def kind(self) -> Hashable:
        return self._format, super().kind()

    def __call__(
        self, norm: RMSNorm, update: Tensor | None, residual: Tensor, context: ForwardContext
    ) -> Tensor | None:
        states = norm(update, residual)
        if self.shared:
            routed = functools.partial(self.routed_output, context=context)
            output, shared = self._kernels.overlapped(states, routed, self._shared_output)
            output += shared
        else:
            output = self.routed_output(states, context)
        if self._all_reduce:
            self._all_reduce(output)
        return output

    def routed_output(self, states: Tensor, context: ForwardContext) -> Tensor:
        """This rank's term of the routed experts' output."""
        return self.experts(states, context.blocks)

    def _shared_output(self, states: Tensor) -> Tensor:
        assert self.shared
        output = self.shared.own_output(states)
        return (
            self._kernels.sigmoid_gate(output, self.shared_gate.gemm(states)) if self.shared_gate else output
        )

    def find_parts(self, checkpoint: Checkpoint) -> tuple[MatrixPart, list[ExpertParts]]:
        """Where the checkpoint has the router, and each of this rank's experts."""
        count, hidden, names = self._moe.num_experts, self._hidden, self._names_in(checkpoint)
        router = MatrixPart(
            f"{names.prefix}.{names.router}.weight", (count, hidden), range(count), range(hidden)
        )
        if f"{names.prefix}.{names.stacked[0]}" not in checkpoint:
            if f"{names.prefix}.experts.0.{PROJECTIONS[-1]}.weight" in checkpoint:
                names = names._replace(projections=PROJECTIONS)  # llmcompressor renames Mixtral's w1 to w3
            return router, [self._separate(names, expert) for expert in self._own_experts]
        return router, [self._stacked(checkpoint, names, expert) for expert in self._own_experts]

    def _names_in(self, checkpoint: Checkpoint) -> MoENames:
        found = (each for each in self._namings if f"{each.prefix}.{each.router}.weight" in checkpoint)
        return next(found, self._namings[0])

    def _separate(self, names: MoENames, expert: int) -> ExpertParts:
        inner, width, own = self._moe.intermediate_size, self._moe.latent_size or self._hidden, self._own
        gate, up, down = (f"{names.prefix}.experts.{expert}.{each}.weight" for each in names.projections)
        return ExpertParts(
            MatrixPart(gate, (inner, width), own, range(width)) if self._moe.activation.gated else None,
            MatrixPart(up, (inner, width), own, range(width)),
            MatrixPart(down, (width, inner), range(width), own),
        )

    def _stacked(self, checkpoint: Checkpoint, names: MoENames, expert: int) -> ExpertParts:
        inner, width, own = self._moe.intermediate_size, self._moe.latent_size or self._hidden, self._own
        count, (first, second) = self._moe.num_experts, (f"{names.prefix}.{each}" for each in names.stacked)
        shape = (2 * inner if self._moe.activation.gated else inner, width)
        transposed = names.transposed
        if transposed is None:  # one of the two stacks is not square
            stored = checkpoint.shape(first), checkpoint.shape(second)
            transposed = stored == ((count, *shape[::-1]), (count, inner, width))
        up = MatrixPart(first, shape, own, range(width), (expert, count), transposed)
        down = MatrixPart(second, (width, inner), range(width), own, (expert, count), transposed)
        if not self._moe.activation.gated:
            return ExpertParts(None, up, down)
        rows = range(2 * inner)
        halves = (rows[0::2], rows[1::2]) if names.interleaved else (rows[:inner], rows[inner:])
        gate, up = (up._replace(rows=half[own.start : own.stop]) for half in halves)
        return ExpertParts(gate, up, down)

    def _read_vectors(self, loader: WeightLoader, router: MatrixPart, expert: ExpertParts) -> ExpertVectors:
        import torch

        from node_runtime.models.kernels import ExpertVectors

        moe, count, names = self._moe, self._moe.num_experts, self._names_in(loader.checkpoint)

        def of_each_expert(name: str) -> Tensor:
            return loader.read_float32([VectorPart.whole(f"{names.prefix}.{name}", count)])

        def biases(part: MatrixPart) -> Tensor:
            return loader.read_tensor(
                f"{part.name}_bias", (count, part.shape[0]), self._own_experts, part.rows
            )

        return ExpertVectors(
            loader.read_float32([router.bias]) if moe.bias else None,
            of_each_expert(names.choice_bias) if moe.choice_bias else None,
            of_each_expert(names.expert_scales) if moe.expert_scales else None,
            torch.cat([biases(part) for part in expert.gate_and_up], 1) if moe.bias else None,
            # The outputs of the ranks that share an expert are summed, so only one of them adds this bias.
            biases(expert.down) if moe.bias and not self._own.start else None,
        )


def _matrices(experts: Sequence[ExpertParts]) -> list[MatrixPart]:
    return [part for expert in experts for part in (*expert.gate_and_up, expert.down)]
