"""The sending end of a hand-off, which is the KvExport service: offers blocks, and confirms the read."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.engine.core import Engine
from node_runtime.engine.sessions import Request
from node_runtime.kv_cache.lease import Lease
from node_runtime.kv_transfer.receiver import lease_ended_error

SendOffer = Callable[[node_pb2.LenderMessage], Awaitable[None]]
SendNow = Callable[[node_pb2.LenderMessage], None]


class KVSender:
    def __init__(self, engine: Engine, pool: node_pb2.ExportedPool) -> None:
        self._engine = engine
        self._pool = pool

    async def open(
        self, request: node_pb2.OpenExportRequest, send: Callable[[node_pb2.ExportedPool], Awaitable[None]]
    ) -> None:
        self._pool.epoch, epoch_ended = self._engine.epoch, self._engine.epoch_ended
        await send(self._pool)
        await epoch_ended.wait()

    async def read(
        self,
        messages: AsyncIterator[node_pb2.ReaderMessage],
        send: SendOffer,
        send_now: SendNow | None = None,
    ) -> None:
        """With `send_now`, a chunk is offered as its step finishes, before the next is scheduled."""
        messages = aiter(messages)
        async for message in messages:
            if not await self._serve(message.claim, messages, send, send_now):
                return

    async def _serve(
        self,
        claim: node_pb2.Claim,
        messages: AsyncIterator[node_pb2.ReaderMessage],
        send: SendOffer,
        send_now: SendNow | None,
    ) -> bool:
        """Serves one read of a lease. Returns whether it was confirmed."""
        request, lease = self._claim(claim)
        read = _Read(request, lease, claim.first_block)
        if send_now:
            lease.on_offer = lambda: read.offer_now(send_now)
        listener = asyncio.create_task(read.listen(messages))
        try:
            await read.offer(send)
            self._engine.kv_bytes_sent += read.confirmed_bytes or 0
            # The blocks are freed after the reply has been sent, because freeing them would delay it.
            asyncio.get_running_loop().call_soon(self._close, request, lease, read)
            confirmed = read.confirmed_bytes is not None
            await send(node_pb2.LenderMessage(confirmed=confirmed, ended=not confirmed))
            await listener
            return confirmed
        finally:
            listener.cancel()
            self._close(request, lease, read)

    def _close(self, request: Request, lease: Lease, read: _Read) -> None:
        if read.ends_lease:
            lease.end()
        self._engine.settle(request)
        self._engine.steps.wake()

    def _claim(self, claim: node_pb2.Claim) -> tuple[Request, Lease]:
        request_id = claim.ticket.request_id
        request = self._engine.find(claim.ticket)
        if not request or not request.lease or request.lease.claimed:
            raise RelayError(
                Reason.KV_NOT_FOUND,
                f"the source holds no KV for request {request_id}: it was never lent, "
                "or has been pulled, completed or left to expire. Run the prompt again.",
            )
        if claim.prompt_digest != request.prompt_digest:
            raise RelayError(
                Reason.BAD_REQUEST,
                f"the source computed another prompt for request {request_id}. "
                "Give RunPrompt and ReserveKv the same tokens and cache_salt.",
            )
        if not (request.lease.holds() if _is_manual(request) else request.lease.claim(claim.first_block)):
            raise lease_ended_error(request_id)
        return request, request.lease


def _is_manual(request: Request) -> bool:
    """A manual client's lease lasts until a read is confirmed or the client completes the request.

    Its blocks count against the client's quota, so it needs no deadline, and readers neither claim nor
    renew it. A read that fails therefore leaves it unbroken, and can be tried again.
    """
    return request.session.quota is not None


class _Read:
    """One read of a lease. Only the offers write to its call, and only `listen` reads from it."""

    def __init__(self, request: Request, lease: Lease, first_block: int) -> None:
        self.confirmed_bytes: int | None = None
        self._request = request
        self._lease = lease
        self._first_block = first_block
        self._offered = [0] * len(lease.tables)  # the blocks of each group
        self._told_complete = False
        self._owes_reply = True
        self._is_over = False

    @property
    def ends_lease(self) -> bool:
        return self.confirmed_bytes is not None or not _is_manual(self._request)

    async def offer(self, send: SendOffer) -> None:
        """Returns once the read has been confirmed or has failed, or the lease has ended."""
        while not (self._lease.ended or self._is_over):
            self._request.changed.clear()
            if offer := self._next_offer():
                await send(offer)
            else:
                await self._request.changed.wait()

    def offer_now(self, send_now: SendNow) -> None:
        if not self._is_over and (offer := self._next_offer()):
            send_now(offer)

    def _next_offer(self) -> node_pb2.LenderMessage | None:
        lease = self._lease
        wanted = lease.blocks_to_copy(self._first_block)
        fresh = [blocks[offered:] for blocks, offered in zip(wanted, self._offered, strict=True)]
        if not (any(fresh) or lease.complete != self._told_complete or self._owes_reply):
            return None
        self._offered = list(map(len, wanted))
        self._told_complete, self._owes_reply = lease.complete, False
        return node_pb2.LenderMessage(
            blocks=itertools.chain(*fresh),
            group_blocks=map(len, fresh),
            complete=lease.complete,
            lease_seconds=lease.seconds,
        )

    async def listen(self, messages: AsyncIterator[node_pb2.ReaderMessage]) -> None:
        try:
            async for message in messages:
                if message.HasField("confirm"):
                    if self._lease.is_whole():
                        self.confirmed_bytes = message.confirm
                    return
                if self._lease.claimed:
                    self._lease.renew(message.renew)
                self._owes_reply = True  # so that the reader can tell a slow prefill from a dead node
                self._request.changed.set()
        finally:
            self._is_over = True
            if self.confirmed_bytes is None and self.ends_lease:
                self._lease.end()
            self._request.changed.set()
