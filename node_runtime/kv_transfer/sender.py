"""The KvExport service: offers a request's blocks as they are finished, and vouches for the read."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.engine.core import Engine
from node_runtime.engine.sessions import Request
from node_runtime.kv_cache.lease import Lease
from node_runtime.kv_transfer.receiver import lease_ended

SendOffer = Callable[[node_pb2.LenderMessage], Awaitable[None]]
SendNow = Callable[[node_pb2.LenderMessage], None]


class KVSender:
    def __init__(self, engine: Engine, pool: node_pb2.ExportedPool) -> None:
        self._engine = engine
        self._pool = pool

    async def open(
        self, request: node_pb2.OpenExportRequest, send: Callable[[node_pb2.ExportedPool], Awaitable[None]]
    ) -> None:
        self._pool.epoch = epoch = self._engine.epoch
        await send(self._pool)
        while self._engine.epoch == epoch:
            await asyncio.sleep(1)

    async def read(
        self,
        messages: AsyncIterator[node_pb2.ReaderMessage],
        send: SendOffer,
        send_now: SendNow | None = None,
    ) -> None:
        """With `send_now`, a chunk is offered as its step lands, before the next one is planned."""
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
        """Follows one lease to its end, and says whether that was a confirmation."""
        request, lease = self._claim(claim)
        reading = _Reading(request, lease, claim.first_block)
        if send_now:
            lease.on_offer = lambda: reading.offer_now(send_now)
        listener = asyncio.create_task(reading.listen(messages))
        try:
            await reading.offer(send)
            self._engine.kv_bytes_sent += reading.confirmed_bytes or 0
            # Freeing the blocks takes as long as the answer's way, so it is done once that has left.
            asyncio.get_running_loop().call_soon(self._close, request, lease)
            confirmed = reading.confirmed_bytes is not None
            await send(node_pb2.LenderMessage(confirmed=confirmed, ended=not confirmed))
            await listener
            return confirmed
        finally:
            listener.cancel()
            self._close(request, lease)

    def _close(self, request: Request, lease: Lease) -> None:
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
        if not request.lease.claim(claim.first_block):
            raise lease_ended(request_id)
        return request, request.lease


class _Reading:
    """One reader's call. The offers alone write to it, and `listen` alone reads."""

    def __init__(self, request: Request, lease: Lease, first_block: int) -> None:
        self.confirmed_bytes: int | None = None
        self._request = request
        self._lease = lease
        self._first_block = self._offered = first_block
        self._told_complete = False
        self._owes_answer = True

    async def offer(self, send: SendOffer) -> None:
        """Returns once the read has been confirmed, or the lease has ended."""
        while not self._lease.ended and self.confirmed_bytes is None:
            self._request.changed.clear()
            if news := self._take_news():
                await send(news)
            await self._request.changed.wait()

    def offer_now(self, send_now: SendNow) -> None:
        if news := self._take_news():
            send_now(news)

    def _take_news(self) -> node_pb2.LenderMessage | None:
        lease = self._lease
        blocks = lease.blocks[self._offered :]
        if not (blocks or lease.complete != self._told_complete or self._owes_answer):
            return None
        self._offered += len(blocks)
        self._told_complete, self._owes_answer = lease.complete, False
        return node_pb2.LenderMessage(blocks=blocks, complete=lease.complete, lease_seconds=lease.seconds)

    async def listen(self, messages: AsyncIterator[node_pb2.ReaderMessage]) -> None:
        try:
            async for message in messages:
                if message.HasField("confirm"):
                    if self._lease.is_whole():
                        self.confirmed_bytes = message.confirm
                    return
                self._lease.renew(self._first_block + message.renew)
                self._owes_answer = True  # so that the reader can tell a slow prefill from a dead node
                self._request.changed.set()
        finally:
            if self.confirmed_bytes is None:
                self._lease.end()
            self._request.changed.set()
