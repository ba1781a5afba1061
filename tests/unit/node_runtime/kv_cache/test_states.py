"""Where states are saved, and which stay cached."""

import random

import pytest

from kvrelay_common.settings.speculation import MOST_DRAFTS
from kvrelay_proto.block_hash import state_key
from node_runtime.kv_cache.states import MOST_RECOMPUTED
from node_runtime.scheduler.output import MASK_LATE
from tests.support.symbolic_cache import KINDS, B, SymbolicNode, answer, hand_off, request, words

STATES = KINDS["states"]


def lasting_states(node):
    return [each for each in node.pool.states.values() if each.blocks[0] not in node.pool._demoted]


@pytest.mark.parametrize("kind", ["states", "everything", "windows"])
@pytest.mark.parametrize("seed", range(3))
def test_a_further_turn_recomputes_little_of_its_history(seed, kind):
    rng, node = random.Random(seed), SymbolicNode(KINDS[kind], 6000)
    if seed:  # accepted drafts must not step over the places where a state is saved
        node.with_drafts(MOST_DRAFTS)
    prompt = words(rng.choice([40, 700, 4300]))
    reply, _ = node.ask(prompt, 600)
    for turn in range(6):
        history = rng.choice([prompt + reply, prompt + reply[:-9], prompt[:-7]])
        new = words(rng.choice([40, 90, 600]), turn)
        reply, computed = node.ask(prompt := history + new, rng.choice([10, 270, 530]))
        assert computed - len(new) <= MOST_RECOMPUTED
        assert len(lasting_states(node)) <= 3
    assert not seed or node.scheduler.speculator.accepted_tokens > 1000


@pytest.mark.parametrize("keeps_answer", [True, False])
def test_after_a_hand_off_one_of_the_nodes_can_resume_the_next_turn(keeps_answer):
    nodes = SymbolicNode(STATES, 2000), SymbolicNode(STATES, 2000)
    prompt = words(1500)
    for turn in range(3):
        reply, _ = hand_off(*nodes, prompt, 600)
        history = prompt + reply if keeps_answer else prompt[:-5]
        prompt = history + words(200, turn)
        hits = [node.kv_cache.find_hit(request(prompt, 1), len(prompt) - 1).tokens for node in nodes]
        assert len(history) - hits[keeps_answer] <= MOST_RECOMPUTED
        assert [len(lasting_states(node)) for node in nodes] == [1, 1]


def test_a_hand_off_moves_the_state_and_only_the_pages_that_are_missing():
    nodes, prompt = (SymbolicNode(STATES, 200), SymbolicNode(STATES, 200)), words(20 * B)
    assert hand_off(*nodes, prompt, 2)[1] == 20 + 3
    assert hand_off(*nodes, prompt + words(B), 2)[1] == 1 + 3
    assert hand_off(*nodes, prompt, 2)[1] == 1 + 3


def test_a_branch_is_saved_when_it_is_seen_again_and_outlasts_the_turns_after_it():
    node, shared = SymbolicNode(STATES, 1000), words(20 * B)
    computed = [node.ask(shared + words(700, seed))[1] for seed in range(3)]
    assert computed == [20 * B + 700, 20 * B + 700, 700]
    assert sum(each.is_branch for each in lasting_states(node)) == 1


def test_a_short_exchange_saves_nothing_and_takes_no_extra_step():
    node = SymbolicNode(STATES, 100)
    node.ask(words(128), 128)
    assert not node.pool.states and node.scheduler.counters.steps == 128


def test_a_long_answer_keeps_one_state_and_announces_it():
    node = SymbolicNode(STATES, 500)
    node.ask(prompt := words(20), 1400)
    sequence = request(prompt + answer(prompt, 0, 1400), 1)
    assert node.kv_cache.find_hit(sequence, 1419).tokens == 1280 and len(node.pool.states) == 1
    assert state_key(sequence.kv.keys[1280 // B - 1]) in node.pool.cached_keys


def test_evicting_one_block_of_a_state_frees_the_others():
    node = SymbolicNode(STATES, 30)
    node.ask(prompt := words(200))
    node.pool.allocate(node.pool.counts().free + 1)
    assert not node.pool.states and node.pool.counts().free == 2
    assert node.kv_cache.find_hit(request(prompt, 1), 199).tokens == 0


def test_a_stop_that_arrives_late_saves_no_state_beyond_it():
    node, prompt = SymbolicNode(STATES, 100, eager=True), words(100)
    reply = answer(prompt, 0, 300)
    last = 256 - len(prompt) - 1  # the step launched ahead computes it, and takes the state to 256
    assert reply[last] not in reply[:last]
    stream = node.add(request(prompt, 300, stops=[reply[last]]))
    node.run()
    assert stream.scheduled == 256 and stream.computed == 255 and not node.pool.states


def test_a_late_mask_restarts_the_stream_from_its_saved_state():
    node, prompt = SymbolicNode(STATES, 100), words(600)
    stream = node.add(request(prompt, 60))
    node.run(until=lambda: stream.generated == 30)
    node.launch()
    while node.in_flight:
        node.finish(lambda batch, result: result.tokens.__setitem__(0, MASK_LATE))
    node.run()
    assert node.streams[stream] == answer(prompt, 0, 60)
    assert node.scheduler.counters.prefill_tokens == 600 + 630 - 560


def test_a_corrupt_saved_state_fails_only_one_request():
    node, prompt = SymbolicNode(STATES, 100), words(200)
    node.ask(prompt)
    (saved,) = node.pool.states.values()
    victim = node.add(request(prompt, 1))
    node.launch()
    assert node.finish(lambda batch, result: result.overflowed_rows.add(0)).overflowed == [victim]
    node.scheduler.end(victim)
    assert not node.pool.states and node.ask(prompt)[1] == 200
    assert saved not in node.pool.states.values()


def test_admission_keeps_room_for_the_states_of_all_choices():
    # A prompt takes 7 pages and a state of 3 blocks, and each of four choices copies a page and the state.
    node = SymbolicNode(STATES, blocks=10 + 4 * 4 + 2, slots=16)
    family = node.add(request(prompt := words(100), 3, n=4))
    choices, others = (
        [family, *family.siblings],
        [node.add(request(words(100, seed), 9)) for seed in range(3)],
    )
    node.run(until=lambda: node.audit([*choices, *others]))
    assert [node.streams[each] for each in choices] == [answer(prompt, choice, 3) for choice in range(4)]
    assert all(each.ended for each in others) and not node.scheduler.counters.preemptions


def test_choices_take_turns_if_the_pool_cannot_hold_all_their_states():
    node = SymbolicNode(STATES, blocks=14)
    family = node.add(request(prompt := words(100), 3, n=6))
    choices = [family, *family.siblings]
    node.run()
    assert [node.streams[each] for each in choices] == [answer(prompt, choice, 3) for choice in range(6)]
    assert node.kv_cache.available == node.pool.total
