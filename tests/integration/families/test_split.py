"""Every family gives transformers' answers through the split, whatever its layers cache."""

import itertools
import os
import signal
from datetime import timedelta

import pytest

from kvrelay.tools.bench.handoff import cache_kinds
from kvrelay_proto.v1 import admin_pb2
from node_runtime.distributed import group
from tests.support import latent_variants, recurrent_variants, window_variants
from tests.support.clusters import Cluster, greedy_request
from tests.support.family_checks import BLOCK, LONG, SCORED, SETTINGS, SHORT, FamilyChecks, assert_right
from tests.support.in_process import random_prompt
from tests.support.model_variants import variant
from tests.support.saved_models import saved_model
from tests.support.tensor_parallel_nodes import tensor_parallel_node, workers_on_threads
from tests.support.ucx import choose_path

CONFIGS = latent_variants.VARIANTS | recurrent_variants.VARIANTS | window_variants.VARIANTS
# By what their layers cache. Those of one kind take turns at the two transports, and the first of them
# meets every feature.
FAMILIES = {
    "window": ["mistral"],
    "kv window": ["gemma4_moe", "gpt_oss", "gemma3", "gemma4_shared_kv"],
    "kv state": ["qwen3.5", "qwen3.5-moe", "qwen3-next", "nemotron 3", "granite 4 with experts"],
    "state": ["granite 4 without attention"],
    "latent": ["deepseek v2 lite", "deepseek v3", "kimi k2.5", "glm-4.7-flash"],
    "indexer latent": ["deepseek v3.2", "glm-5.2"],
    "kv": ["glm-4.5", "minimax m2", "qwen3-vl", "qwen3-vl-moe", "mistral small 3"],
}
CASES = [
    pytest.param(name, kinds, transport, id=name)
    for kinds, names in FAMILIES.items()
    for name, transport in zip(names, itertools.cycle(("shm", "tcp")))
]


def checkpoint(name):
    return saved_model(CONFIGS[name]) if name in CONFIGS else variant(name)


@pytest.mark.parametrize(("name", "kinds", "transport"), CASES)
async def test_every_way_through_the_split(lab, name, kinds, transport):
    checks = await FamilyChecks.start(lab, checkpoint(name), kv_transport=transport)
    assert cache_kinds(checks.layout) == kinds.split()
    await checks.run(every_feature=name == FAMILIES[kinds][0] and kinds != "kv")


@pytest.mark.parametrize(
    ("name", "sizes", "transport"),
    [
        ("gpt_oss", (2, 1), "nixl"),
        ("gemma4_moe", (4, 2), "shm"),
        ("qwen3.5", (4, 1), "nixl"),
        ("qwen3-next", (2, 1), "tcp"),
        ("nemotron 3", (2, 4), "shm"),
        ("granite 4 with experts", (2, 1), "shm"),
        ("deepseek v3", (2, 1), "tcp"),
        ("glm-5.2", (2, 1), "nixl"),
    ],
    ids=str,
)
async def test_unequal_tensor_parallel_sizes_both_ways(lab, monkeypatch, name, sizes, transport):
    monkeypatch.setattr(group, "_JOIN_TIMEOUT", timedelta(seconds=60))  # a stuck thread would outlive pytest
    if transport == "nixl":
        choose_path("emulated", monkeypatch)
    lab.folder, settings = checkpoint(name), SETTINGS | {"kv_transport": transport}
    await lab.start_coordinator()
    first, second = [
        await tensor_parallel_node(lab, role, size, workers_on_threads, **settings)
        for role, size in zip(("prompt", "decode"), sizes, strict=True)
    ]
    await FamilyChecks(lab, first, second, **settings).split(random_prompt(SHORT, "there"))
    for node, role in ((first, "decode"), (second, "prompt")):
        await lab.admin.SetNodeRole(admin_pb2.SetNodeRoleRequest(node_id=node.info.id, role=role))
    await FamilyChecks(lab, second, first, **settings).split(random_prompt(SHORT, "back"))


@pytest.mark.parametrize("name", ["granite 4", "gemma3"])
def test_real_processes_through_a_kill(name):
    prompt, count = random_prompt(LONG, "processes"), 300
    with Cluster(checkpoint(name), decode_nodes=2, **SETTINGS) as cluster:
        for staged in (0, LONG // BLOCK * BLOCK):
            result = cluster.greedy(prompt, 6, **SCORED)
            assert_right(cluster.folder, prompt, result, 6)
            route = result.route
            assert route.kv_bytes and (route.decode_prefill_tokens, route.decode_cached_tokens) == (0, staged)
            assert bool(result.usage.cached_tokens) == bool(staged)
        victim, result = cluster.nodes()[route.decode_node]["pid"], type(result)(choices=[{}])
        for reply in cluster.inference.Generate(greedy_request(prompt, count, **SCORED)):
            result.choices[0].token_ids.extend(reply.token_ids)
            result.choices[0].logprobs.extend(reply.logprobs)
            if victim and len(result.choices[0].token_ids) > 3:
                victim = os.kill(victim, signal.SIGKILL)
        assert_right(cluster.folder, prompt, result, count)
        assert reply.route.attempts == 2 and reply.route.decode_node != route.decode_node
