"""Runs a study's cells, and gives its results as JSON and as a table."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.goodput import Goodput, Probe, Scenario
from kvrelay.tools.plan.setup import Layout, set_up
from kvrelay.tools.plan.simulator.cluster import OnProgress
from kvrelay.tools.plan.study.cache import ProbeCache, code_digest
from kvrelay.tools.plan.study.cell import PRECISION, Cell, compare, scenario_for
from kvrelay.tools.traces import read_trace
from kvrelay_common.cost_model.profile import CostProfile
from kvrelay_proto.errors import Reason, RelayError

_FORMAT, _VERSION = "kvrelay-study", 1
POLICIES = ("never", "always", "auto", "least_loaded")


class OutOfTime(Exception):
    """The runs so far are in the cache."""


@dataclass(frozen=True, slots=True)
class Study:
    profile: CostProfile
    traces: Sequence[tuple[Path, float]]  # each with its first-token target, in ms
    gpus: Sequence[int]
    inter_token_ms: Sequence[float]
    half: str  # "first" or "second"
    max_model_len: int | None
    link_gbps: float
    block_size: int | None = None
    length: float = 1.0  # of each run, as a multiple of the usual

    def rows(
        self, cache: Path, announce: Callable[[str], OnProgress], seconds: float = math.inf
    ) -> Iterator[dict[str, Any]]:
        """Raises OutOfTime in place of starting a run after `seconds`."""
        code, deadline = code_digest(), time.monotonic() + seconds
        halves = {path: self._half_of(path) for path, _ in self.traces}
        smaller: dict[object, Cell] = {}
        for gpus, (path, first_token_ms), gap_ms in itertools.product(
            sorted(self.gpus), self.traces, self.inter_token_ms
        ):
            targets, nodes = Targets(first_token_ms, gap_ms), gpus // self.profile.devices
            setup, workload = set_up(
                self.profile, halves[path], targets, self.link_gbps, self.max_model_len, self.block_size
            )
            if not workload.rate:
                fault = f"the {self.half} half of {path} has no two requests that fit and arrive apart."
                raise RelayError(Reason.BAD_REQUEST, f"{fault} Use a longer trace.")
            scenario = scenario_for(setup, workload, nodes, self.length)
            name = f"{path.name}, {gpus} GPUs, {gap_ms:g} ms"
            probe = _prober(scenario, ProbeCache(cache, scenario, code), name, announce, deadline)
            cell = smaller[path, targets] = compare(scenario, nodes, probe, smaller.get((path, targets)))
            yield {
                "trace": path.name,
                "gpus": gpus,
                **dataclasses.asdict(targets),
                "requests": len(workload.requests),
                "left_out_as_too_long": len(halves[path].requests) - len(workload.requests),
                "judged_requests": scenario.judged,
                "judged_seconds": cell.auto.rate and scenario.judged / cell.auto.rate,
                "simulated_block_size": setup.block_size,
                "lead": cell.lead,
                **{each: _result(getattr(cell, each), gpus) for each in POLICIES},
            }

    def results(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "version": _VERSION,
            "simulated": True,
            "half": self.half,
            "precision": PRECISION,
            "max_model_len": self.max_model_len,
            "link_gbps": self.link_gbps,
            "cells": rows,
            "profile": self.profile.model_dump(mode="json"),
        }

    def _half_of(self, path: Path) -> Workload:
        requests = read_trace(path)
        middle = (len(requests) + 1) // 2
        return Workload(requests[:middle] if self.half == "first" else requests[middle:] or requests)


def _prober(
    scenario: Scenario, cache: ProbeCache, name: str, announce: Callable[[str], OnProgress], deadline: float
) -> Callable[[Layout, float], Probe]:
    def run(layout: Layout, rate: float) -> Probe:
        if time.monotonic() > deadline:
            raise OutOfTime
        pools = f"{layout.split}, {layout.prompt_nodes} + {layout.decode_nodes}"
        return scenario.probe(layout, rate, announce(f"{name}: {pools}, {rate:.4g} a second"))

    return lambda layout, rate: cache.get(layout, rate, lambda: run(layout, rate))


def _result(found: Goodput | None, gpus: int) -> dict[str, Any] | None:
    if not found:
        return None
    return {
        "requests_per_s_per_gpu": found.rate / gpus,
        "prompt_nodes": found.layout.prompt_nodes,
        "decode_nodes": found.layout.decode_nodes,
        "chunk_tokens": found.layout.chunk_tokens,
        "cached_share": found.at_rate and found.at_rate.cached_share,
        "split_share": found.at_rate and found.at_rate.split_share,
        "gives_way": found.gives_way and found.gives_way.name.lower(),
    }


HEADINGS = ("Trace", "GPUs", "Gap, ms", "never", "always", "auto", "Lead", "Least loaded", "Too long")


def table_row(row: dict[str, Any]) -> list[str]:
    def shown(policy: str) -> str:
        if not (found := row[policy]):
            return ""
        how = found["chunk_tokens"] or "paced"
        if policy != "never":
            how = f"{found['prompt_nodes']} + {found['decode_nodes']}"
        return f"{found['requests_per_s_per_gpu']:.3g} ({how})"

    lead = f"{row['lead']:.2f}" if row["lead"] is not None else ""
    where = [row["trace"], str(row["gpus"]), f"{row['inter_token_ms']:g}"]
    return [*where, *map(shown, POLICIES[:3]), lead, shown("least_loaded"), str(row["left_out_as_too_long"])]
