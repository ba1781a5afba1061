"""Starts a cluster here or on Ray. As a program, it is the child process of an EmbeddedCluster."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Coroutine
from typing import Any

from coordinator.frontend.chat.known_formats import check_parser_names
from kvrelay.launch.bounds import check_bounds
from kvrelay.launch.child import Parent
from kvrelay.launch.local_cluster import run_cluster
from kvrelay.launch.process import Progress, configure_logging, run_until_signal
from kvrelay.launch.requirements import require
from kvrelay.launch.secrets import with_made_secrets
from kvrelay_common.settings.cluster import ClusterSettings, ServeSettings
from kvrelay_proto.errors import StartupError


def launch(
    settings: ClusterSettings, progress: Progress, on_ready: Callable[[str, str], object], nodes: bool = True
) -> Coroutine[Any, Any, None]:
    """What runs a coordinator in this process, with or without nodes."""
    _check(settings, nodes)
    return run_cluster(with_made_secrets(settings), progress, on_ready, nodes)


def deploy(
    settings: ServeSettings, file: dict[str, Any], progress: Progress, on_ready: Callable[[str, str], object]
) -> Coroutine[Any, Any, None]:
    """What runs a deployment that can be changed, here or on Ray. Call it before the event loop starts."""
    from kvrelay.launch.changes.revisions import first_revision

    _check(settings, nodes=True)
    first = first_revision(settings, file)
    if not settings.ray_address:
        from kvrelay.launch.local_deployment import run_deployment

        return run_deployment(first, progress, on_ready)
    from kvrelay.launch.ray_cluster.connection import connect

    require(settings, nodes=False)
    connect(settings.ray_address, settings.deployment, show_logs=not settings.detach)
    from kvrelay.launch.ray_cluster.driver import run_on_ray

    return run_on_ray(first, progress, on_ready)


def _check(settings: ClusterSettings, nodes: bool) -> None:
    check_parser_names(settings.tool_call_parser, settings.reasoning_parser)
    check_bounds(settings, has_launcher=nodes)


def main() -> None:
    parent = Parent()
    parent.when_gone(lambda: os.kill(os.getpid(), signal.SIGINT))
    os.environ.update(parent.orders["hub_tokens"])  # for the download. Children are started without them
    settings = ServeSettings(**parent.orders["settings"])
    configure_logging("coordinator", settings.log_level, settings.log_format)

    def progress(who: str, what: str) -> None:
        parent.report(who=who, progress=what)

    def on_ready(url: str, grpc_address: str) -> None:
        parent.report(url=url, grpc_address=grpc_address)

    try:
        if settings.ray_address:
            cluster = deploy(settings, {}, progress, on_ready)
        else:
            cluster = launch(settings, progress, on_ready, parent.orders["nodes"])
    except StartupError as error:
        parent.report(error=str(error))
        raise SystemExit(1) from None
    run_until_signal(cluster, lambda error: parent.report(error=error))


if __name__ == "__main__":
    main()
