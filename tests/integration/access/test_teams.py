"""Teams on real nodes: what they cannot learn of each other, their limits, and their share under a flood."""

import asyncio
import functools
import json
import logging
import threading

import grpc
import pytest

from coordinator.cluster import admission
from coordinator.frontend import offload
from coordinator.frontend.tally import Held
from kvrelay_common.auth import caller
from kvrelay_common.settings.tenants import key_hash
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import access_pb2, access_pb2_grpc, admin_pb2, inference_pb2
from node_runtime.scheduler import team_shares
from tests.support.admin_calls import Scrape, fetch
from tests.support.clusters import greedy_request
from tests.support.commands import kvrelay_here
from tests.support.http_calls import HELLO
from tests.support.in_process import collect, random_prompt, refused, until
from tests.support.simulated_device import VOCAB, SimulatedRunner, expected_answer


def tenants(**teams):
    """Each team's key is its name."""
    return {"teams": {name: {"keys": [key_hash(name)], **own} for name, own in teams.items()}}


def key(name):
    return {"metadata": [("authorization", f"Bearer {name}")]}


def generate(lab, team, prompt, max_tokens=2, **fields):
    return lab.inference.GenerateUnary(greedy_request(prompt, max_tokens, **fields), **key(team))


def http(lab, name, path, body=None, method=None):
    return asyncio.to_thread(fetch, lab.coordinator.url + path, body, method, authorization=f"Bearer {name}")


async def simulated(lab, role, blocks=256):
    return await lab.node(role, runner=SimulatedRunner(blocks), kv_transport="shm")


async def test_a_team_finds_nothing_that_another_has_cached(lab, tmp_path):
    await lab.start_coordinator(tenants=tenants(a={}, b={}), api_key=["one", "two"], admin_key="admin")
    node = await lab.node("decode", kv_blocks=16, host_cache_gib=0.01, disk_cache_dir=str(tmp_path))
    prompt = random_prompt(70, 0)

    async def cached(team, **fields):
        return (await generate(lab, team, prompt, **fields)).usage.cached_tokens

    assert [await cached(team) for team in ("a", "a", "b", "one", "two")] == [0, 64, 0, 0, 64]
    assert [await cached(team, cache_salt="team:a:") for team in ("b", "one")] == [0, 0]
    # By now the first team's blocks have left the pool for a tier.
    again = await generate(lab, "a", prompt)
    assert again.usage.cached_tokens == 64 and again.route.host_cached_tokens

    call = admin_pb2.PreloadPrefixRequest(token_ids=random_prompt(32, 1), team="c")
    with refused(Reason.BAD_REQUEST, "one of: a, b, default"):
        await lab.admin.PreloadPrefix(call, **key("admin"))
    with pytest.raises(grpc.RpcError) as before:
        await generate(lab, "b", [5], prefix_id=0)
    call.team = "a"
    assert (await lab.admin.PreloadPrefix(call, **key("admin"))).team == "a"
    assert (await generate(lab, "a", [5], prefix_id=0)).usage.cached_tokens == 32
    for other in ("b", "one"):
        with pytest.raises(grpc.RpcError) as after:
            await generate(lab, other, [5], prefix_id=0)
        assert (after.value.code(), after.value.details()) == (before.value.code(), before.value.details())

    # A hit in these caches shows only in time, so the test looks inside.
    processor, turns = lab.coordinator.processor, [{"role": "user", "content": "word " * 300}] * 3
    sizes = []
    for team in ("a", "a", "b"):
        assert (await http(lab, team, "/tokenize", {"messages": turns}))[0] == 200
        await generate(lab, team, [5], constraint={"regex": "ab"}, ignore_eos=False)
        await node.idle()
        workers = {worker.team for each in node.engine.masks._workers.values() for worker in each}
        sizes.append(
            (len(processor.tokenizer.prompt_encoder._cache), len(processor._grammars._compiled), len(workers))
        )
    assert sizes[0] == sizes[1] and all(sizes[0]) and sizes[2] == tuple(2 * size for size in sizes[0])


