"""A profile's fit, on made-up timings whose truth is known."""

import dataclasses
import random

import pytest

from kvrelay.tools.calibration.refit import Timed, context_price, profile_costs, refit
from kvrelay_common.cost_model.model import StepLoad
from tests.support.h100_costs import H100_COSTS
from tests.unit.node_runtime.step_costs.test_fit import GUESS, random_plan, unseen_error


def timed(load, slowdown=1.0):
    return Timed(load, H100_COSTS.step_seconds(*load) * slowdown)


def lone_stream(prompt):
    return [timed(StepLoad(1, 1, prompt + step)) for step in range(48)]


def mixed_steps(draw):
    loads = [H100_COSTS.load(plan.starts, plan.counts) for plan in (random_plan(draw) for _ in range(600))]
    return [timed(load, draw.lognormvariate(0, 0.05) + 50 * (draw.random() < 0.02)) for load in loads]


def test_the_price_of_context_comes_from_a_long_and_a_short_stream():
    prefill, stalled = timed(StepLoad(8192, 1, 24576, 2e8)), Timed(StepLoad(1, 1, 32770), 1.0)
    steps = [*lone_stream(8), prefill, *lone_stream(32768), stalled]
    assert context_price(steps) == pytest.approx(H100_COSTS.context_seconds)


@pytest.mark.parametrize("steps", [[], lone_stream(8), lone_stream(8) + lone_stream(200)])
def test_there_is_no_price_without_a_clear_contrast(steps):
    assert context_price(steps) is None


@pytest.mark.parametrize("price", [None, H100_COSTS.context_seconds])
def test_a_bad_guess_is_mended_through_noise_and_stalls(price):
    assert unseen_error(refit(GUESS, mixed_steps(random.Random(0)), price)) < 0.03


def test_a_batch_that_speeds_up_as_the_device_cools_does_not_make_context_look_cheap():
    cooling = [timed(StepLoad(128, 128, 128 * (100 + step)), 1.15 - step / 8000) for step in range(2000)]
    costs = refit(GUESS, mixed_steps(random.Random(1)) + cooling, H100_COSTS.context_seconds)
    long = StepLoad(32, 32, 32 * 12000)
    assert costs.context_seconds == pytest.approx(H100_COSTS.context_seconds)
    assert costs.step_seconds(*long) == pytest.approx(H100_COSTS.step_seconds(*long), rel=0.05)


@pytest.mark.parametrize(("warm_up_error", "lone_error"), [(6.0, 1.0), (1.0, 1.2)])
def test_a_gpu_gets_the_lower_of_its_two_prices_of_context(warm_up_error, lone_error):
    true = H100_COSTS.context_seconds
    warm_up = dataclasses.replace(H100_COSTS, context_seconds=true * warm_up_error)
    hot = dataclasses.replace(H100_COSTS, context_seconds=true * lone_error)
    lone = [Timed(load, hot.step_seconds(*load)) for load, _ in lone_stream(8) + lone_stream(32768)]
    assert profile_costs(warm_up, [], [], lone).context_seconds == pytest.approx(true)
