"""The sockets between two ranks, and their messages. The sockets have no address to connect to."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.scheduler.output import BlockWrite, Drafts, SchedulerOutput, SlotLoad

_NO_SAMPLING = SamplingSpec()
READ_BYTES = 1 << 16


class Rendezvous(NamedTuple):
    """Where a node's ranks meet: in an unnamed file, or across hosts at an address of the first."""

    node_key: int  # random, and new each time that the node starts
    descriptor: int | None  # of the file, or for rank 0 of the socket that listens at the address
    host: str = ""
    port: int = 0


@dataclass(frozen=True, slots=True)
class RankSockets:
    """One rank's ends. Steps have a socket of their own, so that they pass through no event loop."""

    plans: socket.socket
    calls: socket.socket

    @classmethod
    def pair(cls) -> tuple[RankSockets, RankSockets]:
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        return cls(*ours), cls(*theirs)

    @classmethod
    def inherited(cls, descriptors: list[int]) -> RankSockets:
        return cls(*(socket.socket(fileno=each) for each in descriptors))

    @property
    def descriptors(self) -> list[int]:
        return [self.plans.fileno(), self.calls.fileno()]

    def close(self) -> None:
        self.plans.close()
        self.calls.close()


class Channel:
    """Carries lists of plain values in both directions, as msgpack."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, end: socket.socket) -> Channel:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, *message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(msgpack.packb(message))

    def notify(self, *message: object) -> None:
        """Sends a message that is neither a call nor a reply, and so has no call's number."""
        self.send(None, *message)

    async def messages(self) -> AsyncIterator[list[Any]]:
        """Yields each message until the other end closes."""
        unpacker = msgpack.Unpacker()
        with contextlib.suppress(ConnectionError):
            while received := await self._reader.read(READ_BYTES):
                unpacker.feed(received)
                for message in unpacker:
                    yield message

    def close(self) -> None:
        self._writer.close()


def pack_plan(plan: SchedulerOutput) -> bytes:
    """Workers do not sample, so the sampling options are left out."""
    loads = [(load.slot, list(load.tokens), load.prompt_length, load.adapter_slot) for load in plan.loads]
    writes = [(slot, index, list(blocks), group) for slot, index, blocks, group in plan.block_writes]
    rows = plan.slots, plan.starts, plan.counts, plan.sample_rows, plan.sample_slots, plan.scored_rows
    drafts = [(row, *each) for row, each in plan.drafts.items()]
    rest = plan.sampled_tokens, plan.is_idle, drafts, list(plan.unverified.items())
    return msgpack.packb((loads, writes, plan.copies, plan.zeroed_blocks, *rows, *rest))


def receive_plans(source: socket.socket) -> Iterator[SchedulerOutput]:
    """Yields each step as it arrives, until the socket is closed."""
    unpacker = msgpack.Unpacker(max_buffer_size=0)
    while received := source.recv(READ_BYTES):
        unpacker.feed(received)
        for loads, writes, copies, *rest, drafts, unverified in unpacker:
            yield SchedulerOutput(
                [
                    SlotLoad(slot, tokens, length, _NO_SAMPLING, 0, lora)
                    for slot, tokens, length, lora in loads
                ],
                [BlockWrite(*write) for write in writes],
                [(source_block, target_block) for source_block, target_block in copies],
                *rest,
                drafts={row: Drafts(*each) for row, *each in drafts},
                unverified=dict(unverified),
            )
