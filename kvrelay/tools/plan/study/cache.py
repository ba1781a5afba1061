"""Remembers each run of a study, so that it can stop and go on. A change of code or input forgets them."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import coordinator
import decode_node
import kvrelay.tools.plan
import kvrelay_proto
import node_runtime
import prompt_node
from kvrelay.tools.plan.goodput import Course, Probe
from kvrelay.tools.plan.setup import Layout
from kvrelay.tools.plan.simulator.record import Cause

# The code that a run's result depends on.
_SOURCES = (
    (coordinator, ("dispatch/router.py", "dispatch/forecast.py", "dispatch/shortlist.py")),
    (coordinator, ("dispatch/demand.py", "pools/view.py")),
    (node_runtime, ("scheduling/*.py",)),
    (prompt_node, ("policy.py",)),
    (decode_node, ("policy.py",)),
    (kvrelay_proto, ("costs/model.py", "costs/pace.py", "costs/link_meter.py", "block_keys.py")),
    (kvrelay.tools.plan, ("simulator/*.py", "goodput.py", "setup.py")),
)


def code_digest() -> str:
    digest = hashlib.sha256()
    for package, patterns in _SOURCES:
        for pattern in patterns:
            for path in sorted(Path(package.__path__[0]).glob(pattern)):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class ProbeCache:
    """One course's runs, as lines of a file whose name is a hash of the course and the code."""

    def __init__(self, folder: Path, course: Course, code: str) -> None:
        setup = course.setup
        described = (
            code,
            json.dumps(setup.profile.model_dump(mode="json"), sort_keys=True),
            (setup.targets, setup.link, setup.block_size, setup.max_model_len),
            (course.workload.requests, course.lead_in, course.judged),
        )
        self._path = folder / f"runs-1-{hashlib.sha256(repr(described).encode()).hexdigest()[:24]}.jsonl"
        self._probes: dict[str, Probe] = {}
        for line in self._path.read_text("utf-8", "replace").splitlines() if self._path.exists() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # cut short: it is run again
                key, (passed, cause, *shares) = json.loads(line)
                self._probes[key] = Probe(passed, cause and Cause[cause], *shares)

    def get(self, layout: Layout, rate: float, run: Callable[[], Probe]) -> Probe:
        key = f"{dataclasses.astuple(layout)} at {rate:.6g}"
        if key not in self._probes:
            probe = self._probes[key] = run()
            fields = probe.passed, probe.cause and probe.cause.name, probe.cached_share, probe.split_share
            with self._path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps([key, fields]))
        return self._probes[key]
