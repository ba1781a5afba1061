"""A node that spans hosts. Each further host joins rank 0 with a gRPC call that carries its ranks' sockets.

Rank 0 and those ranks therefore see the same socket pairs as on one host, while all that crosses the network
here is guarded like any other call between nodes. The collectives do not pass through it.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from kvrelay_common.auth import require_token_off_loopback
from kvrelay_common.credentials import PeerAccess
from kvrelay_common.rpc import RpcServer, join_address, listen, open_channel, relay_errors
from kvrelay_common.settings.sections import EngineSection, NodeSection
from kvrelay_common.settings.types import flag_of
from kvrelay_proto import RELEASE
from kvrelay_proto.errors import NodeFault, Reason, RelayError, StartupError
from kvrelay_proto.v1 import hosts_pb2, hosts_pb2_grpc
from kvrelay_proto.v1.hosts_pb2 import HostMessage
from node_runtime.distributed.channels import READ_BYTES, RankSockets, Rendezvous
from node_runtime.distributed.workers import StartRank, Worker, settings_of_rank
from node_runtime.settings import EngineSettings, HostSettings

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_RETRIES_TO_WARN = 10
# How long a last message may take to leave.
_PARTING_SECONDS = 2.0
# What every host takes from the first.
_NODE_WIDE = {"role", "node_id", "join", "itl_slo_ms", "drain_seconds", *NodeSection.model_fields}


class _Tunnel:
    """One end of a host's call. It copies bytes between the call and sockets."""

    def __init__(self) -> None:
        self._outgoing: asyncio.Queue[HostMessage] = asyncio.Queue()
        self._writers: dict[tuple[str, int], asyncio.StreamWriter] = {}
        self._tasks: list[asyncio.Task[None]] = []

    def send(self, **fields: Any) -> None:
        self._outgoing.put_nowait(HostMessage(**fields))

    async def write_to(self, write: Callable[[HostMessage], Awaitable[None]]) -> None:
        """Returns once it has written a message that ends the call."""
        while True:
            await write(message := await self._outgoing.get())
            if message.HasField("end"):
                return

    async def carry(self, kind: str, rank: int, end: socket.socket) -> None:
        """`kind` is the field of HostMessage that takes the socket's bytes."""
        reader, self._writers[kind, rank] = await asyncio.open_unix_connection(sock=end)

        async def read() -> None:
            with contextlib.suppress(ConnectionError):
                while received := await reader.read(READ_BYTES):
                    self.send(rank=rank, **{kind: received})

        self._tasks.append(asyncio.create_task(read()))

    def deliver(self, message: HostMessage) -> None:
        """Steps cross the network once, and go to all of the host's ranks."""
        for (kind, rank), writer in self._writers.items():
            is_addressed = kind == "plans" or rank == message.rank
            if is_addressed and message.HasField(kind) and not writer.is_closing():  # type: ignore[arg-type]
                writer.write(getattr(message, kind))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for writer in self._writers.values():
            writer.close()


