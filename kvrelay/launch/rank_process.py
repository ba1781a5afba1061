"""The processes of a node's other ranks. None can outlive the process that started it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
from pathlib import Path

from kvrelay.launch.child import Child, Parent
from kvrelay.launch.importing import lasting_imports
from kvrelay.launch.process import configure_logging, engine_variables, run_until_signal, settle_in
from kvrelay_proto.errors import StartupError
from node_runtime.distributed.channels import RankSockets, Rendezvous
from node_runtime.distributed.workers import Worker
from node_runtime.settings import EngineSettings, HostSettings


def start_rank(folder: Path, engine: EngineSettings, host: HostSettings, rendezvous: Rendezvous) -> Worker:
    """Call it on the main thread: the system kills the rank when the thread that started it ends."""
    if sys.platform != "linux":
        raise StartupError("a node of several ranks needs Linux. Leave the parallel sizes out.")
    loop, (ours, theirs) = asyncio.get_running_loop(), RankSockets.pair()
    if rendezvous.host:  # only rank 0 listens there
        rendezvous = rendezvous._replace(descriptor=None)
    orders = {
        "folder": str(folder),
        "engine": engine.model_dump(),
        "host": host.model_dump(),
        "log_level": logging.getLevelName(logging.getLogger("kvrelay").getEffectiveLevel()).lower(),
        "sockets": theirs.descriptors,
        "rendezvous": rendezvous,
        "from_main_thread": True,
    }
    # A replica's first rank serves as a node does.
    module = "rank_process" if engine.rank % engine.layout.replica_ranks else "node_process"
    shared = [] if rendezvous.descriptor is None else [rendezvous.descriptor]
    with contextlib.closing(theirs):
        child = Child(
            f"kvrelay.launch.{module}", orders, engine_variables(engine), [*theirs.descriptors, *shared]
        )
    why_ended: asyncio.Future[str] = loop.create_future()

    def wait() -> None:
        *_, last = child.reports()
        child.stop()
        loop.call_soon_threadsafe(why_ended.set_result, last["exited"])

    threading.Thread(target=wait, name=f"kvrelay-rank-{engine.rank}", daemon=True).start()
    return Worker(engine.rank, child.pid, engine.device, ours, why_ended, child.kill)


async def _run(parent: Parent, engine: EngineSettings, host: HostSettings) -> None:
    # A supervisor may signal all of a node's processes, and the node needs this one while it drains.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, lambda: None)
    with lasting_imports():
        from node_runtime.server.rank_worker import run_worker

    orders = parent.orders
    sockets, rendezvous = RankSockets.inherited(orders["sockets"]), Rendezvous(*orders["rendezvous"])
    await run_worker(Path(orders["folder"]), engine, host, sockets, rendezvous, settle_in)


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
