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

    def part(self, total: int) -> range:
        """This rank's equal part of some heads or features. Ranks repeat one if there are too few."""
        return _part(total, self.rank, self.tp_size)

    def vocabulary(self, size: int) -> range:
        """The tokens whose embeddings and logits this rank has. The ranks' parts need not be equal."""
        return range(self.rank * size // self.tp_size, (self.rank + 1) * size // self.tp_size)

    @classmethod
    def of(cls, config: ModelConfig, rank: int = 0, tp_size: int = 1) -> Shard:
        sizes = [each for each in range(1, config.query_heads + 1) if config.divides_among(each)]
        if tp_size not in sizes:
            raise StartupError(f"{tp_size} ranks cannot share this model. Use one of {sizes}.")
        if not 0 <= rank < tp_size:
            raise StartupError(f"rank {rank} is not one of {tp_size} ranks, which count from 0.")
        return cls(
            rank, tp_size, *(_part(each, rank, tp_size) for each in (config.query_heads, config.kv_heads))
        )


def _part(total: int, rank: int, tp_size: int) -> range:
    first = rank * total // tp_size
    return range(first, first + max(1, total // tp_size))


def features_of(heads: range, head_dim: int) -> range:
    return range(heads.start * head_dim, heads.stop * head_dim)


def as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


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
    transposed: bool = False  # whether it is stored as [input, output]

    @property
    def slices(self) -> tuple[slice, slice]:
        return as_slice(self.rows), as_slice(self.columns)

    @property
    def bias(self) -> VectorPart:
        return VectorPart(self.name.removesuffix("weight") + "bias", self.shape[0], self.rows)


class ExpertParts(NamedTuple):
    gate: MatrixPart | None  # None if the activation has no gate
    up: MatrixPart
    down: MatrixPart

    @property
    def gate_and_up(self) -> list[MatrixPart]:
        return [self.gate, self.up] if self.gate else [self.up]
