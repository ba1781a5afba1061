"""A stream goes on, unchanged, whatever happens to its nodes."""

import asyncio

import pytest

from coordinator.dispatch import attempt
from coordinator.dispatch.retries import MAX_NODE_DEATHS
from kvrelay_proto.errors import NodeFault, Reason
from kvrelay_proto.v1 import admin_pb2, inference_pb2, node_pb2
from tests.support.clusters import greedy_request
from tests.support.fixed_costs import believe_slow_nodes
from tests.support.in_process import collect, random_prompt, refused, until
from tests.support.reference import assert_greedy, greedy_tokens

SCHEMA = '{"type": "array", "items": {"type": "integer"}, "minItems": 30}'
DEMANDING = {
    "greedy": {},
    "sampled": {"temperature": 1, "seed": 3, "n": 3, "top_p": 0.9, "logprobs": 2, "prompt_logprobs": 1},
    "penalised": {
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.5,
        "stop": ["no such text"],
        "min_tokens": 15,
    },
    "grammar": {
        "temperature": 1,
        "seed": 4,
        "n": 2,
        "constraint": {"json_schema": SCHEMA},
        "ignore_eos": False,
    },
}


def assert_same(stream, undisturbed):
    for ours, theirs in zip(stream.choices, undisturbed.choices, strict=True):
        assert (ours.text, ours.token_ids, ours.finish_reason) == (
            theirs.text,
            theirs.token_ids,
            theirs.finish_reason,
        )
        assert [each.logprob for each in ours.logprobs] == pytest.approx(
            [e.logprob for e in theirs.logprobs], abs=1e-3
        )
    assert len(stream.prompt_logprobs) == len(undisturbed.prompt_logprobs)
    usage = stream.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (
        undisturbed.usage.prompt_tokens,
        undisturbed.usage.completion_tokens,
    )


@pytest.mark.parametrize("kind", DEMANDING)
@pytest.mark.parametrize(
    "stage", ["prompt in prefill", "prompt in transfer", "decode in transfer", "decode in decode"]
)
async def test_a_node_dies_at_any_stage(lab, stage, kind):
    nodes = dict(zip(("prompt", "decode"), await lab.pair(), strict=True))
    role, _, moment = stage.split()
    if moment == "transfer":
        gate = lab.gate(nodes["decode"].reader_of(nodes["prompt"]), "read_spans")
    else:
        gate = lab.gate(nodes[role].runner, "launch", passes=2 if moment == "prefill" else 9)
    request = greedy_request(random_prompt(100, stage), 20, **DEMANDING[kind])
    stream = asyncio.create_task(collect(lab.inference.Generate(request)))
    await gate.reached()
    spare = await lab.node(role)
    await nodes[role].stop()
    gate.open()
    result = await stream
    assert result.route.attempts > 1
    request.cache_salt = "afresh"
    assert_same(result, await lab.inference.GenerateUnary(request))
    await asyncio.gather(spare.idle(), nodes["prompt" if role == "decode" else "decode"].idle())


async def test_a_stop_string_is_found_across_a_death(lab):
    _, dying = await lab.pair()
    request = greedy_request(
        [5, 6], 30, temperature=1, seed=1, constraint={"regex": "[a-z]{200}"}, ignore_eos=False
    )
    tokens = (await lab.inference.GenerateUnary(request)).choices[0].token_ids
    stop = await lab.inference.Detokenize(inference_pb2.DetokenizeRequest(token_ids=tokens[7:13]))
    request.sampling.stop.append(stop.text)
    undisturbed = await lab.inference.GenerateUnary(request)
    gate = lab.gate(dying.runner, "launch", passes=9)
    stream = asyncio.create_task(collect(lab.inference.Generate(request)))
    await gate.reached()
    spare = await lab.node("decode")
    await dying.stop()
    result = await stream
    assert_same(result, undisturbed)
    assert (result.choices[0].finish_reason, result.usage.completion_tokens) == ("stop", 13)
    assert result.route.attempts == 2
    await spare.idle()


@pytest.mark.parametrize("kind", DEMANDING)
@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_a_drain_moves_streams_with_their_kv(lab, transport, kind):
    _, leaving = await lab.pair(kv_transport=transport, kv_blocks=128)
    slow = lab.gate(leaving.runner, "launch", passes=9)
    requests = [greedy_request(random_prompt(length, kind), 24, **DEMANDING[kind]) for length in (23, 48)]
    streams = [asyncio.create_task(collect(lab.inference.Generate(request))) for request in requests]
    await until(
        lambda: slow.waiting and not leaving.engine.scheduler.staging and len(leaving.requests) == 2,
        "both run",
    )
    target = await lab.node("decode", kv_transport=transport, kv_blocks=256)
    drained = lab.admin.DrainNode(admin_pb2.DrainNodeRequest(node_id="decode-0"))
    await until(lambda: all(request.lease for request in leaving.requests), "the KV is lent")
    slow.open()
    assert (await drained).reason == "drained"
    await leaving.hosted.run()
    results = await asyncio.gather(*streams)
    assert target.load.prefill_tokens == 0
    assert target.load.kv_bytes_received == leaving.load.kv_bytes_sent > 0
    for request, result in zip(requests, results, strict=True):
        route = result.route
        assert (route.decode_node, route.moves, route.attempts, route.decode_prefill_tokens) == (
            "decode-1",
            1,
            1,
            0,
        )
        assert_same(result, await lab.inference.GenerateUnary(request))
    await asyncio.gather(leaving.idle(), target.idle())


