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
from starlette.types import ASGIApp

from coordinator.access import ACCESS, Access
from coordinator.admin.access import AccessService, access_routes
from coordinator.admin.lora import LoraService, lora_routes
from coordinator.admin.metrics import metrics_routes
from coordinator.admin.profiling import ProfilingService, profiling_routes
from coordinator.admin.requests import RequestsService, requests_routes
from coordinator.admin.service import AdminService, admin_routes
from coordinator.autoscaler.autoscaler import Autoscaler
from coordinator.autoscaler.rules import Rules
from coordinator.cluster.adapters import AdapterCatalog
from coordinator.cluster.membership import Membership
from coordinator.cluster.prefixes import PrefixCatalog
from coordinator.cluster.provisioner import Provisioner
from coordinator.cluster.registry import Fingerprints, NodeRegistry
from coordinator.cluster.scaling import Scaler
from coordinator.dashboard.routes import dashboard_routes
from coordinator.dispatch.dispatcher import Dispatcher
from coordinator.frontend.grpc import InferenceService
from coordinator.frontend.http.app import create_app
from coordinator.frontend.http.auth import AuthMiddleware
from coordinator.frontend.http.cors import InferenceCorsMiddleware
from coordinator.frontend.http.direct_writes import DirectHttpProtocol
from coordinator.frontend.request_processor import RequestProcessor
from coordinator.frontend.tokenizer import ModelTokenizer
from coordinator.limits import MAX_BODY_BYTES
from coordinator.live_requests import LiveRequests
from coordinator.observability.monitor import Monitor
from coordinator.routing.router import Router
from coordinator.snapshots import Snapshots
from coordinator.teams import Teams
from kvrelay_common.model_files import config_fingerprint, tokenizer_fingerprint
from kvrelay_common.rpc import RpcServer, join_address, listen
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_common.tracing import exporting_traces
from kvrelay_proto.v1 import (
    access_pb2,
    admin_pb2,
    inference_pb2,
    lora_pb2,
    node_pb2,
    profiling_pb2,
    requests_pb2,
)

_INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
# In gRPC's health service, these follow /health. The others serve with no node too.
_NEEDS_NODES = ("", _INFERENCE.full_name)


