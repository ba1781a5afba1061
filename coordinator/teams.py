"""The teams as a coordinator sees them: their settings, their cache salts and their parts of a limit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvrelay_common.auth import DEFAULT_TEAM
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_common.settings.tenants import Team

_SALT_MARK = "team:"
# This much of a limit is kept for the teams by weight. The rest goes to whoever comes first.
_GUARANTEED = 0.5


@dataclass(frozen=True, slots=True)
class Teams:
    """Never changes. New settings make a new one."""

    # Empty without --tenants, when everyone is in the default team and may ask for any priority.
    by_name: Mapping[str, Team] = field(default_factory=dict)
    total_weight: float = 1.0

    @classmethod
    def of(cls, settings: ClusterSettings) -> Teams:
        if not settings.tenants:
            return cls()
        by_name = dict(settings.tenants.teams)
        if settings.api_key:
            by_name.setdefault(DEFAULT_TEAM, Team())
        return cls(by_name, sum(team.weight for team in by_name.values()))

    def get(self, name: str) -> Team | None:
        """None without --tenants. A team may have been removed since its request's key was checked."""
        return (self.by_name.get(name) or Team()) if self.by_name else None

    def share(self, name: str) -> float:
        """A team that has been removed has none, though its requests run on."""
        if not self.by_name:
            return 1.0
        return self.by_name[name].weight / self.total_weight if name in self.by_name else 0.0

    def has_room(self, held: Counter[str], name: str, wanted: int, limit: int) -> bool:
        """Whether a team may take more of a limit, without touching what is kept for the others.

        However small its weight, one place is kept for it.
        """

        def beyond_own(team: str, amount: int) -> float:
            return max(0.0, amount - max(1.0, _GUARANTEED * limit * self.share(team)))

        own = beyond_own(name, held[name] + wanted)
        others = sum(beyond_own(team, amount) for team, amount in held.items() if team != name)
        return not own or own + others <= (1 - _GUARANTEED) * limit


def team_salt(team: str, cache_salt: str) -> str:
    """No salt of one team gives the result of another's. The default team's salts stay as they are."""
    if team == DEFAULT_TEAM and not cache_salt.startswith(_SALT_MARK):
        return cache_salt
    return f"{_SALT_MARK}{team}:{cache_salt}"


def team_of_salt(salt: str) -> str:
    return salt.split(":", 2)[1] if salt.startswith(_SALT_MARK) else DEFAULT_TEAM
