"""A coordinator's process, with or without local nodes under it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvrelay.launch.bounds import check_bounds
from kvrelay.launch.child import Parent
from kvrelay.launch.importing import lasting_imports
from kvrelay.launch.process import Progress, configure_logging, on_sigterm, run_until_signal, settle_in
from kvrelay.launch.requirements import require
from kvrelay.launch.secrets import with_made_secrets
from kvrelay_common.settings.cluster import ClusterSettings, ServeSettings
from kvrelay_proto.errors import StartupError

if TYPE_CHECKING:
    from coordinator.server import Coordinator


def check_coordinator(settings: ClusterSettings) -> None:
    """What can fail at once must not wait for a download."""
    from coordinator.access import Access
    from kvrelay_common.rpc import listen

    Access(settings)
    listen(settings.host, settings.port, "--port").close()
    listen(settings.host, settings.grpc_port, "--grpc-port").close()


def make_coordinator(settings: ClusterSettings, folder: Path) -> Coordinator:
    with lasting_imports():
        from coordinator.server import Coordinator

    return Coordinator(folder, settings)


async def until_terminated(coordinator: Coordinator) -> None:
    """Returns after SIGTERM, once the live streams have ended."""
    terminated = asyncio.Event()
    on_sigterm(terminated.set)
    await terminated.wait()
    await coordinator.finish_streams()


async def run_cluster(
    settings: ClusterSettings, progress: Progress, on_ready: Callable[[str, str], object], nodes: bool = True
) -> None:
    """Serves until cancelled. `on_ready` is given the HTTP URL and the gRPC address."""
    from kvrelay.launch.local_nodes import LocalNodes
    from kvrelay.launch.placement import node_devices, plan_nodes, pool_sizes, usable_gpus
    from kvrelay.launch.preflight import fetch_model
    from kvrelay.launch.widths import check_widths

    for role in ("prompt", "decode"):
        require(settings.for_pool(role), nodes)
    check_coordinator(settings)
    if nodes:
        roles = ["prompt"] * bool(pool_sizes(settings, usable_gpus(settings))[0]) + ["decode"]
        for role in roles:
            node_devices(settings.for_pool(role))
        await asyncio.to_thread(check_widths, settings, roles)

    progress("coordinator", f"fetching {settings.model}")
    folder = await asyncio.to_thread(fetch_model, settings, nodes)
    coordinator = make_coordinator(settings, folder)
    if not nodes:
        coordinator.registry.expect_rejoins()
    local = LocalNodes(folder, coordinator.registry, settings, progress, coordinator.grpc_address)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(local.stop)
        for plan in plan_nodes(settings, coordinator.grpc_address) if nodes else ():
            local.start(plan)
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


def launch(
    settings: ClusterSettings, progress: Progress, on_ready: Callable[[str, str], object], nodes: bool = True
) -> Coroutine[Any, Any, None]:
    """What runs the cluster, here or on Ray. Call it before the event loop starts."""
    check_bounds(settings, has_launcher=nodes)
    settings = with_made_secrets(settings)
    if not (isinstance(settings, ServeSettings) and settings.ray_address):
        return run_cluster(settings, progress, on_ready, nodes)
    from kvrelay.launch.ray_cluster.connection import connect

    require(settings, nodes=False)
    connect(settings.ray_address, settings.deployment, show_logs=not settings.detach)
    from kvrelay.launch.ray_cluster.driver import run_on_ray

    return run_on_ray(settings, progress, on_ready)


def main() -> None:
    parent = Parent()
    parent.when_gone(lambda: os.kill(os.getpid(), signal.SIGINT))
    os.environ.update(parent.orders["hub_tokens"])  # for the download. Children are started without them
    settings = ServeSettings(**parent.orders["settings"])
    configure_logging("coordinator", settings.log_level, settings.log_format)
    try:
        cluster = launch(
            settings,
            lambda who, what: parent.report(who=who, progress=what),
            lambda url, grpc_address: parent.report(url=url, grpc_address=grpc_address),
            parent.orders["nodes"],
        )
    except StartupError as error:
        parent.report(error=str(error))
        raise SystemExit(1) from None
    run_until_signal(cluster, lambda error: parent.report(error=error))


if __name__ == "__main__":
    main()
