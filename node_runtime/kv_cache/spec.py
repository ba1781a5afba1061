"""What a layer caches. A layer has one spec for each thing that it keeps, and may have none.

Sizes are those of this rank. A spec also says which part of the whole layer that is, so that nodes of
different tensor-parallel sizes can exchange it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay_proto.layout import DTYPE_BYTES


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """A page of keys and values."""

    kv_heads: int
    head_dim: int
    dtype: str  # as stored; a key of DTYPE_BYTES
    first_head: int = field(default=0, kw_only=True)
    total_heads: int = field(default=0, kw_only=True)  # of the whole layer; 0 stands for `kv_heads`

    def __post_init__(self) -> None:
        object.__setattr__(self, "total_heads", self.total_heads or self.kv_heads)

    def page_shape(self, block_size: int) -> tuple[int, ...]:
        return 2, self.kv_heads, block_size, self.head_dim

    def page_bytes(self, block_size: int) -> int:
        """The size of one block in one layer."""
        return math.prod(self.page_shape(block_size)) * DTYPE_BYTES[self.dtype]

    @property
    def whole_token_bytes(self) -> int:
        """One token's size in a layer that is not divided among ranks."""
        return self.page_bytes(1) // self.kv_heads * self.total_heads


@dataclass(frozen=True, slots=True)
class FullAttentionSpec(AttentionSpec):
    """The layer keeps a key and a value for every token of a sequence."""


@dataclass(frozen=True, slots=True)
class SlidingWindowSpec(AttentionSpec):
    """A token attends to the last `window` tokens, itself included, so the blocks before them are freed."""

    window: int


@dataclass(frozen=True, slots=True)
class VectorSpec:
    """A page of one vector a token. All heads share it, so every rank holds the whole of it."""

    dim: int
    dtype: str

    def page_shape(self, block_size: int) -> tuple[int, ...]:
        return block_size, self.dim

    def page_bytes(self, block_size: int) -> int:
        return block_size * self.whole_token_bytes

    @property
    def whole_token_bytes(self) -> int:
        return self.dim * DTYPE_BYTES[self.dtype]


@dataclass(frozen=True, slots=True)
class LatentSpec(VectorSpec):
    """Latent attention's compressed keys and values, followed by the key's rotated part."""

    top_k: int = field(default=0, kw_only=True)  # unless it is 0, a token reads at most so many of them


@dataclass(frozen=True, slots=True)
class IndexerSpec(VectorSpec):
    """The keys by which sparse attention's indexer chooses tokens."""


@dataclass(frozen=True, slots=True)
class StateSpec:
    """One tensor of a recurrent layer's state. Its size does not depend on the sequence's length."""

    name: str  # tells a layer's tensors apart, such as "conv" and "recurrent"
    shape: tuple[int, ...]  # ranks divide the first axis
    dtype: str
    # The rows of the whole layer's tensor that this rank holds, in its own order. Empty stands for all.
    rows: tuple[range, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", self.rows or (range(self.shape[0]),))
        if sum(map(len, self.rows)) != self.shape[0]:
            raise ValueError(f"state {self.name!r} has {self.shape[0]} rows, but names {self.rows}")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]


PagedSpec = AttentionSpec | VectorSpec
CacheSpec = PagedSpec | StateSpec


class CacheLayer(Protocol):
    """Whatever keeps pages or a state in the pool: attention, an indexer, or a recurrent layer."""

    index: int  # in Model.cache_layers

    def cache_specs(self, compute_dtype: str) -> tuple[CacheSpec, ...]:
        """One kind of page, or each tensor of a state."""
