"""Admission by team, on a clock that the test moves."""

import contextlib
import itertools
from collections import Counter
from dataclasses import dataclass

import pytest

from coordinator.cluster import admission
from coordinator.job import Job, Origin
from coordinator.limits import MAX_QUEUED_REQUESTS
from coordinator.team_limits import TeamLimits
from coordinator.teams import Teams, team_of_salt, team_salt
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2


class Desk:
    def __init__(self, **teams):
        self.now, self.generated, self._numbers = 1000.0, Counter(), itertools.count()
        self.limits = TeamLimits(self.generated.__getitem__, lambda: self.now)
        self.set_teams(**teams)

    def set_teams(self, **teams):
        self.limits.teams = Teams.of(read_settings(tenants={"teams": teams} if teams else None))

    def admit(self, team="default", prompts=1, priority=0, tokens=1):
        origin = Origin(next(self._numbers), "id", "", self.now, team)
        self.limits.open(origin, prompts, priority)
        prompt = node_pb2.Prompt(token_ids=[1] * tokens, priority=priority)
        self.limits.mark(job := Job(0, origin, 0, prompt, node_pb2.SamplingSpec(), 1, False, {}))
        self.limits.charge_prompt(job)
        return job

    def refusal(self, *arguments, **options):
        with pytest.raises(RelayError) as caught:
            self.admit(*arguments, **options)
        return caught.value.reason, caught.value.retry_after

    def fill(self, team, priority=0):
        with contextlib.suppress(RelayError):
            while True:
                self.admit(team, 32, priority)
        return self.limits.places_by_team[team]


def test_the_rate_of_requests_allows_a_minutes_worth_at_once_and_says_when_to_return():
    desk = Desk(a={"requests_per_minute": 6}, b={})
    desk.admit("a", prompts=6)
    assert desk.refusal("a") == (Reason.RATE_LIMITED, 10)
    desk.admit("b", prompts=100)
    desk.now += 9
    assert desk.refusal("a", prompts=2) == (Reason.RATE_LIMITED, 11)
    desk.now += 11
    desk.admit("a", prompts=2)
    desk.now += 3600
    desk.admit("a", prompts=6)
    assert desk.refusal("a") == (Reason.RATE_LIMITED, 10)


def test_prompt_and_generated_tokens_are_paid_for_afterwards():
    desk = Desk(a={"tokens_per_minute": 600})
    job = desk.admit("a", tokens=500)
    desk.generated["a"] += 399
    desk.limits.close(job.origin)
    assert desk.refusal("a") == (Reason.RATE_LIMITED, 30)
    desk.now += 30
    job = desk.admit("a")
    # A long stream that keeps to the rate leaves no debt.
    desk.now, desk.generated["a"] = desk.now + 600, desk.generated["a"] + 5000
    desk.limits.close(job.origin)
    desk.admit("a")


def test_a_place_is_free_when_its_prompt_ends_and_a_refusal_costs_nothing():
    desk = Desk(a={"max_concurrent_requests": 3, "requests_per_minute": 4})
    job = desk.admit("a", prompts=3)
    assert desk.refusal("a") == (Reason.RATE_LIMITED, 1)
    assert desk.refusal("a", prompts=4) == (Reason.BAD_REQUEST, None)
    desk.limits.end_job(job)
    other = desk.admit("a")
    for each in (job, other):
        desk.limits.close(each.origin)
        desk.limits.end_job(each)
    assert not desk.limits.places_by_team


def test_a_team_cannot_fill_the_queue_whatever_its_priority():
    desk = Desk(a={"weight": 3, "best_priority": -9}, b={})
    assert desk.fill("a", priority=5) == MAX_QUEUED_REQUESTS * 7 // 8
    assert desk.refusal("a", priority=5) == (Reason.OVERLOADED, 1)
    assert desk.fill("a", priority=-9) <= MAX_QUEUED_REQUESTS * 5 // 4
    assert desk.fill("b", priority=5) == MAX_QUEUED_REQUESTS // 8


def test_the_lightest_team_has_a_place_in_a_full_queue():
    desk = Desk(a={"weight": 1e6}, b={"weight": 0.001})
    with contextlib.suppress(RelayError):
        while True:
            desk.admit("a")
    desk.admit("b")


def test_without_teams_an_urgent_request_enters_a_full_queue():
    desk = Desk()
    assert desk.fill("default", priority=1000) == MAX_QUEUED_REQUESTS
    assert desk.admit(priority=-1000).prompt == node_pb2.Prompt(token_ids=[1], priority=-1000)
    assert desk.fill("default") <= MAX_QUEUED_REQUESTS * 5 // 4


def test_new_settings_hold_at_once_and_keep_what_is_owed():
    desk = Desk(a={"requests_per_minute": 2, "best_priority": 3, "weight": 2})
    prompt = desk.admit("a", prompts=2, priority=-5).prompt
    assert (prompt.team, prompt.team_weight, prompt.priority) == ("a", 2, 3)
    desk.set_teams(a={"requests_per_minute": 2})
    assert desk.refusal("a") == (Reason.RATE_LIMITED, 30)
    desk.set_teams(b={})
    assert desk.admit("a", priority=-5).prompt.priority == 0  # its key was checked before the change


def test_no_salt_of_one_team_is_a_salt_of_another():
    teams, salts = (
        ("default", "a", "a.b", "team"),
        ("", "x", ":", "a:", "team:a:", "team:default:", "team:a:x"),
    )
    scoped = {team_salt(team, salt): team for team in teams for salt in salts}
    assert len(scoped) == len(teams) * len(salts)
    assert all(team_of_salt(salt) == team for salt, team in scoped.items())
    assert team_salt("default", "x") == "x"


@dataclass(eq=False)
class Waiter:
    team: str
    team_weight: float
    queue_order: tuple
    started: list

    def start(self):
        self.started.append(self)


def test_a_nodes_window_lets_a_new_team_in_and_refills_by_weight(monkeypatch):
    monkeypatch.setattr(admission, "QUEUED_ON_NODE", 4)
    window, started, arrivals = admission.AdmissionWindow(4), [], itertools.count()
    waiters = [Waiter(*team, (0, next(arrivals)), started) for team in [("a", 1)] * 50 + [("b", 3)] * 50]
    for each in waiters:
        window.enter(each)
    assert Counter(each.team for each in started) == {"a": 8, "b": 6}
    for _ in range(20):
        window.leave(started.pop(0))
    assert Counter(each.team for each in started) == {"a": 2, "b": 6}
    for each in reversed(waiters):
        window.leave(each)
    assert not (window.waiting or window._teams)
