"""Drafts in the scheduler: the blocks that a row reads, how many drafts it gets, and what lookup finds."""

import dataclasses
import random
from array import array

import pytest

from kvrelay_common.cost_model.token_budget import TokenBudget
from node_runtime.scheduler.draft_lengths import Offer, StepPrices, choose_lengths
from node_runtime.scheduler.lookup import AnswerHistory, Lookup
from node_runtime.scheduler.output import ModelRunnerOutput, Speculation
from node_runtime.scheduler.sequence import Purpose
from node_runtime.scheduler.speculation import Speculator
from tests.support.h100_costs import H100_COSTS
from tests.support.symbolic_cache import (
    KINDS,
    VOCAB,
    SymbolicDevice,
    SymbolicNode,
    answer,
    request,
    words,
)

BUDGET = TokenBudget(H100_COSTS)
EAGLE = Speculation("eagle3", most_drafts=4, most_verified=256, step_tokens=2048, pass_share=0.05)
NGRAM = Speculation("ngram", most_drafts=15, most_verified=256, step_tokens=2048)


class DraftingDevice(SymbolicDevice):
    """Its drafter is right with one chance for each draft. A rejected one leaves a wrong cell in its page."""

    def __init__(self, groups, blocks, chance):
        super().__init__(groups, blocks)
        self.chance, self.plans, self._random = chance, [], random.Random(0)

    def run(self, plan):
        self.plans.append(plan)
        return super().run(plan)

    def _count_right(self, slot, start, drafts):
        right = 0
        while right < drafts.length and self._random.random() < self.chance and not drafts.tokens:
            right += 1
        return right


def drafting_node(kind="full", blocks=4000, chance=0.8, speculation=EAGLE, budget=None, slots=8):
    node = SymbolicNode(KINDS[kind], blocks, slots, speculation.step_tokens)
    node.device = DraftingDevice(KINDS[kind], blocks, chance)
    node.scheduler.speculator = Speculator(speculation, node.kv_cache)
    node.scheduler.token_budget = budget
    return node


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_random_work_in_a_tight_pool_reads_only_accepted_tokens(kind, seed):
    chance, speculation = random.Random(seed), Speculation("eagle3", 15, 40, 64)
    node = drafting_node(
        kind, blocks=KINDS[kind][-1].state_blocks * 4 + 30 * len(KINDS[kind]), speculation=speculation
    )
    prompts, expected = [words(chance.randint(1, 90), seed)], {}
    for _ in range(10):
        prompt, count = chance.choice(prompts)[:200] + words(chance.randint(0, 9)), chance.randint(1, 120)
        stops = chance.sample(answer(prompt, 0, count), chance.random() < 0.4)
        first = request(prompt, count, n=chance.choice((1, 1, 3)), stops=stops)
        expected |= {each: answer(prompt, each.choice, count, stops) for each in (first, *first.siblings)}
        prompts.append(prompt + expected[node.add(first)])  # a further turn, which hits what was accepted
        for _ in range(chance.randint(0, 30)):
            node.launch()
            node.audit(expected)
            if node.in_flight:
                node.finish()
    node.run()
    assert node.streams == expected and not node.pool.counts().in_use
    assert sum(bool(plan.unverified and plan.drafts) for plan in node.device.plans) > 10
    assert 50 < node.scheduler.speculator.accepted_tokens < node.scheduler.speculator.drafted_tokens


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("eager", [False, True])
def test_urgent_work_cancellations_and_overflowing_drafts_change_no_token(kind, eager):
    chance, blocks = random.Random(kind), KINDS[kind][-1].state_blocks * 4 + 32 * len(KINDS[kind])
    node = drafting_node(kind, blocks, speculation=Speculation("eagle3", 3, 40, 64), slots=3)
    node.with_tiers(host_blocks=200).eager, expected = eager, {}

    def overflow(batch, result):
        result.overflowed_rows.update(row for row in batch.plan.drafts if chance.random() < 0.05)

    for number in range(10):
        stream = request(prompt := words(chance.randint(1, 90), number), count := chance.randint(40, 120))
        stream.priority = -number
        expected[node.add(stream)] = answer(prompt, 0, count)
        for _ in range(chance.randint(3, 9)):
            node.launch()
            while node.copies:
                node.finish_copy()
            if node.in_flight:
                node.finish(overflow)
        if number % 4 == 3:
            node.scheduler.end(stream)
            del expected[stream][stream.generated :]
    node.run()
    assert {each: node.streams[each] for each in expected} == expected and not node.pool.counts().in_use
    assert node.scheduler.counters.preemptions and any(each.drafts_overflowed for each in expected)
    assert any(plan.unverified for plan in node.device.plans)


def test_a_stream_that_steps_over_block_edges_still_saves_its_state():
    node, prompt = drafting_node("states", chance=1, speculation=Speculation("mtp", 15, 256, 512)), words(21)
    text, _ = node.ask(prompt, 600)
    assert node.scheduler.counters.steps < 50
    assert node.ask([*prompt, *text, 1])[1] == len(prompt) + 601 - 512


def test_a_step_with_a_prompt_has_no_more_long_rows_than_a_graph_holds():
    node = drafting_node(slots=61, speculation=Speculation("eagle3", 2, 256, 512))
    for number in range(60):
        node.add(request(words(3, number), 30))
    node.run(until=lambda: node.scheduler.speculator.drafted_tokens)
    node.ask(words(900))
    mixed = [len(plan.drafts) for plan in node.device.plans if plan.drafts and max(plan.counts) > 1]
    assert max(mixed) == 31 and max(len(plan.drafts) for plan in node.device.plans) == 60


