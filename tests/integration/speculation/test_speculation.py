"""Speculative decoding through the coordinator and the split. Every answer is that of plain decoding."""

import asyncio
import json
import random

import pytest

from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1 import admin_pb2
from node_runtime.grammar.step_masks import StepMasks, StepsInFlight
from node_runtime.platforms.cpu.device import CpuDevice
from tests.integration.families.test_split import checkpoint
from tests.support.family_checks import SETTINGS, FamilyChecks, assert_right, blocks_taken
from tests.support.h100_costs import H100_COSTS
from tests.support.in_process import random_prompt
from tests.support.layouts import pair_in
from tests.support.speculation import OverlappingCpu
from tests.support.tiny_drafters import config_for
from tests.support.tiny_models import tiny_model
from tests.unit.node_runtime.models.test_drafters import DRAFTERS

SUFFIX = {"method": "suffix", "adaptive": False, "num_speculative_tokens": 6}
PROMPT = random_prompt(37, "speculation")
SCHEMA = {
    "type": "object",
    "properties": {
        "destination_station": {"enum": ["north", "south"]},
        "reserved_seats": {"type": "boolean"},
    },
    "required": ["destination_station", "reserved_seats"],
    "additionalProperties": False,
}
OPTIONS = [
    {"logprobs": 3},
    {"temperature": 1.2, "seed": 1, "n": 3, "top_k": 20},
    {"temperature": 0.8, "seed": 2, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "min_tokens": 9},
    {"allowed_token_ids": range(70, 76), "bad_words": ["df", "fgh"]},
    {"temperature": 1.0, "seed": 3, "constraint": {"regex": "([a-f]{2} ){30}"}, "ignore_eos": False},
]


def drafted_by(folder):
    return {"method": "draft_model", "model": str(folder), "adaptive": False, "num_speculative_tokens": 4}


def texts(result):
    return [(list(each.token_ids), each.text, each.finish_reason) for each in result.choices]


def acceptance(result):
    return result.route.accepted_tokens, result.route.drafted_tokens


def wait_for_masks(node):
    """A busy machine would otherwise lose the drafts whose masks come late."""
    node.engine.masks._steps.__class__ = type("Patient", (StepsInFlight,), {"window_seconds": 60.0})


@pytest.fixture(autouse=True)
def two_steps_in_flight(monkeypatch):
    """The nodes take a GPU's ways."""
    for name in ("pipeline_depth", "uses_graphs", "padded_sizes"):
        monkeypatch.setattr(CpuDevice, name, getattr(OverlappingCpu, name))


@pytest.mark.parametrize("config", [SUFFIX, drafted_by(tiny_model())], ids=["suffix", "draft model"])
async def test_every_option_gives_the_plain_text(lab, config):
    await check_every_option(lab, config)