async def test_limits_answer_in_each_protocols_shape_and_usage_is_reported(lab, caplog):
    caplog.set_level(logging.INFO, "coordinator.observability.request_log")
    await lab.start_coordinator(
        tenants=tenants(a={"tokens_per_minute": 1}, b={"weight": 2}), admin_key="admin"
    )
    await lab.node("decode")
    for team in ("a", "b", "b"):
        await generate(lab, team, random_prompt(40, 0), 5)

    with pytest.raises(grpc.RpcError) as caught:
        await generate(lab, "a", [5])
    error = RelayError.from_rpc(caught.value)
    assert caught.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED and error.reason is Reason.RATE_LIMITED
    assert 2000 < error.retry_after <= 45 * 60 and "tokens_per_minute of 1" in error.message
    for path, body, code in (
        ("/v1/chat/completions", {"messages": HELLO}, "rate_limit_exceeded"),
        ("/v1/responses", {"input": "Hello"}, "rate_limit_exceeded"),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1}, None),
    ):
        status, headers, text = await http(lab, "a", path, {"model": "tiny", "stream": True, **body})
        reply = json.loads(text)
        assert status == 429 and 2000 < int(headers["retry-after"]) <= error.retry_after
        assert (reply["error"]["type"], reply["error"].get("code")) == ("rate_limit_error", code)
        assert reply.get("type") == (None if code else "error")

    await until(lambda: sum(lab.coordinator.monitor.outcomes.values()) == 7, "all have been counted")
    for path in ("/metrics", "/admin/status", "/admin/requests"):
        assert (await http(lab, "a", path))[0] == 401
    metrics = Scrape((await http(lab, "admin", "/metrics"))[2])
    kinds = ("prompt", "cached", "generated")
    assert [metrics("team_tokens_total", team="b", kind=kind) for kind in kinds] == [80, 32, 10]
    assert metrics("team_requests_total", team="a", outcome="rate_limited") == 4
    assert metrics("team_time_to_first_token_seconds_count", team="b") == 2
    logged = [(each.team, each.outcome) for each in caplog.records if hasattr(each, "team")]
    assert sorted(logged) == [("a", "finished"), *[("a", "rate_limited")] * 4, *[("b", "finished")] * 2]
    options = ("--url", lab.coordinator.url, "--admin-key", "admin")
    rows = [line.split() for line in (await asyncio.to_thread(kvrelay_here, "status", *options)).splitlines()]
    assert ["a", "1", "0", "5", "4", "40", "0", "5"] in rows and [
        "b",
        "2",
        "0",
        "2",
        "0",
        "80",
        "32",
        "10",
    ] in rows
    listing = await asyncio.to_thread(kvrelay_here, "requests", "recent", "--json", *options)
    assert [each["team"] for each in json.loads(listing)["requests"]] == ["b", "b", "a"]


async def test_keys_and_limits_are_replaced_under_a_running_request(lab):
    await lab.start_coordinator(tenants=tenants(a={}, b={}), admin_key="admin")
    node = await simulated(lab, "decode")
    gate, prompt = lab.gate(node.runner, "launch"), random_prompt(20, 0, VOCAB)
    running, doomed = (generate(lab, "a", prompt, 8, request_id=name) for name in ("running", "doomed"))
    await until(lambda: len(node.requests) == 2, "both have reached the node")

    async def replace(**values):
        status, _, text = await http(lab, "admin", "/admin/access", values, "PATCH")
        return json.loads(text)["changed"] if status == 200 else json.loads(text)["error"]["message"]

    async def cancel(team):
        call = inference_pb2.CancelRequest(request_id="doomed")
        return (await lab.inference.Cancel(call, **key(team))).cancelled

    both = tenants(a={"keys": [key_hash("a"), key_hash("new")], "max_concurrent_requests": 2}, b={})
    assert [await replace(tenants=both) for _ in range(2)] == [["tenants"], []]
    for name in ("a", "new"):
        with refused(Reason.RATE_LIMITED, "max_concurrent_requests is 2"):
            await generate(lab, name, [5])
    assert [await cancel("b"), await cancel("new")] == [False, True]
    with refused(Reason.REQUEST_CANCELLED):
        await doomed

    assert "also the admin key" in await replace(tenants=tenants(admin={}))
    assert "content of the file" in await replace(tenants="teams.yaml")
    assert "cannot be replaced" in await replace(port=1)
    assert "weight of b" in await replace(api_key="plain", tenants=tenants(b={"weight": -1}))
    call = access_pb2.ReplaceAccessRequest(settings_json=json.dumps({"tenants": tenants(c={})}))
    with refused(Reason.UNAUTHENTICATED):
        await access_pb2_grpc.AccessStub(lab.channel).ReplaceAccess(call, **key("a"))
    await access_pb2_grpc.AccessStub(lab.channel).ReplaceAccess(call, **key("admin"))
    for name in ("a", "plain"):
        with refused(Reason.UNAUTHENTICATED):
            await generate(lab, name, [5])
    status = await lab.admin.GetStatus(admin_pb2.GetStatusRequest(), **key("admin"))
    assert [(each.name, each.weight, each.live_requests) for each in status.teams] == [
        ("a", 0, 1),
        ("c", 1, 0),
    ]
    gate.open()
    assert list((await running).choices[0].token_ids) == expected_answer(prompt, 0, 8)
    await generate(lab, "c", [5])


