"""Orders the tests by their recorded durations, so that parallel workers end together."""

import json
import math
from collections import Counter
from pathlib import Path

import pytest

RECORD = Path(__file__).parents[1] / "durations.json"
_measured = Counter()


def folder_of(node_id):
    return node_id.partition("::")[0].rpartition("/")[0]


def group_of(item):
    """A folder's tests share clusters. So do those of the real model, which is too slow to load twice."""
    return "smollm" if "smollm_cluster" in item.fixturenames else folder_of(item.nodeid)


def pytest_addoption(parser):
    parser.addoption("--record-durations", action="store_true", help=f"update tests/{RECORD.name}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A group stays on one worker. Long ones go first, and so do those that have no record."""
    seconds = json.loads(RECORD.read_text())
    items.sort(key=lambda item: -seconds.get(group_of(item), math.inf))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item).replace("/", ".")))


def pytest_runtest_logreport(report):
    _measured[folder_of(report.nodeid)] += report.duration


def pytest_terminal_summary(config):
    if config.getoption("--record-durations") and not hasattr(config, "workerinput"):
        seconds = {folder: round(total) for folder, total in sorted(_measured.items())}
        RECORD.write_text(json.dumps(seconds, indent=2) + "\n")
