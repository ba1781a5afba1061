"""Reads traces as a viewer would."""

import gzip
import json
import re
from pathlib import Path

# What TensorBoard's plug-in takes for a worker's trace.
TRACE_NAME = re.compile(r"[\w-]+\.\d+\.pt\.trace\.json\.gz")


class Trace:
    def __init__(self, path):
        assert TRACE_NAME.fullmatch(Path(path).name)
        with gzip.open(path, "rt", encoding="utf-8") as file:
            self.header = json.load(file)
        self.events = self.header.pop("traceEvents")

    def of(self, category):
        return sorted((each for each in self.events if each.get("cat") == category), key=lambda e: e["ts"])

    def marks(self, name):
        return [each for each in self.of("user_annotation") if each["name"] == name]

    def step_sizes(self):
        return [each["args"] for each in self.events if each["ph"] == "C"]


def end_of(event):
    return event["ts"] + event["dur"]


def phases_of(trace):
    """Of a reply, by name."""
    return {phase["name"]: phase for phase in trace["phases"]}
