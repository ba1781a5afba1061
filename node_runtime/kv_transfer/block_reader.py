"""Copies one rank's share of every cache out of a peer's blocks, over a transport.

The two nodes may differ in parallel layout and in page order.
"""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from kvrelay_common.tls import MutualTls
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.layout import (
    ASCEND_ORDER,
    KV_TENSOR,
    LATENT_TENSOR,
    array_spans,
    block_bytes,
    groups_of,
    plane_edges,
)
from kvrelay_proto.v1.node_pb2 import ExportedPool, KvLayout, TensorLayout
from node_runtime.engine.backend import unreachable_error
from node_runtime.kv_transfer import transports
from node_runtime.kv_transfer.copy_plan import (
    GroupCopy,
    Share,
    Source,
    choose_sources,
    interleaves_heads,
    whole,
)
from node_runtime.profiling.marks import Marks

# Blocks are converted in batches of about this size, so a link holds twice as much host memory.
_BATCH_BYTES = 32 << 20
# A copy this short may run on the event loop, over the one transport that never waits for the peer or
# for a page fault.
_INLINE_SECONDS = 0.003
_INLINE_TRANSPORT = "cuda-ipc"
# The tensors whose bytes depend on the page order.
_REORDERED = (KV_TENSOR, LATENT_TENSOR)

GroupBlocks = Sequence[Sequence[int]]  # for each group, some of its blocks; for a state, all or none


@dataclass(frozen=True, slots=True)
class LocalPool:
    """A rank's KV pool, and the settings with which it reads other pools."""

    layout: KvLayout
    array_blocks: int
    region: transports.Region
    transport: str
    silence_seconds: float
    tls: MutualTls | None
    marks: Marks


class BlockReader:
    """One rank's part of a link. It copies pages straight into place, so both pools must have one order."""

    def __init__(self, local: LocalPool, sources: Sequence[Source], address: str) -> None:
        """Blocks while it connects to each source."""
        self._local = local
        self._sources = sources
        self._is_state = [bool(group.state_blocks) for group in groups_of(local.layout)]
        self.readers: list[transports.Reader] = []
        host = address.rpartition(":")[0].strip("[]")
        try:
            target = self._prepare(sources)
            for source in sources:
                endpoints = dict(source.pool.endpoints)
                self.readers.append(
                    transports.connect(
                        endpoints,
                        source.pool.host or host,
                        target,
                        local.transport,
                        local.silence_seconds,
                        local.tls,
                    )
                )
        except Exception as error:
            self._close_readers()
            if isinstance(error, transports.TransportError):
                raise unreachable_error(address, str(error)) from None
            raise
        self.transports = [reader.name for reader in self.readers]
        # For each group, the bytes that reading one block moves, or the whole of a state.
        self.group_bytes = [sum(copy.nbytes for copy in each) for each in zip(*self._copies, strict=True)]
        self._name = transport_name(self.transports)
        # Each link has its own thread, so that neither the steps nor other links wait for a slow peer.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kvrelay-link")
        self._latest: asyncio.Future[None] | None = None
        self._best_byte_seconds = math.inf

    def bytes_in(self, own_blocks: GroupBlocks, group_bytes: Sequence[int] = ()) -> int:
        """What this rank moves to fill these blocks, or what all ranks do, given their `group_bytes`."""
        groups = zip(own_blocks, group_bytes or self.group_bytes, self._is_state, strict=True)
        return sum(size * (bool(blocks) if is_state else len(blocks)) for blocks, size, is_state in groups)

    def copy(
        self, peer_blocks: GroupBlocks, own_blocks: GroupBlocks, is_idle: bool = False
    ) -> asyncio.Future[None]:
        """An idle node does a short copy on the event loop, because waking two threads takes as long."""
        loop = asyncio.get_running_loop()
        seconds = self.bytes_in(own_blocks) * self._best_byte_seconds
        is_short = self._name == _INLINE_TRANSPORT and seconds <= _INLINE_SECONDS
        if not (is_idle and is_short and (self._latest is None or self._latest.done())):
            self._latest = loop.run_in_executor(self._thread, self._copy, peer_blocks, own_blocks)
            return self._latest
        copied: asyncio.Future[None] = loop.create_future()
        try:
            self._copy(peer_blocks, own_blocks)
            copied.set_result(None)
        except Exception as error:
            copied.set_exception(error)
        return copied

    async def close(self) -> None:
        self._thread.shutdown(wait=False)
        await asyncio.to_thread(self._close_readers)

    def _close_readers(self) -> None:
        for reader in self.readers:
            reader.close()

    def _copy(self, peer_blocks: GroupBlocks, own_blocks: GroupBlocks) -> None:
        began, size = time.perf_counter(), self.bytes_in(own_blocks)
        try:
            with self._local.marks.span("pull", transport=self._name, bytes=size):
                self._read(peer_blocks, own_blocks)
        except transports.TransportError as error:
            raise RelayError(Reason.LINK_FAILED, f"the {self._name} transfer failed: {error}") from None
        self._best_byte_seconds = min(self._best_byte_seconds, (time.perf_counter() - began) / max(1, size))

    def _prepare(self, sources: Sequence[Source]) -> transports.Region:
        """Works out the pieces to copy, and returns the memory that the transports write to."""
        own = self._local.layout
        self._copies = [self._plan(each.pool.layout, own, each.shares) for each in sources]
        return self._local.region

    def _plan(self, theirs: KvLayout, ours: KvLayout, shares: list[list[Share]]) -> list[GroupCopy]:
        return [GroupCopy(theirs, ours, *each) for each in zip(shares, self._is_state, strict=True)]

    def _read(self, peer_blocks: GroupBlocks, own_blocks: GroupBlocks) -> None:
        """All groups go in one read, which is one kernel launch or one round trip."""
        local = self._local
        for reader, source, copies in zip(self.readers, self._sources, self._copies, strict=True):
            spans = [
                copy.spans(theirs, source.pool.array_blocks, ours, local.array_blocks)
                for copy, theirs, ours in zip(copies, peer_blocks, own_blocks, strict=True)
                if ours and copy.nbytes
            ]
            if spans:  # a stage may have nothing in these groups
                reader.read_spans(transports.Spans.joined(spans), local.region)


