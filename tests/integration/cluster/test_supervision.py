"""Real processes under real signals, with the launcher looking after them."""

import os
import signal

import grpc
import psutil
import pytest

from kvrelay_common.credentials import PeerAccess
from kvrelay_common.rpc import open_blocking_channel
from kvrelay_proto.v1 import admin_pb2, node_pb2, node_pb2_grpc
from tests.support.clusters import greedy_request, wait_until
from tests.support.commands import NO_DRAFTS, Background, is_gone, kvrelay
from tests.support.in_process import random_prompt
from tests.support.reference import assert_greedy
from tests.support.tiny_models import tiny_model

PROMPT, COUNT = random_prompt(60, "supervised"), 700


def stream_through(cluster, disturb):
    """Calls `disturb` with the serving decode node after 50 tokens. Returns that node and the route."""
    tokens, node = [], None
    for reply in cluster.inference.Generate(greedy_request(PROMPT, COUNT)):
        tokens += reply.token_ids
        if node is None and len(tokens) >= 50:
            (node,) = (
                each for each in cluster.nodes().values() if each["role"] == "decode" and each["running"]
            )
            disturb(node)
    assert reply.usage.completion_tokens == COUNT
    assert_greedy(tiny_model(), PROMPT, tokens, COUNT)
    return node, reply.route


def state_of(cluster, node, state):
    return wait_until(
        lambda: (now := cluster.nodes()[node["id"]])["state"] == state and now, f"it is {state}", 200
    )


def successor(cluster, node):
    return wait_until(
        lambda: (pid := cluster.nodes()[node["id"]]["pid"]) != node["pid"] and pid, "it restarts"
    )


def epoch_of(node):
    with open_blocking_channel(f"{node['host']}:{node['port']}", PeerAccess().credentials) as channel:
        return node_pb2_grpc.NodeStub(channel).Describe(node_pb2.DescribeRequest()).epoch


def test_one_cluster_through_every_signal():
    flags = ("--port", 0, "--grpc-port", 0, "--device", "cpu", "--kv-blocks", 256, "--split", "always")
    flags += ("--decode-nodes", 3, "--max-restarts", 1, *NO_DRAFTS)
    with Background("serve", tiny_model(), *flags) as serve:
        cluster = serve.cluster()
        cluster.admin.PreloadPrefix(admin_pb2.PreloadPrefixRequest(token_ids=random_prompt(32, 0)))

        # Frozen: the stream goes on elsewhere, and the node comes back under a new epoch.
        epochs = {name: epoch_of(node) for name, node in cluster.nodes().items()}
        frozen, route = stream_through(cluster, lambda node: os.kill(node["pid"], signal.SIGSTOP))
        assert route.attempts == 2
        assert "sent nothing" in state_of(cluster, frozen, "dead")["reason"]
        os.kill(frozen["pid"], signal.SIGCONT)
        assert state_of(cluster, frozen, "ready")["pid"] == frozen["pid"]
        assert epoch_of(frozen) != epochs[frozen["id"]]

        # A coordinator that stalls itself blames no node for the silence.
        epochs = {name: epoch_of(node) for name, node in cluster.nodes().items()}
        coordinator = psutil.Process(cluster.status()["pid"])
        coordinator.suspend()
        with pytest.raises(grpc.RpcError):
            cluster.admin.GetStatus(admin_pb2.GetStatusRequest(), timeout=3)
        coordinator.resume()
        assert cluster.greedy(PROMPT, 3).route.attempts == 1
        assert {name: epoch_of(node) for name, node in cluster.nodes().items()} == epochs

        # Killed: it is restarted, and gets the pinned prefix again.
        killed, route = stream_through(cluster, lambda node: os.kill(node["pid"], signal.SIGKILL))
        assert route.attempts == 2
        successor(cluster, killed)
        assert state_of(cluster, killed, "ready")["blocks"]["pinned"] == 2

        # Terminated: it hands over its KV, exits and is left down.
        drained, route = stream_through(cluster, lambda node: os.kill(node["pid"], signal.SIGTERM))
        assert (route.attempts, route.moves, route.decode_prefill_tokens) == (1, 1, 0)
        wait_until(lambda: not psutil.pid_exists(drained["pid"]), "it has exited")

        # Crashing again and again: it is given up on, and the decode nodes prefill.
        prompt_node = cluster.nodes()["prompt-0"]
        os.kill(prompt_node["pid"], signal.SIGKILL)
        os.kill(successor(cluster, prompt_node), signal.SIGKILL)
        assert "SIGKILL" in state_of(cluster, prompt_node, "failed")["reason"]
        assert cluster.greedy(PROMPT, 3).route.reason == "no prompt node is ready"
        nodes = cluster.wait_idle()
        assert (nodes[drained["id"]]["state"], nodes[drained["id"]]["reason"]) == ("dead", "drained")

        spare = next(name for name, node in nodes.items() if node["state"] == "ready")
        assert kvrelay("drain", spare, "--url", cluster.url).stdout == f"{spare} has left: drained.\n"
        assert "no live node" in kvrelay("drain", "decode-9", "--url", cluster.url).stderr

        # The coordinator finishes its streams on SIGTERM, and takes no new ones.
        children = psutil.Process(serve.process.pid).children()

        def terminate(node):
            serve.process.terminate()
            wait_until(lambda: not cluster.status()["serving"], "it is closing")
            with pytest.raises(grpc.RpcError, match="shutting down"):
                cluster.greedy(PROMPT, 3)

        stream_through(cluster, terminate)
        assert serve.process.wait() == 0 and all(map(is_gone, children))
        assert "Traceback" not in serve.process.stderr.read()
