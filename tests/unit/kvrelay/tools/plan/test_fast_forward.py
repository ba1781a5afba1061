import random
from array import array
from collections import deque

import pytest

from decode_node.policy import DecodePolicy
from kvrelay.tools.plan.simulator.fast_forward import SIMULATED_TOKEN, FastForwardScheduler
from kvrelay_common.cost_model.model import CostModel
from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.scheduler.output import ModelRunnerOutput
from node_runtime.scheduler.scheduler import Scheduler
from node_runtime.scheduler.sequence import Purpose, Sequence
from tests.support.simulated_device import kv_cache_of

BLOCK = 8
COSTS = CostModel((1, 64), (0.01, 0.07), context_seconds=1e-4, pair_seconds=1e-5)


class RowsByArrival:
    """Fast-forward reorders the rows, and so the eviction of two streams that end in one step."""

    def _make_room(self):
        gaps = super()._make_room()
        return gaps and sorted(gaps, key=lambda each: each[0].arrival)


class Forwarding(RowsByArrival, FastForwardScheduler): ...


class Stepping(RowsByArrival, Scheduler): ...


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr("node_runtime.scheduler.admission.PASSER_GRACE_STEPS", 8)


def run(kind, seed):
    """Each step's load, and each stream's last step and tokens. Arrivals are timed in steps."""
    rng = random.Random(seed)
    kv_cache = kv_cache_of(rng.choice([16, 24, 200]), BLOCK, groups=1 + seed % 2)
    pool = kv_cache.pool
    token_budget = rng.choice([None, TokenBudget(COSTS, 0.05)])
    slots = rng.choice([2, 8])
    scheduler = kind(kv_cache, DecodePolicy(), slots, rng.choice([4, 16, 64]), lambda: 0.0, token_budget)
    depth, forwards = rng.choice([1, 2]), kind is Forwarding
    arrivals, step = deque(), 0
    for number in range(1, 13):
        step += rng.choice([0, 1, 5, 40])
        priority = rng.choice([0, 0, 1])
        prompt = [99] * rng.choice([0, 2 * BLOCK]) + [number] * rng.randrange(1, 30)
        spec, length = SamplingSpec(), rng.randrange(1, 70)
        sequence = Sequence(Purpose.GENERATE, array("I", prompt), len(prompt), b"", priority, spec, length)
        sequence.slots_wanted = rng.choice([1, 1, 1, 1, slots])  # so that others pass it
        arrivals.append((step, sequence))
    endings = {sequence: None for _, sequence in arrivals}
    loads, in_flight, rows_planned = [], deque(), 0
    while None in endings.values():
        while arrivals and arrivals[0][0] <= len(loads):
            scheduler.add(arrivals.popleft()[1])
        if forwards and (steps := scheduler.uneventful_steps()) and len(in_flight) < depth:
            if any(batch for _, batch in in_flight):
                steps = 1
            elif arrivals:
                steps = min(steps, arrivals[0][0] - len(loads))
            rows, context = len(scheduler.forwarded), scheduler.forwarded_context
            loads += [(rows, rows, context + rows * each, 0) for each in range(steps)]
            scheduler.skip_steps(steps)
            in_flight.append((len(loads), None))
        elif len(in_flight) < depth and (batch := scheduler.schedule()):
            tokens, rows, context, pairs = COSTS.load(batch.plan.starts, batch.plan.counts)
            _, more, their_context, _ = scheduler.last_forwarded if forwards else (0, 0, 0, 0)
            loads.append((tokens + more, rows + more, context + their_context, pairs))
            in_flight.append((len(loads), batch))
            rows_planned += rows
        elif in_flight:
            number, batch = in_flight.popleft()
            if batch:
                for token in scheduler.update_from_output(
                    batch, ModelRunnerOutput([SIMULATED_TOKEN] * len(batch.sampled_sequences))
                ).tokens:
                    if token.finish:
                        endings[token.sequence] = number, token.sequence.tokens.tolist()
        else:
            loads.append(None)
    assert pool.counts().in_use == 0
    return (loads, list(endings.values()), scheduler.counters, pool.counts()), rows_planned


@pytest.mark.parametrize("seed", range(120))
def test_fast_forward_takes_the_same_steps_as_scheduling_each_one(seed):
    assert run(Forwarding, seed)[0] == run(Stepping, seed)[0]


def test_the_cases_preempt_and_most_rows_are_skipped():
    forwarded, plain = ([run(kind, seed) for seed in range(12)] for kind in (Forwarding, Stepping))
    assert sum(counters.preemptions for (_, _, counters, _), _ in plain) > 10
    assert sum(rows for _, rows in forwarded) < 0.6 * sum(rows for _, rows in plain)