class Coordinator:
    """Holds its ports from the start, so that nodes can be launched while the tokenizer loads."""

    def __init__(self, folder: Path, settings: ClusterSettings) -> None:
        self._access = Access(settings)
        self.snapshots = Snapshots()
        self.snapshots.set(ACCESS, settings)
        self.snapshots.subscribe(ACCESS, self._access.replace)
        self._access_service = AccessService(self._access, self.snapshots)
        self._folder = folder
        self._settings = settings
        self.registry = NodeRegistry(
            Fingerprints(config_fingerprint(folder), tokenizer_fingerprint(folder)), settings.itl_slo_ms
        )
        self.adapters = AdapterCatalog(self.registry, self.snapshots, settings)
        self._http_socket = listen(settings.host, settings.port, "--port")
        self._grpc = RpcServer(
            settings.host,
            settings.grpc_port,
            "--grpc-port",
            MAX_BODY_BYTES,
            auth_of=self._access.auth_of_service,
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
        settings, registry = self._settings, self.registry
        tokenizer = await asyncio.to_thread(ModelTokenizer, self._folder, settings)
        await self.adapters.load_modules()
        prefixes = PrefixCatalog(registry)
        monitor = self.monitor = Monitor(registry, settings.ttft_slo_ms, settings.itl_slo_ms, settings.split)
        dispatcher = self.dispatcher = Dispatcher(
            registry,
            prefixes,
            self.adapters,
            Router(settings.split, settings.ttft_slo_ms),
            settings.max_model_len,
            settings.node_wait_seconds,
            monitor.timelines,
            settings.enable_prefix_caching,
        )
        self.snapshots.subscribe(ACCESS, lambda new: dispatcher.replace_teams(Teams.of(new)))
        membership = Membership(
            registry,
            prefixes,
            self.adapters,
            dispatcher.hot_prefixes.warm_up,
            dispatcher.migrate_requests,
            dispatcher.flush,
            self._access.peers,
        )
        live = self._live = LiveRequests(settings.seed, monitor.count_request, dispatcher.limits)
        processor = self._processor = RequestProcessor(
            tokenizer, dispatcher, settings.model_names, settings.model, live, settings, self.snapshots
        )
        scaler = Scaler(registry, provisioner)
        autoscaler = None
        if settings.autoscale or settings.autoscale_dry_run:
            autoscaler = Autoscaler(Rules.of(settings), monitor, scaler, provisioner, self.grpc_address)
        admin = AdminService(
            registry,
            prefixes,
            scaler,
            processor,
            monitor,
            dispatcher.limits,
            settings.split,
            self.grpc_address,
            autoscaler,
        )
        profiling = ProfilingService(registry)
        requests = RequestsService(registry, monitor.timelines, live)

        self._grpc.add(_INFERENCE, InferenceService(processor))
        self._grpc.add(admin_pb2.DESCRIPTOR.services_by_name["Admin"], admin)
        self._grpc.add(access_pb2.DESCRIPTOR.services_by_name["Access"], self._access_service)
        self._grpc.add(lora_pb2.DESCRIPTOR.services_by_name["Lora"], LoraService(self.adapters))
        self._grpc.add(node_pb2.DESCRIPTOR.services_by_name["Membership"], membership)
        self._grpc.add(profiling_pb2.DESCRIPTOR.services_by_name["Profiling"], profiling)
        self._grpc.add(requests_pb2.DESCRIPTOR.services_by_name["Requests"], requests)
        await self._grpc.start(unready=_NEEDS_NODES)

        app = self._make_app(admin, profiling, requests, autoscaler)
        # Longer than clients keep an idle connection, or one could be closed just as it is reused.
        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "timeout_keep_alive": 75}
        if identity := self._access.identity:
            options |= {"ssl_certfile": str(identity.certificate), "ssl_keyfile": str(identity.key)}
        http = _HttpServer(
            uvicorn.Config(app, http=DirectHttpProtocol, log_config=None, access_log=False, **options)
        )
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
            registry.close()
            dispatcher.close()
            self._records.close()  # before the ports are free for another program
            http.should_exit = http.force_exit = True
            await asyncio.gather(http_task, self._grpc.stop(grace=0.1))

    def _make_app(
        self,
        admin: AdminService,
        profiling: ProfilingService,
        requests: RequestsService,
        autoscaler: Autoscaler | None,
    ) -> ASGIApp:
        settings, app = self._settings, create_app(self._processor)
        # Last, so that refusals have ids.
        app.user_middleware.append(Middleware(AuthMiddleware, self._access))
        if settings.allowed_origins:  # first, so that a page can read refusals too
            app.add_middleware(InferenceCorsMiddleware, settings.allowed_origins)
        app.include_router(admin_routes(admin))
        app.include_router(access_routes(self._access_service))
        app.include_router(lora_routes(LoraService(self.adapters)))
        app.include_router(profiling_routes(profiling))
        app.include_router(requests_routes(requests))
        app.include_router(
            metrics_routes(self.monitor, settings.model_names[0], autoscaler, self.dispatcher.live_adapters)
        )
        app.include_router(dashboard_routes(self.monitor))
        return app

    async def reconfigure(self, settings: ClusterSettings) -> None:
        """Takes the keys, teams and limits of these settings, or raises StartupError and changes nothing."""
        await self._access_service.replace(settings)

    async def finish_streams(self) -> None:
        """Refuses new requests, and returns when the live ones have been answered or the time is up."""
        self.registry.close()
        deadline = time.monotonic() + self._settings.drain_seconds
        while True:
            idle = not self._live.by_number
            await asyncio.sleep(0.1)  # also lets the last bytes of a response be sent
            if idle or time.monotonic() > deadline:
                return

    async def _report_health(self) -> None:
        while True:
            serving = self.registry.serving
            await self._grpc.set_serving(serving, *_NEEDS_NODES)
            while self.registry.serving == serving:
                await self.registry.changed()


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals belong to whoever runs the coordinator
