"""Nodes joining and leaving, routing among them, and prefixes on all of them."""

import asyncio
import json
import shutil

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from coordinator.cluster import registry
from kvrelay_proto.errors import Reason, StartupError
from kvrelay_proto.v1 import admin_pb2, node_pb2, node_pb2_grpc
from tests.support.clusters import greedy_request
from tests.support.fixed_costs import believe_slow_nodes
from tests.support.in_process import random_prompt, refused, until
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model


async def states(lab):
    return {node.id: node.state for node in (await lab.admin.GetStatus(admin_pb2.GetStatusRequest())).nodes}


async def healthy(lab):
    reply = await health_pb2_grpc.HealthStub(lab.channel).Check(health_pb2.HealthCheckRequest())
    return reply.status == reply.SERVING


async def test_a_lone_prompt_node_serves_when_no_decode_node_comes(lab, monkeypatch):
    monkeypatch.setattr(registry, "FIRST_DECODE_NODE_SECONDS", 0.2)
    await lab.start_coordinator()
    await lab.node("prompt")
    await until(lambda: lab.coordinator.registry.serving, "it takes over")
    assert list((await lab.greedy([5, 6], 3)).choices[0].token_ids) == greedy_tokens(lab.folder, [5, 6], 3)


async def test_nodes_join_and_leave(lab):
    await lab.start_coordinator(node_wait_seconds=0.05)
    first = await lab.node("prompt")
    assert not await healthy(lab)
    with refused(Reason.NOT_SERVING):
        await lab.greedy([5], 3)
    decodes = [await lab.node("decode"), await lab.node("decode")]
    last = await lab.node("prompt")
    assert await healthy(lab)
    routes = [
        r.route for r in await asyncio.gather(*(lab.greedy(random_prompt(40, n), 5) for n in range(12)))
    ]
    assert {route.prompt_node for route in routes} == {"prompt-0", "prompt-1"}
    assert {route.decode_node for route in routes} == {"decode-0", "decode-1"}

    await asyncio.gather(first.stop(), decodes[0].stop())
    await until(lambda: len(lab.coordinator.registry.clients) == 2, "both have left")
    assert await states(lab) == {
        "prompt-0": "dead",
        "prompt-1": "ready",
        "decode-0": "dead",
        "decode-1": "ready",
    }
    route = (await lab.greedy([5, 6], 3)).route
    assert (route.prompt_node, route.decode_node, route.attempts) == ("prompt-1", "decode-1", 1)

    await decodes[1].stop()
    await until(lambda: len(lab.coordinator.registry.clients) == 1, "the last decode node has left")
    assert await healthy(lab)
    assert (await lab.greedy([5], 3)).route.decode_node == "prompt-1"

    await last.stop()
    await until(lambda: not lab.coordinator.registry.serving, "the last node has left")
    assert not await healthy(lab)
    with refused(Reason.NOT_SERVING, "no decode node"):
        await lab.greedy([5], 3)


async def test_a_stream_goes_on_when_its_node_leaves(lab):
    _, leaving = await lab.pair()
    stalled, prompt, tokens = lab.gate(leaving.runner, "launch", passes=9), random_prompt(40, 0), []
    call = lab.inference.Generate(greedy_request(prompt, 30))
    await stalled.reached()
    await leaving.stop()
    await lab.node("decode")
    async for reply in call:
        tokens += reply.token_ids
    assert tokens == greedy_tokens(lab.folder, prompt, 30)
    assert (reply.route.attempts, reply.usage.completion_tokens) == (2, 30)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"block_size": 32}, "block_size is 32, not 16"),
        ({"dtype": "bfloat16"}, "dtype is bfloat16, not float32"),
        ({"folder": "weights"}, "other weights"),
        ({"folder": "config"}, "model config"),
        ({"folder": "tokenizer"}, "tokenizer"),
        ({"node_id": "decode-0"}, "--node-id"),
        ({"cluster_id": 0}, "--cluster-id"),
    ],
)
async def test_a_node_that_differs_is_refused_by_name(lab, tmp_path, change, named):
    await lab.pair(decode={"cluster_id": 0})
    if change.get("folder") == "tokenizer":
        folder = shutil.copytree(lab.folder, tmp_path / "model")
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        tokenizer["added_tokens"][0]["content"] = "<|other|>"
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        change = {"folder": folder}
    elif "folder" in change:
        change = {"folder": tiny_model(seed=1) if change["folder"] == "weights" else tiny_model("qwen2")}
    stranger = await lab.node("decode", ready=False, **change)
    with pytest.raises(StartupError, match=named):
        await stranger.hosted.run()
    assert await states(lab) == {"prompt-0": "ready", "decode-0": "ready"}
    assert (await lab.greedy([5], 3)).route.kv_bytes


@pytest.mark.parametrize("field", ["protocol_version", "kv_heads"])
async def test_another_protocol_or_number_of_heads_is_refused_by_name(lab, field):
    _, decode = await lab.pair()
    stranger = node_pb2.NodeInfo()
    stranger.CopyFrom(decode.info)
    setattr(stranger.layout if field == "kv_heads" else stranger, field, 99)
    with refused(Reason.INCOMPATIBLE, f"{field} is 99, not"):
        await node_pb2_grpc.MembershipStub(lab.channel).Join(stranger).read()
    assert (await lab.greedy([5], 3)).route.kv_bytes


