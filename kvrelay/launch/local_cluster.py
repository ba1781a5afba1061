"""Runs a coordinator in this process, with or without local nodes as its children."""

from __future__ import annotations

import asyncio
import contextlib
import gc
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from kvrelay.launch.api_server_process import api_server_launcher
from kvrelay.launch.importing import lasting_imports
from kvrelay.launch.local_nodes import LocalNodes
from kvrelay.launch.placement import node_devices, pool_sizes, usable_gpus
from kvrelay.launch.preflight import check_adapters, check_layouts, fetch_model
from kvrelay.launch.process import Progress, on_sigterm, settle_in
from kvrelay.launch.requirements import require
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import StartupError

if TYPE_CHECKING:
    from coordinator.frontend.listeners import HeldPorts
    from coordinator.server import Coordinator


def check_coordinator(settings: ClusterSettings) -> None:
    """Checks the secrets and ports now, so that a mistake does not wait for a download."""
    from coordinator.access import Access
    from kvrelay_common.rpc import listen

    Access(settings)
    listen(settings.host, settings.port, "--port").close()
    listen(settings.host, settings.grpc_port, "--grpc-port").close()


# The growth in objects at which the garbage collector runs. At Python's default, it keeps going over all
# live requests, and finds almost nothing. A front end keeps the default, since its garbage can hold bodies.
_DISPATCHER_GC_OBJECTS = 20_000


def make_coordinator(settings: ClusterSettings, folder: Path, ports: HeldPorts | None = None) -> Coordinator:
    with lasting_imports():
        from coordinator.server import Coordinator

    if launcher := api_server_launcher(settings):
        gc.set_threshold(_DISPATCHER_GC_OBJECTS)
    return Coordinator(folder, settings, ports, launcher)


async def until_terminated(coordinator: Coordinator) -> None:
    """Returns after SIGTERM, once the live streams have ended."""
    terminated = asyncio.Event()
    on_sigterm(terminated.set)
    await terminated.wait()
    await coordinator.finish_streams()


def check_nodes(settings: ClusterSettings) -> None:
    """Refuses nodes that cannot run on this machine. It may block to fetch the model's small files."""
    roles = ["prompt"] * bool(pool_sizes(settings, usable_gpus(settings))[0]) + ["decode"]
    for role in roles:
        if settings.layout_of(role).hosts > 1:
            raise StartupError(
                "--nnodes needs other hosts. Add --ray-address, or start `kvrelay node` on each."
            )
        node_devices(settings.for_pool(role))
    check_layouts(settings, roles)


async def checked_folder(settings: ClusterSettings, progress: Progress, nodes: bool = True) -> Path:
    """Fetches the model, after everything that can fail sooner."""
    for role in ("prompt", "decode"):
        require(settings.for_pool(role), nodes)
    check_coordinator(settings)
    if nodes:
        await asyncio.to_thread(check_nodes, settings)
    progress("coordinator", f"fetching {settings.model}")
    folder = await asyncio.to_thread(fetch_model, settings, nodes)
    if nodes:
        await asyncio.to_thread(check_adapters, settings, folder)
    return folder


async def run_cluster(
    settings: ClusterSettings, progress: Progress, on_ready: Callable[[str, str], object], nodes: bool = True
) -> None:
    """Serves until cancelled. `on_ready` is given the HTTP URL and the gRPC address."""
    folder = await checked_folder(settings, progress, nodes)
    coordinator = make_coordinator(settings, folder)
    if not nodes:
        coordinator.registry.expect_rejoins()
    local = LocalNodes(folder, coordinator.registry, settings, progress, coordinator.grpc_address)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(local.stop)
        if nodes:
            local.start_all(settings)
        await asyncio.sleep(0)  # the nodes start loading now
        progress("coordinator", "loading the tokenizer")
        with lasting_imports():  # of transformers
            await stack.enter_async_context(coordinator.serve(local if nodes else None))
        stack.callback(local.stop_restarting)
        settle_in()
        progress("coordinator", "ready")
        await local.until_ready()
        on_ready(coordinator.url, coordinator.grpc_address)
        await until_terminated(coordinator)
