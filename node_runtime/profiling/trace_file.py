"""A process that joins a recording's slices and marks into one TensorBoard trace, and prints its summary.

Its input is JSON Lines: the arguments, and then the events that the node timed itself.
"""

from __future__ import annotations

import gc
import gzip
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from node_runtime.profiling.npu_trace import convert_recordings
from node_runtime.profiling.summary import LAUNCH_CATEGORIES, Event, TraceSummary

# Kernel launches, and the flow events that link them to their kernels.
_ABOVE_LEVEL_0 = (*LAUNCH_CATEGORIES, "ac2g")
_MODEL_CODE = ("node_runtime/models/", "node_runtime/platforms/", "node_runtime/worker/sampling/")
_PYTHON_IDS = ("Python id", "Python parent id")


class TraceFile:
    def __init__(self, arguments: dict[str, Any], own_events: list[Event]) -> None:
        self._arguments = arguments
        self._options = arguments["options"]
        self._header = _read_slice(arguments["slices"][0])
        del self._header["traceEvents"]
        self._base_ns = self._header.get("baseTimeNanoseconds", 0)
        self._own_events = [self._on_trace_clock(event) for event in own_events]
        self._described: set[tuple[object, ...]] = set()
        self._python_calls = 0
        self.summary = TraceSummary(self._own_events)

    def write(self) -> None:
        """Writes the file atomically."""
        path, options = Path(self._arguments["path"]), self._options
        header = self._header | {
            "traceName": path.name,
            "kvrelay": {"node": self._arguments["node"], **options},
        }
        header |= {name: 1 for name in ("with_stack", "record_shapes", "profile_memory") if options[name]}
        partial = Path(self._arguments["scratch"]) / path.name.replace(".pt.trace.json.gz", ".partial")
        with gzip.open(partial, "wt", compresslevel=3, encoding="utf-8") as file:
            file.write(json.dumps(header)[:-1] + ', "traceEvents": [')
            for place, events in enumerate(filter(None, self._parts())):
                file.write(("," if place else "") + "\n" + json.dumps(events, separators=(",", ":"))[1:-1])
            file.write("\n]}\n")
        partial.replace(path)

    def _parts(self) -> Iterator[list[Event]]:
        yield self._new_metadata_events(self._names())
        windows = []
        for name in self._arguments["slices"]:
            events = self._events_of(name)
            self.summary.add_slice(events)
            windows += [event for event in events if event.get("cat") == "Trace"]
            yield self._new_metadata_events([event for event in events if event["ph"] == "M"])
            yield self._with_own_python_ids([event for event in events if self._is_wanted(event)])
            Path(name).unlink()
        yield self._own_events
        if windows:
            yield [windows[0] | {"dur": windows[-1]["ts"] + windows[-1]["dur"] - windows[0]["ts"]}]

    def _events_of(self, name: str) -> list[Event]:
        part = _read_slice(name)
        events: list[Event] = part["traceEvents"]
        if shift := (part.get("baseTimeNanoseconds", 0) - self._base_ns) / 1000:
            for event in events:
                event["ts"] = event.get("ts", 0) + shift
        return events

    def _is_wanted(self, event: Event) -> bool:
        category = event.get("cat")
        # Each slice describes its threads and marks its own start and end.
        if event["ph"] == "M" or category == "Trace" or (event["ph"] == "i" and category is None):
            return False
        if category == "python_function" and not self._options["with_stack"]:
            return any(folder in event["name"] for folder in _MODEL_CODE)
        return self._options["level"] >= 1 or category not in _ABOVE_LEVEL_0

    def _with_own_python_ids(self, events: list[Event]) -> list[Event]:
        """Each slice numbers its Python calls from 1."""
        offset = self._python_calls
        for args in (event["args"] for event in events if event.get("cat") == "python_function"):
            for name in _PYTHON_IDS:
                if args.get(name) is not None:
                    args[name] += offset
                    self._python_calls = max(self._python_calls, args[name])
        return events

    def _names(self) -> list[Event]:
        process = {"ph": "M", "ts": 0, "pid": self._arguments["pid"]}
        return [
            {**process, "name": "process_name", "tid": 0, "args": {"name": self._arguments["node"]}},
            *(
                {**process, "name": "thread_name", "tid": int(thread), "args": {"name": name}}
                for thread, name in self._arguments["thread_names"].items()
            ),
        ]

    def _new_metadata_events(self, events: list[Event]) -> list[Event]:
        found = {(event["name"], event.get("pid"), event.get("tid")): event for event in events}
        new = [event for key, event in found.items() if key not in self._described]
        self._described.update(found)
        return new

    def _on_trace_clock(self, event: Event) -> Event:
        duration = {"dur": event["dur"] / 1000} if "dur" in event else {}
        return {
            **event,
            **duration,
            "pid": self._arguments["pid"],
            "ts": (event["ts"] - self._base_ns) / 1000,
        }


def _read_slice(name: str) -> dict[str, Any]:
    # torch does not escape the control characters or stray bytes that a name may hold.
    return dict(json.loads(Path(name).read_text(encoding="utf-8", errors="replace"), strict=False))


def main() -> None:
    os.nice(10)  # the node's steps come first
    gc.disable()  # events hold no cycles, and the collector would go over millions of them
    arguments, *own_events = map(json.loads, sys.stdin)
    if arguments["device"].startswith("npu"):
        arguments["slices"] = convert_recordings(
            arguments["slices"], Path(arguments["path"]), Path(arguments["scratch"])
        )
    trace = TraceFile(arguments, own_events)
    trace.write()
    print(json.dumps(trace.summary.phases()))


if __name__ == "__main__":
    main()
