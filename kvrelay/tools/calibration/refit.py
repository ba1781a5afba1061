"""Fits a cost model to all of a calibration's steps at once.

A node's own fit follows the load that it has now. A profile must also hold for loads that it never saw.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay_common.cost_model.model import CostModel, StepLoad
from node_runtime.step_costs.fit import StepFit

_PASSES = 2
# In natural logarithms: how far a shape's time is from the model's, and one step's from its shape's.
_SHAPE_NOISE, _STEP_NOISE = 0.04, 0.1
# A long context must slow a step by this much for the difference to be more than noise.
_LEAST_CONTRAST = 1.15
# While a burst of requests arrives, a shorter step than this waits for the host.
_DEVICE_BOUND_TOKENS = 2048


class Timed(NamedTuple):
    load: StepLoad
    seconds: float


def profile_costs(
    warm_up: CostModel, mixed: Sequence[Timed], steady: Sequence[Timed], lone: Sequence[Timed]
) -> CostModel:
    """From the node's fit at warm-up, and the steps of the three loads."""
    price = context_price(lone)
    if price and warm_up.padded_sizes:
        # A GPU's warm-up measures it too. Experts inflate that figure and heat inflates this one.
        price = min(price, warm_up.context_seconds)
    device_bound = [
        step for step in steady if not step.load.pairs or step.load.tokens >= _DEVICE_BOUND_TOKENS
    ]
    return refit(warm_up, [*mixed, *device_bound, *lone], price)


def context_price(lone_steps: Sequence[Timed]) -> float | None:
    """The seconds that a token of context adds to a step, from one stream at short and at long contexts.

    On a CPU the short one takes a faster path, which makes the price a little high.
    In a mixed load the context grows with the batch, and so with the device's heat and the experts in use.
    """
    decoding = [step for step in lone_steps if step.load.tokens == 1]
    middle = max((step.load.context for step in decoding), default=0) / 2
    short = [step for step in decoding if step.load.context <= middle]
    long = [step for step in decoding if step.load.context > middle]
    if not (short and long):
        return None
    quick, slow = _typical(short), _typical(long)
    if slow.seconds < _LEAST_CONTRAST * quick.seconds:
        return None
    return (slow.seconds - quick.seconds) / (slow.load.context - quick.load.context)


def refit(guess: CostModel, steps: Sequence[Timed], context_seconds: float | None) -> CostModel:
    """Each shape of step counts about once, however often it ran."""
    shapes: defaultdict[tuple[int, ...], list[Timed]] = defaultdict(list)
    for step in steps:
        shapes[tuple(round(2 * math.log2(1 + amount)) for amount in step.load)].append(step)
    model = dataclasses.replace(guess, context_seconds=context_seconds or guess.context_seconds)
    for _ in range(_PASSES):
        fit = StepFit(model)
        if context_seconds:
            fit.hold_context_price()
        for alike in sorted(shapes.values(), key=len, reverse=True):
            fit.take_step(*_typical(alike), math.hypot(_SHAPE_NOISE, _STEP_NOISE / math.sqrt(len(alike))))
        model = fit.model()
    return model


def _typical(steps: Sequence[Timed]) -> Timed:
    return sorted(steps, key=lambda step: step.seconds)[(len(steps) - 1) // 2]
