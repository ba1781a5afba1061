import random

import pytest

from decode_node.policy import DecodePolicy
from node_runtime.kv_cache.lease import Lease
from node_runtime.scheduler.output import NO_TOKEN, ModelRunnerOutput
from node_runtime.scheduler.sequence import Purpose, State
from prompt_node.policy import PromptPolicy
from tests.support.scheduler_rig import B, Rig, family, sequence_for, staging_for
from tests.support.simulated_device import VOCAB, expected_answer, kv_of

STOPS = frozenset({0, 1})


@pytest.mark.parametrize(("seed", "groups"), [(seed, 1 + seed % 2) for seed in range(200)])
def test_any_mix_of_work_gives_each_choice_and_every_block_back(seed, groups):
    rng = random.Random(seed)
    blocks = rng.choice([10, 14, 40])
    policy = rng.choice([DecodePolicy(), PromptPolicy()])
    rig = Rig(blocks, rng.choice([3, 8]), rng.choice([1, 5, 32]), rng.choice([1, 2]), policy, groups)
    scheduler, stem = rig.scheduler, [rng.randrange(VOCAB) for _ in range(24)]
    expected, cancelled, live, staged, writing = {}, set(), [], {}, []

    def expect(sequence, prompt):
        for each in (sequence, *sequence.siblings):
            whole = expected_answer(prompt, each.choice, each.max_tokens, STOPS)
            expected[each] = whole[each.generated : each.sample_limit]
        live.append(sequence)

    def submit():
        prompt = stem[: rng.randrange(25)] + [rng.randrange(VOCAB) for _ in range(rng.randrange(3))] or [7]
        n, max_tokens = rng.choice([1, 1, 3]), rng.randrange(1, blocks * B - len(prompt) + 2)
        if rng.random() < 0.4:
            pulled = prompt[: rng.choice([len(prompt), rng.randrange(len(prompt)) + 1])]
            staged[rig.add(staging_for(pulled, n))] = prompt, n, max_tokens
        else:
            purpose = rng.choice([Purpose.GENERATE, Purpose.GENERATE, Purpose.PREFILL])
            options = {"stops": STOPS, "purpose": purpose, "priority": rng.randrange(2)}
            expect(rig.add(family(prompt, max_tokens, n, **options)), prompt)

    def advance_staging():
        scheduler.admit_staging()
        for staging in writing[:]:
            writing.remove(staging)
            rig.fill(staging)  # a cancelled pull writes on to its end
            scheduler.end_write(staging)
            if staging.state is State.RESERVED:
                scheduler.confirm(staging)
                scheduler.merge(staging)
                prompt, n, max_tokens = staged.pop(staging)
                choices = [family(prompt, max_tokens, n, stops=STOPS)]
                if max_tokens > 1 and rng.random() < 0.7:
                    firsts = [expected_answer(prompt, choice, 1) for choice in range(n)]
                    choices = [
                        sequence_for(prompt, max_tokens, choice, first, STOPS)
                        for choice, first in enumerate(firsts)
                        if first[0] not in STOPS
                    ]
                for each in choices:
                    expect(each, prompt)
                scheduler.start(staging, choices)
        for staging in staged:
            if staging.state is State.RESERVED:
                scheduler.begin_write(staging)
                writing.append(staging)

    def cancel():
        if victims := live + list(staged):
            victim = rng.choice(victims)
            cancelled.update((victim, *victim.siblings))
            staged.pop(victim, None)
            scheduler.end(victim)

    for _ in range(120):
        rng.choices([submit, advance_staging, cancel, rig.launch, rig.step], [2, 2, 0.5, 2, 8])[0]()
        counts = rig.pool.counts()
        assert counts.free + counts.cached + counts.pinned + counts.in_use == blocks * groups
    for _ in range(200):
        advance_staging()
        rig.run()
    rig.assert_idle()
    assert expected
    for sequence, tokens in expected.items():
        got = rig.streams[sequence]
        assert got == (tokens[: len(got)] if sequence in cancelled else tokens)


def test_a_prompt_is_chunked_and_shares_steps_with_running_streams():
    rig = Rig(step_tokens=32)
    rig.add(sequence_for([1, 2], 20))
    rig.step()
    rig.add(sequence_for(range(20), 1))
    rig.run()
    assert [plan.counts for plan in rig.plans[:5]] == [[2], [1, 7], [1, 7], [1, 6], [1]]