@pytest.mark.parametrize("favoured", ["small team", "urgent request"])
async def test_it_passes_streams_that_fill_the_batch_and_the_window(lab, monkeypatch, favoured):
    monkeypatch.setattr(admission, "QUEUED_ON_NODE", 2)
    settings = {"tenants": tenants(large={}, small={})} if favoured == "small team" else {}
    await lab.start_coordinator(**settings)
    await simulated(lab, "prompt")
    first = await simulated(lab, "decode", 2048)
    # Without teams no key is checked. With them, a priority below the team's best counts as 0.
    flood = [
        lab.inference.Generate(
            greedy_request(random_prompt(20, seed, VOCAB), 3000, priority=-5), **key("large")
        )
        for seed in range(16)
    ]
    registry = lab.coordinator.registry

    async def passes(node, seed):
        def is_full():
            return len(node.engine.scheduler.running) == 8 and registry.live_requests == 16

        await until(is_full, "the flood fills the batch")
        prompt = random_prompt(40, seed, VOCAB)
        result = await generate(lab, "small", prompt, 4, priority=-5 if settings else -6)
        assert list(result.choices[0].token_ids) == expected_answer(prompt, 0, 4) and result.route.kv_bytes
        await until(lambda: registry.live_requests <= 16, "it has ended")
        assert node.load.preemptions and registry.live_requests == 16

    await passes(first, 100)
    second = await simulated(lab, "decode", 2048)
    await first.stop()
    await passes(second, 101)  # the flood has been recovered there
    for call in flood:
        call.cancel()


@pytest.mark.parametrize(("settings", "in_flight"), [({}, 2), ({"tenants": tenants(a={})}, 1)])
async def test_with_teams_no_step_queues_behind_a_long_one(lab, monkeypatch, settings, in_flight):
    monkeypatch.setattr(team_shares, "_LONG_STEP_TOKENS", 16)
    await lab.start_coordinator(**settings)
    node = await simulated(lab, "decode")
    gate = lab.gate(node.runner, "launch")
    call = generate(lab, "a", random_prompt(100, 0, VOCAB))
    await gate.reached()
    assert node.engine.scheduler.in_flight == in_flight
    gate.open()
    await call


async def test_a_reservation_that_is_displaced_starts_again_without_a_failure(lab):
    await lab.start_coordinator(tenants=tenants(large={}, small={}))
    source, decode = await simulated(lab, "prompt"), await simulated(lab, "decode")
    gate = lab.gate(source.runner, "launch")
    prompts = [random_prompt(60, seed, VOCAB) for seed in range(9)]

    def send(team, prompt):
        return asyncio.create_task(collect(lab.inference.Generate(greedy_request(prompt, 3), **key(team))))

    calls = [send("large", prompt) for prompt in prompts[:8]]
    await until(lambda: sum(bool(each.tasks) for each in decode.requests) == 8, "pulls hold every slot")
    calls.append(send("small", prompts[8]))
    await until(lambda: "small" in {each.team for each in decode.engine.scheduler.staging}, "it has a slot")
    gate.open()
    results = await asyncio.gather(*calls)
    assert [list(each.choices[0].token_ids) for each in results] == [
        expected_answer(p, 0, 3) for p in prompts
    ]
    assert sorted(each.route.attempts for each in results) == [1] * 8 + [2]
    assert all(each.route.kv_bytes for each in results)
    assert not any(each.totals["node_recoveries"] for each in lab.coordinator.monitor.counters)
    await asyncio.gather(source.idle(), decode.idle())


async def test_a_resumed_stream_pays_for_what_it_brings_and_a_refused_prompt_pays_nothing(lab):
    await lab.start_coordinator(tenants=tenants(a={"tokens_per_minute": 1}), admin_key="admin")
    await simulated(lab, "decode")
    with refused(Reason.BAD_REQUEST, "a batch holds"):
        await generate(lab, "a", random_prompt(40, 0, VOCAB), n=9, temperature=1)
    request = greedy_request([5], 101)
    request.resume.max_tokens, request.resume.prompt_tokens = 101, 1
    request.resume.answers.add(token_ids=random_prompt(100, 0, VOCAB))
    assert [each async for each in lab.inference.Generate(request, **key("a"))][-1].finish_reason
    with pytest.raises(grpc.RpcError) as caught:
        await generate(lab, "a", [5])
    assert 90 * 60 < RelayError.from_rpc(caught.value).retry_after <= 102 * 60
    assert lab.coordinator.monitor.timelines.usage["a"].prompt_tokens == 101


async def test_the_first_team_cannot_lock_the_operator_out(lab):
    await lab.start_coordinator()
    status, _, text = await http(lab, "", "/admin/access", {"tenants": tenants(a={})}, "PATCH")
    assert status == 400 and "Give admin_key" in text
    await http(lab, "", "/admin/access", {"tenants": tenants(a={}), "admin_key": "admin"}, "PATCH")
    assert [(await http(lab, name, "/admin/status"))[0] for name in ("a", "admin")] == [401, 200]


async def test_teams_take_turns_at_the_threads_that_tokenize():
    pool, released, ran, tasks = offload._Pool(1, "text", Held.TEXT_BYTES), threading.Event(), [], []
    pool._threads.submit(released.wait)
    for team in "aaaabb":
        caller.set(f"team {team}")
        tasks.append(asyncio.create_task(pool.run(functools.partial(ran.append, team), 1)))
    await asyncio.sleep(0)
    released.set()
    await asyncio.gather(*tasks)
    assert "".join(ran) == "ababaa" and not pool._waiting
