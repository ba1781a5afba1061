"""One rank's handle on some others. It sends them steps and calls, and fails if one of them does."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvrelay_common.parallel import replica_id
from kvrelay_proto.errors import NodeFault, Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.distributed.channels import Channel, RankSockets, Rendezvous, pack_plan
from node_runtime.scheduler.output import SchedulerOutput
from node_runtime.settings import HEARTBEAT_SECONDS, EngineSettings, HostSettings

# Heartbeats come from a worker's event loop, so a long step does not delay them. Loading libraries may.
_SILENCE_SECONDS = 5.0
_LOADING_SILENCE_SECONDS = 120.0
# A collective fails when any rank dies. The dead rank's own error gets this long to arrive.
CAUSE_SECONDS = 2.0


class RanksDisconnected(NodeFault):
    """A collective failed, or a step could not be sent."""


@dataclass(eq=False, slots=True)
class Worker:
    """Another rank, as described by whoever started it."""

    rank: int
    pid: int
    device: str
    sockets: RankSockets
    why_ended: asyncio.Future[str]
    kill: Callable[[], object]
    host: str = ""  # if it is not rank 0's
    is_sent_plans: bool = True  # False if its host passes on those that another rank is sent
    silent_seconds: float = 0.0
    replies: dict[int, asyncio.Future[Any]] = field(default_factory=dict)  # by call


StartRank = Callable[[EngineSettings, HostSettings, Rendezvous], Worker]


def settings_of_rank(
    engine: EngineSettings, host: HostSettings, rank: int
) -> tuple[EngineSettings, HostSettings]:
    """The first rank of each replica joins the coordinators, under a name and at a port of its own."""
    replica, is_worker = divmod(rank, engine.layout.replica_ranks)
    if not is_worker:
        host = host.replace(
            node_id=host.node_id and replica_id(host.node_id, replica), cluster_id=None, port=0
        )
    return engine.for_rank(rank), host


async def send_heartbeats(channel: Channel) -> None:
    while True:
        channel.send()
        await asyncio.sleep(HEARTBEAT_SECONDS)


class Workers:
    """It is false if it has none."""

    def __init__(self, workers: Sequence[Worker], channels: Sequence[Channel]) -> None:
        self.failure: asyncio.Future[NodeFault] = asyncio.get_running_loop().create_future()
        self.on_notice: Callable[..., None] = lambda *notice: None
        self._workers = workers
        self._channels = channels
        self._calls = itertools.count()
        self._silence_limit = _LOADING_SILENCE_SECONDS

    def __len__(self) -> int:
        return len(self._workers)

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(cls, workers: Sequence[Worker]) -> AsyncIterator[Workers]:
        """When the context exits, all of the workers have ended."""
        channels = [await Channel.over(each.sockets.calls) for each in workers]
        connected = cls(workers, channels)
        tasks = [
            asyncio.create_task(each)
            for each in (connected._check_heartbeats(), *map(connected._listen, workers, channels))
        ]
        try:
            yield connected
        finally:
            for task in tasks:
                task.cancel()
            connected._fail("the node is stopping")
            for channel in channels:
                channel.close()
            if workers:
                await asyncio.wait([each.why_ended for each in workers], timeout=_SILENCE_SECONDS)
            for worker in workers:
                worker.sockets.plans.close()

    @property
    def ranks(self) -> list[node_pb2.Rank]:
        return [node_pb2.Rank(pid=each.pid, device=each.device, host=each.host) for each in self._workers]

    def send_plan(self, plan: SchedulerOutput) -> None:
        """It blocks, so never call it on the event loop."""
        packed = pack_plan(plan)
        for worker in reversed(self._workers):  # the first stage first
            try:
                if worker.is_sent_plans:
                    worker.sockets.plans.sendall(packed)
            except OSError as error:
                raise RanksDisconnected(f"rank {worker.rank} takes no more steps: {error}") from None

    async def pools(self) -> list[node_pb2.ExportedPool]:
        """Returns each worker's KV pool, once all have loaded."""
        return [node_pb2.ExportedPool.FromString(each) for each in await gather_all(self.call_all("pool"))]

    def expect_prompt_heartbeats(self) -> None:
        self._silence_limit = _SILENCE_SECONDS
        for worker in self._workers:
            worker.silent_seconds = 0.0

    def notify_all(self, *notice: object) -> None:
        for channel in self._channels:
            channel.notify(*notice)

    def call_all(self, method: str, *arguments: object) -> list[asyncio.Future[Any]]:
        """Calls a method of each rank's `RankCalls`. The replies come in order of rank."""
        call, replies = next(self._calls), []
        for worker, channel in zip(self._workers, self._channels, strict=True):
            replies.append(reply := asyncio.get_running_loop().create_future())
            if self.failure.done():
                reply.set_exception(RelayError(Reason.LINK_FAILED, str(self.failure.result())))
            else:
                worker.replies[call] = reply
                channel.send(call, method, *arguments)
        return replies

    async def _listen(self, worker: Worker, channel: Channel) -> None:
        async for message in channel.messages():
            worker.silent_seconds = 0.0
            if message and message[0] is None:
                self.on_notice(*message[1:])
            elif message and (reply := worker.replies.pop(message[0], None)) and not reply.done():
                _, result, reason = message
                if reason:
                    reply.set_exception(RelayError(Reason[reason], f"rank {worker.rank}: {result}"))
                else:
                    reply.set_result(result)
        # Another host reports one cause for all of its ranks.
        who = f"the host {worker.host}" if worker.host else f"rank {worker.rank}"
        self._fail(f"{who} failed: {await asyncio.shield(worker.why_ended)}")

    async def _check_heartbeats(self) -> None:
        """Counts time in ticks, so that no worker is blamed if the whole node was frozen."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for worker in self._workers:
                worker.silent_seconds += HEARTBEAT_SECONDS
                if worker.silent_seconds >= self._silence_limit:
                    self._fail(f"rank {worker.rank} was silent for {self._silence_limit:g} s")

    def _fail(self, cause: str) -> None:
        """Kills every worker, which also frees this rank from a collective that waits for them."""
        if self.failure.done():
            return
        self.failure.set_result(NodeFault(cause))
        for worker in self._workers:
            worker.kill()
            while worker.replies:
                if not (reply := worker.replies.popitem()[1]).done():
                    reply.set_exception(RelayError(Reason.LINK_FAILED, cause))


async def gather_all(work: Sequence[Awaitable[Any]]) -> list[Any]:
    """Like `asyncio.gather`, but a failure is raised only when all of the work has ended."""
    results = await asyncio.gather(*work, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