async def test_a_move_that_takes_too_long_is_recomputed(lab, monkeypatch):
    monkeypatch.setattr(attempt, "MOVE_SECONDS", 0.2)
    believe_slow_nodes(monkeypatch, share_a_device=False)
    source, leaving = await lab.pair()
    stuck, prompt = lab.gate(leaving.runner, "launch", passes=5), random_prompt(40, 0)
    call = lab.greedy(prompt, 20)
    await stuck.reached()
    view = lab.coordinator.registry.clients[source.info.id].view
    await until(lambda: len(view.cached_keys) == 2, "the router knows the prompt's blocks")
    await lab.node("decode")
    leaving.hosted.node.drain()
    result = await call
    assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 20)
    # It fetches the prompt's two whole blocks, which other nodes have cached.
    route = result.route
    assert (route.moves, route.decode_prefill_tokens) == (0, 46 - 32)


async def test_draining_nodes_finish_what_has_nowhere_to_go(lab):
    nodes = await lab.pair()
    prefill, prompt = lab.gate(nodes[0].runner, "launch", passes=1), random_prompt(70, 0)
    call = lab.greedy(prompt, 20)
    await prefill.reached()
    for node in nodes:
        node.hosted.node.drain()
    await until(
        lambda: [node.state for node in lab.coordinator.registry.statuses()] == ["draining"] * 2, "both drain"
    )
    prefill.open()
    result = await call
    assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 20)
    assert (result.route.attempts, result.route.decode_prefill_tokens) == (1, 0)
    await asyncio.gather(*(node.hosted.run() for node in nodes))
    with refused(Reason.UNKNOWN_NODE):
        await lab.admin.DrainNode(admin_pb2.DrainNodeRequest(node_id="decode-0"))


@pytest.mark.parametrize(("fault", "words"), [("stall", "no progress"), ("device", "illegal memory")])
async def test_a_node_that_answers_but_cannot_compute_is_taken_out(lab, fault, words):
    _, sick = await lab.pair(decode={"stall_seconds": 1})
    gate, prompt = lab.gate(sick.runner, "launch", passes=4), random_prompt(40, 0)
    request = greedy_request(prompt, 20, constraint={"regex": "[a-z ]{200}"}, ignore_eos=False)
    call = lab.inference.GenerateUnary(request)
    await gate.reached()
    if fault == "device":
        sick.runner.launch = lambda plan: (_ for _ in ()).throw(RuntimeError("an illegal memory access"))
    if fault != "stall":
        gate.open()
    with pytest.raises(RuntimeError if fault == "device" else NodeFault, match=words):
        await sick.hosted.run()
    await sick.stop()  # as its process would
    await lab.node("decode")
    assert_same(await call, await lab.inference.GenerateUnary(request))


async def test_a_long_step_is_not_taken_for_a_stall(lab):
    _, decode = await lab.pair(decode={"stall_seconds": 0.75})
    gate = lab.gate(decode.runner, "launch")
    call = lab.greedy([5, 6], 3)
    await gate.reached()
    for _ in range(30):  # longer than a node may be silent, too
        decode.runner.model.layers_run += 1
        await asyncio.sleep(0.1)
    gate.open()
    assert (await call).route.attempts == 1


async def test_a_request_that_kills_nodes_is_failed_and_its_neighbour_is_not(lab):
    await lab.start_coordinator(split="never")
    poison, harmless, deaths = [13] * 20, random_prompt(20, 0), 0

    async def fragile_node():
        node = await lab.node("decode", ready=False)
        launch = node.runner.launch

        def launch_or_die(plan):
            if any(list(load.tokens) == poison for load in plan.loads):
                raise RuntimeError("poisoned")
            return launch(plan)

        node.runner.launch = launch_or_die
        return node

    async def replace_the_dead(node):
        nonlocal deaths
        while True:
            with pytest.raises(RuntimeError):
                await node.hosted.run()
            deaths += 1
            await node.stop()
            node = await fragile_node()

    await lab.joined(first := await fragile_node())
    supervisor = asyncio.create_task(replace_the_dead(first))
    calls = lab.greedy(poison, 5), lab.greedy(harmless, 5)
    with refused(Reason.GAVE_UP, "gave up"):
        await calls[0]
    assert list((await calls[1]).choices[0].token_ids) == greedy_tokens(lab.folder, harmless, 5)
    await until(lambda: lab.coordinator.registry.serving, "a node is back")
    supervisor.cancel()
    assert deaths == MAX_NODE_DEATHS


