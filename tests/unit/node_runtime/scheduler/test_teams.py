"""Teams share a node by weight, and urgent work displaces bulk work. Time is counted in steps."""

import random
from collections import Counter

import pytest

from node_runtime.scheduler.sequence import Purpose, State
from prompt_node.policy import PromptPolicy
from tests.support.scheduler_rig import Rig, family, sequence_for, staging_for
from tests.support.simulated_device import VOCAB, expected_answer


def of_team(sequence, team, weight=1.0):
    for each in (sequence, *sequence.siblings):
        each.team, each.team_weight = team, weight
    return sequence


class Users:
    """A team that keeps so many requests on the node."""

    def __init__(self, rig, name, weight, count, prompt, output, purpose=Purpose.GENERATE):
        self.rig, self.name, self.weight, self.count = rig, name, weight, count
        self.prompt, self.output, self.purpose = prompt, output, purpose
        self.rng, self.live, self.ended_tokens = random.Random(name), [], 0

    @property
    def tokens(self):
        return self.ended_tokens + sum(len(each.tokens) for each in self.live if each.generated)

    def top_up(self):
        self.ended_tokens += sum(len(each.tokens) for each in self.live if each.ended)
        self.live = [each for each in self.live if not each.ended]
        while len(self.live) < self.count:
            sequence = sequence_for(
                self.rng.choices(range(VOCAB), k=self.prompt), self.output, purpose=self.purpose
            )
            self.live.append(self.rig.add(of_team(sequence, self.name, self.weight)))


def serve(rig, teams, steps):
    """Each team's tokens in those steps."""
    before = [team.tokens for team in teams]
    for _ in range(steps):
        for team in teams:
            team.top_up()
        assert rig.step()
    return [team.tokens - count for team, count in zip(teams, before, strict=True)]


def steps_to_first_token(rig, sequence, beside=()):
    rig.add(sequence)
    for steps in range(1, 200):
        serve(rig, beside, 1)
        if sequence.generated:
            return steps
    raise AssertionError("it got no token")


@pytest.mark.parametrize(
    ("node", "shapes", "purpose"),
    [
        ({"blocks": 256, "slots": 8}, [(4, 24), (4, 24), (4, 24)], Purpose.GENERATE),
        ({"blocks": 256, "slots": 8, "depth": 2}, [(4, 30), (20, 6), (8, 16)], Purpose.GENERATE),
        ({"blocks": 40, "slots": 32}, [(4, 24), (16, 12), (8, 8)], Purpose.GENERATE),
        ({"blocks": 256, "slots": 8, "policy": PromptPolicy()}, [(40, 1), (6, 1), (17, 1)], Purpose.PREFILL),
    ],
    ids=["slots", "slots and shapes", "blocks", "prefill budget"],
)
def test_tokens_follow_the_weights_whatever_is_scarce(node, shapes, purpose):
    rig, weights = Rig(**node), (4, 2, 1)
    teams = [
        Users(rig, f"team {weight}", weight, 16, *shape, purpose)
        for weight, shape in zip(weights, shapes, strict=True)
    ]
    serve(rig, teams, 250)
    tokens = serve(rig, teams, 700)
    assert [count / sum(tokens) for count in tokens] == pytest.approx([4 / 7, 2 / 7, 1 / 7], rel=0.1)


def test_streams_that_never_end_are_divided_by_weight():
    rig = Rig(blocks=512, slots=8)
    first, second = Users(rig, "first", 1, 8, 4, 200), Users(rig, "second", 3, 8, 4, 200)
    serve(rig, [first], 10)
    serve(rig, [first, second], 60)
    assert Counter(each.team for each in rig.scheduler.running) == {"first": 2, "second": 6}
    assert rig.scheduler.counters.preemptions == 6


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("node", [{"blocks": 512, "slots": 8}, {"blocks": 48, "slots": 32}], ids=str)
def test_a_small_team_waits_only_for_the_steps_in_flight(node, depth):
    rig, rng = Rig(**node, step_tokens=64, depth=depth), random.Random(0)
    flood = Users(rig, "large", 1, 80, 12, 30)
    for _ in range(20):
        serve(rig, [flood], rng.randrange(4, 12))
        small = of_team(sequence_for(rng.choices(range(VOCAB), k=6), 3), "small")
        assert steps_to_first_token(rig, small, [flood]) <= depth


def test_a_small_team_does_not_wait_behind_one_whose_next_request_has_no_room():
    rig, rng = Rig(blocks=490, slots=8, step_tokens=512), random.Random(0)
    teams = [Users(rig, "long", 1, 2, 1000, 400), Users(rig, "large", 1, 20, 4, 100)]
    for _ in range(5):
        serve(rig, teams, 70)
        small = of_team(sequence_for(rng.choices(range(VOCAB), k=250), 3), "small")
        assert steps_to_first_token(rig, small, teams) <= 3


