"""Puts a node together: loads the model, exports the pool, serves gRPC and joins its coordinators."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from kvrelay_proto import PROTOCOL_VERSION, RELEASE
from kvrelay_proto.access import require_token_off_loopback
from kvrelay_proto.credentials import PeerAccess
from kvrelay_proto.epochs import new_epoch
from kvrelay_proto.model_files import config_fingerprint, tokenizer_fingerprint
from kvrelay_proto.rpc import RpcServer
from kvrelay_proto.v1 import common_pb2, node_pb2, profiling_pb2
from node_runtime.common_calls import CommonCalls
from node_runtime.engine import Engine, Runner
from node_runtime.handoff.lender import Lender
from node_runtime.handoff.links import Links, LocalPool
from node_runtime.joining import join_target, stay_joined
from node_runtime.node import Node, RoleKit
from node_runtime.profiling.service import NodeProfiler
from node_runtime.settings import HEARTBEAT_SECONDS, HostSettings
from node_runtime.transports import Exporter, Region

# However short the lease, a peer gets this long to answer before it is taken for silent.
_MIN_SILENCE_SECONDS = 2.0


class PooledRunner(Runner, Protocol):
    """A runner, with what other nodes need to read its pool."""

    region: Region
    array_blocks: int
    device_name: str


@dataclass(frozen=True, slots=True)
class HostedNode:
    node: Node
    runner: PooledRunner
    _upkeep: asyncio.Task[None]
    _joins: list[asyncio.Task[None]]

    async def run(self) -> None:
        """Returns when the node has drained. Raises a refusal by a coordinator, or a failed step."""
        failure = self.node.engine.steps.failure
        watched: set[asyncio.Future[Any]] = {failure, self._upkeep, *self._joins}
        while not self._upkeep.done():
            done, watched = await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
            for each in done:
                if error := each.result():
                    raise error


@contextlib.asynccontextmanager
async def host_node(
    folder: Path,
    load_runner: Callable[[], PooledRunner],
    settings: HostSettings,
    kits: Sequence[RoleKit],
) -> AsyncIterator[HostedNode]:
    """Serves every kit's calls, and schedules by the policy of the one that `settings` names."""
    role = common_pb2.Role.Value(f"ROLE_{settings.role.upper()}")
    require_token_off_loopback(settings.host, settings.cluster_token)
    peers = PeerAccess(settings.cluster_token, settings.tls_dir)
    coordinators = [join_target(each, settings, peers) for each in settings.join]
    async with contextlib.AsyncExitStack() as stack:
        # Before the slow part, in case the port is taken.
        server = RpcServer(
            settings.host,
            settings.port or settings.ports,
            "--port" if settings.port else "--port-range",
            pings=True,
            lock_of=(lambda service: peers.lock) if peers.lock else None,
            tls=peers.server_tls,
        )
        device_thread = ThreadPoolExecutor(1, thread_name_prefix="kvrelay-device")
        stack.callback(device_thread.shutdown, wait=False, cancel_futures=True)
        runner = await asyncio.get_running_loop().run_in_executor(device_thread, load_runner)
        exporter = Exporter(runner.region, settings.host, settings.kv_transport, peers.tls, settings.ports)
        stack.callback(exporter.close)

        kit = next(each for each in kits if each.role == role)
        engine = Engine(runner, device_thread, kit.policy, new_epoch())
        stack.callback(engine.steps.close)
        info = node_pb2.NodeInfo(
            id=settings.node_id,
            cluster_id=settings.cluster_id,
            epoch=engine.epoch,
            role=kit.role,
            host=settings.advertise_host or _reachable_name(settings.host),
            port=server.port,
            pid=os.getpid(),
            protocol_version=PROTOCOL_VERSION,
            version=RELEASE,
            backend="native",
            layout=runner.layout,
            tokenizer_fingerprint=tokenizer_fingerprint(folder),
            config_fingerprint=config_fingerprint(folder),
            device=runner.device_name,
            max_model_len=runner.max_model_len,
            max_num_seqs=runner.max_num_seqs,
        )
        links = Links(
            LocalPool(runner.layout, runner.array_blocks, runner.region),
            settings.kv_transport,
            max(settings.lease_seconds, _MIN_SILENCE_SECONDS),
            engine.steps.marks,
            peers,
        )
        node = Node(info, engine, links, settings.lease_seconds, {each.role: each.policy for each in kits})
        node.set_role(kit.role)
        exported = node_pb2.ExportedPool(
            layout=runner.layout,
            array_blocks=runner.array_blocks,
            endpoints=exporter.endpoints,
        )
        services = node_pb2.DESCRIPTOR.services_by_name
        server.add(services["Node"], CommonCalls(node), *(each.calls(node) for each in kits))
        server.add(services["KvExport"], Lender(engine, exported))
        profiler = NodeProfiler(info, engine.steps.marks, device_thread, settings.profiler_dir)
        stack.push_async_callback(profiler.close)
        server.add(profiling_pb2.DESCRIPTOR.services_by_name["NodeProfiling"], profiler)
        await server.start()
        stack.push_async_callback(server.stop)

        naming = asyncio.Lock()
        joins = [
            asyncio.create_task(stay_joined(node, address, naming, credentials))
            for address, credentials in coordinators
        ]
        upkeep = asyncio.create_task(_keep_up(engine, settings))
        for duty in (upkeep, *joins):
            stack.callback(duty.cancel)
        yield HostedNode(node, runner, upkeep, joins)


async def _keep_up(engine: Engine, settings: HostSettings) -> None:
    """Returns when a drain is over. Time is counted in ticks, so time spent frozen does not count."""
    drained_for = 0.0
    while drained_for < settings.drain_seconds or not engine.draining:
        engine.steps.check_progress(HEARTBEAT_SECONDS, settings.stall_seconds)
        engine.tick()
        if engine.draining:
            # A coordinator lets go by itself, once it has the last token. A manual client never does.
            if not any(owner.requests or not owner.quota for owner in engine.owners):
                return
            drained_for += HEARTBEAT_SECONDS
        await asyncio.sleep(HEARTBEAT_SECONDS)


def _reachable_name(host: str) -> str:
    return socket.gethostname() if host in ("0.0.0.0", "::") else host
