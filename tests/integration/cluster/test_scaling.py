"""Scaling and replacing nodes: the decisions on nodes in this process, then the commands on real ones."""

import asyncio
import itertools
import json
import os
import signal
import threading

import psutil
import pytest

from coordinator.cluster import scaling
from coordinator.cluster.provisioner import WantedNode
from kvrelay.api.admin_client import AdminClient
from kvrelay_proto import RELEASE
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import admin_pb2
from tests.support.clusters import Cluster, wait_until
from tests.support.commands import kvrelay
from tests.support.in_process import random_prompt, refused, until
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model


class LabLauncher:
    """A Provisioner with room for so many of the lab's nodes."""

    def __init__(self, lab, room):
        self.lab, self.room, self.broken = lab, room, False
        self.nodes, self.running, self.events = {}, {}, []
        self.numbers = itertools.count()

    async def wanted(self):
        return list(self.nodes.values())

    async def has_room(self, role):
        return len(self.running) < self.room

    async def add(self, role):
        if not await self.has_room(role):
            raise RelayError(Reason.CANNOT_SCALE, "no room")
        node_id = f"n{next(self.numbers)}"
        self.nodes[node_id] = WantedNode(node_id, role, self.broken, "bad weights" * self.broken)
        if not self.broken:
            self.running[node_id] = await self.lab.node(role, node_id=node_id)
        self.events.append(f"add {role}")
        return node_id

    async def set_role(self, node_id, role):
        self.nodes[node_id] = WantedNode(node_id, role)
        self.events.append(f"turn {node_id} {role}")

    async def retire(self, node_id):
        del self.nodes[node_id]

    async def remove(self, node_id):
        if node := self.running.pop(node_id, None):
            assert node.engine.draining
            await node.stop()
        self.events.append(f"remove {node_id}")


async def launched(lab, *roles, room=8):
    launcher = LabLauncher(lab, room)
    await lab.start_coordinator(provisioner=launcher)
    for role in roles:
        await launcher.add(role)
    launcher.events.clear()
    return launcher


def scale(lab, **counts):
    return lab.admin.Scale(admin_pb2.ScaleRequest(**counts))


def replace(lab, node_id):
    return lab.admin.ReplaceNode(admin_pb2.ReplaceNodeRequest(node_id=node_id))


async def test_a_spare_node_is_turned_before_one_is_started(lab):
    launcher = await launched(lab, "prompt", "prompt", "decode")
    status = await scale(lab, prompt=1, decode=3)
    assert launcher.events == ["turn n1 decode", "add decode"]
    assert (status.scalable, status.wanted_prompt_nodes, status.wanted_decode_nodes) == (True, 1, 3)
    assert all(node.managed for node in status.nodes)


async def test_the_idle_node_leaves_and_one_started_by_hand_is_left_alone(lab):
    launcher = await launched(lab, "decode")
    steps = lab.gate(launcher.running["n0"].runner, "launch")
    call = lab.greedy([5, 6], 3)
    await steps.reached()
    await scale(lab, decode=2)
    await lab.node("decode", node_id="own")
    await scale(lab, decode=1)
    await until(lambda: "remove n1" in launcher.events, "it has gone")
    steps.open()
    assert (await call).route.attempts == 1
    status = await lab.admin.GetStatus(admin_pb2.GetStatusRequest())
    assert [(node.id, node.managed) for node in status.nodes] == [("n0", True), ("own", False)]


async def test_bad_sizes_change_nothing(lab):
    launcher = await launched(lab, "decode")
    for counts, words in (({}, "or both"), ({"decode": 0}, "from 1 to"), ({"prompt": 2000}, "to 1024")):
        with refused(Reason.BAD_REQUEST, words):
            await scale(lab, **counts)
    with refused(Reason.UNKNOWN_NODE):
        await replace(lab, "n9")
    lab.coordinator.registry.expect("n9", "decode", "127.0.0.1", 0)
    with refused(Reason.UNKNOWN_NODE, "'n9' is starting"):
        await lab.admin.DrainNode(admin_pb2.DrainNodeRequest(node_id="n9"))
    assert not launcher.events


async def test_growth_that_does_not_fit_adds_no_node(lab):
    launcher = await launched(lab, "decode", room=2)
    with refused(Reason.CANNOT_SCALE, "Only 1 of the 9 new nodes would fit"):
        await scale(lab, decode=10)
    assert list(launcher.nodes) == list(launcher.running) == ["n0"]


