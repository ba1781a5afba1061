"""A mixture of experts: a router sends each token through a few of a layer's many small SwiGLU MLPs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from node_runtime.models.base import ForwardContext
from node_runtime.models.config import ModelConfig
from node_runtime.models.layers.base import Layer
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.shard import ExpertParts, MatrixPart, Shard

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.checkpoint import Checkpoint
    from node_runtime.models.loader import WeightLoader


class FusedMoE(Layer):
    """Every rank has the whole router, and its own intermediate features of every expert."""

    def __init__(
        self,
        config: ModelConfig,
        shard: Shard,
        names: Sequence[str],
        projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        """`names` are those that checkpoints give the layer. `projections` name an expert's matrices."""
        assert config.moe
        self._moe, self._hidden, self._own = config.moe, config.hidden_size, shard.expert_intermediate
        self._names, self._projections = names, projections

    def weight_bytes(self, loader: WeightLoader) -> int:
        router, experts = self.find_parts(loader.checkpoint)
        parts = [part for expert in experts for part in expert]
        return loader.unquantized.weight_bytes([router]) + loader.method_for(parts).weight_bytes(parts)

    def load(self, loader: WeightLoader) -> None:
        router, experts = self.find_parts(loader.checkpoint)
        method = loader.method_for([part for expert in experts for part in expert])
        router_weight = loader.unquantized.read([router])
        self.experts = method.experts(self._moe, router_weight, experts, loader.expert_use)
        self._format, self._all_reduce = method.name, loader.all_reduce

    def kind(self) -> Hashable:
        return "moe", self._format

    def __call__(
        self, norm: RMSNorm, update: Tensor | None, residual: Tensor, context: ForwardContext
    ) -> Tensor | None:
        output = self.experts(norm(update, residual), context.blocks)
        if self._all_reduce:
            self._all_reduce(output)
        return output

    def find_parts(self, checkpoint: Checkpoint) -> tuple[MatrixPart, list[ExpertParts]]:
        """Where the checkpoint has the router and each expert."""
        count, hidden = self._moe.num_experts, self._hidden
        name = next((each for each in self._names if f"{each}.gate.weight" in checkpoint), self._names[0])
        router = MatrixPart(f"{name}.gate.weight", (count, hidden), range(count), range(hidden))
        # transformers 5 can save all of a layer's experts in two tensors.
        parts = self._stacked if f"{name}.experts.gate_up_proj" in checkpoint else self._separate
        return router, [parts(f"{name}.experts", expert) for expert in range(count)]

    def _separate(self, name: str, expert: int) -> ExpertParts:
        inner, hidden, own = self._moe.intermediate_size, self._hidden, self._own
        gate, up, down = (f"{name}.{expert}.{projection}.weight" for projection in self._projections)
        return ExpertParts(
            MatrixPart(gate, (inner, hidden), own, range(hidden)),
            MatrixPart(up, (inner, hidden), own, range(hidden)),
            MatrixPart(down, (hidden, inner), range(hidden), own),
        )

    def _stacked(self, name: str, expert: int) -> ExpertParts:
        inner, hidden, own = self._moe.intermediate_size, self._hidden, self._own
        place = (expert, self._moe.num_experts)
        gate = MatrixPart(f"{name}.gate_up_proj", (2 * inner, hidden), own, range(hidden), place)
        return ExpertParts(
            gate,
            gate._replace(rows=range(inner + own.start, inner + own.stop)),
            MatrixPart(f"{name}.down_proj", (hidden, inner), range(hidden), own, place),
        )
