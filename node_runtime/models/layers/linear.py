"""Linear layers that ranks divide. A QuantMethod supplies the GEMM, and these use the fusions that it has."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from node_runtime.models.base import AddingLinear, FusingLinear
from node_runtime.models.layers.base import Layer
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.shard import MatrixPart, Shard

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader


class _ParallelLinear(Layer):
    def __init__(self, parts: Sequence[MatrixPart], has_bias: bool) -> None:
        self.parts, self.has_bias = parts, has_bias

    def weight_bytes(self, loader: WeightLoader) -> int:
        return loader.method_for(self.parts).weight_bytes(self.parts)

    def load(self, loader: WeightLoader) -> None:
        bias = loader.read_vector([part.bias for part in self.parts]) if self.has_bias else None
        method = loader.method_for(self.parts)
        self.gemm = method.linear(method.read(self.parts), bias)
        self._format = method.name
        self._fusing = self.gemm if isinstance(self.gemm, FusingLinear) else None

    def kind(self) -> Hashable:
        return self._format


class ColumnParallelLinear(_ParallelLinear):
    """One GEMM for several projections of the hidden state. Each rank computes some outputs of each."""

    def __init__(self, inputs: int, projections: dict[str, tuple[int, range]], *, bias: bool) -> None:
        """`projections` gives, by name, the number of outputs and those of this rank."""
        parts = [
            MatrixPart(f"{name}.weight", (outputs, inputs), own, range(inputs))
            for name, (outputs, own) in projections.items()
        ]
        super().__init__(parts, bias)

    def after_norm(self, norm: RMSNorm, update: Tensor | None, residual: Tensor) -> Tensor:
        if self._fusing:
            return self._fusing.after_add_norm(update, residual, norm.weight, norm.epsilon)
        return self.gemm(norm(update, residual))


class RowParallelLinear(_ParallelLinear):
    """A block's last projection, which returns the block's `update`. Each rank has the inputs `own`."""

    def __init__(self, shard: Shard, name: str, shape: tuple[int, int], own: range, *, bias: bool) -> None:
        # The ranks' outputs are all-reduced, so only one of them adds the bias.
        super().__init__([MatrixPart(f"{name}.weight", shape, range(shape[0]), own)], bias and not shard.rank)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self._all_reduce, self._gated_silu = loader.all_reduce, loader.kernels.gated_silu
        self._adding = self.gemm if isinstance(self.gemm, AddingLinear) and not loader.all_reduce else None

    def __call__(self, states: Tensor, residual: Tensor) -> Tensor | None:
        if self._adding:
            return self._adding.add_to(residual, states)
        return self._reduced(self.gemm(states))

    def after_gated_silu(self, gate_and_up: Tensor, residual: Tensor) -> Tensor | None:
        if self._fusing:
            return self._reduced(self._fusing.after_gated_silu(gate_and_up))
        return self(self._gated_silu(gate_and_up), residual)

    def _reduced(self, update: Tensor) -> Tensor:
        if self._all_reduce:
            self._all_reduce(update)
        return update