async def test_a_pending_node_ends_a_rollout_and_can_be_withdrawn(lab, monkeypatch):
    launcher = await launched(lab, "prompt", "decode", room=2)

    async def add_pending(role):
        launcher.nodes["late"] = WantedNode("late", role, reason="waiting for a GPU", pending=True)
        return "late"

    launcher.add = add_pending
    monkeypatch.setattr(scaling, "_PENDING_SECONDS", 0)
    with refused(Reason.CANNOT_SCALE, "late is waiting for a GPU. It stays pending"):
        await replace(lab, "n0")
    launcher.room = 1
    with refused(Reason.CANNOT_SCALE, "late is waiting for a GPU, and could take the room"):
        await replace(lab, "n1")
    await scale(lab, prompt=0)
    assert list(launcher.nodes) == list(launcher.running) == ["n1"]


async def test_without_a_launcher_the_fix_is_named(lab):
    await lab.start_coordinator()
    for call in (scale(lab, decode=2), replace(lab, "decode-0")):
        with refused(Reason.CANNOT_SCALE, "kvrelay node"):
            await call


async def test_a_replacement_that_fails_leaves_the_old_node_serving(lab):
    launcher = await launched(lab, "decode")
    launcher.broken = True
    with refused(Reason.CANNOT_SCALE, "n1 did not start: bad weights"):
        await replace(lab, "n0")
    assert list(launcher.nodes) == ["n0"]
    assert (await lab.greedy([5, 6], 3)).route.decode_node == "n0"


async def test_with_no_room_a_prompt_node_decodes_during_the_replacement(lab):
    launcher = await launched(lab, "prompt", "decode", room=2)
    replacing = asyncio.ensure_future(replace(lab, "n1"))
    while not replacing.done():
        assert lab.coordinator.registry.serving
        await lab.greedy([5, 6], 3)
    assert (await replacing).id == "n2"
    assert launcher.events == ["turn n0 decode", "remove n1", "add decode", "turn n0 prompt"]


async def test_the_only_node_is_not_replaced_without_room(lab):
    launcher = await launched(lab, "decode", room=1)
    with refused(Reason.CANNOT_SCALE, "no other node could decode"):
        await replace(lab, "n0")
    assert not launcher.events


def test_the_commands_fail_no_request_under_load():
    prompt = random_prompt(50, "scaled")
    expected, answers, stop = greedy_tokens(tiny_model(), prompt, 30), [], threading.Event()
    with Cluster(tiny_model(), prompt_nodes=0, kv_blocks=128) as cluster:

        def run(*arguments):
            done = kvrelay(*arguments, "--url", cluster.url)
            assert done.returncode == 0, done.stderr
            return done.stdout

        def load():
            while not stop.wait(0.2):
                try:
                    answers.append(list(cluster.greedy(prompt, 30).choices[0].token_ids))
                except Exception as error:
                    answers.append(error)

        cluster.admin.PreloadPrefix(admin_pb2.PreloadPrefixRequest(token_ids=random_prompt(32, 0)))
        user = threading.Thread(target=load)
        user.start()
        try:
            nodes = json.loads(run("scale", "--prompt", 1, "--json"))["nodes"]
            assert [(n["id"], n["state"], n["blocks"]["pinned"]) for n in nodes] == [
                ("prompt-0", "ready", 2),
                ("decode-0", "ready", 2),
            ]
            assert cluster.greedy(random_prompt(40, 1), 3).route.kv_bytes

            assert run("rollout", "decode-0") == f"decode-0 is replaced by decode-1, version {RELEASE}.\n"
            assert not psutil.pid_exists(nodes[1]["pid"])

            assert run("role", "prompt-0", "decode") == "prompt-0 is a decode node.\n"
            os.kill(nodes[0]["pid"], signal.SIGKILL)
            again = wait_until(lambda: (n := cluster.nodes()["prompt-0"])["pid"] != nodes[0]["pid"] and n, "")
            assert (again["role"], again["state"]) == ("decode", "starting")

            os.kill(again["pid"], signal.SIGSTOP)  # or it could be ready before the command has started
            assert run("scale", "--decode", 1) == "The pools have 0 prompt and 1 decode nodes.\n"
            wait_until(lambda: list(cluster.nodes()) == ["decode-1"], "the starting node has gone")
            assert not psutil.pid_exists(again["pid"])
        finally:
            stop.set()
            user.join()
        assert answers and all(answer == expected for answer in answers)
        cluster.wait_idle()
        for body in ({"decode": -1}, {"decode": "2"}, {"decoders": 2}):
            with pytest.raises(RelayError) as caught:
                AdminClient(cluster.url).call("POST", "/admin/scale", body)
            assert caught.value.reason is Reason.BAD_REQUEST
