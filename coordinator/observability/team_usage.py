"""What each team has used of this coordinator, since it started."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from coordinator.observability.histogram import Histogram, Scale
from coordinator.team_limits import TeamLimits
from kvrelay_proto.v1 import admin_pb2


class TeamUsage:
    __slots__ = ("cached_tokens", "first_tokens", "generated_tokens", "outcomes", "prompt_tokens")

    def __init__(self, first_token_scale: Scale) -> None:
        # These series exist from the start, or Prometheus would miss the first increase.
        self.outcomes = Counter(dict.fromkeys(("finished", "rate_limited", "overloaded"), 0))
        self.prompt_tokens = 0  # of the prompts that have had a first token
        self.cached_tokens = 0  # of those
        self.generated_tokens = 0
        self.first_tokens = Histogram(first_token_scale)


class UsageByTeam(dict[str, TeamUsage]):
    def __init__(self, first_token_scale: Scale) -> None:
        self._scale = first_token_scale

    def track(self, teams: Iterable[str]) -> None:
        for team in teams:
            self.setdefault(team, TeamUsage(self._scale))

    def __missing__(self, team: str) -> TeamUsage:
        usage = self[team] = TeamUsage(self._scale)
        return usage


def describe_teams(limits: TeamLimits, usage: UsageByTeam) -> list[admin_pb2.TeamStatus]:
    """Empty without --tenants. A team that has been removed is listed until its last request ends."""
    if not (teams := limits.teams.by_name):
        return []
    statuses = []
    for name in sorted({*teams, *limits.places_by_team}):
        used, team = usage[name], teams.get(name)
        statuses.append(
            admin_pb2.TeamStatus(
                name=name,
                live_requests=limits.places_by_team[name],
                requests=used.outcomes.total(),
                refused_requests=used.outcomes["rate_limited"] + used.outcomes["overloaded"],
                prompt_tokens=used.prompt_tokens,
                cached_tokens=used.cached_tokens,
                generated_tokens=used.generated_tokens,
                **(team.model_dump(exclude={"keys"}) if team else {}),
            )
        )
    return statuses
