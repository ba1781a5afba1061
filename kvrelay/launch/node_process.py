"""A node's process. It is given both roles, and starts in the one that its settings name."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path

from decode_node.service import DECODE_ROLE
from kvrelay.launch.child import Parent
from kvrelay.launch.importing import lasting_imports
from kvrelay.launch.preflight import check_layout
from kvrelay.launch.process import configure_logging, on_sigterm, run_until_signal, settle_in
from kvrelay.launch.rank_process import start_rank
from kvrelay_common.built_engines import is_engine_model
from kvrelay_common.rpc import join_address
from kvrelay_common.secret_store import recorded
from kvrelay_common.tracing import exporting_traces
from kvrelay_proto.errors import StartupError
from node_runtime.distributed.channels import RankSockets, Rendezvous
from node_runtime.distributed.hosts import OtherHosts, run_host
from node_runtime.distributed.node_ranks import NodeRanks, start_node_ranks, start_replica_ranks
from node_runtime.distributed.workers import CAUSE_SECONDS, RanksDisconnected
from node_runtime.engine.backend import StartBackend
from node_runtime.server.app import host_node
from node_runtime.settings import EngineSettings, HostSettings
from prompt_node.service import PROMPT_ROLE


async def run_node(
    folder: Path, engine: EngineSettings, host: HostSettings, report: Callable[..., None]
) -> None:
    """Reports `progress=phrase` while loading, and then `address=` and `epoch=` of the Node service.

    The first host of several also reports `master_port=`. The others report only progress.
    """
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(exporting_traces(host.node_id, host.otlp_traces_endpoint))
        check_layout(folder, engine.layout)
        if engine.layout.ranks == 1:
            await _serve(folder, engine, host, report)
            return
        start = functools.partial(start_rank, folder)
        if host.node_rank:
            report(progress=f"joining the node's first host as host {host.node_rank}")
            await run_host(engine, host, start, on_sigterm)
            return
        other_hosts = None
        if engine.nnodes > 1:
            other_hosts = await stack.enter_async_context(OtherHosts.gather(engine, host, report))
        # The others start before this process imports torch, so that all ranks import it at once.
        ranks = await stack.enter_async_context(start_node_ranks(engine, host, start, other_hosts))
        await ranks.supervise(_serve(folder, engine, host, report, ranks))


async def _run_replica(folder: Path, engine: EngineSettings, host: HostSettings, parent: Parent) -> None:
    """A replica other than the first. Rank 0 ends it."""
    sockets, rendezvous = (
        RankSockets.inherited(parent.orders["sockets"]),
        Rendezvous(*parent.orders["rendezvous"]),
    )
    start = functools.partial(start_rank, folder)
    with exporting_traces(host.node_id, host.otlp_traces_endpoint):
        async with start_replica_ranks(engine, host, start, sockets, rendezvous) as ranks:
            try:
                await ranks.supervise(_serve(folder, engine, host, parent.report, ranks))
            except RanksDisconnected:
                await asyncio.sleep(CAUSE_SECONDS)  # so that rank 0 blames the rank that failed first
                raise
            await asyncio.Event().wait()


async def _serve(
    folder: Path,
    engine: EngineSettings,
    host: HostSettings,
    report: Callable[..., None],
    ranks: NodeRanks | None = None,
) -> None:
    backend = _backend(folder, engine, lambda phrase: report(progress=phrase), ranks)
    replicas = ranks.replicas if ranks else None
    async with host_node(folder, backend, host, (PROMPT_ROLE, DECODE_ROLE), replicas) as hosted:
        on_sigterm(hosted.node.drain)
        settle_in()
        info = hosted.node.info
        with recorded(host.host, info.port, cluster_token=host.cluster_token):
            report(address=join_address(info.host, info.port), epoch=info.epoch)
            await hosted.run()


def _backend(
    folder: Path, engine: EngineSettings, progress: Callable[[str], None], ranks: NodeRanks | None
) -> StartBackend:
    """Each backend is imported only if it is used, because the two need different libraries."""
    if engine.backend == "trtllm":
        from node_runtime.backends.trtllm.backend import trtllm_backend

        return trtllm_backend(folder, engine, progress)
    if is_engine_model(folder):
        raise StartupError("the model is a built engine, which only TensorRT-LLM runs. Add --backend trtllm.")
    progress("importing torch")
    with lasting_imports():
        from node_runtime.backends.native import native_backend
        from node_runtime.server.rank_worker import load_first_rank

    return native_backend(functools.partial(load_first_rank, folder, engine, progress, ranks), ranks)


def main() -> None:
    parent = Parent()
    # Exiting cleans everything up, because the pool's shared memory has no name.
    parent.when_gone(lambda: os._exit(0))
    orders = parent.orders
    if orders.get("from_main_thread"):  # any other thread may end while its program goes on
        parent.die_with_thread()
    engine, host = EngineSettings(**orders["engine"]), HostSettings(**orders["host"])
    configure_logging(host.node_id or host.role, orders["log_level"], host.log_format)
    folder = Path(orders["folder"])
    run_until_signal(
        _run_replica(folder, engine, host, parent)
        if engine.rank
        else run_node(folder, engine, host, parent.report),
        lambda error: parent.report(error=error),
    )


if __name__ == "__main__":
    main()
