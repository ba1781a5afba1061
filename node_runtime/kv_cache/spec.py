"""What each layer caches. Layers with equal specs form a group, and a sequence has one block table a group.

All groups take their blocks from one pool, so they share one memory budget and no flag divides it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay_proto.layout import DTYPE_BYTES
from kvrelay_proto.v1.node_pb2 import KvLayout


@dataclass(frozen=True, slots=True)
class FullAttentionSpec:
    """The layer keeps a key and a value for every token of a sequence."""

    kv_heads: int  # on this rank
    head_dim: int
    dtype: str  # as stored; a key of DTYPE_BYTES

    def page_bytes(self, block_size: int) -> int:
        """The size of one block in one layer."""
        return 2 * self.kv_heads * block_size * self.head_dim * DTYPE_BYTES[self.dtype]

    def longest_hit(self, cached: Iterable[int | None]) -> list[int]:
        """The block table of the longest prefix that the layer can resume from.

        `cached` gives the cached block for each of the prompt's blocks in order, or None for a miss.
        """
        table = []
        for block in cached:
            if block is None:
                break
            table.append(block)
        return table


# Full attention is the only kind of cache that the supported models need.
CacheSpec = FullAttentionSpec


class CacheGroup(NamedTuple):
    spec: CacheSpec
    layers: tuple[int, ...]

    def block_bytes(self, block_size: int) -> int:
        return len(self.layers) * self.spec.page_bytes(block_size)


def group_layers(specs: Iterable[CacheSpec]) -> list[CacheGroup]:
    """Takes one spec a layer. The groups are in the order of their first layers."""
    layers: dict[CacheSpec, list[int]] = {}
    for layer, spec in enumerate(specs):
        layers.setdefault(spec, []).append(layer)
    return [CacheGroup(spec, tuple(members)) for spec, members in layers.items()]


def pool_block_bytes(groups: Iterable[CacheGroup], block_size: int) -> int:
    """The size of a block in the pool. Any group may take any block, so the largest group decides."""
    return max(group.block_bytes(block_size) for group in groups)


def layout_groups(layout: KvLayout) -> list[CacheGroup]:
    """The groups that a layout on the wire describes: one, of full attention."""
    spec = FullAttentionSpec(layout.head_count, layout.head_dim, layout.dtype)
    return [CacheGroup(spec, tuple(range(layout.layers)))]
