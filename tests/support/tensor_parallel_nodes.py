"""Nodes of several ranks in a lab. Rank 0 is in the test's process, where a test can hold it up."""

import asyncio
import contextlib
import functools
import os

from decode_node.service import DECODE_ROLE
from kvrelay.launch.rank_process import start_rank
from kvrelay_proto.layout import block_bytes
from node_runtime.backends.native import native_backend
from node_runtime.distributed.channels import RankSockets
from node_runtime.distributed.node_ranks import start_node_ranks, start_replica_ranks
from node_runtime.distributed.workers import Worker
from node_runtime.server.app import host_node
from node_runtime.server.rank_worker import load_first_rank, run_worker
from node_runtime.settings import EngineSettings, HostSettings
from prompt_node.service import PROMPT_ROLE
from tests.support.in_process import LocalNode, until

# The replicas that run in this process, by their node's key and their rank.
_HOSTED = {}


async def serve_replica(folder, engine, host, ranks):
    load = functools.partial(load_first_rank, folder, engine, lambda phrase: None, ranks)
    roles, key = (PROMPT_ROLE, DECODE_ROLE), (ranks.rendezvous.node_key, engine.rank)
    async with host_node(folder, native_backend(load, ranks), host, roles, ranks.replicas) as _HOSTED[key]:
        try:
            await _HOSTED[key].run()
        finally:
            del _HOSTED[key]


def workers_on_threads(folder, engine, host, rendezvous, **their_settings):
    """Starts a rank in a moment, where a process takes seconds."""
    (ours, theirs), engine = RankSockets.pair(), engine.replace(**their_settings)

    async def run_replica():
        start = functools.partial(workers_on_threads, folder)
        async with start_replica_ranks(engine, host, start, theirs, rendezvous) as ranks:
            await ranks.supervise(serve_replica(folder, engine, host, ranks))
            await asyncio.Event().wait()

    is_worker = engine.rank % engine.layout.replica_ranks
    task = asyncio.create_task(
        run_worker(folder, engine, host, theirs, rendezvous, lambda: None) if is_worker else run_replica()
    )
    ended = asyncio.get_running_loop().create_future()
    task.add_done_callback(lambda _: ended.set_result(task.cancelled() or str(task.exception())))
    return Worker(engine.rank, os.getpid(), engine.device, ours, ended, task.cancel)


async def tensor_parallel_node(lab, role, size, workers=start_rank, **settings):
    """As `lab.node`, in any layout. The node's `life` is a task that ends as its process would.

    Its `replicas` are those that run in this process, itself first.
    """
    settings = {"kv_blocks": 64, "max_num_batched_tokens": 32, "threads": 1, **settings}
    own = {name: settings.pop(name) for name in HostSettings.model_fields if name in settings}
    engine, folder = EngineSettings(tensor_parallel_size=size, **settings), lab.folder
    if engine.layout.ranks == 1:
        return await lab.node(role, **settings, **own)
    host, keys = HostSettings(role=role, join=(lab.coordinator.grpc_address,), **own), []

    async def live():
        async with start_node_ranks(engine, host, functools.partial(workers, folder)) as ranks:
            keys.append(ranks.rendezvous.node_key)
            await ranks.supervise(serve_replica(folder, engine, host, ranks))

    life = asyncio.create_task(live())
    stack = await lab._stack.enter_async_context(contextlib.AsyncExitStack())
    stack.push_async_callback(asyncio.gather, life, return_exceptions=True)
    stack.callback(life.cancel)
    await until(lambda: life.done() or (keys and (keys[0], 0) in _HOSTED), "the node has loaded")
    if life.done():
        life.result()
    node = LocalNode(_HOSTED[keys[0], 0], stack)
    await lab.joined(node)
    others = sorted(rank for key, rank in _HOSTED if key == keys[0] and rank)
    node.life, node.replicas = life, [node, *(LocalNode(_HOSTED[keys[0], rank], stack) for rank in others)]

    def is_at_rest():
        """A thread that waits for another replica's step could not be ended."""
        loops = [each.engine.steps for each in node.replicas]
        return life.done() or not any(
            each.lockstep and (each.lockstep.owes_step or each._idle_in_flight) for each in loops
        )

    stack.push_async_callback(until, is_at_rest, "the replicas have taken their last steps")
    return node


def bytes_for(node, tokens):
    """What a node's ranks hold together for so many tokens."""
    layout = node.info.layout
    return -(-tokens // layout.block_size) * layout.width * block_bytes(layout)
