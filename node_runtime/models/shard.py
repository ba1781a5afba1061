"""The part of each layer, and of each tensor, that one tensor-parallel rank holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from kvrelay_proto.errors import StartupError
from node_runtime.models.config import ModelConfig


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int
    tp_size: int
    query_heads: range
    kv_heads: range  # ranks repeat a head when there are fewer heads than ranks
    intermediate: range
    expert_intermediate: range = range(0)

    def vocabulary(self, size: int) -> range:
        """The tokens whose embeddings and logits this rank has. The ranks' parts need not be equal."""
        return range(self.rank * size // self.tp_size, (self.rank + 1) * size // self.tp_size)

    @classmethod
    def of(cls, config: ModelConfig, rank: int = 0, tp_size: int = 1) -> Shard:
        sizes = [each for each in range(1, config.query_heads + 1) if _divides(config, each)]
        if tp_size not in sizes:
            raise StartupError(f"{tp_size} ranks cannot share this model. Use one of {sizes}.")
        if not 0 <= rank < tp_size:
            raise StartupError(f"rank {rank} is not one of {tp_size} ranks, which count from 0.")

        def part(total: int) -> range:
            first = rank * total // tp_size
            return range(first, first + max(1, total // tp_size))

        heads = part(config.query_heads), part(config.kv_heads)
        expert_intermediate = part(config.moe.intermediate_size) if config.moe else range(0)
        return cls(rank, tp_size, *heads, part(config.intermediate_size), expert_intermediate)


def _divides(config: ModelConfig, tp_size: int) -> bool:
    kv_heads_fit = config.kv_heads % tp_size == 0 or tp_size % config.kv_heads == 0
    mlp_fits = not config.dense_layers or config.intermediate_size % tp_size == 0
    experts_fit = not config.moe or config.moe.intermediate_size % tp_size == 0
    return kv_heads_fit and config.query_heads % tp_size == 0 and mlp_fits and experts_fit


class VectorPart(NamedTuple):
    """What one rank holds of a checkpoint's bias or norm weight."""

    name: str
    size: int
    entries: range

    @classmethod
    def whole(cls, name: str, size: int) -> VectorPart:
        return cls(name, size, range(size))


class MatrixPart(NamedTuple):
    """What one rank holds of a checkpoint's weight of [output, input]."""

    name: str
    shape: tuple[int, int]
    rows: range
    columns: range
    # Set if the tensor stacks all of a layer's experts: this expert, and how many there are.
    stacked: tuple[int, int] | None = None

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)

    @property
    def bias(self) -> VectorPart:
        return VectorPart(self.name.removesuffix("weight") + "bias", self.shape[0], self.rows)


class ExpertParts(NamedTuple):
    gate: MatrixPart
    up: MatrixPart
    down: MatrixPart