def test_a_team_pays_for_the_tokens_that_a_resumed_stream_brings():
    rig = Rig(slots=2, step_tokens=64)
    resumed = rig.add(of_team(sequence_for([1], 60, begun=[2] * 40), "a"))
    rig.add(of_team(sequence_for([3], 9), "b"))
    while resumed.generated == 40:
        rig.step()
    assert resumed.account.lead >= 40


def test_a_small_teams_prompt_has_its_step_to_itself_but_never_twice_in_a_row():
    rig = Rig(blocks=512, slots=8, step_tokens=64, policy=PromptPolicy())
    flood = Users(rig, "large", 1, 6, 100, 1, Purpose.PREFILL)
    small = Users(rig, "small", 1, 1, 3, 1, Purpose.PREFILL)
    serve(rig, [flood], 3)
    serve(rig, [flood, small], 4)
    assert [plan.counts == [3] for plan in rig.plans[-4:]] == [True, False, True, False]


def test_spare_capacity_goes_to_whoever_wants_it_and_is_not_owed_later():
    rig = Rig(blocks=256, slots=8)
    hungry, modest = Users(rig, "hungry", 1, 16, 4, 16), Users(rig, "modest", 9, 1, 4, 16)
    serve(rig, [hungry, modest], 300)
    assert sum(len(plan.slots) for plan in rig.plans[-100:]) > 0.95 * 8 * 100
    modest.count, modest.weight = 16, 1
    serve(rig, [hungry, modest], 30)
    tokens = serve(rig, [hungry, modest], 200)
    assert tokens[0] == pytest.approx(tokens[1], rel=0.15)


@pytest.mark.parametrize("node", [{"blocks": 512, "slots": 4}, {"blocks": 8, "slots": 8}], ids=str)
def test_an_urgent_request_displaces_the_least_urgent_streams(node):
    rig = Rig(**node, step_tokens=64)
    bulk = [rig.add(sequence_for([index + 1] * 3, 30, priority=index)) for index in range(4)]
    while not bulk[3].generated:
        rig.step()
    assert steps_to_first_token(rig, sequence_for([9] * 3, 2, priority=-1)) == 1
    assert bulk[0].state is State.RUNNING and bulk[3].state is State.WAITING
    rig.run()
    assert [rig.streams[each] for each in bulk] == [expected_answer([i + 1] * 3, 0, 30) for i in range(4)]


def test_nothing_is_displaced_for_an_equal_or_for_one_that_would_not_fit_anyway():
    rig = Rig(slots=3)
    for priority in (0, 0, 5):
        rig.add(sequence_for([1, 2], 20, priority=priority))
    serve(rig, [], 3)
    rig.add(sequence_for([3], 2, priority=5))
    rig.add(family([4], 2, 2, priority=1))
    serve(rig, [], 10)
    assert len(rig.scheduler.waiting) == 2 and not rig.scheduler.counters.preemptions


def test_a_reservation_is_displaced_unless_it_is_being_written():
    rig = Rig(slots=3)
    reserved = [rig.add(of_team(staging_for([index] * 5), "large")) for index in range(3)]
    rig.scheduler.admit_staging()
    rig.scheduler.begin_write(reserved[2])
    small = rig.add(of_team(staging_for([7] * 5), "small"))
    rig.launch()
    assert small.state is State.RESERVED
    assert [each.displaced and each.ended for each in reserved] == [False, True, False]


@pytest.mark.parametrize("seed", range(30))
def test_any_mix_of_teams_and_priorities_ends_with_the_right_text(seed):
    rng = random.Random(seed)
    rig = Rig(blocks=rng.choice([16, 40]), slots=rng.choice([3, 8]), depth=rng.choice([1, 2]))
    weights, answers = {name: rng.choice([0.1, 1, 5]) for name in ("", "a", "b", "c")}, {}
    for _ in range(40):
        team, prompt = rng.choice(list(weights)), rng.choices(range(3), k=rng.randint(1, 24))
        first = family(
            prompt, rng.randint(1, 16), rng.choice([1, 1, 3]), priority=rng.choice([0, 0, 0, -1, 4])
        )
        answers |= {
            each: expected_answer(prompt, each.choice, each.max_tokens) for each in (first, *first.siblings)
        }
        rig.add(of_team(first, team, weights[team]))
        for _ in range(rng.randrange(3)):
            rig.step()
    rig.run()
    rig.assert_idle()
    assert rig.streams == answers
    assert not any(each.account.slots or each.account.waiting for each in answers)
