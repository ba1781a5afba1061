"""Starts the ranks that a replica's first rank answers for, and connects it to them.

Those are its own workers. Rank 0 also answers for the first rank of every other replica, so that any rank's
death reaches it, and its own reaches every rank.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import tempfile
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from typing import Any

from kvrelay_proto.v1 import node_pb2
from node_runtime.distributed.channels import Channel, RankSockets, Rendezvous
from node_runtime.distributed.hosts import OtherHosts
from node_runtime.distributed.replicas import Replicas
from node_runtime.distributed.workers import (
    CAUSE_SECONDS,
    RanksDisconnected,
    StartRank,
    Workers,
    send_heartbeats,
    settings_of_rank,
)
from node_runtime.settings import EngineSettings, HostSettings


@dataclass(frozen=True, slots=True)
class NodeRanks:
    """The rest of a node, as a replica's first rank sees it."""

    settings: EngineSettings
    rendezvous: Rendezvous
    workers: Workers
    replicas: Replicas
    _other_replicas: Workers  # empty, except on rank 0

    def describe(self) -> node_pb2.ParallelLayout:
        layout = self.settings.layout
        return node_pb2.ParallelLayout(
            tensor=layout.tensor,
            pipeline=layout.pipeline,
            data=layout.data,
            expert_parallel=layout.expert_parallel,
            hosts=layout.hosts,
            replica=layout.place(self.settings.rank).replica,
            node_key=self.rendezvous.node_key,
        )

    def on_loaded(self) -> None:
        for ranks in (self.workers, self._other_replicas):
            ranks.expect_prompt_heartbeats()

    async def supervise(self, work: Awaitable[None]) -> None:
        """Awaits `work`. If a rank is lost first, cancels the work and raises NodeFault with the cause."""
        task = asyncio.ensure_future(work)
        failures = [self.workers.failure, self._other_replicas.failure]
        try:
            either: list[asyncio.Future[Any]] = [task, *failures]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if task.done() and isinstance(task.exception(), RanksDisconnected):
                await asyncio.wait(failures, timeout=CAUSE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            for failure in failures:
                if failure.done():
                    raise failure.result()
            task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)


@contextlib.asynccontextmanager
async def start_node_ranks(
    engine: EngineSettings, host: HostSettings, start: StartRank, other_hosts: OtherHosts | None = None
) -> AsyncIterator[NodeRanks]:
    """For rank 0. When the context exits, all other ranks of this host have ended."""
    layout = engine.layout
    async with contextlib.AsyncExitStack() as stack:
        if other_hosts:
            rendezvous, elsewhere = other_hosts.rendezvous, other_hosts.workers
        else:
            meeting_file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            rendezvous, elsewhere = Rendezvous(secrets.randbits(64), meeting_file.fileno()), {}

        def started(ranks: range) -> contextlib.AbstractAsyncContextManager[Workers]:
            return Workers.connect(
                [
                    elsewhere.get(rank) or start(*settings_of_rank(engine, host, rank), rendezvous)
                    for rank in ranks
                ]
            )

        workers = await stack.enter_async_context(started(range(1, layout.replica_ranks)))
        others = await stack.enter_async_context(
            started(range(layout.replica_ranks, layout.ranks, layout.replica_ranks))
        )
        replicas = Replicas(0, layout.data, others.notify_all)
        others.on_notice = replicas.take
        if other_hosts:
            other_hosts.pass_drains_to(replicas.drain)
        yield NodeRanks(engine, rendezvous, workers, replicas, others)


@contextlib.asynccontextmanager
async def start_replica_ranks(
    engine: EngineSettings, host: HostSettings, start: StartRank, sockets: RankSockets, rendezvous: Rendezvous
) -> AsyncIterator[NodeRanks]:
    """For the first rank of any other replica. `sockets` lead to rank 0."""
    layout, channel = engine.layout, await Channel.over(sockets.calls)
    replicas = Replicas(layout.place(engine.rank).replica, layout.data, channel.notify)

    async def listen() -> None:
        async for _, *notice in channel.messages():
            replicas.take(*notice)

    async with contextlib.AsyncExitStack() as stack:
        stack.callback(sockets.plans.close)
        stack.callback(channel.close)
        for work in (send_heartbeats(channel), listen()):
            stack.callback(asyncio.create_task(work).cancel)
        ranks = range(engine.rank + 1, engine.rank + layout.replica_ranks)
        own = [start(*settings_of_rank(engine, host, rank), rendezvous) for rank in ranks]
        workers, no_others = [await stack.enter_async_context(Workers.connect(each)) for each in (own, [])]
        yield NodeRanks(engine, rendezvous, workers, replicas, no_others)
