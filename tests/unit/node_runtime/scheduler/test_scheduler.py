import random
from array import array
from collections import defaultdict, deque

import pytest

from decode_node.policy import DecodePolicy
from node_runtime.kv_cache.block_pool import BlockPool
from node_runtime.kv_cache.lease import Lease
from node_runtime.scheduler.output import NO_TOKEN, ModelRunnerOutput, SamplingSpec
from node_runtime.scheduler.scheduler import Scheduler
from node_runtime.scheduler.sequence import Purpose, Sequence, State
from prompt_node.policy import PromptPolicy
from tests.support.simulated_device import VOCAB, SimulatedDevice, expected_answer, kv_of

B = 4
STOPS = frozenset({0, 1})


def answer(prompt, max_tokens, choice=0, begun=(), stops=frozenset(), purpose=Purpose.GENERATE, priority=0):
    tokens, spec = array("I", [*prompt, *begun]), SamplingSpec(stop_token_ids=stops)
    return Sequence(purpose, tokens, len(prompt), b"root", priority, spec, max_tokens, choice)


def family(prompt, max_tokens, n, **options):
    first, *others = [answer(prompt, max_tokens, choice, **options) for choice in range(n)]
    first.siblings, first.slots_wanted = others, n
    return first


def staging_for(prompt, n=1):
    return Sequence(Purpose.STAGE, array("I", prompt), len(prompt), b"root", slots_wanted=n)


