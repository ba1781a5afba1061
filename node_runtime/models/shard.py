"""The part of each layer, and of each tensor, that one rank holds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from kvrelay_common.parallel import ParallelLayout, own_features
from kvrelay_proto.errors import StartupError
from node_runtime.models.config import ModelConfig


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int  # among its stage's tensor-parallel ranks
    tp_size: int
    query_heads: range
    kv_heads: range  # ranks repeat a head when there are fewer heads than ranks
    layout: ParallelLayout
    global_rank: int  # among all of the node's ranks
    stages: tuple[range, ...]  # each one's layers

    @property
    def stage(self) -> int:
        return self.layout.place(self.global_rank).stage

    @property
    def reads_every_tensor(self) -> bool:
        """Whether it has a part of each, as far as the first tensor-parallel rank is concerned."""
        return self.layout.pipeline == 1 and not self.layout.expert_parallel

    def experts(self, count: int) -> range:
        return self.layout.own_experts(self.global_rank, count)

    def expert_features(self, size: int) -> range:
        return self.layout.own_expert_features(self.global_rank, size)

    def experts_of_replicas(self, count: int) -> list[range]:
        """The experts of the rank that has this one's place, in each replica."""
        step = self.layout.replica_ranks
        return [
            self.layout.own_experts(rank, count)
            for rank in range(self.global_rank % step, self.layout.ranks, step)
        ]

    def features(self, size: int) -> range:
        """This rank's part of a dense MLP's intermediate features."""
        return own_features(size, self.rank, self.tp_size)

    def part(self, total: int) -> range:
        """This rank's equal part of some heads. Ranks repeat one if there are too few."""
        return _part(total, self.rank, self.tp_size)

    def vocabulary(self, size: int) -> range:
        """The tokens whose embeddings and logits this rank has. The ranks' parts need not be equal."""
        return range(self.rank * size // self.tp_size, (self.rank + 1) * size // self.tp_size)

    @classmethod
    def of(cls, config: ModelConfig, rank: int = 0, tp_size: int = 1) -> Shard:
        return cls.in_layout(config, ParallelLayout(tp_size), rank)

    @classmethod
    def in_layout(cls, config: ModelConfig, layout: ParallelLayout, rank: int = 0) -> Shard:
        """Raises StartupError if the model cannot be divided so."""
        tp_size, divided = layout.tensor, config
        if config.moe and layout.expert_parallel:
            divided = replace(config, moe=replace(config.moe, intermediate_size=0))
        sizes = [each for each in range(1, config.query_heads + 1) if divided.divides_among(each)]
        if tp_size not in sizes:
            raise StartupError(f"{tp_size} ranks cannot share this model's layers. Use one of {sizes}.")
        _check_experts(config, layout)
        if not 0 <= rank < layout.ranks:
            raise StartupError(f"rank {rank} is not one of {layout.ranks} ranks, which count from 0.")
        own = layout.place(rank).tensor_rank
        query_heads, kv_heads = (_part(each, own, tp_size) for each in (config.query_heads, config.kv_heads))
        stages = layout.stage_layers(config.layers, config.stage_starts())
        return cls(own, tp_size, query_heads, kv_heads, layout, rank, tuple(stages))


def _check_experts(config: ModelConfig, layout: ParallelLayout) -> None:
    moe, ranks = config.moe, layout.expert_ranks
    if layout.expert_parallel and not moe:
        raise StartupError("the model has no experts. Leave expert parallelism out.")
    if moe and layout.expert_parallel and moe.num_experts < ranks:
        raise StartupError(
            f"{ranks} ranks cannot each hold some of {moe.num_experts} experts. Use fewer, or leave expert "
            "parallelism out."
        )
    if moe and not layout.expert_parallel and moe.intermediate_size % ranks:
        raise StartupError(
            f"{ranks} ranks cannot share each expert's {moe.intermediate_size} features. "
            "Add --enable-expert-parallel."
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
