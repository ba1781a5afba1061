"""Admits a request within its team's limits, and within the team's part of the queue."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from coordinator import limits
from coordinator.bad_input import bad_request
from coordinator.job import Job, Origin
from coordinator.teams import Teams
from kvrelay_common.settings.tenants import Team
from kvrelay_proto.errors import Reason, RelayError

# By so much of its size, a full queue makes room for requests that are more urgent than those in it.
_URGENT_ROOM = 0.25


class _TokenBucket:
    """Holds a minute's allowance at most, and can be overdrawn. It starts full."""

    def __init__(self) -> None:
        self.missing = 0.0
        self._refilled_at = 0.0

    def refill(self, per_minute: float | None, now: float) -> None:
        gained = (now - self._refilled_at) * per_minute / 60 if per_minute else math.inf
        self.missing, self._refilled_at = max(0.0, self.missing - gained), now

    def seconds_until(self, wanted: float, per_minute: float | None) -> float:
        """0 if it has so much now. More than it can hold needs only a full bucket."""
        if not per_minute:
            return 0.0
        return max(0.0, self.missing + min(wanted, per_minute) - per_minute) * 60 / per_minute


@dataclass(slots=True)
class _Rates:
    requests: _TokenBucket = field(default_factory=_TokenBucket)
    tokens: _TokenBucket = field(default_factory=_TokenBucket)
    charged_tokens: int | None = None  # of all that the team has generated


@dataclass(slots=True)
class _Places:
    """What one request holds of the queue: a place for each prompt that has not ended."""

    priority: int
    count: int = 0


class TeamLimits:
    """A request is admitted whole or not at all, before any of it is tokenized."""

    def __init__(
        self,
        generated_tokens: Callable[[str], int] = lambda team: 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`generated_tokens` gives a team's running total."""
        self.teams = Teams()
        self.places_by_team: Counter[str] = Counter()
        self._places_by_priority: Counter[int] = Counter()
        self._places: dict[int, _Places] = {}  # by the request's number
        self._rates: defaultdict[str, _Rates] = defaultdict(_Rates)
        self._generated_tokens = generated_tokens
        self._clock = clock

    def open(self, origin: Origin, prompts: int, priority: int) -> None:
        """Raises RATE_LIMITED at the team's own limits, and OVERLOADED if the queue has no room for it."""
        if team := self.teams.get(origin.team):
            priority = max(priority, team.best_priority)
            self._check_concurrency(origin.team, team, prompts)
        self._check_queue(origin.team, priority, prompts)
        if team:
            self._charge_requests(origin.team, team, prompts)
        self._places[origin.number] = _Places(priority)
        self._count(origin, prompts)

    def mark(self, job: Job) -> None:
        """Gives it the team, weight and priority that nodes go by. A removed team's job keeps its weight."""
        if team := self.teams.get(job.origin.team):
            job.prompt.priority = max(job.prompt.priority, team.best_priority)
        if team := self.teams.by_name.get(job.origin.team):
            job.prompt.team, job.prompt.team_weight = job.origin.team, team.weight

    def charge_prompt(self, job: Job) -> None:
        if team := self.teams.get(job.origin.team):
            self._settled_rates(job.origin.team, team).tokens.missing += job.given_tokens

    def end_job(self, job: Job) -> None:
        if job.origin.number in self._places:
            self._count(job.origin, -1)

    def close(self, origin: Origin) -> None:
        """It does no harm if the request was refused."""
        if places := self._places.get(origin.number):
            self._count(origin, -places.count)
            del self._places[origin.number]
            if team := self.teams.get(origin.team):
                self._settled_rates(origin.team, team)

    def _count(self, origin: Origin, change: int) -> None:
        places = self._places[origin.number]
        places.count += change
        self.places_by_team[origin.team] += change
        self._places_by_priority[places.priority] += change
        if not self.places_by_team[origin.team]:
            del self.places_by_team[origin.team]
        if not self._places_by_priority[places.priority]:
            del self._places_by_priority[places.priority]

    def _check_concurrency(self, name: str, team: Team, prompts: int) -> None:
        if (most := team.max_concurrent_requests) is None:
            return
        if prompts > most:
            raise bad_request(
                f"the request has {prompts} prompts, and the team {name} may run {most} at a time. "
                "Send fewer.",
                "prompt",
            )
        if self.places_by_team[name] + prompts > most:
            raise RelayError(
                Reason.RATE_LIMITED,
                f"the team {name} has {self.places_by_team[name]} requests waiting or running, and its "
                f"max_concurrent_requests is {most}. Try again when some have ended.",
                retry_after=limits.RETRY_AFTER_SECONDS,
            )

    def _check_queue(self, name: str, priority: int, prompts: int) -> None:
        size, held = limits.MAX_QUEUED_REQUESTS, self.places_by_team
        if self.teams.has_room(held, name, prompts, size):
            return
        less_urgent = sum(count for each, count in self._places_by_priority.items() if each > priority)
        if self.teams.has_room(held, name, prompts, size + min(less_urgent, int(_URGENT_ROOM * size))):
            return
        whose = f" of the team {name}" if self.teams.by_name else ""
        raise RelayError(
            Reason.OVERLOADED,
            f"{held[name]} requests{whose} are waiting or running, and the queue has no room for "
            f"{prompts} more. Try again later.",
            retry_after=limits.RETRY_AFTER_SECONDS,
        )

    def _charge_requests(self, name: str, team: Team, prompts: int) -> None:
        rates = self._settled_rates(name, team)
        waits = {
            "requests_per_minute": rates.requests.seconds_until(prompts, team.requests_per_minute),
            "tokens_per_minute": rates.tokens.seconds_until(1, team.tokens_per_minute),
        }
        limit = max(waits, key=waits.__getitem__)
        if seconds := math.ceil(waits[limit]):
            raise RelayError(
                Reason.RATE_LIMITED,
                f"the team {name} has reached its {limit} of {getattr(team, limit):.0f}. "
                f"Try again in {seconds} s.",
                retry_after=seconds,
            )
        rates.requests.missing += prompts

    def _settled_rates(self, name: str, team: Team) -> _Rates:
        """Generated tokens are charged whenever one of the team's requests comes or goes."""
        rates, generated, now = self._rates[name], self._generated_tokens(name), self._clock()
        if rates.charged_tokens is not None:
            rates.tokens.missing += generated - rates.charged_tokens
        rates.charged_tokens = generated
        rates.tokens.refill(team.tokens_per_minute, now)
        rates.requests.refill(team.requests_per_minute, now)
        return rates