async def check_every_option(lab, config, **settings):
    nodes = await lab.pair(**SETTINGS, **settings, speculative_config=config)
    wait_for_masks(decode := nodes[1])
    speculator, decode.engine.scheduler.speculator = decode.engine.scheduler.speculator, None
    plain = [await lab.greedy(PROMPT, 40, **options) for options in OPTIONS]
    tokens, text = plain[0].choices[0].token_ids, plain[0].choices[0].text
    stops = [{"stop_token_ids": [tokens[17]]}, {"stop": [text[len(text) // 2 :][:3]]}]
    plain += [await lab.greedy(PROMPT, 40, **options) for options in stops]
    assert not any(each.route.drafted_tokens for each in plain)

    decode.engine.scheduler.speculator = speculator
    for options, expected in zip([*OPTIONS, *stops], plain, strict=True):
        for _ in range(1 + (config is SUFFIX)):  # the second finds the first one's answer
            result = await lab.greedy(PROMPT, 40, **options)
            assert texts(result) == texts(expected)
            assert result.usage.completion_tokens == expected.usage.completion_tokens
        assert result.route.accepted_tokens > 1, options
    assert_right(lab.folder, PROMPT, await lab.greedy(PROMPT, 40, logprobs=3), 40)
    await asyncio.gather(*(node.idle() for node in nodes))
    assert decode.load.drafted_tokens > decode.load.accepted_tokens > 100


async def test_another_salt_s_answers_are_never_drafted_and_forced_tokens_are(lab):
    _, decode = await lab.pair(**SETTINGS, speculative_config=SUFFIX | {"prompt_lookup_min": 6})
    wait_for_masks(decode)
    first, other, again = [await lab.greedy(PROMPT, 30, cache_salt=salt) for salt in ("a", "b", "a")]
    assert acceptance(first) == acceptance(other) == (0, 0) and again.route.accepted_tokens > 20
    # What was accepted is cached as any other token is.
    turn = [*PROMPT, *again.choices[0].token_ids, 7]
    result = await lab.greedy(turn, 2, logprobs=1, cache_salt="a")
    assert_right(lab.folder, turn, result, 2)
    assert result.route.decode_cached_tokens == 64

    result = await lab.greedy(PROMPT, 200, constraint={"json_schema": json.dumps(SCHEMA)}, ignore_eos=False)
    assert list(json.loads(result.choices[0].text)) == SCHEMA["required"]
    assert result.route.accepted_tokens > 8


@pytest.mark.parametrize("name", ["qwen3.5", "gpt_oss"])
async def test_a_stream_with_drafts_survives_a_drain_and_a_kill(lab, name):
    lab.folder, settings = checkpoint(name), SETTINGS | {"speculative_config": SUFFIX}
    _, decode = await lab.pair(**settings)
    for leaves in ("drain", "kill"):
        await lab.greedy(PROMPT, 60)
        gate, before = lab.gate(decode.runner, "launch", passes=3), decode.load.accepted_tokens
        call = lab.greedy(PROMPT, 60, logprobs=2)
        await gate.reached()
        assert decode.load.accepted_tokens > before
        leaving, decode = decode, await lab.node("decode", **settings)
        if leaves == "drain":
            backend = leaving.hosted.node.backend
            backend.lend = lambda call, gate=gate, lend=backend.lend: gate.open() or lend(call)
            await lab.admin.DrainNode(admin_pb2.DrainNodeRequest(node_id=leaving.info.id))
        else:
            await leaving.stop()
            gate.open()
        assert_right(lab.folder, PROMPT, result := await call, 60)
        assert (result.route.moves, result.route.attempts) == ((1, 1) if leaves == "drain" else (0, 2))


@pytest.mark.parametrize(("name", "method"), [("qwen3.5", "mtp"), ("gemma4_moe", "ngram")])
async def test_every_way_through_the_split_with_a_gpu_node_s_drafts_and_host_tier(
    lab, monkeypatch, name, method
):
    monkeypatch.setattr(CpuDevice, "pipeline_depth", 1)  # these checks count launches
    folder = DRAFTERS[name]().target if method == "mtp" else checkpoint(name)
    # With more drafts, a stream could end before its node is drained or killed.
    config = {"adaptive": False, "num_speculative_tokens": 1, "prompt_lookup_min": 1}
    checks = await FamilyChecks.start(lab, folder, speculative_config=config, host_cache_gib=0.02)
    first = checks.decode
    await checks.run(every_feature=True)
    assert first.runner.speculation.method == method and first.load.accepted_tokens


async def test_a_node_without_the_cluster_s_mtp_head_is_told_so(lab):
    lab.folder = DRAFTERS["qwen3.5"]().target
    await lab.start_coordinator()
    await lab.node("prompt", **SETTINGS, speculative_config={})
    node = await lab.node("decode", ready=False, **SETTINGS, speculative_config={"method": "ngram"})
    with pytest.raises(StartupError, match="another drafter"):
        await node.hosted.run()


async def test_a_draft_model_s_cache_travels_and_is_tiered(lab):
    """The model drafts for itself, so any entry that its cache lacked would show as a rejected draft."""
    settings = SETTINGS | {
        "speculative_config": drafted_by(lab.folder),
        "host_cache_gib": 0.01,
        "kv_blocks": 16,
    }
    settings["max_model_len"] = 256
    source, decode = await lab.pair(**settings)
    prompt = random_prompt(150, "travels")
    cold = await lab.greedy(prompt, 32)
    assert cold.route.kv_bytes and not cold.route.decode_prefill_tokens
    assert acceptance(cold) == (24, 24)
    for other in range(2):
        await lab.greedy(random_prompt(200, other), 2)
    reloaded = await lab.greedy(prompt, 32)
    assert reloaded.route.host_cached_tokens and source.load.host_cache.loaded_bytes
    assert (texts(reloaded), acceptance(reloaded)) == (texts(cold), acceptance(cold))
    await decode.idle()


@pytest.mark.parametrize(
    ("name", "kv_cache_dtype"), [("eagle3", "fp8"), ("qwen3.5", "auto"), ("dspark", "auto")]
)
async def test_a_drafter_drafts_the_same_after_a_hand_off_a_hit_and_a_kill(lab, name, kv_cache_dtype):
    """Random weights are never accepted, so the drafts themselves are compared."""
    drafter, drafts = DRAFTERS[name](), {}
    settings = SETTINGS | {
        "speculative_config": config_for(drafter, num_speculative_tokens=1),
        "kv_cache_dtype": kv_cache_dtype,
    }
    lab.folder, prompt = drafter.target, random_prompt(170, "drafter")

    async def decode_node():
        node = await lab.node("decode", **settings)
        sampler = node.runner.launcher.proposer.sampler

        def noting(states, previous, head=sampler.head):
            logits, position = (
                head(states, previous),
                sampler._positions[0] + sampler._offsets[sampler._slots[0]],
            )
            drafts.setdefault(int(position), logits[0].topk(3).indices.tolist())
            return logits

        sampler.head = noting
        return node

    async def ask(**fields):
        drafts.clear()
        return await lab.greedy(prompt, 12, **fields), dict(drafts)

    await lab.start_coordinator()
    dying = await decode_node()
    alone, expected = await ask(cache_salt="alone")
    assert not alone.route.kv_bytes and len(expected) > 7
    await lab.node("prompt", **settings)
    for is_cached in (False, True):
        result, found = await ask()
        assert (texts(result), found) == (texts(alone), expected)
        assert result.route.kv_bytes and bool(result.usage.cached_tokens) == is_cached

    gate = lab.gate(dying.runner, "launch", passes=1)
    asking = asyncio.ensure_future(ask())
    await gate.reached()
    await decode_node()
    await dying.stop()
    result, found = await asking
    assert (texts(result), result.route.attempts) == (texts(alone), 2)
    assert len(found) > 4 and found.items() <= expected.items()


@pytest.mark.parametrize("name", ["qwen3.5", "gpt_oss"])
async def test_late_masks_a_tight_pool_and_a_kill_change_no_token(lab, monkeypatch, name):
    lab.folder, chance = checkpoint(name), random.Random(name)
    settings = SETTINGS | {"speculative_config": SUFFIX}
    _, decode = await lab.pair(**settings)
    asked = [
        (random_prompt(chance.randint(5, 40), place), each)
        for place, each in enumerate(OPTIONS + OPTIONS[-1:])
    ]

    def ask_all():
        return asyncio.gather(*(lab.greedy(prompt, 48, **options) for prompt, options in asked))

    speculator = decode.engine.scheduler.speculator
    speculator.draft = lambda decoding, *rest: speculator._offers([each for each, _ in decoding]) and {}
    expected = list(map(texts, await ask_all()))  # it drafts nothing yet, but keeps the answers
    del speculator.draft
    release, launch, plans = StepMasks.release_if_complete, decode.runner.launch, []
    monkeypatch.setattr(
        StepMasks,
        "release_if_complete",
        lambda masks: masks.release() if chance.random() < 0.1 else release(masks),
    )
    decode.runner.launch = lambda plan: plans.append(plan) or launch(plan)
    with blocks_taken(decode, leaving=decode.runner.cache_sizes.blocks_for(96) * 3):
        assert list(map(texts, await ask_all())) == expected
    assert decode.load.accepted_tokens and any(plan.unverified and plan.drafts for plan in plans)

    gate, asking = lab.gate(decode.runner, "launch", passes=5), ask_all()
    await gate.reached()
    survivor = await lab.node("decode", **settings)
    await decode.stop()
    gate.open()
    assert list(map(texts, await asking)) == expected
    await survivor.idle()


async def test_the_default_follows_a_text_that_repeats_itself(lab):
    await check_the_default(lab)


async def check_the_default(lab, **settings):
    await lab.start_coordinator()
    node = await lab.node("decode", **SETTINGS, **settings, speculative_config={})
    # Whether drafts pay must not depend on how busy the machine was while the node timed its steps.
    node.engine.steps._costs, node.engine.scheduler.token_budget = None, TokenBudget(H100_COSTS)
    cycle = {
        "allowed_token_ids": [70, 72, 73],
        "bad_words": ["dd", "dg", "fd", "ff", "gf", "gg"],
        "logprobs": 2,
    }
    prompts = [random_prompt(length, "default") for length in (20, 70, 33)]
    results = await asyncio.gather(*(lab.greedy(prompt, 90, **cycle) for prompt in prompts))
    for prompt, result in zip(prompts, results, strict=True):
        assert_right(lab.folder, prompt, result, 90, greedy=False)
        assert "dfg" * 29 in result.choices[0].text and result.route.accepted_tokens > 50


@pytest.mark.parametrize(
    ("name", "layouts"),
    [("qwen3.5-moe", ("t1", "d2 experts")), ("qwen3.5-moe", ("t1", "p2")), ("mistral", ("t1", "p2 t2"))],
    ids=str,
)
async def test_parallel_layouts(lab, name, layouts):
    _, decode = await pair_in(lab, name, layouts, speculative_config=SUFFIX)
    for streams in (3, 3, 1):  # stages with states draft only for a lone stream
        for result in await asyncio.gather(*(lab.greedy(PROMPT, 40, logprobs=1) for _ in range(streams))):
            assert_right(lab.folder, PROMPT, result, 40)
    assert sum(each.load.accepted_tokens for each in decode.replicas) > 20