class Rig:
    """Steps run when they land, the latest moment that a real device could run them."""

    def __init__(self, blocks=32, slots=8, step_tokens=16, depth=1, policy=None):
        self.pool = BlockPool(blocks, B)
        self.scheduler = Scheduler(self.pool, policy or DecodePolicy(), slots, step_tokens, lambda: 0.0)
        self.device = SimulatedDevice(blocks, B)
        self.depth, self.flying, self.plans = depth, deque(), []
        self.streams = defaultdict(list)

    def add(self, sequence):
        self.scheduler.add(sequence)
        return sequence

    def launch(self):
        while len(self.flying) < self.depth and (batch := self.scheduler.schedule()):
            self.flying.append(batch)
            self.plans.append(batch.plan)

    def update_from_output(self):
        batch = self.flying.popleft()
        for token in self.scheduler.update_from_output(batch, self.device.run(batch.plan)).tokens:
            assert token.sequence.tokens[token.sequence.prompt_length + token.position] == token.token_id
            self.streams[token.sequence].append(token.token_id)

    def step(self):
        self.launch()
        if not self.flying:
            return False
        self.update_from_output()
        return True

    def run(self):
        for _ in range(5000):
            if not self.step():
                return
        raise AssertionError("the scheduler never came to rest")

    def fill(self, staging):
        """What a pull does."""
        for at, entry in list(enumerate(kv_of(staging.tokens)))[staging.computed :]:
            self.device.pool[staging.blocks[at // B]][at % B] = entry

    def assert_idle(self):
        scheduler = self.scheduler
        assert not (scheduler.waiting or scheduler.running or scheduler.staging)
        assert self.pool.counts().in_use == 0


@pytest.mark.parametrize("seed", range(150))
def test_any_mix_of_work_gives_each_answer_and_every_block_back(seed):
    draw = random.Random(seed)
    blocks = draw.choice([10, 14, 40])
    policy = draw.choice([DecodePolicy(), PromptPolicy()])
    rig = Rig(blocks, draw.choice([3, 8]), draw.choice([1, 5, 32]), draw.choice([1, 2]), policy)
    scheduler, stem = rig.scheduler, [draw.randrange(VOCAB) for _ in range(24)]
    expected, cancelled, live, staged, writing = {}, set(), [], {}, []

    def expect(sequence, prompt):
        for each in (sequence, *sequence.siblings):
            whole = expected_answer(prompt, each.choice, each.max_tokens, STOPS)
            expected[each] = whole[each.generated : each.sample_limit]
        live.append(sequence)

    def submit():
        prompt = stem[: draw.randrange(25)] + [draw.randrange(VOCAB) for _ in range(draw.randrange(3))] or [7]
        n, max_tokens = draw.choice([1, 1, 3]), draw.randrange(1, blocks * B - len(prompt) + 2)
        if draw.random() < 0.4:
            pulled = prompt[: draw.choice([len(prompt), draw.randrange(len(prompt)) + 1])]
            staged[rig.add(staging_for(pulled, n))] = prompt, n, max_tokens
        else:
            purpose = draw.choice([Purpose.GENERATE, Purpose.GENERATE, Purpose.PREFILL])
            options = {"stops": STOPS, "purpose": purpose, "priority": draw.randrange(2)}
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
                answers = [family(prompt, max_tokens, n, stops=STOPS)]
                if max_tokens > 1 and draw.random() < 0.7:
                    firsts = [expected_answer(prompt, choice, 1) for choice in range(n)]
                    answers = [
                        answer(prompt, max_tokens, choice, first, STOPS)
                        for choice, first in enumerate(firsts)
                        if first[0] not in STOPS
                    ]
                for each in answers:
                    expect(each, prompt)
                scheduler.start(staging, answers)
        for staging in staged:
            if staging.state is State.RESERVED:
                scheduler.begin_write(staging)
                writing.append(staging)

    def cancel():
        if victims := live + list(staged):
            victim = draw.choice(victims)
            cancelled.update((victim, *victim.siblings))
            staged.pop(victim, None)
            scheduler.end(victim)

    for _ in range(120):
        draw.choices([submit, advance_staging, cancel, rig.launch, rig.step], [2, 2, 0.5, 2, 8])[0]()
        counts = rig.pool.counts()
        assert counts.free + counts.cached + counts.pinned + counts.in_use == blocks
    for _ in range(200):
        advance_staging()
        rig.run()
    rig.assert_idle()
    assert expected
    for sequence, tokens in expected.items():
        got = rig.streams[sequence]
        assert got == (tokens[: len(got)] if sequence in cancelled else tokens)


def test_a_prompt_is_chunked_and_rides_along_with_running_streams():
    rig = Rig(step_tokens=32)
    rig.add(answer([1, 2], 20))
    rig.step()
    rig.add(answer(range(20), 1))
    rig.run()
    assert [plan.counts for plan in rig.plans[:5]] == [[2], [1, 7], [1, 7], [1, 6], [1]]


def test_a_warm_prompt_computes_only_its_last_block():
    rig = Rig()
    for _ in range(2):
        sequence = rig.add(answer(range(12), 1))
        rig.run()
    assert [(plan.starts, plan.counts) for plan in rig.plans] == [([0], [12]), ([8], [4])]
    assert rig.streams[sequence] == expected_answer(range(12), 0, 1)


def test_another_root_shares_no_block():
    rig = Rig()
    rig.add(answer(range(12), 1))
    rig.run()
    salted = answer(range(12), 1)
    salted.root_key = b"salted"
    rig.add(salted)
    rig.run()
    assert rig.plans[-1].starts == [0]


def test_several_answers_share_one_prefill_and_copy_the_partial_block():
    rig = Rig()
    rig.add(family(range(10), 3, n=3))
    rig.run()
    assert (rig.plans[0].counts, rig.plans[0].sample_rows) == ([10], [0, 0, 0])
    assert len({source for source, _ in rig.plans[1].copies}) == 1
    assert rig.scheduler.totals.prefill_tokens == 10


def test_the_least_urgent_is_preempted_and_recomputed():
    rig = Rig(blocks=8)
    late = rig.add(answer([3] * 6, 20, priority=5))
    urgent = rig.add(answer([4] * 6, 20))
    while not rig.scheduler.totals.preemptions:
        assert rig.step()
    assert rig.scheduler.waiting == [late] and urgent.state is State.RUNNING
    rig.run()
    assert rig.streams[late] == expected_answer([3] * 6, 0, 20)


def test_a_lent_prefill_is_never_preempted():
    rig = Rig(blocks=9, step_tokens=2, policy=PromptPolicy())
    rig.add(answer([5], 30))
    lent = rig.add(answer(range(26), 9, purpose=Purpose.PREFILL))
    lease = Lease(rig.pool, 10, lambda: 0.0)
    lent.watcher = lease.follow
    rig.run()
    assert rig.scheduler.totals.preemptions and lease.complete
    assert rig.device.read(lease.blocks, 26) == kv_of(range(26))


def test_blocks_stay_in_use_until_the_step_that_writes_them_lands():
    rig = Rig(depth=2)
    sequence = rig.add(answer(range(10), 5))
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
    rig.add(answer(range(9), 1))
    rig.run()
    staging = rig.add(staging_for(range(10)))
    rig.scheduler.admit_staging()
    for first in range(20, 26):
        rig.add(answer([first] * 13, 1))
    rig.run()
    assert staging.computed == 8
    assert rig.device.read(staging.blocks, 8) == kv_of(range(8))


def test_a_step_that_gave_no_token_fails_its_sequence_and_caches_nothing():
    rig = Rig()
    sequence = rig.add(answer(range(10), 5))
    outcome = rig.scheduler.update_from_output(rig.scheduler.schedule(), ModelRunnerOutput([NO_TOKEN]))
    assert outcome.failed == [sequence] and not outcome.tokens and not rig.pool.cached_keys
    rig.assert_idle()


def test_eviction_takes_the_oldest_tail_first_and_never_a_pin():
    pool = BlockPool(4, B)
    blocks = pool.allocate(4)
    for block, key in zip(blocks, (b"a", b"b", b"c", b"d"), strict=True):
        pool.publish(block, key)
    pool.pin(blocks[3:])
    pool.release(blocks)
    assert pool.take_changes() == dict.fromkeys((b"a", b"b", b"c", b"d"), True)
    assert pool.available == 3 and pool.allocate(2) == [blocks[2], blocks[1]]
    assert pool.take_changes() == {b"c": False, b"b": False}
    counts = pool.counts()
    assert (counts.free, counts.cached, counts.pinned, counts.in_use) == (0, 1, 1, 2)
