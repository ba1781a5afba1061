"""Starts a model's node as a child process."""

from __future__ import annotations

import math
import threading
from collections import deque
from pathlib import Path

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_engine.errors import invalid
from kvrelay.adapters.llm_engine.options import BLOCKS, PORT_RANGE, ModelOptions
from kvrelay.launch.child import Child
from kvrelay.launch.local_nodes import start_node
from kvrelay.launch.placement import NodePlan, device_memory, engine_settings, node_devices, usable_gpus
from kvrelay.launch.preflight import check_layouts, fetch_model
from kvrelay.launch.requirements import require
from kvrelay_common.auth import require_token_off_loopback
from kvrelay_common.secret_store import local_token
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import StartupError
from node_runtime.hardware.host_limits import usable_cores
from node_runtime.settings import HostSettings

_OPTION_OF_FLAG = {
    "--kv-blocks": BLOCKS,
    "--port-range or --host": PORT_RANGE,
    "--port-range": PORT_RANGE,
    "--port or --host": "llm.ClusterInfo",
    "--host": "llm.ClusterInfo",
    "--tensor-parallel-size": "kvrelay.TensorParallelSize",
    "--cluster-token": "kvrelay.ClusterToken",
}


def host_model(options: ModelOptions, models_to_come: int) -> tuple[Child, str]:
    """Returns the node and its address. A GPU's memory is shared with the models that have yet to start."""
    settings = options.settings
    try:
        require_token_off_loopback(options.listen[0], settings.cluster_token)
        plan = _plan(options, models_on_gpu=1 + models_to_come)
        check_layouts(settings)
        folder: Path = fetch_model(settings)
    except StartupError as error:
        raise invalid(_with_option_names(str(error))) from None
    child = start_node(folder, plan, settings.log_level)
    reports = child.reports()
    try:
        last = next(report for report in reports if "address" in report or "exited" in report)
        if "exited" in last:
            raise _start_failure(last["exited"])
    except BaseException:
        child.stop()
        raise
    threading.Thread(target=deque, args=(reports, 0), name="kvrelay-node-reports", daemon=True).start()
    return child, last["address"]


def _plan(options: ModelOptions, models_on_gpu: int) -> NodePlan:
    settings = read_settings(
        **options.settings.model_dump(exclude_unset=True),
        kv_blocks=options.blocks,
        block_size=options.block_size,
        max_model_len=options.max_seq_len,
        max_num_seqs=options.slots,
    )
    require(settings)
    engine = engine_settings(settings, *node_devices(settings, options.device_id))
    if gpus := usable_gpus(settings):
        if options.device_id >= gpus:
            raise invalid(f"ge.exec.deviceId is {options.device_id}. It must be from 0 to {gpus - 1}.")
        free, total = min(map(device_memory, engine.rank_devices))
        budget = min(free // models_on_gpu, int(total * settings.gpu_memory_utilization))
        budget //= math.ceil(engine.tensor_parallel_size / gpus)
        engine = engine.replace(memory_budget_bytes=budget)
    if engine.tensor_parallel_size > 1:
        engine = engine.replace(threads=max(1, usable_cores() // engine.tensor_parallel_size))
    host = HostSettings(
        role="decode" if options.is_decoder else "prompt",
        cluster_id=options.cluster_id,
        host=options.listen[0],
        port=options.listen[1],
        port_range=options.port_range,
        kv_transport=settings.kv_transport,
        lease_seconds=settings.lease_seconds,
        cluster_token=settings.cluster_token or local_token(),
        tls_dir=settings.tls_dir,
    )
    return NodePlan(engine, host)


def _with_option_names(cause: str) -> str:
    """A node's errors name the flags of `kvrelay serve`, which this replaces with the engine's options."""
    for flag, option in _OPTION_OF_FLAG.items():
        cause = cause.replace(flag, option)
    return cause


def _start_failure(cause: str) -> LLMException:
    is_full = "too little memory" in cause or "memory is left" in cause
    status = LLMStatusCode.LLM_DEVICE_OUT_OF_MEMORY if is_full else LLMStatusCode.LLM_FAILED
    return LLMException(f"the node did not start: {_with_option_names(cause)}", status)
