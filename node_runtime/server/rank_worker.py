"""A replica's ranks. Each worker loads its shard, runs the first rank's steps, and copies its own KV."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kvrelay_common.credentials import PeerAccess
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1.node_pb2 import ExportedPool
from node_runtime.distributed.channels import Channel, RankSockets, Rendezvous, receive_plans
from node_runtime.distributed.group import RankGroup
from node_runtime.distributed.node_ranks import NodeRanks
from node_runtime.distributed.workers import CAUSE_SECONDS, RanksDisconnected, send_heartbeats
from node_runtime.engine.adapters import RankAdapters
from node_runtime.kv_transfer.block_reader import BlockReader, GroupBlocks, LocalPool, open_block_reader
from node_runtime.kv_transfer.tiers.rank_tiers import RankTiers
from node_runtime.kv_transfer.transports import Exporter
from node_runtime.profiling.marks import Marks
from node_runtime.settings import EngineSettings, HostSettings
from node_runtime.worker.lora import RankLora
from node_runtime.worker.model_runner import ModelRunner


def load_first_rank(
    folder: Path, settings: EngineSettings, progress: Callable[[str], None], ranks: NodeRanks | None
) -> ModelRunner:
    if not ranks:
        return ModelRunner(folder, settings, progress)
    group = RankGroup(settings, ranks.rendezvous)
    runner = ModelRunner(folder, settings, progress, ranks=group)
    if ranks.workers:
        group.broadcast_plan = ranks.workers.send_plan
    return runner


class RankCalls:
    """The calls that a replica's first rank makes on a worker. That rank chooses the links' numbers."""

    def __init__(self, pool: ExportedPool, local: LocalPool, lora: RankLora | None) -> None:
        self._pool = pool
        self._local = local
        self._links: dict[int, asyncio.Task[BlockReader]] = {}
        self._tiers = RankTiers(local)
        self._adapters = RankAdapters(lora) if lora else None

    async def pool(self) -> bytes:
        return self._pool.SerializeToString()

    async def link(self, number: int, peer: bytes, address: str) -> tuple[list[str], list[int]]:
        opening = open_block_reader(self._local, ExportedPool.FromString(peer), address)
        self._links[number] = asyncio.create_task(opening)
        link = await self._links[number]
        return link.transports, link.group_bytes

    async def copy(self, number: int, peer_blocks: GroupBlocks, own_blocks: GroupBlocks) -> None:
        await self._links[number].result().copy(peer_blocks, own_blocks)

    async def tiers(self, method: str, *arguments: object) -> object:
        return await getattr(self._tiers, method)(*arguments)

    async def adapters(self, method: str, *arguments: object) -> None:
        await getattr(self._adapters, method)(*arguments)

    async def unlink(self, number: int) -> None:
        with contextlib.suppress(RelayError):  # it never opened
            await (await self._links.pop(number)).close()


async def run_worker(
    folder: Path,
    engine: EngineSettings,
    host: HostSettings,
    sockets: RankSockets,
    rendezvous: Rendezvous,
    on_loaded: Callable[[], None],
) -> None:
    """Returns when the replica's first rank hangs up."""
    loop, channel = asyncio.get_running_loop(), await Channel.over(sockets.calls)
    device_thread = ThreadPoolExecutor(1, thread_name_prefix="kvrelay-device")

    def load() -> ModelRunner:
        return ModelRunner(folder, engine, ranks=RankGroup(engine, rendezvous))

    def run_plans(runner: ModelRunner) -> None:
        with sockets.plans:
            for plan in receive_plans(sockets.plans):
                runner.launch(plan)

    with contextlib.ExitStack() as stack:
        stack.callback(channel.close)
        stack.callback(device_thread.shutdown, wait=False)
        stack.callback(asyncio.create_task(send_heartbeats(channel)).cancel)
        try:
            runner = await loop.run_in_executor(device_thread, load)
            tls = PeerAccess(host.cluster_token, host.tls_dir).tls
            exporter = Exporter(runner.region, host.host, host.kv_transport, tls, host.ports)
            stack.callback(exporter.close)
            layout, blocks = runner.layout, runner.array_blocks
            local = LocalPool(
                layout, blocks, runner.region, host.kv_transport, host.silence_seconds, tls, Marks()
            )
            own_host = host.advertised_host if host.node_rank else ""
            calls = RankCalls(
                ExportedPool(layout=layout, array_blocks=blocks, endpoints=exporter.endpoints, host=own_host),
                local,
                runner.lora,
            )
            on_loaded()
            tasks: list[asyncio.Future[None]] = [
                loop.run_in_executor(device_thread, run_plans, runner),
                asyncio.create_task(_serve_calls(channel, calls)),
            ]
            for task in tasks:
                stack.callback(task.cancel)
            await next(asyncio.as_completed(tasks))
        except RanksDisconnected:
            await asyncio.sleep(CAUSE_SECONDS)  # so that rank 0 blames the rank that failed first
            raise


async def _serve_calls(channel: Channel, calls: RankCalls) -> None:
    """Calls run concurrently. One that fails unexpectedly ends the rank."""
    running: set[asyncio.Task[None]] = set()
    fault: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def serve(call: int, method: str, *arguments: Any) -> None:
        try:
            channel.send(call, await getattr(calls, method)(*arguments), None)
        except RelayError as error:
            channel.send(call, error.message, error.reason.name)
        except Exception as error:
            if not fault.done():
                fault.set_exception(error)
            channel.close()

    async for message in channel.messages():
        running.add(task := asyncio.create_task(serve(*message)))
        task.add_done_callback(running.discard)
    if fault.done():
        fault.result()
