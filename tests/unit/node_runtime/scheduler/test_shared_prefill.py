"""What a node does so that hand-offs and shared prefixes do not wait or compute in vain."""

import pytest

from prompt_node.policy import PromptPolicy
from tests.support.scheduler_rig import Rig, sequence_for, staging_for
from tests.support.simulated_device import VOCAB, expected_answer

PREFIX = [each % VOCAB for each in range(2048)]


def burst(rig, priorities=(0, 0, 0)):
    return [
        rig.add(sequence_for([*PREFIX, *[own] * 8], 2, priority=priority))
        for own, priority in enumerate(priorities)
    ]


def assert_answered(rig, sequences):
    for each in sequences:
        assert rig.streams[each] == expected_answer(list(each.tokens[: each.prompt_length]), 0, 2)
    rig.assert_idle()


@pytest.mark.parametrize("depth", [1, 4])
def test_a_burst_computes_its_new_prefix_once(depth):
    rig = Rig(blocks=2000, step_tokens=8192, depth=depth, policy=PromptPolicy())
    sequences = burst(rig)
    rig.run()
    assert rig.scheduler.counters.prefill_tokens == 2048 + 3 * 8
    assert_answered(rig, sequences)


def test_those_that_wait_go_on_if_the_first_is_cancelled():
    rig = Rig(blocks=2000, step_tokens=8192, depth=2)
    first, *others = burst(rig)
    rig.launch()
    assert rig.scheduler.waiting == others
    rig.scheduler.end(first)
    rig.run()
    assert_answered(rig, others)


def test_an_urgent_prompt_does_not_wait_for_a_less_urgent_one():
    rig = Rig(blocks=2000, step_tokens=64)
    burst(rig, [5])
    rig.step()
    (urgent,) = burst(rig, [0])
    rig.step()
    assert urgent in rig.scheduler.running


def test_a_tail_of_one_token_passes_a_prompt_that_nothing_else_may_pass():
    rig, prompt = Rig(blocks=2000, step_tokens=4), PREFIX[1:]
    earlier = rig.add(sequence_for([7] * 40, 1))
    rig.step()
    rig.add(staging_for(PREFIX[2:]))
    staging = rig.add(staging_for(prompt[:-1]))
    rig.scheduler.admit_staging()
    rig.fill(staging)
    rig.scheduler.confirm(staging)
    rig.scheduler.merge(staging)
    rig.scheduler.start(staging, [tail := sequence_for(prompt, 1)])
    rig.step()
    assert rig.streams[tail] == expected_answer(prompt, 0, 1) and not earlier.ended
