"""The parts of a link that all of a node's ranks hold, as one."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1.node_pb2 import ExportedPool
from node_runtime.distributed.workers import Workers, gather_all
from node_runtime.kv_transfer.rank_link import LinkEnd, RankLink, transport_name

_numbers = itertools.count()


class NodeLink:
    def __init__(self, own: RankLink, workers: Workers | None) -> None:
        self.own = own
        self.transport = transport_name(own.transports)
        self.block_bytes = own.block_bytes  # what the ranks move for one block, together
        self._followers = workers
        self._number = next(_numbers)

    @classmethod
    async def open(cls, end: LinkEnd, workers: Workers | None, peer: ExportedPool, address: str) -> NodeLink:
        link = cls(await RankLink.open(end, peer, address), workers)
        if workers:
            try:
                others = await gather_all(
                    workers.call_all("link", link._number, peer.SerializeToString(), address)
                )
            except BaseException:
                await link.close()
                raise
            link.transport = transport_name(sum((names for names, _ in others), link.own.transports))
            link.block_bytes += sum(size for _, size in others)
        return link

    def copy(
        self, peer_blocks: Sequence[int], own_blocks: Sequence[int], is_idle: bool
    ) -> asyncio.Future[Any]:
        own = self.own.copy(peer_blocks, own_blocks, is_idle and not self._followers)
        if not self._followers:
            return own
        others = self._followers.call_all("copy", self._number, list(peer_blocks), list(own_blocks))
        return asyncio.ensure_future(gather_all([own, *others]))

    async def close(self) -> None:
        others = self._followers.call_all("unlink", self._number) if self._followers else []
        with contextlib.suppress(RelayError):  # a rank that was lost holds nothing
            await gather_all([self.own.close(), *others])
