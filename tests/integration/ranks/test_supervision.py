"""A served node of two ranks: what it shows, where it listens, and how it is replaced."""

import os
import signal

import psutil

from kvrelay_common.auth import is_loopback
from tests.support.clusters import Cluster, wait_until
from tests.support.commands import is_gone, kvrelay
from tests.support.in_process import random_prompt
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model


def test_a_frozen_rank_takes_its_node_down_and_nothing_is_left_behind():
    settings = {"prompt_nodes": 0, "split": "never", "decode_tensor_parallel_size": 2, "kv_blocks": 64}
    prompt = random_prompt(40, "frozen")
    with Cluster(tiny_model(), node_wait_seconds=120, **settings) as cluster:

        def ranks():
            return [psutil.Process(rank["pid"]) for rank in cluster.nodes()["decode-0"]["ranks"]]

        def assert_serves():
            tokens = cluster.greedy(prompt, 8).choices[0].token_ids
            assert list(tokens) == greedy_tokens(cluster.folder, prompt, 8)

        rank_zero, worker = ranks()
        assert (
            f"2 ranks: cpu (pid {rank_zero.pid}), cpu (pid {worker.pid})"
            in kvrelay("status", "--url", cluster.url).stdout
        )
        listeners = [
            each for rank in (rank_zero, worker) for each in rank.net_connections() if each.status == "LISTEN"
        ]
        assert listeners and all(is_loopback(each.laddr.ip.removeprefix("::ffff:")) for each in listeners)
        worker.terminate()  # as a supervisor does that signals every process before a drain
        assert_serves()
        assert ranks() == [rank_zero, worker]

        worker.suspend()
        assert_serves()  # it waits for the node that takes this one's place
        assert is_gone(rank_zero) and is_gone(worker)

        rank_zero, worker = ranks()
        worker.suspend()
        os.kill(rank_zero.pid, signal.SIGKILL)
        wait_until(lambda: is_gone(worker), "the frozen rank has gone with rank 0")
        below = psutil.Process(cluster.embedded.pid).children(recursive=True)
    wait_until(lambda: all(map(is_gone, below)), "every process has gone")
