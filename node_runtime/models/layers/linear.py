"""Linear layers that ranks divide. A QuantMethod supplies the GEMM, and these use the fusions that it has."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from node_runtime.models.base import AddingLinear, FusingLinear
from node_runtime.models.layers.base import Layer
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.shard import MatrixPart, Shard

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader
    from node_runtime.models.quantization.base import QuantMethod

_Branch = TypeVar("_Branch", bound=Layer)


class _ParallelLinear(Layer):
    def __init__(self, parts: Sequence[MatrixPart], has_bias: bool, quantize: bool = True) -> None:
        self.parts, self.has_bias, self._quantize = parts, has_bias, quantize
        self.shape = sum(len(part.rows) for part in parts), len(parts[0].columns)

    def weight_bytes(self, loader: WeightLoader) -> int:
        return self._method(loader).weight_bytes(self.parts)

    def load(self, loader: WeightLoader) -> None:
        bias = loader.read_vector([part.bias for part in self.parts]) if self.has_bias else None
        method = self._method(loader)
        self.gemm = method.linear(method.read(self.parts), bias)
        if loader.lora:
            self.gemm = loader.lora.wrap(self.parts, self.gemm)
        loader.checkpoint.release()
        self._format = method.kind(self.parts)
        self._fusing = self.gemm if isinstance(self.gemm, FusingLinear) else None

    def kind(self) -> Hashable:
        return self._format, *self.shape

    def _method(self, loader: WeightLoader) -> QuantMethod[Any]:
        return loader.method_for(self.parts) if self._quantize else loader.unquantized


class ColumnParallelLinear(_ParallelLinear):
    """One GEMM for several projections of one input. Each rank computes some outputs of each, or all."""

    def __init__(
        self,
        inputs: int,
        projections: Mapping[str, tuple[int, range]] | Sequence[tuple[str, int, range]],
        *,
        bias: bool,
        quantize: bool = True,
    ) -> None:
        """`projections` gives, by name, the number of outputs and those of this rank.

        As a list, it may name a matrix several times, to reorder its rows. Without `quantize`, the GEMM
        keeps the model's dtype whatever the format of the other weights.
        """
        if isinstance(projections, Mapping):
            projections = [(name, *sizes) for name, sizes in projections.items()]
        parts = [
            MatrixPart(f"{name}.weight", (outputs, inputs), own, range(inputs))
            for name, outputs, own in projections
        ]
        super().__init__(parts, bias, quantize)

    def after_norm(self, norm: RMSNorm, update: Tensor | None, residual: Tensor) -> Tensor:
        if self._fusing:
            return self._fusing.after_add_norm(update, residual, norm.weight, norm.epsilon)
        return self.gemm(norm(update, residual))


class ReplicatedLinear(ColumnParallelLinear):
    """Every rank computes all outputs."""

    def __init__(
        self, inputs: int, outputs: Mapping[str, int], *, bias: bool = False, quantize: bool = True
    ) -> None:
        projections = {name: (count, range(count)) for name, count in outputs.items()}
        super().__init__(inputs, projections, bias=bias, quantize=quantize)


class RowParallelLinear(_ParallelLinear):
    """A block's last projection, which returns the block's `update`. Each rank has the inputs `own`."""

    def __init__(self, shard: Shard, name: str, shape: tuple[int, int], own: range, *, bias: bool) -> None:
        # The ranks' outputs are all-reduced, so only one of them adds the bias.
        super().__init__([MatrixPart(f"{name}.weight", shape, range(shape[0]), own)], bias and not shard.rank)
        self.may_add = True

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self._all_reduce, self._gated_silu = loader.all_reduce, loader.kernels.gated_silu
        may_add = self.may_add and not loader.all_reduce
        self._adding = self.gemm if may_add and isinstance(self.gemm, AddingLinear) else None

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


def returning_update(branch: _Branch) -> _Branch:
    """Keeps a branch from adding its output to the residual, for a family that first norms or scales it."""
    for layer in branch.walk():
        if isinstance(layer, RowParallelLinear):
            layer.may_add = False
    return branch
