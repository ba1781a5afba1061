"""The worker processes of a node's other ranks. They are children of rank 0, and cannot outlive it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import AsyncIterator
from pathlib import Path

from kvrelay.launch.child import Child, Parent
from kvrelay.launch.importing import lasting_imports
from kvrelay.launch.process import configure_logging, engine_variables, run_until_signal, settle_in
from kvrelay_proto.errors import StartupError
from node_runtime.distributed.channels import RankSockets
from node_runtime.distributed.workers import Worker, Workers
from node_runtime.settings import EngineSettings, HostSettings


@contextlib.asynccontextmanager
async def start_workers(folder: Path, engine: EngineSettings, host: HostSettings) -> AsyncIterator[Workers]:
    """Call it on the main thread: the system kills them when the thread that started them ends."""
    if sys.platform != "linux":
        raise StartupError("a node of several ranks needs Linux. Leave --tensor-parallel-size out.")
    with tempfile.TemporaryFile() as rendezvous:
        workers = [
            _start(folder, engine.for_rank(rank), host, rendezvous.fileno())
            for rank in range(1, engine.tensor_parallel_size)
        ]
        async with Workers.connect(workers, rendezvous.fileno()) as connected:
            yield connected


def _start(folder: Path, engine: EngineSettings, host: HostSettings, rendezvous_file: int) -> Worker:
    loop, (ours, theirs) = asyncio.get_running_loop(), RankSockets.pair()
    orders = {
        "folder": str(folder),
        "engine": engine.model_dump(),
        "host": host.model_dump(),
        "log_level": logging.getLevelName(logging.getLogger("kvrelay").getEffectiveLevel()).lower(),
        "sockets": theirs.descriptors,
        "rendezvous_file": rendezvous_file,
    }
    with contextlib.closing(theirs):
        child = Child(
            "kvrelay.launch.rank_process",
            orders,
            engine_variables(engine),
            [*theirs.descriptors, rendezvous_file],
        )
    why_ended: asyncio.Future[str] = loop.create_future()

    def wait() -> None:
        *_, last = child.reports()
        child.stop()
        loop.call_soon_threadsafe(why_ended.set_result, last["exited"])

    threading.Thread(target=wait, name=f"kvrelay-rank-{engine.rank}", daemon=True).start()
    return Worker(engine.rank, child.pid, engine.device, ours, why_ended, child.kill)


async def _run(parent: Parent, engine: EngineSettings, host: HostSettings) -> None:
    # A supervisor may signal all of a node's processes, and rank 0 needs this one while it drains.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, lambda: None)
    with lasting_imports():
        from node_runtime.server.rank_worker import run_worker

    orders = parent.orders
    sockets = RankSockets.inherited(orders["sockets"])
    await run_worker(Path(orders["folder"]), engine, host, sockets, orders["rendezvous_file"], settle_in)


def main() -> None:
    parent = Parent()
    parent.die_with_thread()
    parent.when_gone(lambda: os._exit(0))
    engine, host = EngineSettings(**parent.orders["engine"]), HostSettings(**parent.orders["host"])
    name = f"{host.node_id or host.role} rank {engine.rank}"
    configure_logging(name, parent.orders["log_level"], host.log_format)
    run_until_signal(_run(parent, engine, host), lambda error: parent.report(error=error))


if __name__ == "__main__":
    main()
