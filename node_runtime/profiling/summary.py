"""Adds up a trace by phase and by operator. Times in a trace are in microseconds."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

Event = dict[str, Any]

STEP_PHASES = ("prefill", "prefill+decode", "decode")
LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver")
NPU_FLOW = "async_npu"  # the flow events from operators to their kernels
_PHASES = ("prefill", "pull", "merge", "prefill+decode", "decode")
_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_OPERATORS_LISTED = 100


class _Timeline:
    def __init__(self, marks: Iterable[Event]) -> None:
        self._marks = sorted(marks, key=lambda mark: mark["ts"])
        self._starts = [mark["ts"] for mark in self._marks]

    def phase_at(self, time: float) -> str | None:
        place = bisect.bisect_right(self._starts, time) - 1
        if place < 0 or time > self._starts[place] + self._marks[place]["dur"]:
            return None
        return str(self._marks[place]["name"])


class TraceSummary:
    """`own_events` are the marks from threads other than the device thread."""

    def __init__(self, own_events: list[Event]) -> None:
        self._counts: Counter[str] = Counter()
        self._host_time: dict[str, float] = defaultdict(float)
        self._calls: dict[str, Counter[str]] = defaultdict(Counter)
        self._self_time: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._count_marks(own_events)
        self._pulls = _Timeline(event for event in own_events if event["name"] == "pull")

    def add_slice(self, events: list[Event]) -> None:
        by_category = defaultdict(list)
        for event in events:
            if event.get("ph") == "X":
                by_category[event.get("cat")].append(event)
        marks = [mark for mark in by_category["user_annotation"] if mark["name"] in STEP_PHASES]
        self._count_marks(marks)
        if on_gpu := [event for category in _GPU_CATEGORIES for event in by_category[category]]:
            launches = [event for category in LAUNCH_CATEGORIES for event in by_category[category]]
            launches += [event for event in events if event.get("cat") == NPU_FLOW and event["ph"] == "s"]
            self._add_kernels(on_gpu, launches, marks)
        else:
            self._add_operators(by_category["cpu_op"], _Timeline(marks))

    def phases(self) -> list[dict[str, Any]]:
        """Each has the fields of a PhaseSummary."""
        return [self._phase(name) for name in _PHASES if self._counts[name]]

    def _phase(self, name: str) -> dict[str, Any]:
        times = self._self_time[name]
        costliest = sorted(times, key=times.__getitem__, reverse=True)[:_OPERATORS_LISTED]
        return {
            "name": name,
            "count": self._counts[name],
            "host_ms": self._host_time[name] / 1000,
            "operator_ms": sum(times.values()) / 1000,
            "operators": [
                {"name": each, "calls": self._calls[name][each], "self_ms": times[each] / 1000}
                for each in costliest
            ],
        }

    def _count_marks(self, marks: list[Event]) -> None:
        for mark in marks:
            if mark["name"] in _PHASES:
                self._counts[mark["name"]] += 1
                self._host_time[mark["name"]] += mark["dur"]

    def _add_kernels(self, kernels: list[Event], launches: list[Event], marks: list[Event]) -> None:
        """A kernel runs after its step's mark has ended, so it belongs to the phase that launched it."""
        steps, device_threads = _Timeline(marks), {mark["tid"] for mark in marks}
        phase_of_launch = {
            launch["args"]["correlation"]: (
                steps if launch["tid"] in device_threads else self._pulls
            ).phase_at(launch["ts"])
            for launch in launches
        }
        for kernel in kernels:
            if phase := phase_of_launch.get(kernel["args"].get("correlation")):
                self._calls[phase][kernel["name"]] += 1
                self._self_time[phase][kernel["name"]] += kernel["dur"]

    def _add_operators(self, operators: list[Event], steps: _Timeline) -> None:
        callers: dict[int, list[Event]] = defaultdict(list)  # by thread, outermost first
        for operator in sorted(operators, key=lambda event: (event["ts"], -event["dur"])):
            if not (phase := steps.phase_at(operator["ts"])):
                continue
            # The midpoint is used, because rounding can put an operator's start inside the one before.
            middle, stack = operator["ts"] + operator["dur"] / 2, callers[operator["tid"]]
            while stack and stack[-1]["ts"] + stack[-1]["dur"] <= middle:
                stack.pop()
            if stack:
                self._self_time[phase][stack[-1]["name"]] -= operator["dur"]
            stack.append(operator)
            self._calls[phase][operator["name"]] += 1
            self._self_time[phase][operator["name"]] += operator["dur"]
