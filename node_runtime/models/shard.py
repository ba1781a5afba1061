"""The part of each layer that one tensor-parallel rank holds."""

from __future__ import annotations

from dataclasses import dataclass

from kvrelay_proto.errors import StartupError
from node_runtime.models.config import ModelConfig


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int
    width: int
    query_heads: range
    kv_heads: range  # ranks repeat a head when there are fewer heads than ranks
    intermediate: range
    expert_intermediate: range = range(0)

    def vocabulary(self, size: int) -> range:
        """The tokens whose embeddings and scores it has. The ranks' shares need not be equal."""
        return range(self.rank * size // self.width, (self.rank + 1) * size // self.width)

    @classmethod
    def of(cls, config: ModelConfig, rank: int = 0, width: int = 1) -> Shard:
        widths = [each for each in range(1, config.query_heads + 1) if _divides(config, each)]
        if width not in widths:
            raise StartupError(f"{width} ranks cannot share this model. Use one of {widths}.")
        if not 0 <= rank < width:
            raise StartupError(f"rank {rank} is not one of {width} ranks, which count from 0.")

        def share(total: int) -> range:
            first = rank * total // width
            return range(first, first + max(1, total // width))

        heads = share(config.query_heads), share(config.kv_heads)
        expert_intermediate = share(config.moe.intermediate_size) if config.moe else range(0)
        return cls(rank, width, *heads, share(config.intermediate_size), expert_intermediate)


def _divides(config: ModelConfig, width: int) -> bool:
    kv_heads_fit = config.kv_heads % width == 0 or width % config.kv_heads == 0
    mlp_fits = not config.dense_layers or config.intermediate_size % width == 0
    experts_fit = not config.moe or config.moe.intermediate_size % width == 0
    return kv_heads_fit and config.query_heads % width == 0 and mlp_fits and experts_fit
