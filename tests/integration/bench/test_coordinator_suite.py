import json

import pytest

from kvrelay.tools.bench.coordinator.suite import check_output, describe_delays
from kvrelay.tools.loadgen.timing import BenchError, Output, Timing
from tests.support.commands import kvrelay
from tests.support.tiny_models import tiny_model


def test_the_suite_runs_at_a_tiny_size():
    size = ("--streams", 3, "--stream-rate", 10, "--seconds", 1)
    run = kvrelay("bench", "coordinator", "--model", tiny_model(), *size, "--json")
    if "Free the machine" in run.stderr:
        pytest.skip("the machine was too busy for the node to keep its pace")
    assert run.returncode == 0, run.stderr
    figures = {each["name"].removeprefix("coordinator_"): each for each in json.loads(run.stdout)["figures"]}
    for front in ("http", "chat", "grpc", "grpc_aio"):
        delay = figures.pop(f"delay_{front}")
        assert (delay["details"]["streams"], delay["details"]["tokens"]) == (3, 33) and delay["value"] > 0
    for front in ("http", "chat", "grpc_aio"):
        for name in ("first_token", "split_first_token"):
            assert figures.pop(f"{name}_{front}")["details"]["through_coordinator_ms"] > 0
    assert list(figures) == ["memory_growth"]


def test_each_token_of_a_merged_chunk_is_late_by_its_own_wait():
    found = describe_delays({1: [0.01, 2.01, 2.01]}, {1: [0.0, 1.0, 2.0]}, rate=1)
    assert (found["median_ms"], found["max_ms"]) == pytest.approx((10, 1010))


def test_a_lost_token_wrong_text_or_a_slow_node_voids_the_run():
    with pytest.raises(BenchError, match="not the 2 sampled"):
        check_output(Timing(0, [1], output=Output("ab", [5])), Output("ab", [5, 6]))
    with pytest.raises(BenchError, match="text is not"):
        check_output(Timing(0, [1, 1], output=Output("a", [5, 6])), Output("ab", [5, 6]))
    with pytest.raises(BenchError, match="offered 1 tokens/s of 2"):
        describe_delays({1: [0.1, 1.1, 2.1]}, {1: [0.0, 1.0, 2.0]}, rate=2)