def test_a_step_has_no_more_samples_than_the_verifier_is_prepared_for():
    node = drafting_node(slots=12, speculation=Speculation("eagle3", 15, 32, 512))
    for number in range(4):
        node.add(request(words(3, number), 60))
    node.run(until=lambda: node.scheduler.speculator.drafted_tokens)
    node.add(request(words(9), 1, n=8))
    node.run()
    plans = node.device.plans
    assert (
        max(len(each.sample_rows) + sum(each.counts_with_drafts) - sum(each.counts) for each in plans) == 32
    )


@pytest.mark.parametrize("overlaps", [True, False])
def test_lookup_drafts_behind_a_step_in_flight_unless_the_device_cannot(overlaps):
    speculation = dataclasses.replace(NGRAM, overlaps=overlaps)
    node, text = drafting_node(speculation=speculation, budget=BUDGET), words(200)
    stream, in_flight = node.add(request(text + text[:8], 150)), []
    while node.launch() or node.in_flight:
        in_flight.append(len(node.in_flight))
        batch, _ = node.in_flight.popleft()
        # The model copies the text, so every draft must be the token that stands at its place.
        coming, result = text[8 + stream.generated :], ModelRunnerOutput([text[8 + stream.generated]])
        if drafts := batch.plan.drafts.get(0):
            assert drafts.tokens == coming[: drafts.length]
            result.accepted[0] = [(0, token) for token in coming[1 : drafts.length + 1]]
        node.scheduler.update_from_output(batch, result)
    assert stream.tokens[208:].tolist() == text[8:158] and len(in_flight) < 20
    assert set(in_flight[3:-1]) == {1 + overlaps}


def test_manual_steps_get_no_drafts():
    node = drafting_node()
    node.add(request(words(9), 20, purpose=Purpose.STEP))
    node.run()
    assert not node.scheduler.speculator.drafted_tokens


def gain(node, streams, count, prompt=None):
    """Against plain decoding, by the cost model."""
    for number in range(streams):
        node.add(request(prompt or words(200, number), count))
    node.run()
    speculation, seconds, tokens, plain = node.scheduler.speculator.speculation, 0, 0, 0
    for plan in (each for each in node.device.plans if each.counts == [1] * streams):
        prices = StepPrices(BUDGET, speculation, streams, sum(plan.starts), 0)
        lengths = [each.length for each in plan.drafts.values()]
        seconds += prices.seconds(sum(lengths), max(lengths, default=0) * speculation.has_drafter)
        tokens, plain = tokens + streams, plain + prices.seconds()
    return (1 + node.scheduler.speculator.accepted_tokens / tokens) * plain / seconds


@pytest.mark.parametrize("streams", [1, 16])
def test_drafts_stop_when_none_is_accepted_and_resume_when_some_are(streams):
    node = drafting_node(chance=0, budget=BUDGET, slots=streams, speculation=EAGLE)
    assert gain(node, streams, 300) > 0.98
    node.device.chance, node.device.plans = 0.8, []
    assert gain(node, streams, 600) > 1.3


def test_lookup_spends_nothing_on_matches_that_keep_failing():
    every_pair_leads_elsewhere = [token for first in range(VOCAB) for token in (first, 0)]
    speculation = Speculation("ngram", 15, 256, 2048, least_match=1)
    node = drafting_node(chance=0, budget=BUDGET, speculation=speculation)
    assert gain(node, 1, 300, every_pair_leads_elsewhere) > 0.995
    assert node.scheduler.speculator.drafted_tokens < 20


def test_the_likeliest_drafts_get_the_room_within_the_inter_token_target():
    def lengths(offers, rows=2, prompt_tokens=0, target=0.1, room=200):
        prices = StepPrices(TokenBudget(H100_COSTS, target), NGRAM, rows, 1000 * rows, prompt_tokens)
        return choose_lengths([Offer([each] * 8, [1] * 8) for each in offers], room, prices)

    assert lengths([0.9, 0.02]) == [8, 0]
    assert lengths([0.9, 0.6], room=6) == [5, 1]
    assert lengths([0.9], rows=200) == [0]  # one stream's gain is too small a share of the step's
    assert 20 + sum(lengths([0.9] * 20, rows=20)) == 176  # a size to which the device pads
    assert 0 < sum(lengths([0.9] * 20, rows=20, target=0.008)) < 120
    assert lengths([0.9] * 2, prompt_tokens=510, target=0.014) == [0, 0]


def proposal(tokens, history=None, least=2):
    lookup = Lookup(array("I", tokens))
    lookup.search(least, history)
    return lookup.propose(4)[0]


def test_lookup_takes_the_longest_match_and_of_those_the_most_frequent():
    assert proposal([1, 2, 3, 4, 9, 2, 3, 5, 8, 1, 2, 3]) == [4, 9, 2, 3]
    assert proposal([1, 2, 6, 10, 1, 2, 6, 11, 1, 2, 7, 12, 1, 2]) == [6, 11, 1, 2]
    assert proposal([5, 6, 5, 6]) == [5, 6, 5, 6]
    assert proposal([1, 2, 3, 2]) == proposal([1]) == [] != proposal([1, 2, 3, 2], least=1)
    history = AnswerHistory()
    for salt, tokens in ((b"a", [1, 2, 3, 4]), (b"a", [7, 8]), (b"b", [1, 2, 5])):
        history.add(salt, array("I", tokens), prompt_length=2)
    assert [proposal([1, 2], history.of(salt)) for salt in (b"a", b"b", b"c")] == [[3, 4], [5], []]
