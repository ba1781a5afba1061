"""Teams on the real scheduler, with steps that take what an H100's cost model says. Two may be in flight."""

import itertools
import random
from array import array
from collections import deque

import pytest

from decode_node.policy import DecodePolicy
from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.scheduler.output import ModelRunnerOutput
from node_runtime.scheduler.scheduler import Scheduler
from node_runtime.scheduler.sequence import Purpose, Sequence
from tests.support.h100_costs import H100_COSTS
from tests.support.simulated_device import kv_cache_of


def small_teams_waits(flood_shape, slots, requests, seed=0):
    """The seconds to each first token, and those of each step. The flood's queue never empties."""
    rng, numbers, in_flight = random.Random(seed), itertools.count(), deque()
    now, arrival, small, waits, steps = 0.0, 1.0, None, [], []
    scheduler = Scheduler(
        kv_cache_of(7000, 64), DecodePolicy(), slots, 8192, lambda: now, TokenBudget(H100_COSTS, 0.1)
    )

    def add(team, prompt, output):
        tokens = array("I", [next(numbers)]) * prompt
        sequence = Sequence(Purpose.GENERATE, tokens, prompt, b"", 0, SamplingSpec(), output, team=team)
        scheduler.add(sequence)
        return sequence

    def launch():
        while len(in_flight) < 2 and not scheduler.must_finish_step and (batch := scheduler.schedule()):
            seconds = H100_COSTS.step_seconds(*H100_COSTS.load(batch.plan.starts, batch.plan.counts))
            in_flight.append((batch, (in_flight[-1][1] if in_flight else now) + seconds))
            steps.append(seconds)

    while len(waits) < requests:
        while flood_shape and len(scheduler.waiting) < 64:
            add("large", flood_shape[0], rng.randint(1, 2 * flood_shape[1]))
        launch()
        if not small and (not in_flight or arrival < in_flight[0][1]):
            now, small = arrival, add("small", 128, 4)
            continue
        batch, now = in_flight.popleft()
        scheduler.update_from_output(batch, ModelRunnerOutput([1] * len(batch.sampled_sequences)))
        if small and small.generated:
            waits.append(now - arrival)
            small, arrival = None, now + rng.uniform(0.1, 0.3)
    return waits, steps


@pytest.mark.parametrize("flood_shape", [(1000, 200), (2000, 32)], ids=["slots", "prefill budget"])
def test_a_small_teams_first_token_comes_within_twice_idle_and_a_step(flood_shape):
    idle, _ = small_teams_waits(None, 64, 1)
    waits, steps = small_teams_waits(flood_shape, 64, 30)
    # The first steps have no streams, and so no limit on their time.
    assert max(waits) <= 2 * idle[0] + max(steps[10:])
