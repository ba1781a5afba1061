"""A model runner of several CPU ranks, whose workers are threads of the test's process."""

import contextlib
import queue
import tempfile
from concurrent.futures import ThreadPoolExecutor

from node_runtime.distributed.channels import Rendezvous
from node_runtime.distributed.group import RankGroup
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.runner_driver import poison_pool


@contextlib.contextmanager
def cpu_ranks(folder, tp_size, **settings):
    """Gives rank 0's runner, which `generate` can drive. The all-reduces go through Gloo."""
    engine = EngineSettings(tensor_parallel_size=tp_size, **{"threads": 1, "kv_blocks": 256, **settings})
    plans = {rank: queue.SimpleQueue() for rank in range(1, tp_size)}

    def load(rank):
        own = engine.for_rank(rank)
        runner = ModelRunner(folder, own, ranks=(group := RankGroup(own, Rendezvous(0, rendezvous.fileno()))))
        poison_pool(runner)
        return runner, group

    def work(rank):
        runner, _ = load(rank)
        while plan := plans[rank].get():
            runner.launch(plan)

    def broadcast(plan):
        for each in plans.values():
            each.put(plan)

    with tempfile.TemporaryFile() as rendezvous, ThreadPoolExecutor(tp_size) as threads:
        workers = [threads.submit(work, rank) for rank in plans]
        try:
            runner, group = load(0)
            group.broadcast_plan = broadcast
            yield runner
        finally:
            broadcast(None)
        for worker in workers:
            worker.result()
