import random
from array import array
from collections import deque

import pytest

from decode_node.policy import DecodePolicy
from kvrelay.tools.plan.simulator.fast_forward import CRUISE_TOKEN, FastForwardScheduler
from kvrelay_common.cost_model.model import CostModel, StepLoad
from kvrelay_common.cost_model.token_budget import TokenBudget
from node_runtime.kv_cache.block_pool import BlockPool
from node_runtime.scheduler.output import ModelRunnerOutput, SamplingSpec
from node_runtime.scheduler.scheduler import Scheduler
from node_runtime.scheduler.sequence import Purpose, Sequence

BLOCK = 8
COSTS = CostModel((1, 64), (0.01, 0.07), context_seconds=1e-4, pair_seconds=1e-5)


class RowsByArrival:
    """Cruising changes the order of rows, and so which of two answers that end together is evicted first."""

    def _make_room(self, batch):
        gaps = super()._make_room(batch)
        return gaps and sorted(gaps, key=lambda each: each[0].arrival)


class Cruising(RowsByArrival, FastForwardScheduler): ...


class Stepping(RowsByArrival, Scheduler): ...


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr("node_runtime.scheduler.scheduler.PASSER_GRACE_STEPS", 8)


def run(kind, seed):
    """Each step's load, and each answer's last step and tokens. Arrivals are timed in steps."""
    draw = random.Random(seed)
    pool = BlockPool(draw.choice([16, 24, 200]), BLOCK)
    token_budget = draw.choice([None, TokenBudget(COSTS, 0.05)])
    slots = draw.choice([2, 8])
    scheduler = kind(pool, DecodePolicy(), slots, draw.choice([4, 16, 64]), lambda: 0.0, token_budget)
    depth, cruises = draw.choice([1, 2]), kind is Cruising
    arrivals, step = deque(), 0
    for number in range(1, 13):
        step += draw.choice([0, 1, 5, 40])
        priority = draw.choice([0, 0, 1])
        prompt = [99] * draw.choice([0, 2 * BLOCK]) + [number] * draw.randrange(1, 30)
        spec, length = SamplingSpec(), draw.randrange(1, 70)
        sequence = Sequence(Purpose.GENERATE, array("I", prompt), len(prompt), b"", priority, spec, length)
        sequence.slots_wanted = draw.choice([1, 1, 1, 1, slots])  # so that others pass it
        arrivals.append((step, sequence))
    answers = {sequence: None for _, sequence in arrivals}
    loads, flying, rows_planned = [], deque(), 0
    while None in answers.values():
        while arrivals and arrivals[0][0] <= len(loads):
            scheduler.add(arrivals.popleft()[1])
        if cruises and (steps := scheduler.uneventful_steps()) and len(flying) < depth:
            if any(batch for _, batch in flying):
                steps = 1
            elif arrivals:
                steps = min(steps, arrivals[0][0] - len(loads))
            rows, context = len(scheduler.cruising), scheduler.cruising_context
            loads += [(rows, rows, context + rows * each, 0) for each in range(steps)]
            scheduler.coast(steps)
            flying.append((len(loads), None))
        elif len(flying) < depth and (batch := scheduler.schedule()):
            tokens, rows, context, pairs = StepLoad.of(batch.plan.starts, batch.plan.counts)
            more, their_context = scheduler.last_cruisers if cruises else (0, 0)
            loads.append((tokens + more, rows + more, context + their_context, pairs))
            flying.append((len(loads), batch))
            rows_planned += rows
        elif flying:
            number, batch = flying.popleft()
            if batch:
                for token in scheduler.update_from_output(
                    batch, ModelRunnerOutput([CRUISE_TOKEN] * len(batch.sampled_sequences))
                ).tokens:
                    if token.finish:
                        answers[token.sequence] = number, token.sequence.tokens.tolist()
        else:
            loads.append(None)
    assert pool.counts().in_use == 0
    return (loads, list(answers.values()), scheduler.totals, pool.counts()), rows_planned


@pytest.mark.parametrize("seed", range(120))
def test_cruising_takes_the_same_steps_as_planning_each_one(seed):
    assert run(Cruising, seed)[0] == run(Stepping, seed)[0]


def test_the_cases_preempt_and_most_rows_cruise():
    cruised, plain = ([run(kind, seed) for seed in range(12)] for kind in (Cruising, Stepping))
    assert sum(totals.preemptions for (_, _, totals, _), _ in plain) > 10
    assert sum(rows for _, rows in cruised) < 0.6 * sum(rows for _, rows in plain)
