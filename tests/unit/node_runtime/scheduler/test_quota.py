import pytest

from node_runtime.scheduler.quota import Quota
from node_runtime.scheduler.sequence import Purpose, State
from tests.support.scheduler_rig import B, Rig, sequence_for, staging_for
from tests.support.simulated_device import expected_answer


def granted(rig, blocks, slots):
    rig.scheduler.quotas.add(quota := Quota(blocks, slots))
    return quota


def add_manual(rig, quota, sequence):
    rig.scheduler.charge(sequence, quota)
    return rig.add(sequence)


@pytest.mark.parametrize("groups", [1, 2])
def test_automatic_work_leaves_an_unused_quota_alone(groups):
    rig = Rig(blocks=12, slots=4, groups=groups)
    quota = granted(rig, 4 * groups, 1)
    streams = [rig.add(sequence_for([number] * 6, 20)) for number in range(4)]
    while not rig.scheduler.counters.preemptions:
        assert rig.step()
    assert rig.scheduler.waiting
    staging = add_manual(rig, quota, staging_for([9] * 4 * B))
    rig.scheduler.admit_staging()
    assert staging.state is State.RESERVED and (quota.free_blocks, quota.free_slots) == (0, 0)
    rig.run()
    assert all(rig.streams[each] == expected_answer(each.tokens[:6], 0, 20) for each in streams)
    rig.scheduler.end(staging)
    assert (quota.free_blocks, quota.free_slots) == (4 * groups, 1)
    rig.assert_idle()


def test_a_client_keeps_its_own_order_and_holds_up_no_other():
    rig = Rig(step_tokens=64)
    ours, theirs = granted(rig, 8, 1), granted(rig, 8, 1)
    long, short, other = (
        add_manual(rig, quota, sequence_for([length] * length, 1, purpose=Purpose.PREFILL))
        for quota, length in ((ours, 20), (ours, 2), (theirs, 3))
    )
    rig.step()
    assert long.ended and other.ended and rig.scheduler.waiting == [short]
    rig.run()
    rig.assert_idle()


@pytest.mark.parametrize(("blocks", "slots"), [(3, 2), (4, 1)])
def test_staging_that_only_its_client_could_make_room_for_is_refused(blocks, slots):
    rig = Rig()
    quota = granted(rig, blocks, slots)
    first, second = (add_manual(rig, quota, staging_for([token] * 2 * B)) for token in (1, 2))
    rig.scheduler.admit_staging()
    assert first.state is State.RESERVED and second.ended and second.over_quota
