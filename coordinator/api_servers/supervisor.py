"""The coordinator's side of its API servers. It starts them, serves their calls and replaces the dead."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from starlette.types import ASGIApp, Scope

from coordinator.api_servers.codec import Assignment
from coordinator.api_servers.forwarding import serve_forwarded
from coordinator.api_servers.link import Link
from coordinator.dispatch.dispatcher import Dispatcher
from coordinator.dispatch.output_queue import OutputQueue
from coordinator.frontend.tally import TallyTable
from coordinator.job import FrontendMessage, Origin, OutputBatch
from coordinator.live_requests import LiveRequests, Opened, Opening
from coordinator.observability.monitor import ApiServerStatus, Monitor
from coordinator.snapshots import Snapshots, Topic
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import RelayError, StartupError
from kvrelay_proto.v1 import node_pb2

log = logging.getLogger(__name__)

# A server that leaves a ping unanswered for this long is killed, and its jobs' places are freed.
SILENCE_SECONDS = 20
_PING_SECONDS = 1.0
_EXIT_SECONDS = 4.0
# A server that dies sooner than this after its start is restarted after a pause, which doubles each time.
_STEADY_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 30.0
_NUMBERS_IN_LIFE = 2**40
_LOST = "internal_error"


class Process(Protocol):
    pid: int

    def reports(self) -> Iterator[Mapping[str, Any]]:
        """Blocks until the process has exited. The last one says why, under "exited"."""

    def kill(self) -> None: ...

    def stop(self) -> None: ...


@dataclass(frozen=True, slots=True)
class ApiServerLauncher:
    count: int
    # Takes the server's name and the descriptors that it inherits, of which the first is its link.
    spawn: Callable[[str, Sequence[int]], Process]


class ApiServers:
    def __init__(
        self,
        launcher: ApiServerLauncher,
        folder: Path,
        settings: ClusterSettings,
        http_socket: socket.socket,
        grpc_port: int,
        dispatcher: Dispatcher,
        live: LiveRequests,
        snapshots: Snapshots,
        monitor: Monitor,
    ) -> None:
        """The servers begin to load at once."""
        self.dispatcher = dispatcher
        self.live = live
        self.app: ASGIApp
        self._launcher = launcher
        self._snapshots = snapshots
        self._monitor = monitor
        self._tallies = TallyTable.create(launcher.count)
        self._assignment = Assignment(
            folder, settings, 0, 0, http_socket.fileno(), self._tallies.descriptor, grpc_port
        )
        self._lives = itertools.count(1)
        self._keepers: list[asyncio.Task[None]] = []
        self._is_leaving = False
        # Two servers that bind 0.0.0.0 at once could make gRPC listen on IPv6 too.
        self._binding = asyncio.Lock()
        monitor.api_servers = [ApiServerStatus(f"api-{index}") for index in range(launcher.count)]
        self._servers = [self._spawn(index) for index in range(launcher.count)]
        snapshots.copies = self

    async def until_loaded(self) -> None:
        await self._start_all(lambda server: server.loaded)

    async def listen(self, app: ASGIApp, operations_address: str) -> None:
        """The servers forward what is not inference to the HTTP app and to the gRPC address."""
        self.app, self._operations_address = app, operations_address

        async def listen_if_alive(server: _Server) -> None:
            if not server.link.closed.done():  # one that died while its coordinator stood by is restarted
                await self._listen(server)

        await self._start_all(listen_if_alive)
        self._keepers = [asyncio.create_task(self._keep(index)) for index in range(len(self._servers))]

    async def stop_listening(self) -> None:
        self._is_leaving = True
        await self._call_all("stop_listening")

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*(server.end() for server in self._servers))
        self._tallies.close()

    def set(self, topic: Topic[Any], value: object) -> None:
        for server in self._servers:
            server.link.tell("snapshot", topic, value)

    async def caught_up(self) -> None:
        """Returns when each server has heard all that was said to it, and all that it said has been heard."""
        await self._call_all("ping", self.dispatcher.max_model_len)

    async def _call_all(self, name: str, *arguments: object) -> None:
        """A server that is still loading will hear all earlier messages before it listens."""
        calls = (each.link.call(name, *arguments) for each in self._servers if each.is_listening)
        await asyncio.gather(*calls, return_exceptions=True)  # one that dies meanwhile needs nothing more

    async def _start_all(self, step: Callable[[_Server], Awaitable[None]]) -> None:
        outcomes = await asyncio.gather(*map(step, self._servers), return_exceptions=True)
        for server, outcome in zip(self._servers, outcomes, strict=True):
            if outcome is not None:
                raise StartupError(
                    f"an API server did not start: {await server.end()}. The log may say more. "
                    "With --api-server-count 1, the coordinator's own process serves the API."
                )

    def _spawn(self, index: int) -> _Server:
        assignment = self._assignment._replace(place=index, first_number=next(self._lives) * _NUMBERS_IN_LIFE)
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), assignment.http_descriptor, assignment.tally_descriptor
            process = self._launcher.spawn(self._monitor.api_servers[index].name, descriptors)
        server = _Server(self, process, ours, assignment)
        for topic, value in self._snapshots.values.items():
            server.link.tell("snapshot", topic, value)
        return server

    async def _listen(self, server: _Server) -> None:
        await server.loaded
        server.is_listening = True
        server.link.tell("ping", self.dispatcher.max_model_len)
        async with self._binding:
            await server.link.call("listen", self._operations_address)
        self._monitor.api_servers[server.index].pid = server.process.pid

    async def _keep(self, index: int) -> None:
        status, pause = self._monitor.api_servers[index], 0.0
        while True:
            server, began = self._servers[index], time.monotonic()
            cause = ""
            with contextlib.suppress(RelayError):
                await server.loaded
                if not (server.is_listening or self._is_leaving):
                    await self._listen(server)
                    self._monitor.events.add("coordinator", f"The API server {status.name} is back")
                await self._until_silent(server)
                cause = f"it did not answer for {SILENCE_SECONDS} s"
                server.process.kill()
            status.pid, lost = 0, server.abandon_requests()
            how_it_ended = await server.end()
            self._tallies.clear(index)
            if self._is_leaving or self.dispatcher.registry.closing:
                return
            news = f"{status.name} was lost, with {lost} requests: {cause or how_it_ended}"
            log.warning("the API server %s. It is restarted.", news)
            self._monitor.events.add("coordinator", f"The API server {news}", is_fault=True)
            status.restarts += 1
            pause = 0.0 if time.monotonic() - began > _STEADY_SECONDS else pause
            while self._servers[index] is server:
                await asyncio.sleep(pause)
                pause = min(max(0.5, 2 * pause), _LONGEST_PAUSE_SECONDS)
                try:
                    self._servers[index] = self._spawn(index)
                except OSError as error:
                    log.warning("the API server %s cannot be started: %s", status.name, error)

    async def _until_silent(self, server: _Server) -> None:
        """Raises when the link closes. Silence is counted in checks, so a stall here is not the server's."""
        registry = self.dispatcher.registry
        while True:
            # A change in the pools may change the length, which the next ping then brings at once.
            changed = asyncio.create_task(registry.changed(_PING_SECONDS))
            ping = asyncio.create_task(server.link.call("ping", self.dispatcher.max_model_len))
            try:
                while not (await asyncio.wait([ping], timeout=_PING_SECONDS))[0]:
                    server.silent_seconds += _PING_SECONDS
                    if server.silent_seconds >= SILENCE_SECONDS:
                        return
                ping.result()
                server.silent_seconds = 0.0
                await asyncio.wait([server.link.closed, changed], return_when=asyncio.FIRST_COMPLETED)
            finally:
                ping.cancel()
                changed.cancel()


