"""Puts a coordinator together: gRPC and HTTP on one event loop, in front of the pools."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import uvicorn
from starlette.middleware import Middleware

from coordinator.access import Access, AccessSettings
from coordinator.admin import AdminService, admin_routes
from coordinator.autoscaling.autoscaler import Autoscaler
from coordinator.autoscaling.rules import Rules
from coordinator.dashboard.routes import dashboard_routes
from coordinator.dispatch.dispatcher import Dispatcher
from coordinator.dispatch.router import Router
from coordinator.generation.generator import Generator
from coordinator.guard import HttpGuard
from coordinator.inference_service import InferenceService
from coordinator.limits import MAX_BODY_BYTES
from coordinator.monitoring.metrics import metrics_routes
from coordinator.monitoring.monitor import Monitor
from coordinator.monitoring.requests import RequestsService, requests_routes
from coordinator.openai_api.app import create_app
from coordinator.pools.membership import Membership
from coordinator.pools.prefixes import PrefixCatalog
from coordinator.pools.provisioner import Provisioner
from coordinator.pools.roster import Fingerprints, Roster
from coordinator.pools.scaling import Scaler
from coordinator.profiling import ProfilingService, profiling_routes
from coordinator.settings import CoordinatorSettings
from coordinator.text.model_text import ModelText
from kvrelay_proto.model_files import config_fingerprint, tokenizer_fingerprint
from kvrelay_proto.rpc import RpcServer, join_address, listen
from kvrelay_proto.tracing import exporting_traces
from kvrelay_proto.v1 import admin_pb2, inference_pb2, node_pb2, profiling_pb2, requests_pb2

_INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
# In gRPC's health service, these follow /health. The others serve with no node too.
_NEEDS_NODES = ("", _INFERENCE.full_name)


class Coordinator:
    """Holds its ports from the start, so that nodes can be launched while the tokenizer loads."""

    def __init__(
        self, folder: Path, settings: CoordinatorSettings, access: AccessSettings | None = None
    ) -> None:
        self._access = Access(settings.host, access or AccessSettings())
        self._folder = folder
        self._settings = settings
        self.roster = Roster(
            Fingerprints(config_fingerprint(folder), tokenizer_fingerprint(folder)), settings.itl_slo_ms
        )
        self._http_socket = listen(settings.host, settings.port, "--port")
        self._grpc = RpcServer(
            settings.host,
            settings.grpc_port,
            "--grpc-port",
            MAX_BODY_BYTES,
            lock_of=self._access.lock_of_service if self._access.has_locks else None,
            tls=self._access.grpc_tls(),
        )
        self._records = contextlib.ExitStack()
        for port in (self._http_socket.getsockname()[1], self._grpc.port):
            self._records.enter_context(self._access.recorded_at(port))
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        scheme = "https" if self._access.identity else "http"
        self.url = f"{scheme}://{join_address(host, self._http_socket.getsockname()[1])}"
        self.grpc_address = join_address(host, self._grpc.port)

    @contextlib.asynccontextmanager
    async def serve(self, provisioner: Provisioner | None = None) -> AsyncIterator[None]:
        with self._records, exporting_traces("", self._settings.otlp_traces_endpoint):
            async with self._serve(provisioner):
                yield

    @contextlib.asynccontextmanager
    async def _serve(self, provisioner: Provisioner | None) -> AsyncIterator[None]:
        settings, roster = self._settings, self.roster
        text = await asyncio.to_thread(ModelText, self._folder)
        prefixes = PrefixCatalog(roster)
        monitor = self.monitor = Monitor(roster, settings.ttft_slo_ms, settings.itl_slo_ms, settings.split)
        dispatcher = self.dispatcher = Dispatcher(
            roster,
            prefixes,
            Router(settings.split, settings.ttft_slo_ms),
            settings.max_model_len,
            settings.node_wait_seconds,
            monitor.timelines,
        )
        membership = Membership(roster, prefixes, dispatcher.vacate, self._access.peers)
        generator = self._generator = Generator(
            text,
            dispatcher,
            (settings.model_name, *settings.other_model_names),
            settings.model_source,
            monitor.count_request,
        )
        scaler = Scaler(roster, provisioner)
        autoscaler = None
        if settings.autoscale or settings.autoscale_dry_run:
            autoscaler = Autoscaler(Rules.of(settings), monitor, scaler, provisioner, self.grpc_address)
        admin = AdminService(
            roster, prefixes, scaler, generator, monitor, settings.split, self.grpc_address, autoscaler
        )
        profiling = ProfilingService(roster)
        requests = RequestsService(roster, monitor.timelines, generator)

        self._grpc.add(_INFERENCE, InferenceService(generator))
        self._grpc.add(admin_pb2.DESCRIPTOR.services_by_name["Admin"], admin)
        self._grpc.add(node_pb2.DESCRIPTOR.services_by_name["Membership"], membership)
        self._grpc.add(profiling_pb2.DESCRIPTOR.services_by_name["Profiling"], profiling)
        self._grpc.add(requests_pb2.DESCRIPTOR.services_by_name["Requests"], requests)
        await self._grpc.start(unready=_NEEDS_NODES)

        app = create_app(generator)
        app.user_middleware.append(Middleware(HttpGuard, self._access))  # last, so that refusals have ids
        app.include_router(admin_routes(admin))
        app.include_router(profiling_routes(profiling))
        app.include_router(requests_routes(requests))
        app.include_router(metrics_routes(monitor, settings.model_name, autoscaler))
        app.include_router(dashboard_routes(monitor))
        # Longer than clients keep an idle connection, or one could be closed just as it is reused.
        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "timeout_keep_alive": 75}
        if identity := self._access.identity:
            options |= {"ssl_certfile": str(identity.certificate), "ssl_keyfile": str(identity.key)}
        http = _HttpServer(uvicorn.Config(app, log_config=None, access_log=False, **options))
        http_task = asyncio.create_task(http.serve([self._http_socket]))
        duties = [
            asyncio.create_task(each) for each in (membership.watch(), self._report_health(), monitor.run())
        ]
        if autoscaler:
            duties.append(asyncio.create_task(autoscaler.run()))
        try:
            yield
        finally:
            for duty in duties:
                duty.cancel()
            scaler.close()
            roster.close()
            dispatcher.close()
            self._records.close()  # before the ports are free for another program
            http.should_exit = http.force_exit = True
            await asyncio.gather(http_task, self._grpc.stop(grace=0.1))

    async def finish_streams(self) -> None:
        """Refuses new requests, and returns when the live ones have been answered or the time is up."""
        self.roster.close()
        deadline = time.monotonic() + self._settings.drain_seconds
        while True:
            idle = not self._generator.live_requests
            await asyncio.sleep(0.1)  # also lets the last bytes of an answer leave
            if idle or time.monotonic() > deadline:
                return

    async def _report_health(self) -> None:
        while True:
            serving = self.roster.serving
            await self._grpc.set_serving(serving, *_NEEDS_NODES)
            while self.roster.serving == serving:
                await self.roster.changed()


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals belong to whoever runs the coordinator