async def test_a_node_whose_given_id_is_taken_gets_another(lab):
    await lab.start_coordinator()
    first = lab.coordinator
    await lab.start_coordinator()
    await lab.node("decode")
    await lab.node("decode", join=(first.grpc_address, lab.coordinator.grpc_address))
    await until(lambda: first.registry.clients, "it has joined the first too")
    assert list(first.registry.clients) == ["decode-0"]
    assert await states(lab) == {"decode-0": "ready", "decode-1": "ready"}


async def test_requests_follow_their_cached_prefix(lab):
    await lab.start_coordinator()
    for role in ("prompt", "prompt", "decode", "decode"):
        await lab.node(role)
    stems = [random_prompt(200, n) for n in range(2)]
    homes = [(await lab.greedy(stem, 3)).route for stem in stems]
    assert homes[0].prompt_node != homes[1].prompt_node and homes[0].decode_node != homes[1].decode_node
    views = [member.view for member in lab.coordinator.registry.clients.values()]
    await until(lambda: all(len(view.cached_keys) == 192 // 16 for view in views), "the stems are reported")
    for index in (1, 1, 0, 0, 1):
        result = await lab.greedy([*stems[index], 7, 8], 3)
        route, home = result.route, homes[index]
        assert (route.prompt_node, route.decode_node) == (home.prompt_node, home.decode_node)
        assert result.usage.cached_tokens == route.decode_cached_tokens == 192
    assert (await lab.greedy(stems[0], 3, cache_salt="private")).usage.cached_tokens == 0


async def test_auto_keeps_short_uncached_prompts_on_the_decode_node(lab, monkeypatch):
    believe_slow_nodes(monkeypatch, share_a_device=False)
    await lab.start_coordinator(split="auto")
    await lab.node("prompt"), await lab.node("decode")
    long = random_prompt(400, 0)
    used = [(await lab.greedy(p, 3)).route.prompt_node for p in (long[:30][::-1], long, [*long, 5])]
    assert used == ["", "prompt-0", ""]


async def test_a_prefix_is_pinned_everywhere_until_released(lab):
    nodes = await lab.pair(kv_blocks=16)
    prefix = random_prompt(70, "prefix")
    loaded = await lab.admin.PreloadPrefix(admin_pb2.PreloadPrefixRequest(token_ids=prefix))
    assert (loaded.prefix_id, loaded.pinned_tokens, loaded.nodes) == (0, 64, ["decode-0", "prompt-0"])
    with refused(Reason.PREFIX_EXISTS):
        await lab.admin.PreloadPrefix(admin_pb2.PreloadPrefixRequest(prefix_id=0, token_ids=[5]))
    with refused(Reason.NO_FREE_BLOCKS, "--kv-blocks"):
        await lab.admin.PreloadPrefix(admin_pb2.PreloadPrefixRequest(token_ids=random_prompt(90, 1)))
    with refused(Reason.TOO_LONG, "192"):
        await lab.greedy([5] * 200, 2)
    for number in range(4):  # enough to evict all that can be
        await lab.greedy(random_prompt(180, number), 2)
    result = await lab.greedy([8, 9], 5, prefix_id=0)
    assert list(result.choices[0].token_ids) == greedy_tokens(lab.folder, [*prefix, 8, 9], 5)
    assert result.usage.cached_tokens == result.route.decode_cached_tokens == 64

    nodes.append(await lab.node("decode", kv_blocks=16))
    assert [node.load.blocks.pinned for node in nodes] == [4, 4, 4]
    await lab.admin.ReleasePrefix(node_pb2.ReleasePrefixRequest(prefix_id=0))
    assert [node.load.blocks.pinned for node in nodes] == [0, 0, 0]
    await asyncio.gather(*(node.idle() for node in nodes))
    with refused(Reason.UNKNOWN_PREFIX):
        await lab.greedy([8], 2, prefix_id=0)
    with refused(Reason.UNKNOWN_PREFIX):
        await lab.admin.ReleasePrefix(node_pb2.ReleasePrefixRequest(prefix_id=0))


async def test_a_new_coordinator_relearns_nodes_caches_and_prefixes(lab):
    nodes = await lab.pair()
    await lab.admin.PreloadPrefix(admin_pb2.PreloadPrefixRequest(prefix_id=7, token_ids=random_prompt(40, 0)))
    stalled = lab.gate(nodes[1].runner, "launch", passes=2)
    orphan = lab.greedy([5, 6], 900)
    await stalled.reached()
    await lab.stop_coordinator()
    with refused(Reason.NOT_SERVING):
        await orphan
    stalled.open()
    await nodes[1].idle()
    assert nodes[1].load.generated_tokens < 800
    await lab.start_coordinator(grpc_port=int(lab.coordinator.grpc_address.rpartition(":")[2]))
    await asyncio.gather(*map(lab.joined, nodes))
    (prefix,) = (await lab.admin.ListPrefixes(admin_pb2.ListPrefixesRequest())).prefixes
    assert (prefix.prefix_id, prefix.nodes) == (7, ["decode-0", "prompt-0"])
    assert [len(member.view.cached_keys) for member in lab.coordinator.registry.clients.values()] == [2, 2]
    assert (await lab.greedy([8], 2, prefix_id=7)).route.decode_cached_tokens == 32
