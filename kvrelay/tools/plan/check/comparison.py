"""Simulates measured loads, and gives the errors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.check.measurements import Measurements
from kvrelay.tools.plan.report import LATENCY_NAMES
from kvrelay.tools.plan.setup import Setup
from kvrelay.tools.plan.simulator.cluster import simulate
from kvrelay.tools.plan.simulator.traffic import Replay
from kvrelay_common.cost_model.model import LinkCost
from kvrelay_common.cost_model.profile import CostProfile
from kvrelay_proto.errors import Reason, RelayError

_THROUGHPUT_BOUND = 0.15
_BOUNDS = {"p50": 0.15, "p90": 0.25}


@dataclass(frozen=True, slots=True)
class Comparison:
    load: str
    figure: str
    measured: float
    simulated: float
    bound: float

    @property
    def error(self) -> float:
        return self.simulated / self.measured - 1 if self.measured else 1.0

    @property
    def is_within(self) -> bool:
        return abs(self.error) <= self.bound


def exact_setup(profile: CostProfile, targets: Targets, link: LinkCost) -> Setup:
    return Setup(profile, targets, link, profile.block_size, profile.max_model_len)


def compare(real: Measurements, profile: CostProfile) -> Iterator[Comparison]:
    setup = exact_setup(profile, real.targets, real.link)
    for load in real.loads:
        workload = Workload(load.requests, load.concurrency)
        if workload.within(setup.token_limit) != workload:
            raise RelayError(
                Reason.TOO_LONG, f"the profile takes {setup.token_limit} tokens, too few for these loads."
            )
        record = simulate(setup, real.layout, Replay(workload))
        rate = record.output_rate
        yield Comparison(load.name, "Output, tokens/s", load.tokens_per_s, rate, _THROUGHPUT_BOUND)
        for name, simulated in record.latencies_ms().items():
            for rank, bound in _BOUNDS.items():
                if rank in simulated and rank in load.latencies_ms.get(name, ()):
                    figure, measured = f"{LATENCY_NAMES[name]}, {rank}, ms", load.latencies_ms[name][rank]
                    yield Comparison(load.name, figure, measured, simulated[rank], bound)