class _Server:
    """One life of one API server, which calls the `on_` methods."""

    def __init__(
        self, servers: ApiServers, process: Process, connection: socket.socket, assignment: Assignment
    ) -> None:
        self.process = process
        self.index = assignment.place
        self.is_listening = False
        self.silent_seconds = 0.0
        self.link = Link(self)
        self._servers = servers
        self._dispatcher = servers.dispatcher
        self._cancel = self._cancel_request  # one object, by which its requests are known
        self._output = OutputQueue()
        self._output.deliver = self._deliver
        self._dispatcher.attach(self._output)
        self._ending: asyncio.Task[str] | None = None
        self.loaded = asyncio.create_task(self._load(connection, assignment))
        self.loaded.add_done_callback(lambda done: done.cancelled() or done.exception())

    def abandon_requests(self) -> int:
        """Returns how many there were."""
        self.link.abort()
        self._dispatcher.detach(self._output, _LOST)
        live = self._servers.live
        own = [each.origin for each in live.by_number.values() if each.cancel is self._cancel]
        for origin in own:
            live.close(origin, _LOST)
        return len(own)

    async def end(self) -> str:
        """Waits for the process to exit, which it does when its link closes. Returns how it ended."""
        self._ending = self._ending or asyncio.create_task(self._end())
        return await asyncio.shield(self._ending)

    def on_messages(self, messages: Sequence[FrontendMessage]) -> None:
        self._dispatcher.take(self._output, messages)

    def on_open(self, opening: Opening) -> tuple[Opened, int]:
        return self._servers.live.add(opening, self._cancel), self._dispatcher.max_model_len

    def on_close(self, origin: Origin, outcome: str) -> None:
        self._servers.live.close(origin, outcome)

    def on_catch_up(self) -> Awaitable[None]:
        return self._servers.caught_up()

    def on_cancel_own(self, caller: str, request_id: str) -> Awaitable[bool]:
        return self._servers.live.cancel_own(caller, request_id)

    def on_prefix(self, prefix_id: int) -> Awaitable[node_pb2.Prefix]:
        return self._dispatcher.prefix(prefix_id)

    def on_http(self, number: int, scope: Scope) -> Awaitable[None]:
        return serve_forwarded(self._servers.app, self.link, number, scope)

    def _deliver(self, batch: OutputBatch) -> None:
        """Tokens go in columns, which are encoded with no call for each."""
        columns = list(map(list, zip(*batch.tokens, strict=True)))
        self.link.tell("batch", batch.accepted_job_ids, batch.prompts, columns, batch.ends)

    async def _load(self, connection: socket.socket, assignment: Assignment) -> None:
        await self.link.open(connection)
        await self.link.call("load", assignment)

    async def _end(self) -> str:
        self.link.close()
        exiting = asyncio.ensure_future(asyncio.to_thread(lambda: [*self.process.reports()][-1]["exited"]))
        if not (await asyncio.wait([exiting], timeout=_EXIT_SECONDS if self.is_listening else 0.1))[0]:
            self.process.kill()
        how = await exiting
        self.process.stop()
        return how

    async def _cancel_request(self, number: int) -> bool:
        try:
            return await self.link.call("cancel", number)
        except RelayError:
            return False
