import pytest

from kvrelay.tools.soak.counters import SoakCounters

FAILURES = (
    *("wrong", "lost", "hung", "blocks_leaked", "slots_leaked", "orphans"),
    *("unexpected_exits", "false_deaths", "faults_missed"),
)


@pytest.mark.parametrize("failure", FAILURES)
def test_any_one_failure_fails_the_soak(failure):
    counters = SoakCounters()
    assert counters.passed
    counters.fail(failure, "why")
    assert not counters.passed and counters.complaints == [f"{failure}: why"]