class ConvertingBlockReader(BlockReader):
    """Reads into host memory and reorders the pages there, so neither device needs a kernel for it.

    A batch of blocks makes a small pool in the source's layout, and then one in this rank's.
    """

    def _prepare(self, sources: Sequence[Source]) -> transports.Region:
        local, layouts = self._local, [each.pool.layout for each in sources]
        own, groups = local.layout, groups_of(local.layout)
        self._copies, self._plain = [], []
        for layout, source in zip(layouts, sources, strict=True):
            fetched = [[_fetched(layout, each) for each in group] for group in source.shares]
            self._copies.append(self._plan(layout, layout, fetched))
            plain = [[each for each in group if each.ours.name not in _REORDERED] for group in source.shares]
            self._plain.append(self._plan(layout, own, plain))
        self._stores = self._plan(own, own, [list(map(whole, group.tensors)) for group in groups])
        self._batch = max(1, _BATCH_BYTES // max(map(block_bytes, (own, *layouts))))
        self._received = transports.Region([torch.empty(max(map(self._room, layouts)), dtype=torch.uint8)])
        device = local.region.device
        try:
            local.region.synchronize()  # this gives the thread an NPU's context
            memory = torch.empty(self._room(own), dtype=torch.uint8, pin_memory=device.type != "cpu")
        except RuntimeError as error:
            raise transports.TransportError(f"cannot pin host memory: {error}") from None
        self._converted = transports.Region([memory])
        self._arrived = [_HostPool(self._received, layout) for layout in layouts]
        self._reordered = _HostPool(self._converted, own)
        self._copier = transports.LocalCopier(device)
        return self._received

    def _room(self, layout: KvLayout) -> int:
        return max([self._batch, *(group.state_blocks for group in layout.groups)]) * block_bytes(layout)

    def _read(self, peer_blocks: GroupBlocks, own_blocks: GroupBlocks) -> None:
        for group, (theirs, ours) in enumerate(zip(peer_blocks, own_blocks, strict=True)):
            if not self._is_state[group]:
                for first in range(0, len(ours), self._batch):
                    batch = slice(first, first + self._batch)
                    self._convert(group, theirs[batch], ours[batch])
            elif ours:
                self._convert(group, theirs, ours)

    def _convert(self, group: int, theirs: Sequence[int], ours: Sequence[int]) -> None:
        local, received, converted = self._local, range(len(theirs)), range(len(ours))
        if not self._stores[group].nbytes:
            return
        for number, (reader, source) in enumerate(zip(self.readers, self._sources, strict=True)):
            fetch, plain = self._copies[number][group], self._plain[number][group]
            if not fetch.nbytes:
                continue
            reader.read_spans(
                fetch.spans(theirs, source.pool.array_blocks, received, len(theirs)), self._received
            )
            self._copy_here(
                plain.spans(received, len(theirs), converted, len(ours)), self._received, self._converted
            )
            for share in source.shares[group]:
                if share.ours.name in _REORDERED:
                    arrived = self._arrived[number].arrays(share.theirs, len(ours), share.rows)
                    places = self._reordered.arrays(share.ours, len(ours), share.rows)
                    for place, array in zip(places, arrived, strict=True):
                        place[...] = array
        stored = self._stores[group].spans(converted, len(ours), ours, local.array_blocks)
        self._copy_here(stored, self._converted, local.region)

    def _copy_here(
        self, spans: transports.Spans, source: transports.Region, target: transports.Region
    ) -> None:
        try:
            self._copier.copy(spans, source, target)
        except RuntimeError as error:
            raise transports.TransportError(f"a copy to the device failed: {error}") from error


def _fetched(layout: KvLayout, share: Share) -> Share:
    """Ascend's order interleaves the heads by token, so reading all of them is cheaper than some."""
    theirs = share.theirs
    return whole(theirs) if interleaves_heads(layout, theirs) else Share(theirs, theirs, share.rows)


class _HostPool:
    """A batch of blocks in host memory, which lie as in a pool of that many."""

    def __init__(self, region: transports.Region, layout: KvLayout) -> None:
        self._bytes, self._layout, self._edges = region.bytes.numpy(), layout, plane_edges(layout)

    def arrays(self, tensor: TensorLayout, blocks: int, rows: Sequence[int]) -> list[np.ndarray]:
        """Views of a tensor's two arrays, with the same axes in either order: [block, row, token, byte]."""
        tokens, count, spans = self._layout.block_size, len(tensor.rows), array_spans(self._layout, tensor)
        if self._layout.page_order == ASCEND_ORDER:
            views = [
                self._of(span, blocks).reshape(blocks, tokens, count, -1).swapaxes(1, 2) for span in spans
            ]
        elif tensor.name == KV_TENSOR:
            views = [self._of(span, blocks).reshape(blocks, count, tokens, -1) for span in spans]
        else:
            vectors = self._of(range(spans[0].start, spans[1].stop), blocks).reshape(blocks, 1, tokens, -1)
            views = np.split(vectors, [len(spans[0]) // tokens], axis=3)
        first = rows[0] - tensor.rows[0]
        return [view[:, first : first + len(rows)] for view in views]

    def _of(self, span: range, blocks: int) -> np.ndarray:
        plane = bisect.bisect_right(self._edges, span.start)
        start, end = self._edges[plane - 1 : plane + 1]
        pieces = self._bytes[start * blocks : end * blocks].reshape(blocks, -1)
        return pieces[:, span.start - start : span.stop - start]


def _needs_converting(own: KvLayout, source: Source) -> bool:
    theirs = source.pool.layout
    return any(
        (share.ours.name in _REORDERED and own.page_order != theirs.page_order)
        or (interleaves_heads(own, share.ours) and share.ours.rows != share.theirs.rows)
        for group in source.shares
        for share in group
    )


def _open(local: LocalPool, peer: ExportedPool, address: str) -> BlockReader:
    sources = choose_sources(local.layout, peer)
    converts = any(_needs_converting(local.layout, source) for source in sources)
    return (ConvertingBlockReader if converts else BlockReader)(local, sources, address)


async def open_block_reader(local: LocalPool, peer: ExportedPool, address: str) -> BlockReader:
    connecting = asyncio.ensure_future(asyncio.to_thread(_open, local, peer, address))
    try:
        return await asyncio.shield(connecting)
    except asyncio.CancelledError:
        # The thread cannot be stopped, and what it maps would keep the peer's memory allocated.
        with contextlib.suppress(RelayError):
            await (await connecting).close()
        raise


def transport_name(transports_used: Sequence[str]) -> str:
    """Such as "cuda-ipc+tcp", if some pairs of cards have no peer access."""
    return "+".join(sorted(set(transports_used)))
