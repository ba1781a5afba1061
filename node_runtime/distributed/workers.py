"""Rank 0's hold on the other ranks: it sends them plans and calls, and fails if one of them does."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvrelay_proto.errors import NodeFault, Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.distributed.channels import Channel, RankSockets, pack_plan
from node_runtime.scheduler.output import SchedulerOutput
from node_runtime.settings import HEARTBEAT_SECONDS

# Pulses come from a rank's event loop, so a long step does not hold them up. Loading libraries may.
_SILENCE_SECONDS = 5.0
_LOADING_SILENCE_SECONDS = 120.0
# A broken collective is only the sign of a rank's end. Its cause gets this long to become known.
CAUSE_SECONDS = 2.0


class RanksDisconnected(NodeFault):
    """A collective failed, or a plan could not be sent."""


@dataclass(eq=False, slots=True)
class Worker:
    """Another rank, as whoever started it describes it."""

    rank: int
    pid: int
    device: str
    sockets: RankSockets
    why_ended: asyncio.Future[str]
    kill: Callable[[], object]
    silent_seconds: float = 0.0
    answers: dict[int, asyncio.Future[Any]] = field(default_factory=dict)  # by call


class Workers:
    def __init__(self, workers: Sequence[Worker], channels: Sequence[Channel], rendezvous_file: int) -> None:
        self.rendezvous_file = rendezvous_file
        self._followers = workers
        self._channels = channels
        self._calls = itertools.count()
        self._silence_limit = _LOADING_SILENCE_SECONDS
        self._loss: asyncio.Future[NodeFault] = asyncio.get_running_loop().create_future()

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(cls, workers: Sequence[Worker], rendezvous_file: int) -> AsyncIterator[Workers]:
        """They have all ended when this does."""
        channels = [await Channel.over(each.sockets.calls) for each in workers]
        led = cls(workers, channels, rendezvous_file)
        tasks = [asyncio.create_task(each) for each in (led._watch(), *map(led._listen, workers, channels))]
        try:
            yield led
        finally:
            for task in tasks:
                task.cancel()
            led._lose("the node is stopping")
            for channel in channels:
                channel.close()
            await asyncio.wait([each.why_ended for each in workers], timeout=_SILENCE_SECONDS)
            for follower in workers:
                follower.sockets.plans.close()

    @property
    def ranks(self) -> list[node_pb2.Rank]:
        return [node_pb2.Rank(pid=each.pid, device=each.device) for each in self._followers]

    async def supervise(self, work: Awaitable[None]) -> None:
        """Does `work`, unless a rank is lost. Then it cancels the work, and raises which rank and why."""
        task = asyncio.ensure_future(work)
        either: set[asyncio.Future[Any]] = {task, self._loss}
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if task.done() and isinstance(task.exception(), RanksDisconnected):
                await asyncio.wait([self._loss], timeout=CAUSE_SECONDS)
            if self._loss.done():
                raise self._loss.result()
            task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def send_plan(self, plan: SchedulerOutput) -> None:
        """For the device thread."""
        packed = pack_plan(plan)
        for follower in self._followers:
            try:
                follower.sockets.plans.sendall(packed)
            except OSError as error:
                raise RanksDisconnected(f"rank {follower.rank} takes no more plans: {error}") from None

    async def pools(self) -> list[node_pb2.ExportedPool]:
        """Returns when all have loaded."""
        pools = [node_pb2.ExportedPool.FromString(each) for each in await gather_all(self.call_all("pool"))]
        self._silence_limit = _SILENCE_SECONDS
        for follower in self._followers:
            follower.silent_seconds = 0.0
        return pools

    def call_all(self, method: str, *arguments: object) -> list[asyncio.Future[Any]]:
        """Calls a method of each rank's `RankCalls`. The answers come in order of rank."""
        call, answers = next(self._calls), []
        for follower, channel in zip(self._followers, self._channels, strict=True):
            answers.append(answer := asyncio.get_running_loop().create_future())
            if self._loss.done():
                answer.set_exception(RelayError(Reason.LINK_FAILED, str(self._loss.result())))
            else:
                follower.answers[call] = answer
                channel.send(call, method, *arguments)
        return answers

    async def _listen(self, follower: Worker, channel: Channel) -> None:
        async for message in channel.messages():
            follower.silent_seconds = 0.0
            if message and (answer := follower.answers.pop(message[0], None)) and not answer.done():
                _, result, refusal = message
                if refusal:
                    answer.set_exception(RelayError(Reason[refusal], f"rank {follower.rank}: {result}"))
                else:
                    answer.set_result(result)
        self._lose(f"rank {follower.rank} failed: {await asyncio.shield(follower.why_ended)}")

    async def _watch(self) -> None:
        """Time is counted in ticks, so that nobody is blamed if the whole node was frozen."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for follower in self._followers:
                follower.silent_seconds += HEARTBEAT_SECONDS
                if follower.silent_seconds >= self._silence_limit:
                    self._lose(f"rank {follower.rank} was silent for {self._silence_limit:g} s")

    def _lose(self, cause: str) -> None:
        """Killing the rest also frees this rank from a collective that would wait for them."""
        if self._loss.done():
            return
        self._loss.set_result(NodeFault(cause))
        for follower in self._followers:
            follower.kill()
            while follower.answers:
                if not (answer := follower.answers.popitem()[1]).done():
                    answer.set_exception(RelayError(Reason.LINK_FAILED, cause))


async def gather_all(work: Sequence[Awaitable[Any]]) -> list[Any]:
    """Like `asyncio.gather`, but a failure is raised only when all of the work has ended."""
    results = await asyncio.gather(*work, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
