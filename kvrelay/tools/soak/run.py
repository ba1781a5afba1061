"""Runs the soak: rounds of one fault of each kind under load, and a search for leaks after each round."""

from __future__ import annotations

import asyncio
import contextlib
import os
import random
import tempfile
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import psutil

from coordinator.limits import MAX_CHOICES
from kvrelay.launch.placement import plan_nodes
from kvrelay.launch.requirements import require
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.driver import background_tasks, gather_or_cancel
from kvrelay.tools.loadgen.http_client import open_session
from kvrelay.tools.soak import workload
from kvrelay.tools.soak.client import Case, CheckingClient
from kvrelay.tools.soak.counters import HUNG_SECONDS, Halt, SoakCounters
from kvrelay.tools.soak.fleet import NODE_FAULTS, Fleet
from kvrelay.tools.soak.load_faults import LOAD_FAULTS, LoadFaults
from kvrelay.tools.soak.tiny_model import write_tiny_model
from kvrelay_common.model_overrides import model_folder
from kvrelay_common.rpc import relay_errors
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import (
    inference_pb2,
    requests_pb2,
    requests_pb2_grpc,
)

_CONCURRENCY = 24
_CANCELLED_SHARE = 5  # one in this many
_REPEATS = 10  # of each distinct request, so that caches are hit too
_SETTLE_SECONDS = 30.0
_PROBE_ROUNDS = 20
_DISK_GIB = 0.1
_DAMAGED_FILES = 4  # at each fault


