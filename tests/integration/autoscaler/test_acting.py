"""Autoscalers on real coordinators and nodes in this process. A stalled node makes its pool miss."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace

import pytest

from coordinator.autoscaler import autoscaler, leader_election
from coordinator.autoscaler.rules import Rules
from coordinator.cluster.provisioner import WantedNode
from coordinator.observability import monitor
from kvrelay_proto.errors import Reason
from kvrelay_proto.v1 import admin_pb2
from kvrelay_proto.v1.autoscaling_pb2 import BoardNote
from node_runtime.server.election_store import ElectionStore
from tests.integration.cluster.test_scaling import LabLauncher
from tests.integration.observability.test_dashboard import expect, needs_chromium, page  # noqa: F401
from tests.support.admin_calls import scrape
from tests.support.in_process import Lab, random_prompt, refused, until

QUICK = {"autoscale": True, "autoscale_after_seconds": 1, "ttft_slo_ms": 50, "itl_slo_ms": 60_000}


@pytest.fixture(autouse=True)
def quick_beat(monkeypatch):
    for module in (autoscaler, monitor):
        monkeypatch.setattr(module, "SAMPLE_SECONDS", 0.05)
    # Sooner than a user may set it.
    rules_of = Rules.of
    monkeypatch.setattr(Rules, "of", lambda settings: replace(rules_of(settings), after_seconds=0.3))


async def status(lab):
    return await lab.admin.GetStatus(admin_pb2.GetStatusRequest())


async def told(lab, words):
    """Returns the autoscaler's status once it has these words."""
    for _ in range(1200):
        if words in str(found := (await status(lab)).autoscaler).replace("\\", ""):
            return found
        await asyncio.sleep(0.05)
    raise AssertionError(f"it never said {words!r}: {found}")


def roles(lab):
    return sorted(member.role for member in lab.coordinator.registry.clients.values() if member.ready)


def changes(found):
    return [(each.action, each.pool) for each in reversed(found.decisions) if each.action != "hold"]


@contextlib.asynccontextmanager
async def stalled(lab, node):
    """Prompts queue for the node meanwhile. All are answered afterwards."""
    gate = lab.gate(node.runner, "launch")
    calls = [lab.greedy(random_prompt(20, (seed, id(gate))), 1) for seed in range(16)]
    await gate.reached()
    yield
    gate.open()
    assert all(len(reply.choices[0].token_ids) == 1 for reply in await asyncio.gather(*calls))


async def launched(lab, *pools, capacity=8, **settings):
    launcher = LabLauncher(lab, capacity)
    await lab.start_coordinator(provisioner=launcher, **QUICK | settings)
    for role in pools:
        await launcher.add(role)
    launcher.events.clear()
    return launcher


async def test_it_switches_then_adds_then_drains_and_says_why(lab, caplog):
    caplog.set_level(logging.INFO, "coordinator")
    launcher = await launched(lab, "prompt", "decode", "decode", max_prompt_nodes=3, autoscale_idle_seconds=1)
    async with stalled(lab, launcher.running["n0"]):
        found = await told(lab, "--max-prompt-nodes is 3")
        assert changes(found) == [("switch", "prompt"), ("add", "prompt")]
    await until(lambda: len(launcher.running) == 2, "the spare nodes have gone")
    assert sorted(node.role for node in launcher.nodes.values()) == ["decode", "prompt"]
    first = found.decisions[-1].text
    assert first.startswith(
        "Switching n1 from decode to prompt, because 100% of first tokens take over 50 ms"
    )
    assert first in caplog.messages
    assert f"Autoscaler: {first}" in [each.text for each in lab.coordinator.monitor.events.newest_first]
    assert 'autoscaler_decisions_total{action="switch",pool="prompt"} 1.0' in (await scrape(lab)).text


@needs_chromium
async def test_a_dry_run_changes_nothing_and_shows_on_the_page(lab, page):  # noqa: F811
    launcher = await launched(lab, "prompt", "decode", "decode", autoscale=False, autoscale_dry_run=True)
    async with stalled(lab, launcher.running["n0"]):
        await told(lab, "Would switch")
        await page.goto(lab.coordinator.url)
        await expect(page.locator("#autoscaler-state")).to_have_text("dry-run")
        await expect(page.locator("#autoscaler-bounds")).to_have_text("prompt 1 or more · decode 1 or more")
        await expect(page.locator("#decisions li")).to_contain_text(["Would switch n1 from decode to prompt"])
    assert not launcher.events and changes((await status(lab)).autoscaler) == [("switch", "prompt")]


