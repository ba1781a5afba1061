"""Works out which bytes of a peer's blocks go where in this rank's, for every kind of cache.

The work is done once for a link. A copy then only adds block numbers to arrays.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.layout import ASCEND_ORDER, KV_TENSOR, groups_of, plane_edges, tensor_bytes
from kvrelay_proto.v1.node_pb2 import ExportedPool, KvLayout, TensorLayout
from node_runtime.kv_transfer.transports import Spans


class Share(NamedTuple):
    """The rows of one tensor that this rank reads from one of the peer's ranks."""

    theirs: TensorLayout
    ours: TensorLayout
    rows: MutableSequence[int]


@dataclass(frozen=True, slots=True)
class Source:
    pool: ExportedPool
    shares: list[list[Share]]  # by group


def choose_sources(own: KvLayout, peer: ExportedPool) -> list[Source]:
    """Picks the peer rank to read each row from. Readers spread over the ranks that replicate a row."""
    pools, groups = [peer, *peer.other_ranks], groups_of(own)
    sources = [Source(pool, [[] for _ in groups]) for pool in pools]
    held: dict[tuple[int, int, str], list[tuple[int, TensorLayout, set[int]]]] = {}
    for rank, pool in enumerate(pools):
        for number, group in enumerate(groups_of(pool.layout)):
            for tensor in group.tensors:
                held.setdefault((number, tensor.layer, tensor.name), []).append(
                    (rank, tensor, set(tensor.rows))
                )
    for number, group in enumerate(groups):
        for ours in group.tensors:
            of_layer, shares = held.get((number, ours.layer, ours.name), []), dict[int, Share]()
            for row in ours.rows:
                if not (holders := [(rank, theirs) for rank, theirs, rows in of_layer if row in rows]):
                    what = "KV head" if ours.name == KV_TENSOR else f"{ours.name} row"
                    fault = f"none of the source's ranks holds {what} {row} of layer {ours.layer}."
                    raise RelayError(Reason.INCOMPATIBLE, fault)
                rank, theirs = holders[own.rank % len(holders)]
                shares.setdefault(rank, Share(theirs, ours, [])).rows.append(row)
            for rank, share in shares.items():
                sources[rank].shares[number].append(share)
    return [source for source in sources if any(source.shares)]


def interleaves_heads(layout: KvLayout, tensor: TensorLayout) -> bool:
    return layout.page_order == ASCEND_ORDER and tensor.name == KV_TENSOR


def whole(tensor: TensorLayout) -> Share:
    """For a copy between two pools of one layout."""
    return Share(tensor, tensor, tensor.rows)


class _Places:
    """Where the pieces of a copy lie in one pool."""

    def __init__(self, layout: KvLayout, offsets: np.ndarray) -> None:
        edges = np.array(plane_edges(layout), dtype=np.int64)
        self._table_index, in_block = np.divmod(offsets, edges[-1])
        planes = edges.searchsorted(in_block, side="right") - 1
        self._plane_start, self._stride = edges[planes], np.diff(edges)[planes]
        self._in_plane = in_block - self._plane_start

    def of(self, blocks: Sequence[int], array_blocks: int, is_state: bool) -> np.ndarray:
        """For pages, each piece is repeated for every block. A state's blocks hold each piece once."""
        table = np.array(blocks, dtype=np.int64)
        first = self._plane_start * array_blocks + self._in_plane
        if is_state:
            return first + table[self._table_index] * self._stride
        return (first[:, None] + self._stride[:, None] * table).ravel()


class GroupCopy:
    """The pieces that make up one block of a group, or its whole state. Padding is left out."""

    def __init__(self, theirs: KvLayout, ours: KvLayout, shares: Iterable[Share], is_state: bool) -> None:
        runs = _joined(run for share in shares for run in _runs(share))
        pieces = list(_within_planes(runs, plane_edges(theirs), plane_edges(ours)))
        sources, targets, self._lengths = np.array(pieces, dtype=np.int64).reshape(-1, 3).T
        self._sources, self._targets = _Places(theirs, sources), _Places(ours, targets)
        self.is_state = is_state
        self.nbytes = int(self._lengths.sum())

    def spans(
        self, their_blocks: Sequence[int], their_array: int, our_blocks: Sequence[int], our_array: int
    ) -> Spans:
        """Each side's `array` is the number of blocks in a plane of its pool."""
        return Spans(
            self._sources.of(their_blocks, their_array, self.is_state),
            self._targets.of(our_blocks, our_array, self.is_state),
            self._lengths if self.is_state else np.repeat(self._lengths, len(our_blocks)),
        )


_Run = tuple[int, int, int]  # its start in the source's bytes, its start in the target's, and its length


def _runs(share: Share) -> Iterator[_Run]:
    theirs, ours = share.theirs, share.ours
    if list(theirs.rows) == list(ours.rows) == list(share.rows):
        yield theirs.offset, ours.offset, tensor_bytes(ours)
        return
    source, target = ({row: index for index, row in enumerate(each.rows)} for each in (theirs, ours))
    for part in range(ours.parts):
        for row in share.rows:
            yield (
                theirs.offset + (part * len(source) + source[row]) * ours.row_bytes,
                ours.offset + (part * len(target) + target[row]) * ours.row_bytes,
                ours.row_bytes,
            )


def _joined(runs: Iterable[_Run]) -> list[_Run]:
    joined: list[_Run] = []
    for source, target, length in runs:
        if joined and (last := joined[-1])[0] + last[2] == source and last[1] + last[2] == target:
            joined[-1] = last[0], last[1], last[2] + length
        else:
            joined.append((source, target, length))
    return joined


def _within_planes(runs: Iterable[_Run], source_edges: list[int], target_edges: list[int]) -> Iterator[_Run]:
    for source, target, length in runs:
        while length:
            piece = min(length, _left_in_plane(source, source_edges), _left_in_plane(target, target_edges))
            yield source, target, piece
            source, target, length = source + piece, target + piece, length - piece


def _left_in_plane(offset: int, edges: list[int]) -> int:
    in_block = offset % edges[-1]
    return edges[bisect.bisect_right(edges, in_block)] - in_block
