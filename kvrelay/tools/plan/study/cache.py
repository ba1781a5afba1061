"""Remembers each run of a study, so that it can stop and go on. A change of code or input forgets them."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import importlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path

from kvrelay.tools.plan.goodput import Probe, Scenario
from kvrelay.tools.plan.setup import PoolSizes
from kvrelay.tools.plan.simulator.record import Cause

# The code that a run's result depends on.
_SOURCES = (
    "coordinator.routing",
    "node_runtime.scheduler",
    "node_runtime.kv_cache",
    "prompt_node.policy",
    "decode_node.policy",
    "kvrelay_common.cost_model",
    "kvrelay_proto.block_hash",
    "kvrelay.tools.plan.simulator",
    "kvrelay.tools.plan.goodput",
    "kvrelay.tools.plan.setup",
)


def code_digest() -> str:
    digest = hashlib.sha256()
    for name in _SOURCES:
        # An import fails if the code has moved, where a path would silently match nothing.
        source = Path(inspect.getfile(importlib.import_module(name)))
        for path in sorted(source.parent.rglob("*.py")) if source.name == "__init__.py" else [source]:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class ProbeCache:
    """One scenario's runs, as lines of a file whose name is a hash of the scenario and the code."""

    def __init__(self, folder: Path, scenario: Scenario, code: str) -> None:
        setup = scenario.setup
        described = (
            code,
            [each.model_dump_json() for each in (setup.prompt, setup.decode)],
            (setup.targets, setup.on_target, setup.link, setup.max_model_len, setup.tiers),
            (scenario.workload.requests, scenario.lead_in, scenario.judged, scenario.lead_in_seconds),
        )
        self._path = folder / f"runs-1-{hashlib.sha256(repr(described).encode()).hexdigest()[:24]}.jsonl"
        self._probes: dict[str, Probe] = {}
        for line in self._path.read_text("utf-8", "replace").splitlines() if self._path.exists() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # cut short: it is run again
                key, (passed, cause, *shares) = json.loads(line)
                self._probes[key] = Probe(passed, cause and Cause[cause], *shares)

    def get(self, pools: PoolSizes, rate: float, run: Callable[[], Probe]) -> Probe:
        key = f"{dataclasses.astuple(pools)} at {rate:.6g}"
        if key not in self._probes:
            probe = self._probes[key] = run()
            fields = probe.passed, probe.cause and probe.cause.name, *dataclasses.astuple(probe)[2:]
            with self._path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps([key, fields]))
        return self._probes[key]
