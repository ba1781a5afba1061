import pytest

from kvrelay.tools.bench.coordinator.suite import check_output, describe_delays
from kvrelay.tools.loadgen.timing import BenchError, Output, Timing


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
