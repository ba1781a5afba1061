"""Starts a coordinator's API servers. As a program, it is one of them."""

from __future__ import annotations

import asyncio
import functools
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvrelay.launch.child import Child, Parent
from kvrelay.launch.importing import lasting_imports
from kvrelay.launch.process import configure_logging, on_sigterm, run_until_signal, settle_in
from kvrelay_common.settings.cluster import ClusterSettings
from node_runtime.hardware.host_limits import usable_cores

if TYPE_CHECKING:
    from coordinator.api_servers.supervisor import ApiServerLauncher

_CORES_FOR_EACH = 3
# More could write no more tokens than one dispatcher relays.
_MOST_BY_DEFAULT = 8


def api_server_count(settings: ClusterSettings) -> int:
    return settings.api_server_count or max(1, min(usable_cores() // _CORES_FOR_EACH, _MOST_BY_DEFAULT))


def api_server_launcher(settings: ClusterSettings) -> ApiServerLauncher | None:
    """None if one front end is wanted, which is then the coordinator's own."""
    from coordinator.api_servers.supervisor import ApiServerLauncher

    count = api_server_count(settings)
    return ApiServerLauncher(count, functools.partial(_spawn, settings)) if count > 1 else None


def _spawn(settings: ClusterSettings, name: str, descriptors: Sequence[int]) -> Child:
    orders = {"link": descriptors[0], "logging": (name, settings.log_level, settings.log_format)}
    return Child("kvrelay.launch.api_server_process", orders, descriptors=descriptors)


async def _serve(connection: socket.socket) -> None:
    with lasting_imports():
        from coordinator.api_servers.server import ApiServer

    server, terminated = ApiServer(settle_in), asyncio.Event()
    on_sigterm(terminated.set)

    async def drain_when_terminated() -> None:
        await terminated.wait()
        await server.drain()

    draining = asyncio.create_task(drain_when_terminated())
    await server.run(connection)
    draining.cancel()


def main() -> None:
    parent = Parent()
    parent.die_with_thread()
    configure_logging(*parent.orders["logging"])
    connection = socket.socket(fileno=parent.orders["link"])
    run_until_signal(_serve(connection), lambda error: parent.report(error=error))


if __name__ == "__main__":
    main()
