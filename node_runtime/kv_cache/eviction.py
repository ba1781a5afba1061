"""The order in which a cache evicts, for the device's pool and for the tiers below it.

It is least-recently-used, with two changes that make it resist a scan. What has been hit lasts several times
as long as what has not. And what returns after an eviction is evicted first again, if it had been idle for
longer than the next victim: in a cycle larger than the cache, keeping it would only push out the next hit.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)

_REUSED_LIFETIMES = 3
# Evicted keys are remembered for this many times the cache's size.
_HISTORY = 2


class EvictionOrder(Generic[Item]):
    """Holds the cached items that nobody is using. Time is counted in items added."""

    def __init__(self) -> None:
        # Each queue gives its items' times of last use, and its first item goes first.
        self._late: OrderedDict[Item, int] = OrderedDict()
        self._new: OrderedDict[Item, int] = OrderedDict()
        self._reused: OrderedDict[Item, int] = OrderedDict()
        self._queue_of: dict[Item, OrderedDict[Item, int]] = {}
        self._next_queue: dict[Item, OrderedDict[Item, int]] = {}  # of items in use, unless they are new
        self._evicted: OrderedDict[int, int] = OrderedDict()  # times of last use, by the hash of a key
        self._now = 0

    def __len__(self) -> int:
        return len(self._queue_of)

    def __contains__(self, item: Item) -> bool:
        return item in self._queue_of

    def __iter__(self) -> Iterator[Item]:
        """From the least recently used."""
        return iter(sorted(self._queue_of, key=lambda item: self._queue_of[item][item]))

    def add(self, items: Iterable[Item], is_chain: bool = True) -> None:
        """Later items go first. In a chain each needs those before it, so it cannot outlast a late one."""
        late, new, next_queue = self._late, self._new, self._next_queue
        placed, is_late = [], False
        for item in items:
            queue = next_queue.pop(item, new)
            is_late = queue is late or (is_late and is_chain)
            placed.append((item, late if is_late else queue))
        self._now += len(placed)
        for item, queue in reversed(placed):
            queue[item] = self._now
        self._queue_of.update(placed)

    def use(self, item: Item) -> None:
        """Takes an item out for a hit. It counts as reused when it is added again."""
        if (queue := self._queue_of.pop(item, None)) is not None:
            del queue[item]
        self._next_queue[item] = self._reused

    def refresh(self, item: Item, is_hit: bool = False) -> None:
        """Makes an item that is here as recent as the last one added."""
        if (queue := self._queue_of.get(item)) is not None:
            del queue[item]
            queue = self._queue_of[item] = self._reused if is_hit else queue
            self._now += is_hit
            queue[item] = self._now

    def discard(self, item: Item) -> None:
        self._next_queue.pop(item, None)
        if (queue := self._queue_of.pop(item, None)) is not None:
            del queue[item]

    def pop(self) -> tuple[Item, int]:
        """The next victim, and the time of its last use."""
        item, used_at = (self._late or self._victims()).popitem(last=False)
        del self._queue_of[item]
        return item, used_at

    def note_evicted(self, key: Hashable, used_at: int, capacity: int) -> None:
        self._evicted[hash(key)] = used_at
        if len(self._evicted) > _HISTORY * capacity:
            self._evicted.popitem(last=False)

    def note_cached(self, item: Item, key: Hashable) -> None:
        """Call it when an item in use gets its key."""
        if (used_at := self._evicted.pop(hash(key), None)) is not None:
            is_late = used_at <= next(iter(self._victims().values()), -1)
            self._next_queue[item] = self._late if is_late else self._reused

    def _victims(self) -> OrderedDict[Item, int]:
        new, reused = self._new, self._reused
        if not (new and reused):
            return new or reused
        new_age, reused_age = self._now - next(iter(new.values())), self._now - next(iter(reused.values()))
        return reused if reused_age > _REUSED_LIFETIMES * new_age else new
