"""The dense MLP: down(activation(gate(x), up(x))), which is SwiGLU in most families."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from node_runtime.models.base import ActivatingLinear, ForwardContext
from node_runtime.models.config import SILU, ModelConfig
from node_runtime.models.layers.decoder_layer import ResidualBranch
from node_runtime.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.shard import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class DenseMLP(ResidualBranch):
    def __init__(
        self,
        config: ModelConfig,
        shard: Shard,
        name: str,
        *,
        bias: bool = False,
        size: int = 0,
        projections: tuple[str, str, str] = PROJECTIONS,
    ) -> None:
        """`size` replaces the intermediate size. If gate and up have one name, they are its halves."""
        hidden, inner = config.hidden_size, size or config.intermediate_size
        own, (gate, up, down) = shard.features(inner), (f"{name}.{each}" for each in projections)
        if not config.activation.gated:
            first = [(up, inner, own)]
        elif gate == up:
            first = [(gate, 2 * inner, own), (up, 2 * inner, range(inner + own.start, inner + own.stop))]
        else:
            first = [(gate, inner, own), (up, inner, own)]
        self.gate_up_proj = ColumnParallelLinear(hidden, first, bias=bias)
        self.down_proj = RowParallelLinear(shard, down, (hidden, inner), own, bias=bias)
        self._activation, self._is_swiglu = config.activation, config.activation == SILU

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self._activate = functools.partial(loader.kernels.activate, self._activation)
        gemm = self.gate_up_proj.gemm
        self._activating = gemm if self._activation.gated and isinstance(gemm, ActivatingLinear) else None

    def __call__(
        self, norm: RMSNorm, update: Tensor | None, residual: Tensor, context: ForwardContext
    ) -> Tensor | None:
        if self._activating and self._activating.activates(residual.shape[0]):
            return self.down_proj(
                self._activating.activated(norm(update, residual), self._activation), residual
            )
        inner = self.gate_up_proj.after_norm(norm, update, residual)
        if self._is_swiglu:
            return self.down_proj.after_gated_silu(inner, residual)
        return self.down_proj(self._activate(inner), residual)

    def own_output(self, states: Tensor) -> Tensor:
        """This rank's term of the output, for states that are already normed."""
        if self._activating and self._activating.activates(states.shape[0]):
            return self.down_proj.gemm(self._activating.activated(states, self._activation))
        return self.down_proj.gemm(self._activate(self.gate_up_proj.gemm(states)))