def test_a_warm_prompt_computes_only_its_last_block():
    rig = Rig()
    for _ in range(2):
        sequence = rig.add(sequence_for(range(12), 1))
        rig.run()
    assert [(plan.starts, plan.counts) for plan in rig.plans] == [([0], [12]), ([8], [4])]
    assert rig.streams[sequence] == expected_answer(range(12), 0, 1)


def test_another_root_shares_no_block():
    rig = Rig()
    rig.add(sequence_for(range(12), 1))
    rig.run()
    salted = sequence_for(range(12), 1)
    salted.root_key = b"salted"
    rig.add(salted)
    rig.run()
    assert rig.plans[-1].starts == [0]


def test_several_choices_share_one_prefill_and_copy_the_partial_block():
    rig = Rig()
    rig.add(family(range(10), 3, n=3))
    rig.run()
    assert (rig.plans[0].counts, rig.plans[0].sample_rows) == ([10], [0, 0, 0])
    assert len({source for source, _ in rig.plans[1].copies}) == 1
    assert rig.scheduler.counters.prefill_tokens == 10


def test_the_least_urgent_is_preempted_and_recomputed():
    rig = Rig(blocks=8)
    late = rig.add(sequence_for([3] * 6, 20, priority=5))
    urgent = rig.add(sequence_for([4] * 6, 20))
    while not rig.scheduler.counters.preemptions:
        assert rig.step()
    assert rig.scheduler.waiting == [late] and urgent.state is State.RUNNING
    rig.run()
    assert rig.streams[late] == expected_answer([3] * 6, 0, 20)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_leased_prefill_is_never_preempted(groups):
    rig = Rig(blocks=9, step_tokens=2, policy=PromptPolicy(), groups=groups)
    rig.add(sequence_for([5], 30))
    lent = rig.add(sequence_for(range(26), 9, purpose=Purpose.PREFILL))
    lease = Lease(rig.kv_cache, 10, lambda: 0.0)
    lent.watcher = lease.follow
    rig.run()
    assert rig.scheduler.counters.preemptions and lease.complete
    for group in range(groups):
        assert rig.device.read(lease.tables[group], 26) == kv_of(range(26), group)


def test_blocks_stay_in_use_until_the_step_that_writes_them_finishes():
    rig = Rig(depth=2)
    sequence = rig.add(sequence_for(range(10), 5))
    rig.launch()
    rig.scheduler.end(sequence)
    for in_use in (3, 3):
        assert rig.pool.counts().in_use == in_use
        rig.update_from_output()
    rig.assert_idle()
    assert not rig.streams and not rig.pool.cached_keys


def test_pulled_blocks_are_cached_only_once_confirmed():
    rig = Rig()
    staging = rig.add(staging_for(range(10)))
    rig.scheduler.admit_staging()
    rig.fill(staging)
    assert not rig.pool.cached_keys
    rig.scheduler.confirm(staging)
    assert len(rig.pool.cached_keys) == 2


def test_staging_holds_its_cached_blocks_against_eviction():
    rig = Rig(blocks=8)
    rig.add(sequence_for(range(9), 1))
    rig.run()
    staging = rig.add(staging_for(range(10)))
    rig.scheduler.admit_staging()
    for first in range(20, 26):
        rig.add(sequence_for([first] * 13, 1))
    rig.run()
    assert staging.computed == 8
    assert rig.device.read(staging.kv.blocks, 8) == kv_of(range(8))


def test_a_step_that_gave_no_token_fails_its_sequence_and_caches_nothing():
    rig = Rig()
    sequence = rig.add(sequence_for(range(10), 5))
    outcome = rig.scheduler.update_from_output(rig.scheduler.schedule(), ModelRunnerOutput([NO_TOKEN]))
    assert outcome.failed == [sequence] and not outcome.tokens and not rig.pool.cached_keys
    rig.assert_idle()


def test_a_pipeline_has_a_chunk_or_a_share_of_the_streams_in_each_stage():
    rig = Rig(blocks=128, depth=3, stages=3)
    rig.add(sequence_for(range(60), max_tokens=1))
    rig.launch()
    assert [plan.starts for plan in rig.plans] == [[0], [16], [32]]
    rig.run()

    streams = [rig.add(sequence_for([first, 1], max_tokens=20)) for first in range(6)]
    for _ in range(8):
        rig.step()
    rig.launch()
    assert [len(batch.rows) for batch in rig.in_flight] == [2, 2, 2]
    assert all(stream.pending_tokens == 1 for stream in streams)
    rig.run()
    rig.assert_idle()
