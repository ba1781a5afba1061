"""What runs in an API server's process: a front end whose dispatcher is at the other end of a link."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coordinator.access import ACCESS, Access
from coordinator.api_servers.codec import Assignment
from coordinator.api_servers.forwarding import GrpcForwarder, HttpForwarder
from coordinator.api_servers.link import Link
from coordinator.frontend.grpc import INFERENCE, InferenceService
from coordinator.frontend.http.app import create_app, guard
from coordinator.frontend.http.openapi import JsonRoute
from coordinator.frontend.listeners import HttpListener
from coordinator.frontend.request_processor import RequestProcessor
from coordinator.frontend.tally import Tally, TallyTable
from coordinator.frontend.tokenizer import ModelTokenizer
from coordinator.job import FrontendMessage, JobEnd, Origin, OutputBatch, PromptResult
from coordinator.limits import MAX_BODY_BYTES
from coordinator.live_requests import Cancel, Opened, Opening
from coordinator.snapshots import Snapshots, Topic
from kvrelay_common.rpc import RpcServer, open_channel
from kvrelay_common.tracing import exporting_traces
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2


class _RemoteDispatcher:
    """The JobRunner and the RequestDirectory of an API server."""

    def __init__(self, link: Link) -> None:
        self.max_model_len = 0
        self.deliver: Callable[[OutputBatch], None]
        self.cancel: Cancel
        self._link = link

    def connect(self, deliver: Callable[[OutputBatch], None]) -> None:
        self.deliver = deliver

    def send(self, messages: Sequence[FrontendMessage]) -> None:
        self._link.tell("messages", messages)

    async def prefix(self, prefix_id: int) -> node_pb2.Prefix:
        return await self._link.call("prefix", prefix_id)

    async def open(self, opening: Opening, cancel: Cancel) -> Opened:
        self.cancel = cancel
        try:
            opened, self.max_model_len = await self._link.call("open", opening)
        except RelayError as error:
            if error.reason is not Reason.DUPLICATE_REQUEST:
                raise
            # The client may have seen that request end, at a server whose word of it is still on its way.
            await self._link.call("catch_up")
            opened, self.max_model_len = await self._link.call("open", opening)
        return opened

    def close(self, origin: Origin, outcome: str) -> None:
        self._link.tell("close", origin, outcome)

    async def cancel_own(self, caller: str, request_id: str) -> bool:
        return await self._link.call("cancel_own", caller, request_id)


class ApiServer:
    """The coordinator calls its `on_` methods."""

    def __init__(self, on_loaded: Callable[[], object]) -> None:
        self._on_loaded = on_loaded
        self._link = Link(self)
        self._dispatcher = _RemoteDispatcher(self._link)
        self._forwarder = HttpForwarder(self._link)
        self._snapshots = Snapshots()
        self._stack = contextlib.AsyncExitStack()
        self._listeners: list[HttpListener | RpcServer] = []

    async def run(self, connection: socket.socket) -> None:
        """Returns when the link has closed."""
        async with self._stack:
            await self._link.open(connection)
            await asyncio.shield(self._link.closed)

    async def drain(self) -> None:
        """Makes `run` return once this server's requests have been answered, or the time is up."""
        if self._listeners:
            deadline = time.monotonic() + self._assignment.settings.drain_seconds
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.on_stop_listening(), deadline - time.monotonic())
            while self._processor.live_requests and time.monotonic() < deadline:
                await asyncio.sleep(0.1)
        self._link.close()

    async def on_load(self, assignment: Assignment) -> None:
        self._assignment, settings = assignment, assignment.settings
        Tally.shared = TallyTable(assignment.tally_descriptor), assignment.place
        self._stack.enter_context(exporting_traces("", settings.otlp_traces_endpoint))
        self._access = Access(settings)
        self._snapshots.subscribe(ACCESS, self._access.replace)
        self._processor = RequestProcessor(
            ModelTokenizer(assignment.folder, settings),
            self._dispatcher,
            settings.model_names,
            settings.model,
            self._dispatcher,
            settings,
            self._snapshots,
            assignment.first_number,
        )
        self._app = self._make_app()
        self._on_loaded()

    async def on_listen(self, operations_address: str) -> None:
        assignment, access = self._assignment, self._access
        channel = await self._stack.enter_async_context(open_channel(operations_address))
        rpc = RpcServer(
            assignment.settings.host,
            assignment.grpc_port,
            "--grpc-port",
            MAX_BODY_BYTES,
            auth_of=lambda service: access.inference if service == INFERENCE.full_name else None,
            tls=access.grpc_tls(),
            shared=True,
        )
        rpc.add(INFERENCE, InferenceService(self._processor))
        await rpc.start_with_fallback(GrpcForwarder(channel))
        http = HttpListener(self._app, socket.socket(fileno=assignment.http_descriptor), access.identity)
        await http.start()
        self._listeners = [http, rpc]
        self._stack.push_async_callback(lambda: asyncio.gather(http.stop(), rpc.stop(grace=0.1)))

    async def on_stop_listening(self) -> None:
        await asyncio.gather(*(each.stop_listening() for each in self._listeners))

    def on_ping(self, max_model_len: int) -> None:
        self._dispatcher.max_model_len = max_model_len

    def on_snapshot(self, topic: Topic[Any], value: object) -> None:
        self._snapshots.set(topic, value)

    def on_batch(
        self, accepted: list[int], prompts: list[PromptResult], columns: list[list[Any]], ends: list[JobEnd]
    ) -> None:
        self._dispatcher.deliver(OutputBatch(accepted, prompts, list(zip(*columns, strict=True)), ends))

    def on_cancel(self, number: int) -> Awaitable[bool]:
        return self._dispatcher.cancel(number)

    def on_http_receive(self, number: int) -> Awaitable[Message]:
        return self._forwarder.receive(number)

    def on_http_send(self, number: int, message: Message) -> Awaitable[None]:
        return self._forwarder.send(number, message)

    def _make_app(self) -> ASGIApp:
        inference, forwarder = create_app(self._processor), self._forwarder
        guard(inference, self._access, self._assignment.settings.allowed_origins)
        posts = {each.path for each in inference.routes if isinstance(each, JsonRoute) and each.body}

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            await (inference if scope["path"] in posts else forwarder)(scope, receive, send)

        return app
