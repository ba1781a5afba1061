"""A coordinator's process, with or without local nodes under it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import signal
from collections.abc import Callable

from kvrelay.launch.child import Parent
from kvrelay.launch.process import Progress, configure_logging, on_sigterm, run_until_signal, settle_in
from kvrelay.settings import ClusterSettings


async def run_cluster(
    settings: ClusterSettings, progress: Progress, on_ready: Callable[[str, str], object], nodes: bool = True
) -> None:
    """Serves until cancelled. `on_ready` is given the HTTP URL and the gRPC address."""
    from coordinator.access import Access, AccessSettings
    from coordinator.server import Coordinator
    from coordinator.settings import CoordinatorSettings
    from kvrelay.launch.local_nodes import LocalNodes
    from kvrelay.launch.placement import plan_nodes, usable_gpus
    from kvrelay_proto.model_files import resolve_model
    from kvrelay_proto.rpc import listen

    # What can fail at once must not wait for a download.
    access = AccessSettings(
        **settings.model_dump(include={field.name for field in dataclasses.fields(AccessSettings)})
    )
    Access(settings.host, access)
    listen(settings.host, settings.port, "--port").close()
    listen(settings.host, settings.grpc_port, "--grpc-port").close()
    if nodes:
        usable_gpus(settings)

    progress("coordinator", f"fetching {settings.model}")
    folder = await asyncio.to_thread(
        resolve_model,
        settings.model,
        revision=settings.revision,
        load_format=settings.load_format,
        weights=nodes,
    )
    coordinator = Coordinator(
        folder,
        CoordinatorSettings(
            model_name=settings.served_model_name or settings.model,
            model_source=settings.model,
            **settings.model_dump(include={field.name for field in dataclasses.fields(CoordinatorSettings)}),
        ),
        access,
    )
    local = LocalNodes(folder, coordinator.roster, settings, progress, coordinator.grpc_address)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(local.stop)
        for plan in plan_nodes(settings, coordinator.grpc_address) if nodes else ():
            local.start(plan)
        await asyncio.sleep(0)  # the nodes start loading now
        progress("coordinator", "loading the tokenizer")
        await stack.enter_async_context(coordinator.serve(local if nodes else None))
        stack.callback(local.stop_restarting)
        settle_in()
        progress("coordinator", "ready")
        await local.until_ready()
        on_ready(coordinator.url, coordinator.grpc_address)
        terminated = asyncio.Event()
        on_sigterm(terminated.set)
        await terminated.wait()
        await coordinator.finish_streams()


def main() -> None:
    parent = Parent()
    parent.when_gone(lambda: os.kill(os.getpid(), signal.SIGINT))
    settings = ClusterSettings(**parent.orders["settings"])
    configure_logging("coordinator", settings.log_level, settings.log_format)
    cluster = run_cluster(
        settings,
        lambda who, what: parent.report(who=who, progress=what),
        lambda url, grpc_address: parent.report(url=url, grpc_address=grpc_address),
        parent.orders["nodes"],
    )
    run_until_signal(cluster, lambda error: parent.report(error=error))


if __name__ == "__main__":
    main()
