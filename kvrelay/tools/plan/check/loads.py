"""The loads of a check, sized to the hardware. A profile is fitted to lone steps, and never to these."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.setup import PoolSizes, Setup
from kvrelay.tools.plan.simulator.cluster import simulate
from kvrelay.tools.plan.simulator.traffic import Replay
from kvrelay.tools.traces import TraceRequest

# Prompt tokens, output tokens, clients, and seconds for all the loads.
_ON_ACCELERATOR, _ON_CPU = (1024, 128, 64, 45), (80, 24, 8, 150)
_ACCELERATOR_TOKEN_SECONDS = 2e-4
_TRIAL_REQUESTS = 256
_FEWEST_REQUESTS = 8
_PREFIXES = 4


class _Shape(NamedTuple):
    """Lengths and clients are multiples of the usual ones."""

    name: str
    prompt: float
    output: float
    clients: float = 0.0  # if there are none, arrivals are Poisson
    utilisation: float = 0.0
    shares_prefixes: bool = False


_SHAPES = (
    _Shape("light", 1, 1, utilisation=0.3),
    _Shape("busy", 1, 1, utilisation=0.65),
    _Shape("shared prefixes", 2, 1, utilisation=0.45, shares_prefixes=True),
    _Shape("long prompts", 3, 0.25, clients=0.125),
    _Shape("long answers", 0.25, 2, clients=1),
)


def check_loads(setup: Setup, pools: PoolSizes, seconds: float | None) -> Iterator[tuple[str, Workload]]:
    """Together they take about `seconds`."""
    is_fast = setup.profile.costs.token_seconds < _ACCELERATOR_TOKEN_SECONDS
    prompt, output, usual_clients, usual_seconds = _ON_ACCELERATOR if is_fast else _ON_CPU
    # The longest request is 4.5 usual prompts and a little.
    shrink = min(1.0, setup.token_limit / (5 * prompt))
    for shape in _SHAPES:
        lengths = shape.prompt * prompt * shrink, shape.output * output * shrink
        clients = max(2, round(shape.clients * usual_clients)) if shape.clients else None
        trial = Workload(_requests(shape, *lengths, _TRIAL_REQUESTS), clients or usual_clients)
        rate = _TRIAL_REQUESTS / simulate(setup, pools, Replay(trial)).seconds * (shape.utilisation or 1)
        count = max(_FEWEST_REQUESTS, round(rate * (seconds or usual_seconds) / len(_SHAPES)))
        yield shape.name, Workload(_requests(shape, *lengths, count), clients).at_rate(rate)


def _requests(shape: _Shape, prompt: float, output: float, count: int) -> list[TraceRequest]:
    rng, requests = random.Random(shape.name), []
    for arrival in itertools.accumulate((rng.expovariate(1) for _ in range(count - 1)), initial=0.0):
        lengths = (max(2, round(mean * rng.uniform(0.5, 1.5))) for mean in (prompt, output))
        prefix = ((rng.randrange(_PREFIXES),), int(prompt * 0.45)) if shape.shares_prefixes else ((), 0)
        requests.append(TraceRequest(arrival, next(lengths), next(lengths), *prefix))
    return requests
