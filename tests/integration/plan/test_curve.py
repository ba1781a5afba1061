"""The goodput curve, and the processes that find it."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan import curve
from kvrelay.tools.plan.estimate import LoadEstimate
from kvrelay.tools.plan.setup import Conditions, PoolSizes
from kvrelay_proto.errors import RelayError
from tests.support.h100_costs import H100_PROFILE


@pytest.fixture
def begin(monkeypatch):
    monkeypatch.setattr(curve, "_FEWEST_JUDGED", 40)
    monkeypatch.setattr(curve, "_USUAL_SECONDS", 1)
    monkeypatch.setattr(curve, "judged_seconds", lambda estimate, targets: 1)
    monkeypatch.setattr(curve.os, "cpu_count", lambda: 2)
    asked = Workload.of_fixed_lengths(40, 4096, 2, 0, 1).at_rate(10)
    setup, workload = Conditions(Targets(400, 50), 400).set_up(asked, H100_PROFILE)
    family, begun = [PoolSizes.of(4, count, "always") for count in (1, 2, 3)], []

    def begin(in_processes):
        monkeypatch.setattr(curve, "_REQUESTS_WORTH_A_PROCESS", 0 if in_processes else 10**9)
        before = set(psutil.Process().children())
        begun.append(curve.Curve(setup, workload, LoadEstimate.of(setup, workload.requests), 4, family))
        return begun[-1], set(psutil.Process().children()) - before

    yield begin
    for each in begun:
        each.close()


def test_processes_find_the_same_points(begin):
    (apart, workers), (here, none), shares = begin(in_processes=True), begin(in_processes=False), []
    points = apart.points(shares.append)
    assert points == here.points(lambda share: None) and (len(workers), len(none)) == (2, 0)
    assert 0 < points[0].rate < points[1].rate < points[2].rate and shares == [1 / 3, 2 / 3, 1]


def test_a_killed_process_is_an_error_and_closing_leaves_none(begin):
    search, workers = begin(in_processes=True)
    for worker in workers:
        worker.kill()
    with pytest.raises(RelayError, match="has died"):
        search.points(lambda share: None)
    search, workers = begin(in_processes=True)
    search.close()
    assert workers and not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)])
def test_processes_that_are_still_starting_end_quietly_with_the_command(send, number):
    code = "import os, sys; os.cpu_count = lambda: 2; from kvrelay.cli.main import run; run()"
    command = [sys.executable, "-c", code, "plan", "--input-len=128", "--output-len=16", "--rate=1"]
    plan = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True)
    while len(children := plan.children()) < 2:
        assert plan.poll() is None
        time.sleep(0.02)
    send(plan.pid, number)
    errors = plan.communicate(timeout=60)[1]  # the children hold this pipe too
    assert children and (number == signal.SIGKILL or b"Traceback" not in errors)
