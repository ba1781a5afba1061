"""A node's process. It is given both roles, and starts in the one that its settings name."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from kvrelay.launch.child import Parent
from kvrelay.launch.importing import lasting_imports
from kvrelay.launch.preflight import check_parallel_size
from kvrelay.launch.process import configure_logging, on_sigterm, run_until_signal, settle_in
from kvrelay.launch.rank_process import start_workers
from kvrelay_common.built_engines import is_engine_model
from kvrelay_common.secret_store import recorded
from kvrelay_common.tracing import exporting_traces
from kvrelay_proto.errors import StartupError
from node_runtime.distributed.workers import Workers
from node_runtime.settings import EngineSettings, HostSettings


async def run_node(
    folder: Path, engine: EngineSettings, host: HostSettings, report: Callable[..., None]
) -> None:
    """Reports `progress=phrase` while loading, and then `address=` and `epoch=` of the Node service."""
    with exporting_traces(host.node_id, host.otlp_traces_endpoint):
        if engine.tensor_parallel_size == 1:
            await _serve(folder, engine, host, report)
            return
        check_parallel_size(folder, engine.tensor_parallel_size)
        # Before this process imports torch, so that all ranks do so at once.
        async with start_workers(folder, engine, host) as workers:
            await workers.supervise(_serve(folder, engine, host, report, workers))


async def _serve(
    folder: Path,
    engine: EngineSettings,
    host: HostSettings,
    report: Callable[..., None],
    workers: Workers | None = None,
) -> None:
    from kvrelay_common.rpc import join_address

    async with _host(folder, engine, host, lambda phrase: report(progress=phrase), workers) as hosted:
        on_sigterm(hosted.node.drain)
        settle_in()
        info = hosted.node.info
        with recorded(host.host, info.port, cluster_token=host.cluster_token):
            report(address=join_address(info.host, info.port), epoch=info.epoch)
            await hosted.run()


def _host(
    folder: Path,
    engine: EngineSettings,
    host: HostSettings,
    progress: Callable[[str], None],
    workers: Workers | None,
) -> AbstractAsyncContextManager[Any]:
    if engine.backend == "trtllm":
        from node_runtime.backends.trtllm.host import host_trtllm_node

        return host_trtllm_node(folder, engine, host, progress)
    if is_engine_model(folder):
        raise StartupError("the model is a built engine, which only TensorRT-LLM runs. Add --backend trtllm.")
    progress("importing torch")
    with lasting_imports():
        from decode_node.service import DECODE_ROLE
        from node_runtime.server.app import host_node
        from node_runtime.server.rank_worker import load_rank_zero
        from prompt_node.service import PROMPT_ROLE

    load = functools.partial(load_rank_zero, folder, engine, progress, workers)
    return host_node(folder, load, host, (PROMPT_ROLE, DECODE_ROLE), workers)


def main() -> None:
    parent = Parent()
    # The pool's shared memory has no name, so there is nothing to clean up that exiting does not.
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
