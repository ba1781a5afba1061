"""What two linked clusters say to each other. Either end may make any call."""

import dataclasses
from dataclasses import dataclass

from kvrelay.adapters.llm_datadist.arguments import invalid
from kvrelay.adapters.llm_datadist.descriptions import (
    NO_ID,
    AnyCacheKey,
    BlocksCacheKey,
    CacheKeyByIdAndIndex,
)

# The ways in which a Lookup names a cache.
BY_REQUEST, BY_PREFIX, BY_MODEL, BY_ID, BY_ADDRESS, BY_TICKET = (
    "request",
    "prefix",
    "blocks",
    "cache",
    "addresses",
    "push",
)


@dataclass(frozen=True)
class Introduction:
    """The dialling end's first message, which is answered by Done or Failure."""

    cluster_id: int
    expected_cluster_id: int


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class Failure:
    status: int
    message: str


@dataclass(frozen=True)
class Lookup:
    """Asks to read a cache. The answer is an Offer."""

    by: str
    number: int = 0
    model_id: int = 0
    row: int = 0
    addresses: list[int] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, key: AnyCacheKey) -> "Lookup":
        if isinstance(key, BlocksCacheKey):
            return cls(BY_MODEL, model_id=key.model_id)
        if isinstance(key, CacheKeyByIdAndIndex):
            return cls(BY_ID, key.cache_id, row=key.batch_index)
        if key.prefix_id != NO_ID:
            return cls(BY_PREFIX, key.prefix_id, key.model_id)
        if key.req_id == NO_ID:
            raise invalid("the CacheKey needs a req_id or a prefix_id")
        return cls(BY_REQUEST, key.req_id, key.model_id)

    def __str__(self) -> str:
        if self.by == BY_MODEL:
            return f"the blocks of model {self.model_id}"
        of_model = f" of model {self.model_id}" if self.by in (BY_REQUEST, BY_PREFIX) else ""
        return f"{self.by} {self.number}{of_model}"


@dataclass(frozen=True)
class Offer:
    cache_id: int
    row: int
    is_blocks: bool
    num_tensors: int
    # From the batch dimension on.
    shape: list[int]
    data_type: str
    tokens_are_outermost: bool
    transports: list[str]
    endpoints: list[bytes] = dataclasses.field(repr=False)


@dataclass(frozen=True)
class Confirm:
    """After the last byte: was this still the cache that `lookup` names? It may use up a request's key."""

    lookup: bytes
    cache_id: int
    tensors: list[int]


@dataclass(frozen=True)
class Selection:
    """The part of two caches that a transfer covers. No tensors means all; no blocks means one row."""

    source_tensors: list[int] = dataclasses.field(default_factory=list)
    target_tensors: list[int] = dataclasses.field(default_factory=list)
    source_blocks: list[int] = dataclasses.field(default_factory=list)
    target_blocks: list[int] = dataclasses.field(default_factory=list)
    # Within a row. No bytes means the rest of the source's.
    offset: int = 0
    nbytes: int = 0
    # What the sender takes the size of a target block to be, if it says.
    target_block_bytes: int = 0


@dataclass(frozen=True)
class Push:
    """Asks the owner of `target` to pull into it, so that only the owner ever writes its memory."""

    ticket: int
    target: bytes
    selection: bytes
    only_check: bool


@dataclass(frozen=True)
class Forget:
    """A cache is going, so its reader must unmap it."""

    cache_id: int


@dataclass(frozen=True)
class Ping:
    pass


@dataclass(frozen=True)
class Goodbye:
    pass
