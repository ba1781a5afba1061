"""The verdict, on made-up figures."""

import random
from collections import Counter
from dataclasses import fields

import pytest

from coordinator.autoscaler.policy import Pool, ScalingPolicy, Snapshot
from coordinator.observability.bottleneck import Health, judge
from coordinator.observability.history import Interval
from coordinator.observability.load import Load, Traffic
from tests.support.fluid_cluster import rules

RULES = rules()
CALM = {"first_tokens": 10, "gaps": 100, "streams": 8, "on_prompt_nodes": 0.3}
LATE_STARTS, LATE_GAPS = {"late_first_tokens": 5}, {"late_gaps": 20}


def verdict(traffic=CALM, outcomes=(), means=(), **health):
    amounts = {tuple(name.split("_", 1)): 10 * mean for name, mean in dict(means).items()}
    load = Load(Traffic(**traffic), {"prompt": 1, "decode": 1}, stream_load=1)
    recent = Interval(0, 10, amounts=amounts, outcomes=Counter(outcomes))
    return judge(Health(**health), load, RULES.targets, recent)


@pytest.mark.parametrize(
    ("traffic", "means", "state", "words"),
    [
        ({}, {}, "none", "on target."),
        ({}, {"prompt_waiting": 3, "coordinator_queue": 2}, "none", "5 requests waiting"),
        ({}, {"decode_preemptions": 1}, "none", "--kv-blocks"),
        ({**LATE_STARTS, "on_prompt_nodes": 5}, {}, "prompt", "50% of first tokens take over 2000 ms"),
        ({**LATE_STARTS, "awaiting_room": 4}, {}, "decode", "Add a decode node"),
        (LATE_GAPS, {}, "decode", "over 100 ms"),
        (LATE_GAPS, {"decode_blocks": 100, "decode_blocks_taken": 97}, "decode", "--kv-blocks"),
        (LATE_GAPS, {"decode_prefill_tokens": 900}, "decode", "many prompts itself"),
        ({**LATE_STARTS, "on_prompt_nodes": 30, "awaiting_room": 90}, {}, "prompt", "Add a prompt node"),
        ({**LATE_STARTS, **LATE_GAPS, "on_prompt_nodes": 3}, {}, "prompt", "decode pool is short too"),
        ({**LATE_STARTS, "in_transfer": 12}, {}, "transfer", "transport"),
        ({**LATE_STARTS, "preparing": 2}, {}, "coordinator", "tokenising"),
        ({**LATE_STARTS, "unplaced": 2}, {}, "slow", "for a node to be ready"),
        ({**LATE_GAPS, "streams": 1}, {}, "slow", "More nodes would not help"),
    ],
)
def test_the_verdict(traffic, means, state, words):
    found = verdict(CALM | traffic, means=means)
    assert found.state == state and words in f"{found.sentence} {found.advice}"


def test_the_state_of_the_cluster_comes_before_its_latency():
    assert verdict({}).state == "idle"
    assert verdict({}, live_requests=1).state == "none"
    assert verdict(serving=False, closing=True).state == "stopping"
    assert verdict(has_decode_node=False).state == "degraded"
    down = verdict(serving=False, has_decode_node=False, live_requests=2)
    assert down.state == "down" and "holds 2 requests" in down.advice


def test_failures_of_any_kind_are_told_unless_the_request_was_invalid():
    found = verdict(outcomes={"finished": 5, "timed_out": 3, "new_kind": 1, "too_long": 1})
    assert found.sentence == "4 of the last 10 requests failed: 3 timed out, 1 new kind."
    assert verdict(outcomes={"cancelled": 5, "bad_request": 1}).state == "none"


def test_the_verdict_and_the_autoscaler_never_disagree():
    states = set()
    for seed in range(500):
        draw, policy = random.Random(seed), ScalingPolicy(RULES)
        figures = {each.name: draw.choice((0, 0.5, 1, 9)) for each in fields(Traffic)}
        traffic = Traffic(**figures | {"first_tokens": 10, "gaps": 100})
        ready = {"prompt": draw.randint(0, 2), "decode": draw.randint(1, 2)}
        load = Load(traffic, ready, 2 * draw.random(), draw.random())
        policy.decide(Snapshot(load, {name: Pool(count) for name, count in ready.items()}), 0)
        found = judge(Health(), load, RULES.targets, Interval())
        states.add(found.state)
        assert ("Add a" in found.advice) == (f"The {found.state} pool is short" in policy.finding)
        assert ("would not help" in found.advice) == ("would not help" in policy.finding)
        assert (found.state == "none") == (policy.finding == "No target is missed.")
    assert states == {"none", "prompt", "decode", "transfer", "coordinator", "slow"}