class OtherHosts:
    """Rank 0's end, which is the Hosts service."""

    def __init__(self, engine: EngineSettings, host: HostSettings, rendezvous: Rendezvous) -> None:
        self.rendezvous = rendezvous
        self.workers: dict[int, Worker] = {}  # by rank
        self._engine, self._host = engine, host
        self._tunnels: dict[int, _Tunnel] = {}  # by host
        self._joined: asyncio.Queue[str] = asyncio.Queue()  # "" for a host that is ready, or why one failed
        self._on_drain: Callable[[], None] | None = None
        self._asked_to_drain = False

    @classmethod
    @contextlib.asynccontextmanager
    async def gather(
        cls, engine: EngineSettings, host: HostSettings, report: Callable[..., None]
    ) -> AsyncIterator[OtherHosts]:
        """Waits for every host. It first reports `master_port=`, at which they join."""
        require_token_off_loopback(host.master_addr, host.cluster_token)
        peers, cause = PeerAccess(host.cluster_token, host.tls_dir), ""
        server = RpcServer(
            host.master_addr,
            host.master_port or host.ports,
            "--master-addr, --master-port",
            pings=True,
            auth_of=(lambda service: peers.auth) if peers.auth else None,
            tls=peers.server_tls,
        )
        with listen(host.master_addr, 0, "--master-addr") as store:
            address, port = store.getsockname()[:2]
            hosts = cls(engine, host, Rendezvous(secrets.randbits(64), store.fileno(), address, port))
            server.add(hosts_pb2.DESCRIPTOR.services_by_name["Hosts"], hosts)
            await server.start()
            try:
                report(master_port=server.port, progress="waiting for its other hosts")
                for _ in range(1, engine.nnodes):
                    if failure := await hosts._joined.get():
                        raise NodeFault(failure)
                yield hosts
            except Exception as error:
                cause = str(error) or type(error).__name__
                raise
            finally:
                for tunnel in hosts._tunnels.values():
                    tunnel.send(end=cause)
                await server.stop(_PARTING_SECONDS)

    def pass_drains_to(self, drain: Callable[[], None]) -> None:
        self._on_drain = drain
        if self._asked_to_drain:
            drain()

    async def join(
        self, messages: AsyncIterator[HostMessage], send: Callable[[HostMessage], Awaitable[None]]
    ) -> None:
        messages = aiter(messages)
        hello = (await anext(messages)).hello
        try:
            self._check(hello)
        except RelayError as error:
            log.warning("refused the host %r: %s", hello.host[:100], error)
            raise
        tunnel = self._tunnels[hello.node_rank] = _Tunnel()
        welcome = hosts_pb2.HostWelcome(
            node_key=self.rendezvous.node_key,
            store_port=self.rendezvous.port,
            settings=self._host.model_dump_json(include=_NODE_WIDE),
        )
        tunnel.send(welcome=welcome)
        reading = asyncio.create_task(self._read(hello, messages, tunnel))
        try:
            await tunnel.write_to(send)
        finally:
            reading.cancel()

    def _check(self, hello: hosts_pb2.HostHello) -> None:
        if hello.version != RELEASE:
            fault = f"it runs kvrelay {hello.version[:40]}, and rank 0 runs {RELEASE}. Install the same."
            raise RelayError(Reason.INCOMPATIBLE, fault)
        theirs = json.loads(hello.settings)
        for name, ours in _equal_on_all_hosts(self._engine).items():
            if theirs.get(name) != ours:
                fault = f"its {name} is {theirs.get(name)}, not {ours}. Give every host the same flags."
                raise RelayError(Reason.INCOMPATIBLE, fault)
        if hello.node_rank in self._tunnels or not 0 < hello.node_rank < self._engine.nnodes:
            fault = f"--node-rank {hello.node_rank} is taken or too high. Give each host its own."
            raise RelayError(Reason.DUPLICATE_NODE, fault)

    async def _read(
        self, hello: hosts_pb2.HostHello, messages: AsyncIterator[HostMessage], tunnel: _Tunnel
    ) -> None:
        """When the call ends, all of the host's ranks count as ended, for one cause."""
        cause = "the connection to it was lost"
        why_ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def end() -> None:
            if not why_ended.done():
                why_ended.set_result(cause)
                self._joined.put_nowait(f"host {hello.node_rank} ({hello.host}) failed: {cause}")
                tunnel.close()

        try:
            async for message in messages:
                if message.HasField("started"):
                    await self._connect(hello, message.started, tunnel, why_ended, end)
                    self._joined.put_nowait("")
                elif message.HasField("drain"):
                    self._asked_to_drain = True
                    if self._on_drain:
                        self._on_drain()
                elif message.HasField("end"):
                    cause = message.end
                    return
                else:
                    tunnel.deliver(message)
        finally:
            end()
            tunnel.send(end=cause)

    async def _connect(
        self,
        hello: hosts_pb2.HostHello,
        started: hosts_pb2.StartedRanks,
        tunnel: _Tunnel,
        why_ended: asyncio.Future[str],
        end: Callable[[], None],
    ) -> None:
        ranks = _started_by_host(self._engine, hello.node_rank)
        for rank, pid, device in zip(ranks, started.pids, started.devices, strict=True):
            ours, theirs = RankSockets.pair()
            await tunnel.carry("calls", rank, theirs.calls)
            await tunnel.carry("plans", rank, theirs.plans)
            worker = self.workers[rank] = Worker(rank, pid, device, ours, why_ended, end)
            worker.host, worker.is_sent_plans = hello.host, rank == ranks[0]


