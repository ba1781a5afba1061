import random

import pytest

from decode_node.policy import DecodePolicy
from node_runtime.scheduler.admission import PASSER_GRACE_STEPS
from node_runtime.scheduler.sequence import Purpose, State
from prompt_node.policy import PromptPolicy
from tests.support.scheduler_rig import B, Rig, family, sequence_for, staging_for
from tests.support.simulated_device import VOCAB, expected_answer

# On 8 slots and 200 blocks, none of these fits beside a stream with a prompt of 50 blocks.
LARGE = {
    "slots": lambda: family([2], 2, n=8),
    "blocks": lambda: sequence_for([2] * 160 * B, 2),
    "staged slots": lambda: staging_for([2], n=8),
    "staged blocks": lambda: staging_for([2] * 160 * B),
}


def steps_until(rig, condition, most):
    for steps in range(most):
        if condition():
            return steps
        rig.step()
        rig.scheduler.admit_staging()
    raise AssertionError(f"not within {most} steps")


def blocked_by_a_stream(large, max_tokens=150, depth=1):
    rig = Rig(blocks=200, step_tokens=1024, depth=depth)
    stream = rig.add(sequence_for([1] * 50 * B, max_tokens))
    rig.step()
    rig.add(large)
    # So many tokens arrive after it that being shorter is no longer a reason to go first.
    rig.scheduler.end(rig.add(sequence_for([3] * 8 * len(large.tokens), 1)))
    rig.step()
    assert large.state is State.WAITING
    return rig, stream


@pytest.mark.parametrize("kind", LARGE)
def test_small_requests_pass_for_as_long_as_older_work_blocks_a_large_one(kind):
    rig, stream = blocked_by_a_stream(large := LARGE[kind]())
    for number in range(30):
        small = rig.add(sequence_for([4, number], 3))
        steps_until(rig, lambda small=small: small.ended, 5)
        staging = rig.add(staging_for([5, number]))
        rig.scheduler.admit_staging()
        assert staging.state is State.RESERVED
        rig.scheduler.end(staging)
    assert large.state is State.WAITING and not stream.ended


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("kind", ["slots", "staged slots"])
def test_a_steady_flow_of_small_requests_does_not_starve_a_large_one(kind, staged):
    rig, stream = blocked_by_a_stream(large := LARGE[kind](), max_tokens=20)
    flow = []
    for number in range(30):
        flow.append(rig.add(staging_for([4, number]) if staged else sequence_for([4, number], 4)))
        rig.scheduler.admit_staging()
        if staged and number >= 4:
            rig.scheduler.end(flow[number - 4])
        rig.step()
    assert stream.ended and large.state is not State.WAITING
    assert rig.scheduler.counters.preemptions == 0


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("priority", [0, 1])
@pytest.mark.parametrize("kind", LARGE)
def test_a_long_stream_that_passed_gives_way_and_at_once_if_it_is_less_urgent(kind, priority, depth):
    rig, stream = blocked_by_a_stream(large := LARGE[kind](), max_tokens=10, depth=depth)
    passer = rig.add(sequence_for([4] * 45 * B, 160, priority=priority))
    steps_until(rig, lambda: stream.ended, 20)
    assert passer.generated
    waited = steps_until(rig, lambda: large.state is not State.WAITING, PASSER_GRACE_STEPS + 4)
    assert waited <= 3 if priority else waited >= PASSER_GRACE_STEPS
    assert not passer.ended and rig.scheduler.counters.preemptions == 1
    rig.scheduler.end(large)
    rig.run()
    assert rig.streams[passer] == expected_answer([4] * 45 * B, 0, 160)
    rig.assert_idle()


def test_the_most_urgent_passes_first():
    rig, _ = blocked_by_a_stream(LARGE["slots"]())
    bulk, sooner = rig.add(family([4], 9, n=5, priority=2)), rig.add(family([5], 9, n=5, priority=1))
    rig.step()
    assert (bulk.state, sooner.state) == (State.WAITING, State.RUNNING)