async def test_a_dry_run_does_not_act(lab):
    launcher = await launched(lab, "prompt", "decode", autoscale_dry_run=True)
    async with stalled(lab, launcher.running["n0"]):
        found = await told(lab, "Would add 1 prompt node")
    assert not launcher.events and found.decisions[0].dry_run


async def test_a_node_of_another_width_makes_room_and_a_failed_start_is_reported(lab):
    launcher = await launched(lab, "prompt", "decode", "decode", capacity=3)
    for name in ("n1", "n2"):
        launcher.nodes[name] = WantedNode(name, "decode", suits=("decode",))
    launcher.broken = True
    async with stalled(lab, launcher.running["n0"]):
        found = await told(lab, "a prompt node has failed")
    assert changes(found) == [("drain", "decode"), ("add", "prompt")]
    assert "the prompt pool needs its devices" in found.decisions[-1].text


async def test_a_full_machine_is_reported_and_not_asked_every_second(lab):
    launcher, asked = await launched(lab, "prompt", "decode"), []

    async def has_room(role):
        asked.append(role)
        return False

    launcher.has_room = has_room
    async with stalled(lab, launcher.running["n0"]):
        await told(lab, "there is no room for another")
        await asyncio.sleep(0.3)
    assert asked == ["prompt"] and len((await status(lab)).autoscaler.decisions) == 1


async def test_two_coordinators_act_once_and_hand_over(lab, monkeypatch):
    """Neither has a launcher, and only the one that stands by has any traffic."""
    async with contextlib.AsyncExitStack() as stack:
        first, second, settings = Lab(stack), lab, QUICK | {"max_prompt_nodes": 2}
        for each in (first, second):
            await each.start_coordinator(**settings)
        join = tuple(each.coordinator.grpc_address for each in (first, second))
        nodes = [await lab.node(role, join=join) for role in ("prompt", "decode", "decode", "decode")]
        await told(second, f"{join[0]} decides")
        async with stalled(second, nodes[0]):
            found = await told(second, "--max-prompt-nodes is 2")
        assert changes(found) == [("switch", "prompt")]
        await until(lambda: roles(first) == roles(second) == [1, 1, 2, 2], "both know the new role")
        assert {each.coordinator for each in found.decisions} == {join[0]}

        # Both end, and one starts again: the nodes hand on what the two knew.
        port = int(join[1].rpartition(":")[2])
        for each in (first, second):
            await each.stop_coordinator()
        monkeypatch.setattr(leader_election, "SILENCE_SECONDS", 2.0)
        await second.start_coordinator(**settings | {"grpc_port": port, "max_prompt_nodes": 3})
        await until(lambda: len(roles(second)) == 4, "the nodes are back")
        assert changes(await told(second, 'state: "acting"')) == [("switch", "prompt")]
        async with stalled(second, nodes[0]):
            found = await told(second, "--max-prompt-nodes is 3")
        assert changes(found) == [("switch", "prompt")] * 2 and roles(second) == [1, 1, 1, 2]


async def test_a_command_to_either_coordinator_pauses_it_unless_refused(lab):
    async with contextlib.AsyncExitStack() as stack:
        other = Lab(stack)
        await lab.start_coordinator(**QUICK)
        await other.start_coordinator(**QUICK, autoscale_pause_seconds=4)
        join = tuple(each.coordinator.grpc_address for each in (lab, other))
        nodes = [
            await lab.node(role, join=join, node_id=role[0] + str(n))
            for n, role in enumerate(("prompt", "prompt", "decode"))
        ]
        await other.joined(nodes[1])
        with refused(Reason.BAD_REQUEST):
            await other.admin.SetNodeRole(admin_pb2.SetNodeRoleRequest(node_id="p1", role="chef"))
        assert "gives way" not in (await told(other, "decides")).summary
        commanded_at = time.time()
        await other.admin.SetNodeRole(admin_pb2.SetNodeRoleRequest(node_id="p1", role="decode"))
        async with stalled(lab, nodes[0]):
            assert not (await told(lab, "gives way to an operator's role")).decisions
            found = await told(lab, "this coordinator has no launcher")
        assert changes(found) == [("switch", "prompt")] and found.decisions[-1].time > commanded_at + 3.5


async def test_a_board_is_bounded():
    board = ElectionStore()
    for author in range(200):
        reply = await board.exchange_notes(BoardNote(author=author, content=b"x"))
    assert [note.author for note in reply.notes] == list(range(72, 199))
    with refused(Reason.BAD_REQUEST, "65537 bytes"):
        await board.exchange_notes(BoardNote(content=bytes(65537)))
