"""Lists of byte ranges to copy, kept as arrays so that no Python runs per page."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from node_runtime.kv_transfer.transports.errors import TransportError
from node_runtime.memory.region import Extent


@dataclass(frozen=True, slots=True)
class Spans:
    """Span i is `lengths[i]` bytes, from `sources[i]` to `targets[i]`: int64 offsets or addresses."""

    sources: np.ndarray
    targets: np.ndarray
    lengths: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Spans]) -> Spans:
        if len(parts) == 1:
            return parts[0]
        columns = zip(*((each.sources, each.targets, each.lengths) for each in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, which: slice | np.ndarray) -> Spans:
        return Spans(self.sources[which], self.targets[which], self.lengths[which])

    def coalesced(self, source: Extent, target: Extent) -> Spans:
        """Merges spans that are adjacent on both sides, within one part of each region."""
        follows = np.ones(len(self) - 1, dtype=bool)
        for offsets, extent in ((self.sources, source), (self.targets, target)):
            follows &= offsets[1:] == offsets[:-1] + self.lengths[:-1]
            if extent.parts > 1:
                follows &= offsets[1:] % extent.part_bytes != 0
        firsts = np.flatnonzero(np.concatenate(([True], ~follows)))
        return Spans(self.sources[firsts], self.targets[firsts], np.add.reduceat(self.lengths, firsts))

    def split(self, max_bytes: int) -> Spans:
        """Cuts every span that is longer than `max_bytes`."""
        if self.lengths.max() <= max_bytes:
            return self
        pieces = -(-self.lengths // max_bytes)
        whole = self[np.repeat(np.arange(len(self)), pieces)]
        skipped = (np.arange(len(whole)) - np.repeat(starts_of(pieces), pieces)) * max_bytes
        lengths = np.minimum(whole.lengths - skipped, max_bytes)
        return Spans(whole.sources + skipped, whole.targets + skipped, lengths)

    def shares(self, count: int) -> list[Spans]:
        """At most `count` runs of whole spans, of about equal size."""
        ends = np.cumsum(self.lengths)
        cuts = sorted({0, *ends.searchsorted(ends[-1] * np.arange(1, count + 1) // count, "right").tolist()})
        return [self[first:last] for first, last in itertools.pairwise(cuts)]

    def batches(self, max_spans: int) -> Iterator[Spans]:
        for first in range(0, len(self), max_spans):
            yield self[first : first + max_spans]


def check_pages(extent: Extent, side: str, pages: np.ndarray, page_bytes: int) -> None:
    if extent.parts > 1 and extent.part_bytes % page_bytes:
        raise TransportError(
            f"pages of {page_bytes} bytes do not divide the {side}'s tensors of {extent.part_bytes}"
        )
    count = extent.nbytes // page_bytes
    for page in (pages.min(), pages.max()):
        if not 0 <= page < count:
            raise TransportError(
                f"{side} page {page} is out of range: there are {count} pages of {page_bytes} bytes"
            )


def check_spans(extent: Extent, side: str, offsets: np.ndarray, lengths: np.ndarray) -> None:
    # Written so that no sum can overflow, whatever a peer sent.
    room = extent.part_bytes - offsets % extent.part_bytes
    wrong = (offsets < 0) | (offsets >= extent.nbytes) | (lengths <= 0) | (lengths > room)
    if wrong.any():
        first = wrong.argmax()
        raise TransportError(
            f"{lengths[first]} bytes at offset {offsets[first]} are out of range: "
            f"the {side} is {extent.parts} x {extent.part_bytes} bytes"
        )


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each length starts when they are laid end to end."""
    return np.cumsum(lengths) - lengths


def pack(lengths: np.ndarray, max_bytes: int, max_spans: int) -> Iterator[slice]:
    """Groups consecutive spans, none longer than `max_bytes`, as fully as both limits allow."""
    ends = np.cumsum(lengths)
    first = 0
    while first < len(lengths):
        limit = ends[first] - lengths[first] + max_bytes
        last = min(int(ends.searchsorted(limit, side="right")), first + max_spans)
        yield slice(first, last)
        first = last