def test_blocks_lent_by_passers_do_not_starve_a_large_prefill():
    rig = Rig(blocks=20, step_tokens=256, policy=PromptPolicy())
    large, lent = rig.add(sequence_for([2] * 19 * B, 1, purpose=Purpose.PREFILL)), [rig.pool.allocate(2)]
    rig.scheduler.end(rig.add(sequence_for([3] * 8 * 19 * B, 1)))
    for number in range(4):
        small = rig.add(sequence_for([4, number] * B, 1, purpose=Purpose.PREFILL))
        rig.launch()
        rig.pool.hold(small.kv.blocks)
        lent.append(small.kv.blocks)
        rig.step()
        rig.pool.release(lent.pop(0))
    assert large.ended


@pytest.mark.parametrize("kind", LARGE)
def test_a_full_queue_hides_no_small_request_and_is_not_searched_at_every_step(kind):
    rig, _ = blocked_by_a_stream(LARGE[kind]())
    for _ in range(300):
        rig.add(LARGE[kind]())
    rig.scheduler.end(rig.add(sequence_for([3] * 8 * 160 * B, 1)))
    small = rig.add(sequence_for([4], 2))
    steps_until(rig, lambda: small.ended, 4)
    rig.step()
    for sequence in rig.scheduler.waiting[1:]:
        del sequence.slots_wanted  # a search would now raise
    for _ in range(50):
        assert rig.step()


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("step_tokens", [1, 2, 4])
def test_more_streams_than_a_step_has_tokens_take_turns_and_let_prompts_in(step_tokens, depth):
    rig = Rig(blocks=400, slots=12, step_tokens=step_tokens, depth=depth)
    streams = [rig.add(sequence_for([number], 100)) for number in range(10)]
    steps_until(rig, lambda: all(each.generated for each in streams), 30)
    before = [each.generated for each in streams]
    late = rig.add(sequence_for([20] * 12, 1))
    steps_until(rig, lambda: late.ended, 30)
    for _ in range(20):
        rig.step()
    gains = [each.generated - count for each, count in zip(streams, before, strict=True)]
    assert min(gains) >= 2 and max(gains) - min(gains) <= 1
    rig.run()
    assert all(rig.streams[each] == expected_answer(each.tokens[:1], 0, 100) for each in streams)
    assert max(sum(plan.counts) for plan in rig.plans) == step_tokens


@pytest.mark.parametrize("seed", range(80))
def test_every_request_ends_though_new_ones_never_stop_coming(seed, monkeypatch):
    monkeypatch.setattr("node_runtime.scheduler.admission.PASSER_GRACE_STEPS", 4)
    rng = random.Random(seed)
    blocks, slots, policy = (
        rng.choice([12, 40]),
        rng.choice([4, 8]),
        rng.choice([DecodePolicy, PromptPolicy]),
    )
    rig = Rig(blocks, slots, rng.choice([3, 32]), rng.choice([1, 2]), policy(), 1 + seed % 2)
    scheduler, staged, live, watched = rig.scheduler, {}, [], {}

    def submit(length, max_tokens, n, priority):
        prompt = [rng.randrange(VOCAB) for _ in range(length)]
        choices = [sequence_for(prompt, max_tokens, choice, priority=priority) for choice in range(n)]
        choices[0].siblings, choices[0].slots_wanted = choices[1:], n
        if rng.random() < 0.4:
            staging = staging_for(prompt, n)
            staging.priority = priority
            staged[rig.add(staging)] = choices[0]
        else:
            rig.add(choices[0])
        return dict.fromkeys(choices, prompt)

    for step in range(6000):
        live = [each for each in live if not each.ended]
        if len(live) < 5:
            live += submit(rng.randrange(1, 6), rng.choice([2, 5, 30]), 1, rng.randrange(2))
        if step < 40 and step % 5 == 0:
            length = rng.choice([2, blocks * B - 6])
            watched |= submit(length, rng.randrange(1, 7), rng.choice([1, slots]), 0)
        for staging in [each for each in staged if each.state is State.RESERVED and rng.random() < 0.3]:
            rig.fill(staging)
            scheduler.confirm(staging)
            scheduler.merge(staging)
            scheduler.start(staging, [staged.pop(staging)])
        rig.step()
        scheduler.admit_staging()
        if step >= 40 and all(each.ended for each in watched):
            break
    for each, prompt in watched.items():
        assert rig.streams[each] == expected_answer(prompt, each.choice, each.max_tokens)
    for each in [*staged, *live]:
        scheduler.end(each)
    rig.run()
    rig.assert_idle()
    assert scheduler.spare_slots == slots
