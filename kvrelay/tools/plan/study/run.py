"""Runs a study's cells, and gives its results as JSON and as a table."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.contest import Best, Prober
from kvrelay.tools.plan.goodput import Probe, Scenario
from kvrelay.tools.plan.report import layout_name
from kvrelay.tools.plan.setup import Conditions, PoolSizes
from kvrelay.tools.plan.shortlist import Nodes
from kvrelay.tools.plan.sizing import Announce
from kvrelay.tools.plan.study.cache import ProbeCache, code_digest
from kvrelay.tools.plan.study.cell import compare, contest_of
from kvrelay.tools.traces import read_trace
from kvrelay_proto.errors import Reason, RelayError

_FORMAT, _VERSION = "kvrelay-study", 1
POLICIES = ("never", "always", "auto", "least_loaded")


class OutOfTime(Exception):
    """The runs so far are in the cache."""


class Load(NamedTuple):
    name: str
    workload: Workload
    first_token_ms: float


def half_of(path: Path, half: str, most: int | None) -> Workload:
    """`half` is "first" or "second". Only its first `most` requests are kept."""
    requests = read_trace(path)
    middle = (len(requests) + 1) // 2
    return Workload((requests[:middle] if half == "first" else requests[middle:] or requests)[:most])


@dataclass(frozen=True, slots=True)
class Study:
    nodes: Nodes
    conditions: Conditions  # each cell replaces the targets
    loads: Sequence[Load]
    gpus: Sequence[int]
    inter_token_ms: Sequence[float]
    half: str
    length: float  # of each run, as a multiple of the usual
    precision: float
    with_least_loaded: bool

    def rows(self, cache: Path, announce: Announce, seconds: float = math.inf) -> Iterator[dict[str, Any]]:
        """Raises OutOfTime in place of starting a run after `seconds`."""
        code, deadline = code_digest(), time.monotonic() + seconds
        for gpus, load, gap_ms in itertools.product(sorted(self.gpus), self.loads, self.inter_token_ms):
            targets = Targets(load.first_token_ms, gap_ms)
            conditions = dataclasses.replace(self.conditions, targets=targets)
            shortlist = self.nodes.shortlist(conditions, load.workload, gpus, fills_gpus=True)
            if not (workload := shortlist.workload).rate:
                fault = f"the {self.half} half of {load.name} has no two requests that fit and arrive apart."
                raise RelayError(Reason.BAD_REQUEST, f"{fault} Use a longer trace.")
            probe = _prober(cache, code, f"{load.name}, {gpus} GPUs, {gap_ms:g} ms", announce, deadline)
            contest = contest_of(shortlist, gpus, probe, self.precision, self.length)
            cell, judged = compare(contest, shortlist, self.with_least_loaded), contest.scenario.judged
            yield {
                "trace": load.name,
                "gpus": gpus,
                **dataclasses.asdict(targets),
                "requests": len(workload.requests),
                "left_out_as_too_long": len(load.workload.requests) - len(workload.requests),
                "judged_requests": judged,
                "judged_seconds": cell.auto.rate and judged / cell.auto.rate,
                "simulated_block_size": cell.auto.setup.block_size,
                "lead": cell.lead,
                **{each: _result(getattr(cell, each), gpus) for each in POLICIES},
            }

    def results(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "version": _VERSION,
            "simulated": True,
            "half": self.half,
            "precision": self.precision,
            "on_target": self.conditions.on_target,
            "max_model_len": self.conditions.max_model_len,
            "link_gbps": self.conditions.link_gbps,
            "cells": rows,
            "profile": self.nodes.profiles[0].model_dump(mode="json"),
        }


def _prober(folder: Path, code: str, name: str, announce: Announce, deadline: float) -> Prober:
    caches: dict[int, ProbeCache] = {}

    def probe(scenario: Scenario, pools: PoolSizes, rate: float) -> Probe:
        def run() -> Probe:
            if time.monotonic() > deadline:
                raise OutOfTime
            counts = f"{pools.split}, {pools.prompt_nodes} + {pools.decode_nodes}"
            return scenario.probe(pools, rate, announce(f"{name}: {counts}, {rate:.4g} a second"))

        if (key := id(scenario.setup)) not in caches:
            caches[key] = ProbeCache(folder, scenario, code)
        return caches[key].get(pools, rate, run)

    return probe


def _result(best: Best | None, gpus: int) -> dict[str, Any] | None:
    if not best:
        return None
    setup, found = best
    return {
        "requests_per_s_per_gpu": found.rate / gpus,
        "prompt_nodes": found.pools.prompt_nodes,
        "decode_nodes": found.pools.decode_nodes,
        "prompt_layout": layout_name(setup.prompt.parallel),
        "decode_layout": layout_name(setup.decode.parallel),
        "chunk_tokens": found.pools.chunk_tokens,
        "cache_aware": found.pools.cache_aware,
        "cached_share": found.at_rate and found.at_rate.cached_share,
        "split_share": found.at_rate and found.at_rate.split_share,
        "gives_way": found.gives_way and found.gives_way.name.lower(),
    }


HEADINGS = ("Trace", "GPUs", "Gap, ms", "never", "always", "auto", "Lead", "Least loaded", "Too long")


def table_row(row: dict[str, Any]) -> list[str]:
    def shown(policy: str) -> str:
        if not (found := row[policy]):
            return ""
        prompt, decode = (
            f"{found[f'{role}_nodes']} {found[f'{role}_layout']}".strip() if found[f"{role}_nodes"] else "0"
            for role in ("prompt", "decode")
        )
        how = f"{prompt} + {decode}"
        if policy == "never":
            how = f"{decode}, " * bool(found["decode_layout"]) + str(found["chunk_tokens"] or "paced")
            how += "" if found["cache_aware"] else ", least loaded"
        return f"{found['requests_per_s_per_gpu']:.3g} ({how})"

    lead = f"{row['lead']:.2f}" if row["lead"] is not None else ""
    where = [row["trace"], str(row["gpus"]), f"{row['inter_token_ms']:g}"]
    return [*where, *map(shown, POLICIES[:3]), lead, shown("least_loaded"), str(row["left_out_as_too_long"])]
