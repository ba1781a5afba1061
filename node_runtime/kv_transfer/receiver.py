"""The receiving end of a hand-off: copies blocks as they are offered, then has the read confirmed."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from typing import Any

import grpc

from kvrelay_common.rpc import relay_errors
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.engine.core import Engine
from node_runtime.kv_transfer.link import Link
from node_runtime.scheduler.sequence import Sequence, State

# A long read is cut into pieces, so that renewals show progress and other pulls get their turn.
_PIECE_BYTES = 512 << 20
_RENEWALS_PER_LEASE = 4


class KVReceiver:
    def __init__(
        self, engine: Engine, link: Link, staging: Sequence, claim: node_pb2.Claim, silence_seconds: float
    ) -> None:
        self._engine = engine
        self._link = link
        self._staging = staging
        self._claim = claim
        # By group, the blocks that are still to be filled.
        self._targets = engine.kv_cache.blocks_from(staging.kv.tables, claim.first_block)
        self._paged_groups = sum(not group.state_blocks for group in engine.kv_cache.groups)
        self._copied = 0  # of the source's blocks
        self._copied_bytes = 0
        self._silence_seconds = silence_seconds
        self._writing = asyncio.Lock()
        self._renewer: asyncio.Task[None] | None = None

    async def run(self) -> node_pb2.PullKvReply:
        """After a failure the staging stays reserved, and whatever was copied into it is ignored."""
        call = self._link.take_call()
        try:
            await self._send(call, node_pb2.ReaderMessage(claim=self._claim))
            self._engine.kv_cache.hash_blocks(self._staging)  # hash them while the claim is on its way
            busy_seconds = await self._copy_offers(call)
            kv_bytes, began = self._copied_bytes, time.monotonic()
            await self._send(call, node_pb2.ReaderMessage(confirm=kv_bytes))
            while not (await self._receive(call)).confirmed:
                pass  # these are replies to earlier renewals
        except BaseException:
            call.cancel()
            raise
        finally:
            if self._renewer:
                self._renewer.cancel()
        self._link.give_back(call)
        transfer_ms = (busy_seconds + time.monotonic() - began) * 1000
        await self._engine.wait_for_writes([self._staging])  # a part of its hit may come from the host tier
        self._engine.scheduler.confirm(self._staging)
        self._engine.kv_bytes_received += kv_bytes
        return node_pb2.PullKvReply(
            kv_bytes=kv_bytes, transport=self._link.transport, transfer_ms=transfer_ms
        )

    async def _copy_offers(self, call: Any) -> float:
        busy_seconds, complete = 0.0, False
        while not complete:
            offer = await self._receive(call)
            if not self._renewer:
                self._silence_seconds = max(self._silence_seconds, offer.lease_seconds)
                self._renewer = asyncio.create_task(
                    self._renew(call, offer.lease_seconds / _RENEWALS_PER_LEASE)
                )
            complete, began = offer.complete, time.monotonic()
            for piece in self._pieces(self._offered_blocks(offer)):
                await self._copy(piece)
            busy_seconds += time.monotonic() - began
        return busy_seconds

    def _offered_blocks(self, offer: node_pb2.LenderMessage) -> list[list[int]]:
        """By group. It refuses an offer that would overfill the staging, or leave a part of it unwritten."""
        counts = offer.group_blocks[:]
        if len(counts) != len(self._targets) or sum(counts) != len(offer.blocks):
            raise RelayError(Reason.INCOMPATIBLE, "the source's offer does not match its cache groups.")
        for group, (count, targets) in enumerate(zip(counts, self._targets, strict=True)):
            wanted = len(targets)
            if group >= self._paged_groups:
                wanted = self._link.peer_state_blocks if offer.complete else 0
            if count > wanted or (offer.complete and count < wanted):
                fault = f"the source offered {count} blocks of cache group {group}, which lacks {wanted}."
                raise RelayError(Reason.INCOMPATIBLE, fault)
        bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
        return [offer.blocks[start:end] for start, end in bounds]

    def _pieces(self, offered: list[list[int]]) -> list[list[list[int]]]:
        """Each piece has a slice of every group's pages. A state is not cut, and goes with the last."""
        pages, states = offered[: self._paged_groups], offered[self._paged_groups :]
        size = max(1, _PIECE_BYTES // max(1, sum(self._link.group_bytes[: self._paged_groups])))
        starts = range(0, max([*map(len, pages), any(states)]), size)
        return [
            [blocks[start : start + size] for blocks in pages]
            + [blocks if start == starts[-1] else [] for blocks in states]
            for start in starts
        ]

    async def _copy(self, piece: list[list[int]]) -> None:
        targets = []
        for group, (blocks, left) in enumerate(zip(piece, self._targets, strict=True)):
            # In another parallel layout, a state takes another number of blocks.
            count = len(left) if blocks and group >= self._paged_groups else len(blocks)
            targets.append(left[:count])
            del left[:count]
        copy = self._link.copy(piece, targets, not self._engine.scheduler.in_flight)
        # The blocks stay in use until the copy stops, even if the request is cancelled before that.
        self._engine.scheduler.begin_write(self._staging)
        if copy.done():
            self._end_write(copy)
        else:
            copy.add_done_callback(self._end_write)
        await asyncio.shield(copy)
        self._copied += sum(map(len, piece))
        self._copied_bytes += self._link.bytes_in(targets)

    def _end_write(self, copy: asyncio.Future[None]) -> None:
        copy.exception()  # marks it as retrieved, in case the receiver has been cancelled
        self._engine.scheduler.end_write(self._staging)
        if self._staging.ended:  # its blocks are free now
            self._engine.steps.wake()

    async def _receive(self, call: Any) -> node_pb2.LenderMessage:
        try:
            with relay_errors():
                message = await asyncio.wait_for(call.read(), self._silence_seconds)
        except asyncio.TimeoutError:
            raise RelayError(
                Reason.LEASE_ENDED, f"the source has been silent for {self._silence_seconds:g} s."
            ) from None
        except RelayError as error:
            if error.reason in (Reason.NOT_SERVING, Reason.REQUEST_CANCELLED):
                raise RelayError(Reason.LINK_FAILED, f"the source has gone: {error}") from None
            raise
        if self._staging.state is not State.RESERVED:
            raise asyncio.CancelledError  # before Python 3.12, wait_for can swallow the real one
        if message is grpc.aio.EOF or message.ended:  # type: ignore[attr-defined]
            raise lease_ended_error(self._staging.request.id)
        return message

    async def _send(self, call: Any, message: node_pb2.ReaderMessage) -> None:
        """If the call has ended, the next read reports why."""
        async with self._writing:
            if message.HasField("confirm") and self._renewer:
                self._renewer.cancel()  # the next message on this call belongs to another lease
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
                await call.write(message)

    async def _renew(self, call: Any, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            await self._send(call, node_pb2.ReaderMessage(renew=self._copied))


def lease_ended_error(request_id: int) -> RelayError:
    return RelayError(
        Reason.LEASE_ENDED,
        f"the lease on request {request_id} ended before the read was confirmed. "
        "Run the prompt again, and raise --lease-seconds if this recurs.",
    )
