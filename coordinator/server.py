"""Puts a coordinator together: a front end, any API servers, and the dispatcher in front of the pools."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from starlette.types import ASGIApp

from coordinator.access import ACCESS, Access
from coordinator.admin.access import AccessService, access_routes
from coordinator.admin.changes import changes_routes
from coordinator.admin.lora import LoraService, lora_routes
from coordinator.admin.metrics import metrics_routes
from coordinator.admin.profiling import ProfilingService, profiling_routes
from coordinator.admin.requests import RequestsService, requests_routes
from coordinator.admin.service import AdminService, admin_routes
from coordinator.api_servers.supervisor import ApiServerLauncher, ApiServers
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
from coordinator.frontend.grpc import INFERENCE, WEIGHTS_DIGEST, InferenceService
from coordinator.frontend.http.app import create_app, guard
from coordinator.frontend.listeners import HeldPorts
from coordinator.frontend.request_processor import RequestProcessor
from coordinator.frontend.tokenizer import ModelTokenizer
from coordinator.live_requests import LiveRequests
from coordinator.observability.monitor import Monitor
from coordinator.ports import MEMBERSHIP, Ports
from coordinator.routing.router import Router
from coordinator.snapshots import Snapshots
from coordinator.teams import Teams
from kvrelay_common.model_files import config_fingerprint, tokenizer_fingerprint
from kvrelay_common.rpc import join_address
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_common.tracing import exporting_traces
from kvrelay_proto.v1 import access_pb2, admin_pb2, lora_pb2, profiling_pb2, requests_pb2


class Coordinator:
    """Holds its ports from the start, so that nodes can be launched while the tokenizer loads."""

    def __init__(
        self,
        folder: Path,
        settings: ClusterSettings,
        ports: HeldPorts | None = None,
        launcher: ApiServerLauncher | None = None,
    ) -> None:
        """With a launcher's `ports`, it takes no clients before `open_ports`."""
        self._is_standby = ports is not None
        self._launcher = launcher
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
        self.registry.on_weights_digest = lambda digest: self.snapshots.set(WEIGHTS_DIGEST, digest)
        self._ports = Ports(self._access, ports, has_api_servers=launcher is not None)
        http_port, grpc_port = self._ports.http_socket.getsockname()[1], self._ports.grpc_port
        self._records = contextlib.ExitStack()
        for port in () if ports else (http_port, grpc_port):
            self._records.enter_context(self._access.recorded_at(port))
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        scheme = "https" if self._access.identity else "http"
        self.url = f"{scheme}://{join_address(host, http_port)}"
        self.grpc_address = join_address(host, grpc_port)

    @contextlib.asynccontextmanager
    async def serve(self, provisioner: Provisioner | None = None) -> AsyncIterator[None]:
        with self._records, exporting_traces("", self._settings.otlp_traces_endpoint):
            try:
                async with self._serve(provisioner):
                    yield
            finally:
                self._records.close()  # before the ports are free for another program
                await self._ports.close()

    @contextlib.asynccontextmanager
    async def _serve(self, provisioner: Provisioner | None) -> AsyncIterator[None]:
        settings, registry = self._settings, self.registry
        await self.adapters.load_modules()
        prefixes = self.prefixes = PrefixCatalog(registry)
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
        membership = self.membership = Membership(
            registry,
            prefixes,
            self.adapters,
            dispatcher.hot_prefixes.warm_up,
            dispatcher.migrate_requests,
            dispatcher.flush,
            self._access.peers,
        )
        live = self._live = LiveRequests(settings.seed, monitor.count_request, dispatcher.limits)
        if self._launcher:
            self._ports.api_servers = ApiServers(
                self._launcher,
                self._folder,
                settings,
                self._ports.http_socket,
                self._ports.grpc_port,
                dispatcher,
                live,
                self.snapshots,
                monitor,
            )
        # With API servers, this front end serves only what they forward.
        tokenizer = await asyncio.to_thread(ModelTokenizer, self._folder, settings)
        processor = self.processor = RequestProcessor(
            tokenizer, dispatcher, settings.model_names, settings.model, live, settings, self.snapshots
        )
        scaler = self.scaler = Scaler(registry, provisioner)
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
        lora = LoraService(self.adapters, scaler)
        profiling = ProfilingService(registry)
        requests = RequestsService(registry, monitor.timelines, live)

        self._ports.add(INFERENCE, InferenceService(processor))
        self._ports.add(admin_pb2.DESCRIPTOR.services_by_name["Admin"], admin)
        self._ports.add(access_pb2.DESCRIPTOR.services_by_name["Access"], self._access_service)
        self._ports.add(lora_pb2.DESCRIPTOR.services_by_name["Lora"], lora)
        self._ports.add(MEMBERSHIP, membership)
        self._ports.add(profiling_pb2.DESCRIPTOR.services_by_name["Profiling"], profiling)
        self._ports.add(requests_pb2.DESCRIPTOR.services_by_name["Requests"], requests)

        self._app = self._make_app(admin, lora, profiling, requests, autoscaler)
        duties = [asyncio.create_task(each) for each in (membership.watch(), monitor.run())]
        if autoscaler:
            duties.append(asyncio.create_task(autoscaler.run()))
        try:
            if self._ports.api_servers:
                await self._ports.api_servers.until_loaded()
            await (self._ports.admit_launched_nodes() if self._is_standby else self.open_ports())
            yield
        finally:
            for duty in duties:
                duty.cancel()
            scaler.close()
            registry.close()
            dispatcher.close()

    def _make_app(
        self,
        admin: AdminService,
        lora: LoraService,
        profiling: ProfilingService,
        requests: RequestsService,
        autoscaler: Autoscaler | None,
    ) -> ASGIApp:
        settings, app = self._settings, create_app(self.processor)
        guard(app, self._access, settings.allowed_origins)
        app.include_router(admin_routes(admin))
        app.include_router(access_routes(self._access_service))
        app.include_router(lora_routes(lora))
        app.include_router(changes_routes(self._access, self.scaler))
        app.include_router(profiling_routes(profiling))
        app.include_router(requests_routes(requests))
        app.include_router(
            metrics_routes(self.monitor, settings.model_names[0], autoscaler, self.dispatcher.live_adapters)
        )
        app.include_router(dashboard_routes(self.monitor))
        return app

    def keep_weights(self, digest: str, on_first: Callable[[str], object]) -> None:
        """Gives it its predecessor's digest. If there is none, `on_first` is told the first node's."""
        if digest:
            self.registry.weights_digest = digest
            self.snapshots.set(WEIGHTS_DIGEST, digest)
        else:
            self.snapshots.subscribe(WEIGHTS_DIGEST, on_first)

    async def reconfigure(self, settings: ClusterSettings) -> None:
        """Takes the keys, teams and limits of these settings, or raises StartupError and changes nothing."""
        await self._access_service.replace(settings)

    async def open_ports(self) -> None:
        await self._ports.open(self._app, self.registry)

    async def hand_over(self, keeps_nodes: bool) -> None:
        """Leaves the ports to another coordinator, and returns when its own requests have been answered."""
        await self._ports.leave(keeps_nodes)
        await self._until_idle(math.inf)

    async def finish_streams(self) -> None:
        """Refuses new requests, and returns when the live ones have been answered or the time is up."""
        self.registry.close()
        await self._until_idle(time.monotonic() + self._settings.drain_seconds)

    async def _until_idle(self, deadline: float) -> None:
        while True:
            idle = not self._live.by_number
            await asyncio.sleep(0.1)  # also lets the last bytes of a response be sent
            if idle or time.monotonic() > deadline:
                return
