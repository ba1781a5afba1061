"""The fits of steps and links, on made-up timings whose truth is known."""

import math
import random
import statistics

import pytest

from kvrelay_common.cost_model.link_meter import LinkMeter
from kvrelay_common.cost_model.model import CostModel, LinkCost
from kvrelay_common.cost_model.token_budget import LEAST_MARGIN
from node_runtime.scheduler.output import SchedulerOutput
from node_runtime.step_costs.cost_estimator import StepCostEstimator
from node_runtime.step_costs.fit import StepFit
from tests.support.h100_costs import H100_COSTS

SIZES = (1, 16, 64, 128, 256, 512, 768, 1024, 2048, 8192)
# Three times too slow for small steps, and wrong in every proportion.
GUESS = CostModel(
    SIZES,
    tuple(0.017 * math.hypot(1, size / 500) for size in SIZES),
    1e-5,
    1e-8,
    5e-9,
    H100_COSTS.padded_sizes,
)


def random_plan(rng):
    rows = rng.choice([0, 1, rng.randrange(256)])
    starts, counts = [rng.randrange(2000)] * rows, [1] * rows
    if not rows or rng.random() < 0.6:
        starts.append(rng.choice([0, rng.randrange(16000)]))
        counts.append(int(2 ** rng.uniform(1, 12.5)))
    return SchedulerOutput(starts=starts, counts=counts)


def true_seconds(plan):
    return H100_COSTS.step_seconds(*H100_COSTS.load(plan.starts, plan.counts))


def unseen_error(costs, speed=1.0):
    rng = random.Random("unseen")
    plans = [random_plan(rng) for _ in range(200)]
    return statistics.median(
        abs(costs.step_seconds(*H100_COSTS.load(plan.starts, plan.counts)) / (speed * true_seconds(plan)) - 1)
        for plan in plans
    )


def serve(estimator, steps, rng, distort):
    for _ in range(steps):
        plan = random_plan(rng)
        estimator.observe(plan, distort(true_seconds(plan)))


def test_a_few_probes_mend_a_bad_guess():
    fit, rng = StepFit(GUESS), random.Random(0)
    for _ in range(16):
        plan = random_plan(rng)
        fit.take_probe(H100_COSTS.load(plan.starts, plan.counts), true_seconds(plan), 0.02)
    assert unseen_error(GUESS) > 0.5 and unseen_error(fit.model()) < 0.05


@pytest.mark.parametrize("seed", range(3))
def test_serving_corrects_the_fit_through_noise_and_stalls_and_follows_a_change_of_speed(seed):
    estimator, rng = StepCostEstimator(StepFit(GUESS)), random.Random(seed)

    def noisy(seconds):
        return seconds * rng.lognormvariate(0, 0.05) + (rng.random() < 0.03) * rng.uniform(0.1, 10)

    serve(estimator, 500, rng, noisy)
    assert unseen_error(estimator.token_budget.costs) < 0.03 and 0.02 < estimator.median_error < 0.06
    serve(estimator, 200, rng, lambda seconds: 1.6 * noisy(seconds))
    assert unseen_error(estimator.token_budget.costs, speed=1.6) < 0.05


def test_one_kind_of_step_for_a_long_time_does_not_spoil_the_others():
    estimator, rng = StepCostEstimator(StepFit(GUESS)), random.Random(0)
    serve(estimator, 300, rng, lambda seconds: seconds)
    plan = SchedulerOutput(starts=[500], counts=[1])
    for _ in range(5000):
        estimator.observe(plan, true_seconds(plan) * rng.lognormvariate(0, 0.05))
    assert unseen_error(estimator.token_budget.costs) < 0.04


def test_the_margin_grows_with_the_scatter_of_mixed_steps():
    estimator, rng = StepCostEstimator(StepFit(H100_COSTS)), random.Random(0)
    serve(estimator, 300, rng, lambda seconds: seconds)
    assert estimator.token_budget.margin == LEAST_MARGIN
    serve(estimator, 600, rng, lambda seconds: seconds * rng.uniform(0.8, 1.25))
    assert 0.15 < estimator.token_budget.margin <= 0.3


@pytest.mark.parametrize("truth", [LinkCost(1e8, 0.02), LinkCost(8e9, 0.0005), LinkCost(1e12, 0.001)])
def test_a_link_learns_its_rate_and_latency(truth):
    meter, rng = LinkMeter.for_transport("tcp"), random.Random(0)
    for pull in range(250):
        size = int(2 ** rng.uniform(16, 32))
        meter.observe(size, truth.seconds(size) * rng.lognormvariate(0, 0.05) + 5 * (pull in (0, 100)))
    for size in (1e5, 4e9):
        assert meter.cost.seconds(size) == pytest.approx(truth.seconds(size), rel=0.15)


def test_a_link_that_was_slow_once_is_not_shunned_for_ever():
    meter = LinkMeter.for_transport("shm")
    guess = meter.cost.seconds(1e9)
    meter.observe(10**9, 60)
    assert meter.cost.seconds(1e9) > 3 * guess
    for _ in range(1000):
        meter.pass_over()
    assert meter.cost.seconds(1e9) < 1.1 * guess
