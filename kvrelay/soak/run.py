"""Runs the soak, and tallies what became of each request."""

from __future__ import annotations

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from kvrelay.launch.embedded import EmbeddedCluster
from kvrelay.launch.placement import plan_nodes
from kvrelay.requirements import require
from kvrelay.settings import ClusterSettings
from kvrelay.soak import workload
from kvrelay.soak.fleet import FAULTS, Fleet
from kvrelay.soak.workload import Received
from kvrelay_proto.model_files import resolve_model
from kvrelay_proto.rpc import open_channel
from kvrelay_proto.v1 import admin_pb2_grpc, inference_pb2_grpc

_AT_ONCE = 24
_CANCELLED_SHARE = 5  # one in this many
_REPEATS = 10  # of each distinct request, so that caches are hit too
_HUNG_SECONDS = 300.0
_SETTLE_SECONDS = 30.0
_FLAT_MEBIBYTES = 64


@dataclass(slots=True)
class Tally:
    finished: int = 0
    cancelled: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    # Of the finished requests.
    recovered: int = 0
    moved: int = 0
    near_ties: int = 0
    # These must all be 0.
    wrong: int = 0
    lost: int = 0
    hung: int = 0
    blocks_leaked: int = 0
    # Resident memory at the end, over that after the undisturbed run.
    memory_growth_mib: dict[str, int] = field(default_factory=dict)
    seconds: int = 0
    complaints: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        flat = all(growth <= _FLAT_MEBIBYTES for growth in self.memory_growth_mib.values())
        return flat and not (self.wrong or self.lost or self.hung or self.blocks_leaked)


class Soak:
    def __init__(self, requests: int, faults: int, seed: int, progress: Callable[[str, int], object]) -> None:
        """`progress` is given the stage, and the number of requests that have ended."""
        self._requests, self._faults = requests, faults
        self._draw = random.Random(seed)
        self._progress = progress
        self._kinds = workload.distinct_requests(max(8, requests // _REPEATS), self._draw)
        self._expected = [Received() for _ in self._kinds]
        self._doubtful: list[tuple[int, Received]] = []
        self._tally = Tally()
        self._started = self._ended = 0

    async def run(self, settings: ClusterSettings) -> Tally:
        began = time.monotonic()
        self._progress("starting", 0)
        require(settings)
        folder = resolve_model(settings.model, revision=settings.revision, load_format=settings.load_format)
        with EmbeddedCluster(settings, nodes=False) as coordinator:
            async with open_channel(coordinator.grpc_address) as channel:
                self._inference = inference_pb2_grpc.InferenceStub(channel)
                plans = plan_nodes(settings, coordinator.grpc_address)
                self._fleet = Fleet(folder, plans, admin_pb2_grpc.AdminStub(channel))
                try:
                    await self._fleet.start()
                    await self._run_undisturbed()
                    before = await self._resident(coordinator.pid)
                    await asyncio.gather(self._cause_faults(), *(self._send() for _ in range(_AT_ONCE)))
                    await self._judge_the_doubtful()
                    await self._count_leaks()
                    after = await self._resident(coordinator.pid)
                finally:
                    self._fleet.stop()
        self._tally.memory_growth_mib = {name: (after[name] - before[name]) >> 20 for name in before}
        self._tally.seconds = round(time.monotonic() - began)
        return self._tally

    async def _run_undisturbed(self) -> None:
        self._progress("running each request undisturbed", 0)
        waiting = zip(self._kinds, self._expected, strict=True)

        async def work() -> None:
            for request, expected in waiting:
                await workload.stream(self._inference, request, expected)
                if expected.error:
                    raise expected.error

        await asyncio.gather(*(work() for _ in range(_AT_ONCE // 2)))

    async def _cause_faults(self) -> None:
        """Faults are spread evenly over the requests, and each comes just after a batch of them is let go."""
        suffering: list[asyncio.Task[None]] = []
        for number in range(self._faults):
            due = self._requests * number // self._faults
            fault, victim = FAULTS[number % len(FAULTS)], None
            # Streams move only if another node has room, so every other drain waits for the queue to clear.
            moves_streams = fault == "drain" and self._tally.faults[fault] % 2 == 0
            while not victim:
                await asyncio.sleep(0.05)
                for task in suffering:
                    if task.done():
                        task.result()
                if self._started >= due:
                    victim = self._fleet.take_victim(self._draw, spare="prompt" if moves_streams else None)
            self._tally.faults[fault] += 1  # lets the next requests go
            await asyncio.sleep(self._draw.uniform(0.05, 0.5))
            while moves_streams and self._started - self._ended > _AT_ONCE // 4:
                await asyncio.sleep(0.01)
            suffering.append(asyncio.create_task(self._fleet.suffer(victim, fault, self._draw)))
        await asyncio.gather(*suffering)

    def _may_start(self) -> bool:
        caused = self._tally.faults.total()
        return caused >= self._faults or self._started < self._requests * caused // self._faults

    async def _send(self) -> None:
        while self._started < self._requests:
            if not self._may_start():
                await asyncio.sleep(0.02)
                continue
            self._started += 1
            await self._one(self._draw.randrange(len(self._kinds)), self._started % _CANCELLED_SHARE == 0)
            self._ended += 1
            self._progress(f"{self._tally.faults.total()} faults", self._ended)

    async def _one(self, kind: int, cancels: bool) -> None:
        """Half of those cancelled hang up after some tokens, and the others after some time."""
        tally, received, draw = self._tally, Received(), self._draw
        tokens = draw.randrange(1, 4) if cancels and draw.random() < 0.5 else None
        patience = draw.uniform(0, 0.5) if cancels and tokens is None else _HUNG_SECONDS
        task = asyncio.create_task(workload.stream(self._inference, self._kinds[kind], received, tokens))
        if not (await asyncio.wait([task], timeout=patience))[0]:
            task.cancel()
            received.cancelled = True
            tally.hung += patience == _HUNG_SECONDS
        if received.error:
            tally.lost += 1
            tally.complaints.append(f"request kind {kind} failed: {received.error}")
            return
        tally.cancelled += received.cancelled
        tally.finished += not received.cancelled
        tally.recovered += received.route.attempts > 1
        tally.moved += received.route.moves > 0
        if not workload.agrees(received, self._expected[kind]):
            self._doubtful.append((kind, received))

    async def _judge_the_doubtful(self) -> None:
        for kind, received in self._doubtful:
            expected = self._expected[kind]
            if await workload.parted_at_a_near_tie(self._inference, self._kinds[kind], received, expected):
                self._tally.near_ties += 1
            else:
                self._tally.wrong += 1
                ours, theirs = (
                    [each.text for each in side.choices.values()] for side in (received, expected)
                )
                self._tally.complaints.append(f"request kind {kind} gave {ours}, not {theirs}")

    async def _count_leaks(self) -> None:
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            self._tally.blocks_leaked = sum(
                node.blocks.in_use for node in (await self._fleet.nodes()).values()
            )
            if not self._tally.blocks_leaked or time.monotonic() > deadline:
                return
            await asyncio.sleep(0.1)

    async def _resident(self, coordinator_pid: int) -> dict[str, int]:
        nodes = await self._fleet.nodes()
        pids = {"coordinator": coordinator_pid, **{name: node.pid for name, node in nodes.items()}}
        return {name: psutil.Process(pid).memory_info().rss for name, pid in pids.items()}
