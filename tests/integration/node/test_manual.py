"""A manual client's steps and quota, beside automatic work."""

import asyncio
import random

import numpy as np
import pytest

from kvrelay.tools.node_driver import attach_to
from kvrelay_proto.errors import Reason
from kvrelay_proto.v1.node_pb2 import ManualClient
from tests.support.in_process import random_prompt, refused, until
from tests.support.reference import assert_greedy, greedy_tokens, next_logits
from tests.support.simulated_device import VOCAB, SimulatedRunner, expected_answer


async def manual_pair(lab, nodes, **quota):
    source, reader = [await lab.driver(node, ManualClient(cluster_id=5, **quota)) for node in nodes]
    await reader.link(source)
    return source, reader


async def prompt(source, number, tokens):
    fields = {"prompt": {"token_ids": tokens}, "sampling": {"max_tokens": 2}, "lend": True}
    await source.call("RunPrompt", ticket=source.ticket(number), **fields)
    return (await source.next_token(number)).token_id


async def merge(source, reader, number):
    lent, ticket = await source.call("FindPrompt", cluster_id=5, request_id=number), reader.ticket(number)
    await reader.call("ReserveKv", ticket=ticket, prompt=lent.prompt)
    await reader.call("PullKv", ticket=ticket, source=lent.ticket)
    await reader.call("MergeKv", ticket=ticket)


def step(reader, inputs, **sampling):
    rows = [{"request_id": number, "token_id": token} for number, token in inputs.items()]
    return reader.call("StepDecoder", owner=reader.owner, rows=rows, sampling=sampling)


async def test_steps_follow_the_tokens_that_they_are_fed(lab):
    nodes = [await lab.node("prompt", lease_seconds=0.5), await lab.node("decode")]
    source, reader = await manual_pair(lab, nodes, slots=2)
    texts = {1: random_prompt(32, 0), 2: random_prompt(45, 0)}
    for number, text in texts.items():
        text.append(await prompt(source, number, text))
    await asyncio.sleep(0.8)  # an automatic lease would have expired
    for number in texts:
        await merge(source, reader, number)
    for turn in range(20):
        reply = await step(reader, {n: text[-1] for n, text in texts.items()}, return_logits=turn % 7 == 0)
        for row, text in enumerate(texts.values()):
            expected = next_logits(lab.folder, text)
            assert reply.token_ids[row] == expected.argmax()
            if turn % 7 == 0:
                np.testing.assert_allclose(np.frombuffer(reply.logits[row], "<f4"), expected, atol=1e-3)
            text.append(reply.token_ids[row] if (turn + row) % 3 else 100 + turn)
    assert (nodes[1].load.steps, nodes[1].load.prefill_tokens) == (20, 0)
    for number in texts:
        await reader.call("CompleteRequest", ticket=reader.ticket(number))
    await asyncio.gather(*(node.idle() for node in nodes))


async def test_work_over_the_quota_is_refused_at_once_and_changes_nothing(lab):
    nodes = [await lab.node("prompt"), await lab.node("decode")]
    source, reader = await manual_pair(lab, nodes, blocks=4, slots=2)
    first = await prompt(source, 1, random_prompt(48, 1))
    with refused(Reason.NO_FREE_BLOCKS):
        await prompt(source, 2, random_prompt(17, 1))
    with refused(Reason.NO_FREE_BLOCKS):
        await source.call("PreloadPrefix", owner=source.owner, token_ids=random_prompt(32, 1))
    await merge(source, reader, 1)
    await prompt(source, 3, [5])
    await merge(source, reader, 3)
    await prompt(source, 4, [6])
    with refused(Reason.NO_FREE_BLOCKS):
        await merge(source, reader, 4)
    with refused(Reason.NO_FREE_BLOCKS):
        await step(reader, {3: 9, 1: first})
    assert (await reader.call("GetBlockStatus", owner=reader.owner)).quota.free == 0
    await reader.call("CompleteRequest", ticket=reader.ticket(3))
    reply = await step(reader, {1: first})
    assert [first, *reply.token_ids] == greedy_tokens(lab.folder, random_prompt(48, 1), 2)


