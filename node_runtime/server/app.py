"""Puts a native node together: loads the model, exports the pool, serves gRPC and joins its coordinators."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from kvrelay_proto.epochs import new_epoch
from kvrelay_proto.v1 import common_pb2, node_pb2, profiling_pb2
from node_runtime.distributed.workers import Workers
from node_runtime.engine.core import Engine, Runner
from node_runtime.kv_transfer.lease_socket import serve_lease_socket
from node_runtime.kv_transfer.links import Links, LocalPool
from node_runtime.kv_transfer.sender import KVSender
from node_runtime.kv_transfer.transports import Exporter, Region
from node_runtime.profiling.service import NodeProfiler
from node_runtime.server.block_usage import HOLDERS_SERVICE, Holders, native_holding
from node_runtime.server.node import Node, Role
from node_runtime.server.node_server import NodeServer
from node_runtime.server.service import NativeCommonCalls
from node_runtime.settings import HostSettings
from node_runtime.step_costs.cost_estimator import CostEstimator
from node_runtime.step_costs.fit import StepFit
from node_runtime.step_costs.hardware import describe_hardware
from node_runtime.step_costs.probing import probe_costs
from node_runtime.worker.model_runner import ModelRunner


class PooledRunner(Runner, Protocol):
    """A runner, with what other nodes need to read its pool."""

    region: Region
    array_blocks: int
    device_name: str


@dataclass(frozen=True, slots=True)
class HostedNode:
    node: Node
    runner: PooledRunner
    run: Callable[[], Coroutine[Any, Any, None]]  # as Duties.run


@contextlib.asynccontextmanager
async def host_node(
    folder: Path,
    load_runner: Callable[[], PooledRunner],
    settings: HostSettings,
    kits: Sequence[Role],
    workers: Workers | None = None,
) -> AsyncIterator[HostedNode]:
    """Serves every kit's calls, and schedules by the policy of the one that `settings` names."""
    role = common_pb2.Role.Value(f"ROLE_{settings.role.upper()}")
    serving = NodeServer(folder, settings)
    server, peers = serving.rpc, serving.peers
    async with contextlib.AsyncExitStack() as stack:
        device_thread = ThreadPoolExecutor(1, thread_name_prefix="kvrelay-device")
        stack.callback(device_thread.shutdown, wait=False, cancel_futures=True)
        runner = await asyncio.get_running_loop().run_in_executor(device_thread, load_runner)
        exporter = Exporter(runner.region, settings.host, settings.kv_transport, peers.tls, settings.ports)
        stack.callback(exporter.close)

        kit = next(each for each in kits if each.role == role)
        costs, hardware = None, node_pb2.NodeInfo()
        if isinstance(runner, ModelRunner):
            fit, hardware = await asyncio.get_running_loop().run_in_executor(device_thread, _measure, runner)
            costs = CostEstimator(fit, settings.itl_slo_ms)
        vocabulary = runner.vocabulary if isinstance(runner, ModelRunner) else None
        engine = Engine(runner, device_thread, kit.policy, new_epoch(), costs, vocabulary)
        stack.callback(engine.steps.close)
        if engine.masks and runner.device_name != "cpu":
            engine.masks.server.start()  # a CPU node spares its cores and memory until a grammar comes
        info = serving.describe(
            epoch=engine.epoch,
            backend="native",
            layout=runner.layout,
            device=runner.device_name,
            max_model_len=runner.max_model_len,
            max_num_seqs=runner.max_num_seqs,
        )
        info.MergeFrom(hardware)
        links = Links(
            LocalPool(runner.layout, runner.array_blocks, runner.region),
            settings.kv_transport,
            settings.silence_seconds,
            engine.steps.marks,
            peers,
            workers,
        )
        node = Node(info, engine, links, settings.lease_seconds, {each.role: each.policy for each in kits})
        node.set_role(kit.role)
        exported = node_pb2.ExportedPool(
            layout=runner.layout,
            array_blocks=runner.array_blocks,
            endpoints=exporter.endpoints,
        )
        if workers:
            exported.other_ranks.extend(await workers.pools())
            info.ranks.extend([node_pb2.Rank(pid=info.pid, device=info.device), *workers.ranks])
        lender = KVSender(engine, exported)
        if lease_socket := await stack.enter_async_context(serve_lease_socket(lender.read)):
            exported.lease_socket.CopyFrom(lease_socket)
        services = node_pb2.DESCRIPTOR.services_by_name
        server.add(services["Node"], NativeCommonCalls(node), *(each.calls(node) for each in kits))
        server.add(services["KvExport"], lender)
        server.add(HOLDERS_SERVICE, Holders(engine, native_holding))
        profiler = NodeProfiler(info, engine.steps.marks, device_thread, settings.profiler_dir)
        stack.push_async_callback(profiler.close)
        server.add(profiling_pb2.DESCRIPTOR.services_by_name["NodeProfiling"], profiler)
        duties = await serving.start(node, engine.steps, stack)
        yield HostedNode(node, runner, duties.run)


def _measure(runner: ModelRunner) -> tuple[StepFit, node_pb2.NodeInfo]:
    """The first fit of the node's costs, and what a router must know besides."""
    hardware = describe_hardware(runner.device_name, runner.max_num_batched_tokens, runner.layout.width)
    return probe_costs(runner, hardware), node_pb2.NodeInfo(
        hardware=hardware.name,
        device_id=hardware.device_id,
        device_share=hardware.device_share,
        max_num_batched_tokens=runner.max_num_batched_tokens,
        pipeline_depth=runner.pipeline_depth,
        padded_sizes=hardware.padded_sizes,
    )
