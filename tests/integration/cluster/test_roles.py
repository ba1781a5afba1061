"""A node changes its role while it works."""

import asyncio
import itertools
import random

from kvrelay_proto.errors import Reason
from kvrelay_proto.layout import block_bytes
from kvrelay_proto.v1 import admin_pb2, common_pb2
from tests.support.clusters import greedy_request
from tests.support.in_process import collect, random_prompt, refused, until
from tests.support.reference import assert_greedy, greedy_tokens


def turn(lab, node_id, role):
    return lab.admin.SetNodeRole(admin_pb2.SetNodeRoleRequest(node_id=node_id, role=role))


async def statuses(lab):
    return {node.id: node for node in (await lab.admin.GetStatus(admin_pb2.GetStatusRequest())).nodes}


async def test_two_busy_nodes_swap_and_keep_their_streams_and_caches(lab):
    first, second = await lab.pair()
    prompt = random_prompt(64, "swap")
    await lab.greedy(prompt, 2)
    steps = lab.gate(second.runner, "launch", passes=5)
    stream = asyncio.create_task(collect(lab.inference.Generate(greedy_request(prompt, 40))))
    await steps.reached()
    epochs = first.info.epoch, second.info.epoch

    assert (await turn(lab, "prompt-0", " Decode")).role == "decode"
    turned = await turn(lab, "decode-0", "prompt")
    assert (turned.role, turned.state, turned.running) == ("prompt", "ready", 1)
    steps.open()
    result = await stream
    assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 40)
    assert (result.route.attempts, result.route.decode_node) == (1, "decode-0")

    longer = prompt + random_prompt(32, "more")
    result = await lab.greedy(longer, 8)
    route = result.route
    assert_greedy(lab.folder, longer, result.choices[0].token_ids, 8)
    assert (route.prompt_node, route.decode_node, route.attempts) == ("decode-0", "prompt-0", 1)
    assert (result.usage.cached_tokens, route.decode_cached_tokens) == (64, 64)
    assert (route.kv_bytes, route.decode_prefill_tokens) == (2 * block_bytes(first.info.layout), 0)
    assert (first.info.epoch, second.info.epoch) == epochs
    nodes = await statuses(lab)
    assert (dict(nodes["prompt-0"].links), dict(nodes["decode-0"].links)) == ({"decode-0": "shm"}, {})


async def test_a_turned_node_that_drains_still_moves_its_streams(lab):
    _, turned = await lab.pair()
    prompt, steps = random_prompt(40, "moved"), lab.gate(turned.runner, "launch", passes=3)
    stream = asyncio.create_task(collect(lab.inference.Generate(greedy_request(prompt, 600))))
    await steps.reached()
    await turn(lab, "prompt-0", "decode")
    await turn(lab, "decode-0", "prompt")
    leaving = lab.admin.DrainNode(admin_pb2.DrainNodeRequest(node_id="decode-0"))
    await until(lambda: turned.engine.draining, "it drains")
    steps.open()
    route = (await stream).route
    assert (route.moves, route.attempts, route.decode_node) == (1, 1, "prompt-0")
    assert (await leaving).reason == "drained"


async def test_another_coordinator_learns_of_the_change(lab):
    await lab.start_coordinator()
    other = lab.coordinator
    await lab.start_coordinator()
    join = (other.grpc_address, lab.coordinator.grpc_address)
    for role in ("prompt", "decode"):
        await lab.node(role, join=join, node_id=f"{role}-0")
    await turn(lab, "prompt-0", "decode")
    await until(lambda: len(other.registry.ready(common_pb2.ROLE_DECODE)) == 2, "the other one knows")


async def test_what_cannot_be_turned_is_refused(lab):
    await lab.pair()
    with refused(Reason.CANNOT_SCALE, "last decode node"):
        await turn(lab, "decode-0", "prompt")
    with refused(Reason.UNKNOWN_NODE, "kvrelay status"):
        await turn(lab, "decode-7", "prompt")
    with refused(Reason.BAD_REQUEST, "prompt or decode"):
        await turn(lab, "prompt-0", "prefill")
    assert (await turn(lab, "decode-0", "decode")).state == "ready"


async def test_random_turns_under_load_on_tight_pools_fail_no_request(lab):
    await lab.start_coordinator()
    nodes = [await lab.node(role, kv_blocks=12) for role in ("prompt", "decode", "decode")]
    chance = random.Random(5)
    prompts = [random_prompt(chance.randrange(20, 90), index) for index in range(6)]
    expected = [greedy_tokens(lab.folder, prompt, 12) for prompt in prompts]

    async def user(index):
        for round_number in itertools.takewhile(lambda number: number < 6 or turns < 6, itertools.count()):
            result = await lab.greedy(prompts[index], 12, cache_salt=str(round_number), priority=index % 3)
            assert list(result.choices[0].token_ids) == expected[index]

    load, turns = asyncio.gather(*map(user, range(6))), 0
    while not load.done():
        node = chance.choice(nodes)
        decoders = [each for each in nodes if each.info.role == common_pb2.ROLE_DECODE]
        if decoders != [node]:
            await turn(lab, node.info.id, "prompt" if node in decoders else "decode")
            turns += 1
        await asyncio.sleep(0.03)
    await load
    for node in nodes:
        await node.idle()