async def test_a_prompt_node_that_restarts_on_its_port_serves_again(lab):
    old, decode = await lab.pair()
    await old.stop()
    await lab.node("prompt", port=old.info.port)
    for result in await asyncio.gather(*(lab.greedy(random_prompt(40, n), 3) for n in range(10))):
        assert (result.route.prompt_node, result.route.decode_prefill_tokens) == ("prompt-0", 0)
    assert len(decode.hosted.node.links._entries) == 1


async def test_a_silent_prompt_node_strands_nothing_of_a_cancelled_request(lab):
    prompt_node, decode = await lab.pair()
    stuck = lab.gate(prompt_node.runner, "launch", passes=1)
    call = lab.greedy(random_prompt(70, 0), 20)
    await stuck.reached()
    call.cancel()
    await decode.idle()


async def test_a_live_lease_does_not_shield_one_that_has_expired(lab):
    prompt_node, decode = await lab.pair(lease_seconds=1)
    source, slow = await lab.driver(prompt_node), lab.gate(decode.reader_of(prompt_node), "read_spans")
    call = lab.greedy(random_prompt(30, 0), 3)
    await slow.reached()
    prompt_node.requests[0].lease.seconds = 60
    await source.call("RunPrompt", ticket=source.ticket(1), prompt={"token_ids": [7] * 50}, lend=True)
    await until(lambda: len(prompt_node.requests) == 1, "the unclaimed lease has expired")
    slow.open()
    assert (await call).route.attempts == 1


async def test_a_deadline_in_a_hand_off_is_an_error(lab):
    prompt_node, decode = await lab.pair()
    slow, request = (
        lab.gate(decode.reader_of(prompt_node), "read_spans"),
        greedy_request(random_prompt(30, 0), 9),
    )
    with refused(Reason.TIMED_OUT):
        await lab.inference.GenerateUnary(request, timeout=0.3)
    with refused(Reason.TIMED_OUT):
        async for reply in lab.inference.Generate(request, timeout=0.3):
            assert not reply.finish_reason
    slow.open()
    await asyncio.gather(prompt_node.idle(), decode.idle())


async def test_a_flooded_prompt_node_evicts_nothing_that_it_has_lent(lab):
    prompt_node, decode = await lab.pair(prompt={"kv_blocks": 8})
    slow = lab.gate(decode.reader_of(prompt_node), "read_spans")
    prompts = [random_prompt(40 + n, "flood") for n in range(12)]
    calls = [lab.greedy(prompt, 4) for prompt in prompts]
    await until(lambda: slow.waiting and prompt_node.load.waiting >= 5, "the pool is full of loans")
    slow.open()
    for prompt, call in zip(prompts, calls, strict=True):
        result = await call
        assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 4)
        assert result.route.decode_prefill_tokens == 0


async def test_a_pool_for_two_serves_fifty_with_urgent_ones_late(lab):
    nodes = await lab.pair(kv_blocks=12)
    shapes = [(10 + 13 * n % 80, 1 + 7 * n % 40) for n in range(50)]
    calls = [
        lab.greedy(random_prompt(size, n), new, priority=-(n >= 40)) for n, (size, new) in enumerate(shapes)
    ]
    assert [(await call).usage.completion_tokens for call in calls] == [new for _, new in shapes]
    await asyncio.gather(*(node.idle() for node in nodes))


async def test_two_coordinators_share_the_pools_their_prefixes_and_a_drain(lab):
    await lab.start_coordinator()
    first = lab.coordinator, lab.inference, lab.admin
    await lab.start_coordinator()
    sides = [first, (lab.coordinator, lab.inference, lab.admin)]
    both = tuple(side[0].grpc_address for side in sides)
    nodes = [await lab.node(role, join=both, kv_blocks=24) for role in ("prompt", "decode", "decode")]
    await until(
        lambda: sum(member.ready for member in first[0].registry.clients.values()) == 3, "all join both"
    )
    assert set(first[0].registry.clients) == set(lab.coordinator.registry.clients)

    async def prefix_ids(admin):
        return [
            each.prefix_id for each in (await admin.ListPrefixes(admin_pb2.ListPrefixesRequest())).prefixes
        ]

    await first[2].PreloadPrefix(admin_pb2.PreloadPrefixRequest(prefix_id=3, token_ids=random_prompt(40, 0)))
    await until(
        lambda: all(3 in m.prefix_ids for m in lab.coordinator.registry.clients.values()), "it is learnt"
    )
    assert await prefix_ids(lab.admin) == [3]
    await lab.admin.ReleasePrefix(node_pb2.ReleasePrefixRequest(prefix_id=3))
    await until(lambda: not any(m.prefix_ids for m in first[0].registry.clients.values()), "it is forgotten")
    assert await prefix_ids(first[2]) == []

    prompts = [random_prompt(60, n) for n in range(12)]
    calls = [sides[n % 2][1].GenerateUnary(greedy_request(prompt, 60)) for n, prompt in enumerate(prompts)]
    await until(lambda: nodes[1].load.generated_tokens > 10, "it is busy")
    await first[2].DrainNode(admin_pb2.DrainNodeRequest(node_id="decode-0"))
    await nodes[1].hosted.run()
    results = await asyncio.gather(*calls)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 60)
    await asyncio.gather(*(node.idle() for node in nodes))