async def test_manual_and_automatic_work_never_wait_for_each_other(lab):
    nodes = await lab.pair(kv_blocks=24)
    with refused(Reason.NO_FREE_BLOCKS, "may take 12 of the 24"):
        await lab.driver(nodes[1], ManualClient(blocks=13))
    source, reader = await manual_pair(lab, nodes, blocks=8)
    text = random_prompt(20, 2)
    text.append(await prompt(source, 1, text))
    await merge(source, reader, 1)
    await until(
        lambda: lab.coordinator.registry.clients["decode-0"].view.token_limit == 256, "it is reported"
    )
    prompts = [random_prompt(60, number) for number in range(6)]
    calls = [lab.greedy(each, 100) for each in prompts]
    for _ in range(100):
        text += (await step(reader, {1: text[-1]})).token_ids
    assert_greedy(lab.folder, text[:20], text[20:], 101)
    for each, call in zip(prompts, calls, strict=True):
        assert_greedy(lab.folder, each, (await call).choices[0].token_ids, 100)
    assert (await lab.greedy([5] * 250, 6)).usage.completion_tokens == 6


async def test_a_client_takes_its_prefixes_and_quota_when_it_goes(lab):
    node = await lab.node("prompt")
    async with attach_to(node.address, ManualClient(cluster_id=5)) as source:
        await source.call("PreloadPrefix", owner=source.owner, token_ids=random_prompt(40, 3))
        await prompt(source, 1, random_prompt(40, 4))
        with refused(Reason.DUPLICATE_NODE):
            await lab.driver(node, ManualClient(cluster_id=5))
        assert (node.load.blocks.pinned, node.load.blocks.in_use, list(node.info.prefixes)) == (2, 3, [])
    await until(lambda: not node.load.manual_blocks, "the quota is given back")
    assert node.is_idle and not node.load.blocks.pinned


@pytest.mark.parametrize("seed", range(3))
async def test_steps_taken_ahead_are_undone_when_the_client_feeds_another_token(lab, seed):
    rng = random.Random(seed)
    nodes = [await lab.node(role, runner=SimulatedRunner(blocks=64)) for role in ("prompt", "decode")]
    source, reader = await manual_pair(lab, nodes, blocks=64, slots=3)
    texts = {number: random_prompt(14 + number, seed, VOCAB) for number in range(3)}
    for number, text in texts.items():
        text.append(await prompt(source, number, text))
        await merge(source, reader, number)
    was_ahead = False
    for _ in range(80):
        stepped = {number: text for number, text in texts.items() if number == 0 or rng.random() < 0.9}
        reply = await step(reader, {number: text[-1] for number, text in stepped.items()})
        for token, text in zip(reply.token_ids, stepped.values(), strict=True):
            assert [token] == expected_answer(text, 0, 1)
            text.append(token if rng.random() < 0.9 else rng.randrange(VOCAB))
        was_ahead |= any(each.scheduled > each.draft_start for each in nodes[1].engine.scheduler.running)
        await asyncio.sleep(rng.choice((0, 0, 0.01)))
    assert was_ahead
    for number in texts:
        await reader.call("CompleteRequest", ticket=reader.ticket(number))
    await nodes[1].idle()


async def test_each_row_may_have_its_own_seed(lab):
    nodes = [await lab.node("prompt"), await lab.node("decode")]
    source, reader = await manual_pair(lab, nodes, slots=3)
    for number in range(3):
        await prompt(source, number, [5, 6])
        await merge(source, reader, number)
    rows = [{"request_id": number, "token_id": 7, "seed": seed} for number, seed in enumerate((1, 1, 2))]
    steps = [
        await reader.call("StepDecoder", owner=reader.owner, rows=rows, sampling={"temperature": 5})
        for _ in range(4)
    ]
    first, twin, other = zip(*(each.token_ids for each in steps), strict=True)
    assert first == twin != other