async def run_host(
    engine: EngineSettings,
    host: HostSettings,
    start: StartRank,
    on_joined: Callable[[Callable[[], None]], None],
) -> None:
    """Runs a further host's ranks until rank 0 ends the node. Raises NodeFault if the node has failed.

    `on_joined` is given a function that asks the whole node to drain.
    """
    require_token_off_loopback(host.host, host.cluster_token)
    address, tunnel = join_address(host.master_addr, host.master_port), _Tunnel()
    async with contextlib.AsyncExitStack() as stack:
        credentials = PeerAccess(host.cluster_token, host.tls_dir).credentials
        channel = await stack.enter_async_context(open_channel(address, credentials, small_replies=True))
        call, welcome = await _join(hosts_pb2_grpc.HostsStub(channel), address, engine, host)
        node_wide = HostSettings.model_validate_json(welcome.settings).model_dump(include=_NODE_WIDE)
        host = host.replace(**node_wide | ({"join": host.join} if host.join else {}))
        rendezvous = Rendezvous(welcome.node_key, None, host.master_addr, welcome.store_port)
        ranks = _started_by_host(engine, host.node_rank)
        workers = [start(*settings_of_rank(engine, host, rank), rendezvous) for rank in ranks]
        stack.push_async_callback(asyncio.wait, [each.why_ended for each in workers])
        stack.callback(tunnel.close)
        tunnel.send(
            started={"pids": [each.pid for each in workers], "devices": [each.device for each in workers]}
        )
        for worker in workers:
            stack.callback(worker.kill)
            await tunnel.carry("calls", worker.rank, worker.sockets.calls)
            await tunnel.carry("plans", worker.rank, worker.sockets.plans)
        for work in (_write_until_ended(call, tunnel), *(_report_end(each, tunnel) for each in workers)):
            stack.callback(asyncio.create_task(work).cancel)
        on_joined(lambda: tunnel.send(drain=True))
        if cause := await _follow(call, tunnel):
            raise NodeFault(f"the node has failed: {cause}")


async def _join(
    stub: hosts_pb2_grpc.HostsStub, address: str, engine: EngineSettings, host: HostSettings
) -> tuple[Any, hosts_pb2.HostWelcome]:
    """The hosts may start in any order, so it waits for rank 0."""
    hello = hosts_pb2.HostHello(
        node_rank=host.node_rank,
        host=host.advertised_host,
        version=RELEASE,
        settings=json.dumps(_equal_on_all_hosts(engine)),
    )
    failures = 0
    while True:
        try:
            with relay_errors():
                call = stub.Join()
                with contextlib.suppress(asyncio.InvalidStateError):  # the read says why the call has ended
                    await call.write(HostMessage(hello=hello))
                if reply := await call.read():
                    return call, reply.welcome
        except RelayError as error:
            if error.reason is not Reason.NOT_SERVING:
                raise StartupError(f"rank 0 at {address} refused this host: {error}") from None
            if (failures := failures + 1) == _RETRIES_TO_WARN:
                log.warning("waiting for the node's first host at %s: %s", address, error)
        await asyncio.sleep(_RETRY_SECONDS)


async def _write_until_ended(call: Any, tunnel: _Tunnel) -> None:
    with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):  # the read says why
        await tunnel.write_to(call.write)


async def _follow(call: Any, tunnel: _Tunnel) -> str:
    """Returns why the node has failed, or "" if it has only stopped."""
    with contextlib.suppress(RelayError), relay_errors():
        while message := await call.read():
            if message.HasField("end"):
                return str(message.end)
            tunnel.deliver(message)
    return "the connection to rank 0 was lost"


async def _report_end(worker: Worker, tunnel: _Tunnel) -> None:
    tunnel.send(end=f"rank {worker.rank}: {await asyncio.shield(worker.why_ended)}")


def _started_by_host(engine: EngineSettings, node_rank: int) -> range:
    """A host has either workers of rank 0, or whole replicas, whose first ranks start the rest."""
    layout = engine.layout
    return layout.ranks_on(node_rank)[:: layout.replica_ranks if layout.data > 1 else 1]


def _equal_on_all_hosts(engine: EngineSettings) -> dict[str, Any]:
    """By the names under which a user knows them."""
    names = {*EngineSection.model_fields, "block_size"} - {"gpu_memory_utilization"}
    values = {flag_of(name): value for name, value in engine.model_dump(mode="json", include=names).items()}
    return values | {"--device": engine.device.partition(":")[0], "sharing of devices": engine.shares_devices}
