"""A node's process. It is given both roles, and starts in the one that its settings name."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path

from decode_node.service import DECODE_ROLE
from kvrelay.launch.child import Parent
from kvrelay.launch.importing import lasting_imports
from kvrelay.launch.preflight import check_parallel_size
from kvrelay.launch.process import configure_logging, on_sigterm, run_until_signal, settle_in
from kvrelay.launch.rank_process import start_workers
from kvrelay_common.built_engines import is_engine_model
from kvrelay_common.rpc import join_address
from kvrelay_common.secret_store import recorded
from kvrelay_common.tracing import exporting_traces
from kvrelay_proto.errors import StartupError
from node_runtime.distributed.workers import Workers
from node_runtime.engine.backend import StartBackend
from node_runtime.server.app import host_node
from node_runtime.settings import EngineSettings, HostSettings
from prompt_node.service import PROMPT_ROLE


async def run_node(
    folder: Path, engine: EngineSettings, host: HostSettings, report: Callable[..., None]
) -> None:
    """Reports `progress=phrase` while loading, and then `address=` and `epoch=` of the Node service."""
    with exporting_traces(host.node_id, host.otlp_traces_endpoint):
        if engine.tensor_parallel_size == 1:
            await _serve(folder, engine, host, report)
            return
        check_parallel_size(folder, engine.tensor_parallel_size)
        # The workers start before this process imports torch, so that all ranks import it at once.
        async with start_workers(folder, engine, host) as workers:
            await workers.supervise(_serve(folder, engine, host, report, workers))


async def _serve(
    folder: Path,
    engine: EngineSettings,
    host: HostSettings,
    report: Callable[..., None],
    workers: Workers | None = None,
) -> None:
    backend = _backend(folder, engine, lambda phrase: report(progress=phrase), workers)
    async with host_node(folder, backend, host, (PROMPT_ROLE, DECODE_ROLE)) as hosted:
        on_sigterm(hosted.node.drain)
        settle_in()
        info = hosted.node.info
        with recorded(host.host, info.port, cluster_token=host.cluster_token):
            report(address=join_address(info.host, info.port), epoch=info.epoch)
            await hosted.run()


def _backend(
    folder: Path, engine: EngineSettings, progress: Callable[[str], None], workers: Workers | None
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
        from node_runtime.server.rank_worker import load_rank_zero

    return native_backend(functools.partial(load_rank_zero, folder, engine, progress, workers), workers)


def main() -> None:
    parent = Parent()
    # Exiting cleans everything up, because the pool's shared memory has no name.
    parent.when_gone(lambda: os._exit(0))
    orders = parent.orders
    if orders.get("from_main_thread"):  # any other thread may end while its program goes on
        parent.die_with_thread()
    engine, host = EngineSettings(**orders["engine"]), HostSettings(**orders["host"])
    configure_logging(host.node_id or host.role, orders["log_level"], host.log_format)
    run_until_signal(
        run_node(Path(orders["folder"]), engine, host, parent.report),
        lambda error: parent.report(error=error),
    )


if __name__ == "__main__":
    main()
