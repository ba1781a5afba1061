"""What the router knows of one of a node's tiers: the short keys that it holds, within a bound."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

# About 10 MB. With Llama-3.1-8B's blocks, a tier of up to 256 GiB is known exactly.
MOST_KEYS = 1 << 17
# The low bits tell a block from its state and its window, so samples are chosen by the bits above them.
_FIRST_SAMPLING_BIT = 1 << 8


class TierIndex:
    """A tier that outgrows the bound is known by a sample of its keys, which shortens its predicted hits."""

    __slots__ = ("bytes_per_second", "keys", "mask")

    def __init__(self, bytes_per_second: float) -> None:
        self.bytes_per_second = bytes_per_second  # of its loads: a guess, until the node has measured them
        self.keys: set[int] = set()
        self.mask = 0  # keys that have any of these bits are left out

    def update(self, cached: Iterable[int], evicted: Iterable[int]) -> None:
        self.keys.difference_update(evicted)
        self.keys.update([key for key in cached if not key & self.mask] if self.mask else cached)
        while len(self.keys) > MOST_KEYS:
            self.mask = self.mask << 1 | _FIRST_SAMPLING_BIT
            self.keys = {key for key in self.keys if not key & self.mask}


class KeyUnion:
    """The keys that a node has in its pool or in some of its tiers."""

    __slots__ = ("_mask", "_sets")

    def __init__(self, in_pool: set[int], tiers: Sequence[TierIndex]) -> None:
        self._sets = in_pool, *(tier.keys for tier in tiers)
        self._mask = max(tier.mask for tier in tiers)

    def __contains__(self, key: object) -> bool:
        return any(key in keys for keys in self._sets)

    def lacks(self, keys: list[int], index: int) -> bool:
        """Judges a prompt's block by the first one from there on that is in the sample."""
        while index < len(keys) and keys[index] & self._mask:
            index += 1
        return index == len(keys) or keys[index] not in self
