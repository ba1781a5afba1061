"""One rank's part of a link: readers of the peer's ranks that hold its heads."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from kvrelay_common.tls import MutualTls
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1.node_pb2 import ExportedPool
from node_runtime.kv_transfer import transports
from node_runtime.kv_transfer.block_reading import LocalPool, block_read
from node_runtime.kv_transfer.head_sources import head_sources
from node_runtime.profiling.marks import Marks

# It never waits for the peer, nor for a page to be swapped in.
_STEADY_TRANSPORT = "cuda-ipc"
_BRIEF_SECONDS = 0.003


@dataclass(frozen=True, slots=True)
class LinkEnd:
    """What all of a rank's links have in common."""

    local: LocalPool
    transport: str
    silence_seconds: float
    tls: MutualTls | None
    marks: Marks


class RankLink:
    def __init__(self, end: LinkEnd, peer: ExportedPool, address: str) -> None:
        """Blocks while it connects."""
        host, sources = address.rpartition(":")[0].strip("[]"), head_sources(end.local.layout, peer)
        self.readers: list[transports.Reader] = []
        try:
            self._blocks = block_read(end.local, sources)
            for source in sources:
                endpoints, target = dict(source.pool.endpoints), self._blocks.target
                self.readers.append(
                    transports.connect(endpoints, host, target, end.transport, end.silence_seconds, end.tls)
                )
        except Exception as error:
            self._close_readers()
            if isinstance(error, transports.TransportError):
                raise unreachable(address, str(error)) from None
            raise
        self.transports = [reader.name for reader in self.readers]
        self.block_bytes = self._blocks.block_bytes
        self._name = transport_name(self.transports)
        self._marks = end.marks
        # A thread of its own, so that neither the steps nor other links wait for a slow peer.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kvrelay-link")
        self._latest: asyncio.Future[None] | None = None
        self._best_block_seconds = math.inf

    @classmethod
    async def open(cls, end: LinkEnd, peer: ExportedPool, address: str) -> RankLink:
        connecting = asyncio.ensure_future(asyncio.to_thread(cls, end, peer, address))
        try:
            return await asyncio.shield(connecting)
        except asyncio.CancelledError:
            # The thread cannot be stopped, and what it maps would keep the peer's memory allocated.
            with contextlib.suppress(RelayError):
                await (await connecting).close()
            raise

    def copy(
        self, peer_blocks: Sequence[int], own_blocks: Sequence[int], is_idle: bool = False
    ) -> asyncio.Future[None]:
        """An idle node makes a brief copy at once, since two threads would take as long to wake."""
        loop = asyncio.get_running_loop()
        is_brief = (
            self._name == _STEADY_TRANSPORT and len(own_blocks) * self._best_block_seconds <= _BRIEF_SECONDS
        )
        if not (is_idle and is_brief and (self._latest is None or self._latest.done())):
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

    def _copy(self, peer_blocks: Sequence[int], own_blocks: Sequence[int]) -> None:
        began = time.perf_counter()
        try:
            with self._marks.span("pull", transport=self._name, bytes=len(own_blocks) * self.block_bytes):
                self._blocks.read(self.readers, peer_blocks, own_blocks)
        except transports.TransportError as error:
            raise RelayError(Reason.LINK_FAILED, f"the {self._name} transfer failed: {error}") from None
        block_seconds = (time.perf_counter() - began) / max(1, len(own_blocks))
        self._best_block_seconds = min(self._best_block_seconds, block_seconds)


def transport_name(transports_used: Sequence[str]) -> str:
    """Such as "cuda-ipc+tcp", if some pairs of cards have no peer access."""
    return "+".join(sorted(set(transports_used)))


def unreachable(address: str, cause: str) -> RelayError:
    return RelayError(
        Reason.LINK_FAILED,
        f"cannot link to {address} ({cause}). Check its --advertise-host and the firewall.",
    )
