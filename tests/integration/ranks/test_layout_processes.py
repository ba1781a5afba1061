"""Unequal layouts whose further ranks are real processes: hand-offs both ways, a drain and a kill."""

import asyncio
import os
import signal

import psutil
import pytest

from kvrelay.launch.rank_process import start_rank
from kvrelay_proto.errors import NodeFault
from kvrelay_proto.v1 import admin_pb2
from tests.support.clusters import greedy_request
from tests.support.family_checks import LONG, SCORED, SHORT, FamilyChecks, assert_right
from tests.support.in_process import collect, random_prompt, until
from tests.support.layouts import node_in, pair_in, set_role, swap_roles

NEW_TOKENS = 80


async def interrupted(lab, node, prompt, interrupt):
    """Holds the node's first rank, and with it all others, once a stream has begun on the node."""

    async def replies():
        gate = None
        async for reply in lab.inference.Generate(greedy_request(prompt, NEW_TOKENS, **SCORED)):
            yield reply
            if not gate:
                await (gate := lab.gate(node.runner, "launch", passes=3)).reached()
                await interrupt()
                gate.open()

    result = await collect(replies())
    assert_right(lab.folder, prompt, result, NEW_TOKENS)
    return result.route


def clients_of(lab, node):
    return [each for each in lab.coordinator.registry.clients.values() if each.node_id == node.info.id]


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("qwen3-moe", ("p2", "d2 experts")),
        ("deepseek v3", ("d2 experts", "p2")),
        ("qwen3.5-moe", ("d2", "t2")),
    ],
    ids=str,
)
async def test_transformers_tokens_both_ways_and_through_a_drain_and_a_kill(lab, name, layouts):
    first, second = await pair_in(lab, name, layouts, workers=start_rank)
    await FamilyChecks(lab, first, second).split(random_prompt(LONG, "there"), count=4)
    await swap_roles(lab, first, second)
    await FamilyChecks(lab, second, first).split(random_prompt(LONG, "back"), count=4)

    def further_ranks(node):
        ranks = (rank for each in clients_of(lab, node) for rank in each.info.ranks or [each.info])
        return [rank.pid for rank in ranks if rank.pid != os.getpid()]

    pids, drains = [*further_ranks(first), *further_ranks(second)], []

    async def drain():
        await set_role(lab, second, "decode")
        drains.append(lab.admin.DrainNode(admin_pb2.DrainNodeRequest(node_id=first.info.id)))
        await until(lambda: first.engine.draining, "the node drains")

    route = await interrupted(lab, first, random_prompt(SHORT, "moved"), drain)
    assert (route.moves, route.attempts, route.decode_prefill_tokens) == (1, 1, 0)
    assert route.decode_node.startswith(second.info.id) and (await drains[0]).reason == "drained"
    await first.life

    async def kill():
        await node_in(lab, "decode", "t1", node_id="spare")
        os.kill(pids[1], signal.SIGKILL)

    route = await interrupted(lab, second, random_prompt(SHORT, "killed"), kill)
    assert (route.attempts, route.decode_node) == (2, "spare")
    (outcome,) = await asyncio.gather(second.life, return_exceptions=True)
    assert isinstance(outcome, NodeFault) and "rank 1 failed: it was killed by SIGKILL" in str(outcome)
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids)) and not clients_of(lab, second)
