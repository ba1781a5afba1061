"""The dense SwiGLU MLP: down(silu(gate(x)) * up(x))."""

from __future__ import annotations

from typing import TYPE_CHECKING

from node_runtime.models.base import ForwardContext
from node_runtime.models.config import ModelConfig
from node_runtime.models.layers.base import Layer
from node_runtime.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.shard import Shard

if TYPE_CHECKING:
    from torch import Tensor


class GatedMLP(Layer):
    def __init__(self, config: ModelConfig, shard: Shard, name: str, *, bias: bool = False) -> None:
        hidden, inner, own = config.hidden_size, config.intermediate_size, shard.intermediate
        self.gate_up_proj = ColumnParallelLinear(
            hidden, {f"{name}.gate_proj": (inner, own), f"{name}.up_proj": (inner, own)}, bias=bias
        )
        self.down_proj = RowParallelLinear(shard, f"{name}.down_proj", (hidden, inner), own, bias=bias)

    def __call__(
        self, norm: RMSNorm, update: Tensor | None, residual: Tensor, context: ForwardContext
    ) -> Tensor | None:
        return self.down_proj.after_gated_silu(self.gate_up_proj.after_norm(norm, update, residual), residual)
