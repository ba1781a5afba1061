"""Nodes of several ranks in a lab. Rank 0 is in the test's process, where a test can hold it up."""

import asyncio
import contextlib
import functools
import os
import tempfile

from decode_node.service import DECODE_ROLE
from kvrelay.launch.rank_process import start_workers
from kvrelay_proto.layout import block_bytes
from node_runtime.backends.native import native_backend
from node_runtime.distributed.channels import RankSockets
from node_runtime.distributed.workers import Worker, Workers
from node_runtime.server.app import host_node
from node_runtime.server.rank_worker import load_rank_zero, run_worker
from node_runtime.settings import EngineSettings, HostSettings
from prompt_node.service import PROMPT_ROLE
from tests.support.in_process import LocalNode


@contextlib.asynccontextmanager
async def workers_on_threads(folder, engine, host, **their_settings):
    """They start in a moment, where a process takes seconds."""

    def start(rank):
        ours, theirs = RankSockets.pair()
        own = engine.for_rank(rank).replace(**their_settings)
        task = asyncio.create_task(run_worker(folder, own, host, theirs, rendezvous.fileno(), lambda: None))
        ended = asyncio.get_running_loop().create_future()
        task.add_done_callback(lambda _: ended.set_result(task.cancelled() or str(task.exception())))
        return Worker(rank, os.getpid(), own.device, ours, ended, task.cancel)

    with tempfile.TemporaryFile() as rendezvous:
        async with Workers.connect(
            [*map(start, range(1, engine.tensor_parallel_size))], rendezvous.fileno()
        ) as workers:
            yield workers


async def tensor_parallel_node(lab, role, size, workers=start_workers, **settings):
    """As `lab.node`. The node's `life` is a task that ends as its process would."""
    settings = {"kv_blocks": 64, "max_num_batched_tokens": 32, "threads": 1, **settings}
    if size == 1:
        return await lab.node(role, **settings)
    own = {name: settings.pop(name) for name in HostSettings.model_fields if name in settings}
    host = HostSettings(role=role, join=(lab.coordinator.grpc_address,), **own)
    engine, folder = EngineSettings(tensor_parallel_size=size, **settings), lab.folder
    hosted = asyncio.get_running_loop().create_future()

    async def serve(connected):
        load = functools.partial(load_rank_zero, folder, engine, lambda phrase: None, connected)
        async with host_node(
            folder, native_backend(load, connected), host, (PROMPT_ROLE, DECODE_ROLE)
        ) as node:
            hosted.set_result(node)
            await node.run()

    async def live():
        async with workers(folder, engine, host) as connected:
            await connected.supervise(serve(connected))

    life = asyncio.create_task(live())
    stack = await lab._stack.enter_async_context(contextlib.AsyncExitStack())
    stack.push_async_callback(asyncio.gather, life, return_exceptions=True)
    stack.callback(life.cancel)
    await next(asyncio.as_completed([hosted, life]))
    node = LocalNode(hosted.result(), stack)
    node.life = life
    await lab.joined(node)
    return node


def bytes_for(node, tokens):
    """What a node's ranks hold together for so many tokens."""
    layout = node.info.layout
    return -(-tokens // layout.block_size) * layout.width * block_bytes(layout)
