"""What the cache keeps for one sequence, and what it asks of one step."""

from __future__ import annotations

import itertools
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

BlockTables = list[list[int]]  # one table a group
# Stands in a table for each block behind a window, so that a position's entry stays where it was.
NO_BLOCK = -1
# Where an entry is cached. The last two also stand in a hit's tables, for blocks that must be loaded.
IN_POOL, ON_HOST, ON_DISK = 0, -2, -3


def live_blocks(table: list[int], first: int = 0) -> list[int]:
    return table[max(first, table.count(NO_BLOCK)) :]


def all_blocks(tables: BlockTables) -> list[int]:
    """In the order of their tokens, so that a release frees the tail of every group first."""
    if len(tables) == 1:
        return live_blocks(tables[0])
    columns = itertools.zip_longest(*tables, fillvalue=NO_BLOCK)
    return [block for column in columns for block in column if block != NO_BLOCK]


@dataclass(slots=True)
class WindowKV:
    """A sequence's progress in the window groups. Their tables have one length, and grow chunk by chunk."""

    # These two have a value for each size of window.
    first: list[int]  # the first entry that holds a block
    reserve: list[int]  # the blocks that are set aside for each group's next chunks
    cached: int  # the entries that the prefix cache has been offered
    written: int = 0  # the entries that the model runner has
    reserved: int = 0  # the reserves of all groups together


@dataclass(slots=True)
class StateKV:
    """A sequence's progress in saving its recurrent state. Positions count the tokens that a state covers."""

    resume_from: list[int] = field(default_factory=list)  # a saved state, held until a step has copied it
    resumed_key: bytes | None = None
    saved_at: int = 0  # the position of the latest state that it saved or resumed from
    save_at: list[int] | None = None  # where its prefill has yet to save; None until that is planned
    prompt_key: bytes | None = None  # of the state from which a turn without this answer would resume
    stream_saves: list[tuple[int, bytes]] = field(default_factory=list)  # by position, with their keys


@dataclass(eq=False, slots=True)
class SequenceKV:
    """One sequence's part of the cache."""

    keys: list[bytes] = field(default_factory=list)  # of its leading full blocks, as far as they are hashed
    tables: BlockTables = field(default_factory=list)  # empty while it holds nothing
    capacity: int = 0  # the tokens that it has room for
    cached: int = 0  # the tokens of the leading blocks that the prefix cache has been offered
    shares_tail: bool = False  # the next block that it writes, or its state, may belong to others too
    changed_from: int | None = None  # the first table entry that the model runner does not have yet
    hit_tokens: int = 0  # as in PrefixHit
    branch_tokens: int = 0
    fork_reserve: int = 0  # blocks that are set aside for the copies that its choices will make
    skips_disk: bool = False  # computing is much quicker than loading from there
    windows: WindowKV | None = None
    state: StateKV | None = None

    @property
    def blocks(self) -> list[int]:
        blocks = all_blocks(self.tables)
        return blocks + self.state.resume_from if self.state else blocks

    @property
    def reserved(self) -> int:
        """Blocks that are set aside for it, besides those that it holds."""
        return self.fork_reserve + self.window_reserve

    @property
    def window_reserve(self) -> int:
        return self.windows.reserved if self.windows else 0


class CachedSequence(Protocol):
    """What the cache needs to know of a sequence."""

    tokens: array[int]
    prompt_length: int
    root_key: bytes
    kv: SequenceKV
    computed: int
    scheduled: int
    unverified: int

    @property
    def is_staging(self) -> bool:
        """Whether a transfer fills its blocks."""

    @property
    def samples(self) -> bool: ...


class PrefixLookup(Protocol):
    """Where a hit is looked for: in the pool alone, or in its tiers too."""

    def has(self, group: int, key: bytes) -> bool: ...

    def leading(self, group: int, keys: list[bytes]) -> list[int]: ...

    def blocks_of(self, group: int, key: bytes) -> list[int]: ...


class PrefixHit(NamedTuple):
    """The longest prefix that every group can resume from. It is valid until the next allocation.

    For staging, it is the longest prefix of which no page has to be transferred.
    """

    tokens: int
    blocks: list[int]  # those that are in the pool
    tables: BlockTables
    # How far the groups that keep every token match. Beyond `tokens`, a window or a state was missing.
    branch_tokens: int = 0
    is_staging: bool = False
    host_blocks: int = 0
    disk_blocks: int = 0

    @property
    def blocks_to_load(self) -> int:
        return self.host_blocks + self.disk_blocks

    def tokens_of(self, blocks: int) -> int:
        """So many blocks' share of its tokens."""
        return blocks and self.tokens * blocks // (len(self.blocks) + self.blocks_to_load)


class PendingSave(NamedTuple):
    """A step copies the sequence's state at `position` to `blocks`."""

    sequence: CachedSequence
    position: int
    blocks: list[int]


@dataclass(slots=True)
class BlockWork:
    """What a step does to blocks before its forward pass."""

    copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target)
    zeroed: list[int] = field(default_factory=list)
    saves: list[PendingSave] = field(default_factory=list)
    held: list[int] = field(default_factory=list)  # released when the step has finished
