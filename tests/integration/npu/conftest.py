"""Gives child processes an NPU: the stand-in, or the real thing where there is one.

torch_npu changes torch for the whole of a process, so the cases run in a pytest of their own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from node_runtime.hardware.npu_probe import probe_npus

STAND_IN = Path(__file__).with_name("stand_in")


def _variables(kind):
    if kind == "hardware":
        if problem := probe_npus().problem:
            pytest.skip(f"needs an Ascend NPU: {problem}")
        return {}
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(STAND_IN), os.environ.get("PYTHONPATH")))),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }


def _run_cases(variables, *files):
    paths = [
        str(Path(__file__).with_name(f"{name}_cases.py"))
        for name in ("device", "family", "handoff", "layout", *files)
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture(params=["stand-in", "hardware"])
def npu_kind(request):
    return request.param


@pytest.fixture
def npu_in_children(npu_kind, monkeypatch):
    for name, value in _variables(npu_kind).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def stand_in_run(tmp_path_factory):
    """The finished run of the cases, and the file in which it lists the calls that it made."""
    calls = tmp_path_factory.mktemp("npu") / "calls.json"
    return _run_cases(_variables("stand-in") | {"NPU_CALLS_FILE": str(calls)}, "stand_in"), calls


@pytest.fixture
def cases_run(npu_kind, request):
    if npu_kind == "stand-in":
        return request.getfixturevalue("stand_in_run")[0]
    return _run_cases(_variables(npu_kind))


@pytest.fixture
def calls_made(stand_in_run):
    return json.loads(stand_in_run[1].read_text())


@pytest.fixture
def replays(monkeypatch):
    """For the cases: the lengths that a graph's first attention call is given, in each replay."""
    from torch_npu import npu

    given, update = [], npu.NPUGraph.update

    def watched(graph, cpu_update_input):
        given.append(next((each["actual_seq_kvlen"] for each in cpu_update_input), None))
        update(graph, cpu_update_input)

    monkeypatch.setattr(npu.NPUGraph, "update", watched)
    return given
