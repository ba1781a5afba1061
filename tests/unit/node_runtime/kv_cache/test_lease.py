from array import array

import pytest

from node_runtime.kv_cache.lease import STALL_TERMS, Lease
from node_runtime.scheduler.sequence import Purpose, Sequence, State
from tests.support.simulated_device import kv_cache_of


class Loan:
    """A lease of 10 s on a prompt of 10 tokens in blocks of 4."""

    def __init__(self, groups=1):
        self.now = 0.0
        self.kv_cache = kv_cache_of(8, 4, groups)
        self.pool = self.kv_cache.pool
        self.lease = Lease(self.kv_cache, 10, lambda: self.now)
        self.sequence = Sequence(Purpose.PREFILL, array("I", range(10)), 10, b"", state=State.RUNNING)
        self.kv_cache.allocate(self.sequence.kv, 10, self.kv_cache.find_hit(self.sequence, 0))

    def compute(self, tokens):
        self.sequence.computed = tokens
        self.lease.follow(self.sequence)
        if tokens == 10:
            self.kv_cache.free(self.sequence.kv)
        return self

    def holds_at(self, now):
        self.now = now
        return self.lease.holds()


@pytest.mark.parametrize("groups", [1, 2])
def test_only_finished_blocks_are_offered(groups):
    loan = Loan(groups)
    tables = loan.sequence.kv.tables
    for tokens, finished in (3, 0), (7, 1), (8, 2), (10, 3):
        assert loan.compute(tokens).lease.tables == [table[:finished] for table in tables]
    assert loan.pool.counts().in_use == 3 * groups
    assert loan.lease.claim(0) and loan.lease.is_whole()
    loan.lease.end()
    assert loan.pool.counts().in_use == 0


def test_an_unclaimed_lease_runs_from_the_end_of_the_prefill():
    loan = Loan().compute(4)
    assert loan.holds_at(1000)
    assert loan.compute(10).holds_at(1009)
    assert not loan.holds_at(1010)
    assert loan.pool.counts().in_use == 0


def test_an_ended_lease_never_revives():
    loan = Loan().compute(10)
    loan.lease.claim(0)
    loan.now = 11
    loan.lease.renew(2)
    assert not loan.lease.holds() and not loan.lease.is_whole() and not loan.lease.claim(0)
    assert loan.pool.counts().in_use == 0


def test_a_lease_has_one_reader():
    lease = Loan().lease
    assert lease.claim(0) and not lease.claim(0)


def test_renewals_keep_a_reader_waiting_for_a_slow_prefill():
    loan = Loan()
    loan.lease.claim(0)
    for now in range(0, 500, 5):
        assert loan.holds_at(now)
        loan.lease.renew(0)
    assert loan.compute(10).lease.is_whole()


def test_renewals_without_progress_have_a_deadline():
    loan = Loan().compute(10)
    loan.lease.claim(0)
    for now in range(0, STALL_TERMS * 10, 5):
        assert loan.holds_at(now)
        loan.lease.renew(0)
    assert not loan.holds_at(STALL_TERMS * 10)


def test_a_read_cannot_be_confirmed_before_the_last_block_is_offered():
    loan = Loan().compute(8)
    assert loan.lease.claim(0) and not loan.lease.is_whole()


def test_a_prefill_that_ends_early_ends_its_lease():
    loan = Loan().compute(8)
    loan.sequence.state = State.ENDED
    loan.lease.follow(loan.sequence)
    assert not loan.lease.holds()