class Soak:
    def __init__(
        self, requests: int, faults: int, seed: int, tiny: bool, progress: Callable[[str, int], object]
    ) -> None:
        """`progress` is given the stage, and the number of requests that have ended."""
        self._requests, self._faults, self._seed, self._tiny = requests, faults, seed, tiny
        self._rng = random.Random(seed)
        self._progress = progress
        # Only the tiny model has a token that is known to overflow.
        self._round = [fault for fault in NODE_FAULTS + LOAD_FAULTS if tiny or fault != "overflow"]
        distinct = workload.distinct_requests(max(8, requests // _REPEATS), self._rng)
        self._cases = [Case(f"request {number}", request) for number, request in enumerate(distinct)]
        self._counters = SoakCounters()
        self._own_disk: Path | None = None  # a folder that the user gave is never damaged
        self._faults_begun = self._started = self._ended = 0

    async def run(self, settings: ClusterSettings) -> SoakCounters:
        began = time.monotonic()
        self._progress("starting", 0)
        if settings.backend != "native":
            settings = settings.replace(host_cache_gib=None)
        require(settings)
        async with contextlib.AsyncExitStack() as stack:
            if self._tiny:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvrelay-soak-")))
                write_tiny_model(folder, settings.dtype)
                settings = settings.model_copy(update={"model": str(folder)})
            if (
                settings.backend == "native"
                and settings.enable_prefix_caching
                and not settings.disk_cache_dir
            ):
                self._own_disk = Path(
                    stack.enter_context(tempfile.TemporaryDirectory(prefix="kvrelay-soak-"))
                )
                gib = settings.disk_cache_gib or _DISK_GIB
                settings = settings.replace(disk_cache_dir=str(self._own_disk), disk_cache_gib=gib)
            await self._set_up(settings, stack)
            with contextlib.suppress(Halt):
                await _run_until(self._fleet.broken, self._soak())
        self._counters.seconds = round(time.monotonic() - began)
        return self._counters

    async def _set_up(self, settings: ClusterSettings, stack: contextlib.AsyncExitStack) -> None:
        folder = model_folder(settings)
        harness = Harness(settings, lambda stage, requests=None: None)
        self._admin, coordinator, _ = await stack.enter_async_context(harness.cluster(nodes=False))
        self._admin.admin_timeout = HUNG_SECONDS
        self._coordinator_pid = coordinator.pid
        http = await stack.enter_async_context(open_session(coordinator.access))
        plans = plan_nodes(settings, coordinator.grpc_address)
        self._holders = requests_pb2_grpc.RequestsStub(self._admin.channel)
        self._client = CheckingClient(self._admin, self._counters)
        self._fleet = Fleet(folder, plans, self._admin, self._counters, self._seed, settings.log_level)
        stack.callback(self._fleet.stop)
        self._full_batch = min(plan.engine.max_num_seqs or MAX_CHOICES for plan in plans)
        self._full_batch = min(self._full_batch, MAX_CHOICES)
        self._is_always_split = settings.split == "always"
        self._load_faults = LoadFaults(
            self._client,
            self._admin,
            http,
            coordinator.url,
            self._fleet,
            self._counters,
            self._cases,
            self._full_batch,
            self._rng,
        )

    async def _soak(self) -> None:
        await self._fleet.start()
        self._progress("running each request undisturbed", 0)
        await self._client.record_expected(self._cases + self._load_faults.cases)
        self._resident_before = before = await self._resident()
        try:
            await gather_or_cancel([self._cause_faults(), *(self._send() for _ in range(_CONCURRENCY))])
            after = await self._resident()
        except RelayError as error:
            raise self._counters.halt("lost", f"an operator's call: {error.reason.name}: {error}") from None
        self._counters.memory_growth_mib = {name: (after[name] - before[name]) >> 20 for name in before}

    # Faults

    async def _cause_faults(self) -> None:
        """The faults of a round overlap. Its leaks are counted before the next round kills their nodes."""
        while faults := self._round[: self._faults - self._faults_begun]:
            turns = [asyncio.Event() for _ in range(len(faults) + 1)]
            turns[0].set()
            await gather_or_cancel(map(self._cause, faults, turns, turns[1:]))
            while self._ended < self._released:
                await asyncio.sleep(0.05)
            await self._client.judge_mismatches()
            await self._count_leaks()
            if "disconnect" in faults and self._faults_begun <= len(self._round):
                before, now = self._resident_before, (await self._resident())["coordinator"]
                self._counters.full_queue_mib, before["coordinator"] = (
                    (now - before["coordinator"]) >> 20,
                    now,
                )

    async def _cause(self, fault: str, turn: asyncio.Event, next_turn: asyncio.Event) -> None:
        """Faults are spread evenly over the requests. Each comes just after a batch of them is released."""
        await turn.wait()
        while self._started < self._released:
            await asyncio.sleep(0.02)
        # Streams move only if another node has room, so every other drain waits for the queue to clear.
        moves_streams = fault == "drain" and self._counters.faults[fault] % 2 == 0
        victim = None
        while fault in NODE_FAULTS and not (
            victim := self._fleet.take_victim(self._rng, spare="prompt" if moves_streams else None)
        ):
            await asyncio.sleep(0.05)
        self._faults_begun += 1
        await asyncio.sleep(self._rng.uniform(0.05, 0.3))
        while moves_streams and self._started - self._ended > _CONCURRENCY // 4:
            await asyncio.sleep(0.01)
        next_turn.set()
        self._damage_disk()
        if victim:
            await self._fleet.inject(victim, fault, self._rng)
        elif not await self._load_faults.cause(fault):
            self._counters.fail("faults_missed", f"{fault} did not take effect")
            return
        self._counters.faults[fault] += 1

    def _damage_disk(self) -> None:
        """Overwrites a byte in some of the disk tier's files. Its journal may be among them."""
        files = sorted(each for each in self._own_disk.rglob("*") if each.is_file()) if self._own_disk else []
        for file in self._rng.sample(files, min(_DAMAGED_FILES, len(files))):
            with contextlib.suppress(FileNotFoundError), file.open("r+b") as stream:
                stream.seek(stream.seek(0, os.SEEK_END) // 2)
                stream.write(b"?")
                self._counters.effects["files_damaged"] += 1

    # Ordinary requests

    @property
    def _released(self) -> int:
        return self._requests * self._faults_begun // self._faults

    async def _send(self) -> None:
        while self._started < self._requests:
            if self._started >= self._released:
                await asyncio.sleep(0.05)
                continue
            self._started += 1
            await self._one(self._rng.choice(self._cases), self._started % _CANCELLED_SHARE == 0)
            self._ended += 1
            self._progress(f"{self._faults_begun} faults", self._ended)

    async def _one(self, case: Case, cancels: bool) -> None:
        """Half of those cancelled hang up after some tokens, and the others after some time."""
        counters, rng = self._counters, self._rng
        tokens = rng.randrange(1, 4) if cancels and rng.random() < 0.5 else None
        seconds = rng.uniform(0, 0.5) if cancels and tokens is None else None
        received = await self._client.send(case.request, tokens, seconds)
        if self._client.check(case, received):
            counters.cancelled += received.cancelled
            counters.finished += not received.cancelled
            counters.recovered += received.route.attempts > 1
            counters.moved += received.route.moves > 0
            for tier in ("host", "disk", "peer"):
                counters.effects[f"{tier}_hits"] += getattr(received.route, f"{tier}_cached_tokens") > 0

    # Leaks

    async def _count_leaks(self) -> None:
        """With every client gone, nothing may be left. A leak halts the soak, or it would count again."""
        deadline, counters = time.monotonic() + _SETTLE_SECONDS, self._counters
        while (left := await self._leftovers()) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        for failure, where, count in left:
            counters.fail(failure, f"{count} on {where}", count)
        if left:
            raise Halt
        await self._probe_slots()

    async def _leftovers(self) -> list[tuple[str, str, int]]:
        status = await self._admin.status()
        with relay_errors():
            usage = await self._holders.ListHolders(requests_pb2.ListHoldersRequest(), timeout=HUNG_SECONDS)
        known = {node.node_id: len(node.holders) for node in usage.nodes}
        counts = [("orphans", "the coordinator", status.requests)]
        counts.append(("orphans", "the machine, as processes of dead nodes", self._fleet.stray_processes()))
        counts += [("hung", f"{node.node_id} ({node.error})", 1) for node in usage.nodes if node.error]
        for node in status.nodes:
            counts.append(("blocks_leaked", node.id, node.blocks.in_use))
            counts.append(("orphans", node.id, max(known.get(node.id, 0), node.running + node.waiting)))
        return [each for each in counts if each[2]]

    async def _probe_slots(self) -> None:
        """No status shows free slots, so each node is made to take a request that needs all of them."""
        nodes = await self._admin.nodes()
        unproven = {node.id for node in nodes if node.role == "decode" or self._is_always_split}
        sampling = {"n": self._full_batch, "max_tokens": 2, "ignore_eos": True}
        for _ in range(_PROBE_ROUNDS):
            # Each has a salt of its own, so that no prefix cache attracts them all to one node.
            probes = [
                inference_pb2.GenerateRequest(
                    prompt="the", sampling=sampling, cache_salt=str(self._rng.random())
                )
                for _ in unproven
            ]
            sent = (self._client.send(probe, seconds=_SETTLE_SECONDS) for probe in probes)
            for received in await asyncio.gather(*sent):
                if received.error:
                    raise received.error
                if received.cancelled:
                    raise self._counters.halt(
                        "slots_leaked", f"an idle node did not take n={self._full_batch}"
                    )
                unproven -= {received.route.prompt_node, received.route.decode_node}
            if not unproven:
                return
        raise self._counters.halt("slots_leaked", f"no request for a whole batch went to {sorted(unproven)}")

    async def _resident(self) -> dict[str, int]:
        nodes = await self._admin.nodes()
        pids = {"coordinator": self._coordinator_pid, **{node.id: node.pid for node in nodes}}
        return {name: psutil.Process(pid).memory_info().rss for name, pid in pids.items()}


async def _run_until(stop: asyncio.Event, work: Coroutine[Any, Any, None]) -> None:
    """Cancels `work` if `stop` is set first."""
    both: list[Coroutine[Any, Any, object]] = [work, stop.wait()]
    async with background_tasks(both) as tasks:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if tasks[0].done():
            tasks[0].result()
