"""Weighted sharing of a node among teams, by a virtual token counter (Sheng et al., OSDI 2024).

Each team's tokens are counted, divided by its weight. The team that is furthest behind goes first, both for
slots and for a step's prompt tokens. Only time under contention counts, so nobody saves up or owes for
capacity that was spare.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from node_runtime.scheduler.batch import ScheduledBatch, StepOutcome
from node_runtime.scheduler.chunking import Chunks
from node_runtime.scheduler.sequence import Account, Sequence

# A slot counts as this many tokens to come. Otherwise the slots that one step frees would all go to one team.
_TOKENS_PER_SLOT = 128
# With more prompt tokens than this, a step takes much longer than one that only decodes.
_LONG_STEP_TOKENS = 256


class TeamShares:
    """With one team, nothing is counted."""

    def __init__(self) -> None:
        self._accounts: dict[str, Account] = {}
        self._was_step_short = False
        # Nothing should queue on the device behind a team's long step, or another team would wait for both.
        self.is_step_long = False

    @property
    def is_shared(self) -> bool:
        return len(self._accounts) > 1

    def join(self, sequence: Sequence) -> None:
        """The newest request's weight holds for its team."""
        if not (account := self._accounts.get(sequence.team)):
            rank = min((each.rank for each in self._accounts.values()), default=1) - 1
            account = self._accounts[sequence.team] = Account(rank=rank)
        account.weight = sequence.team_weight
        sequence.account = account

    def note_chunks(self, chunks: Chunks) -> None:
        """Takes those of each step that is scheduled."""
        self.is_step_long = sum(count for each, count in chunks if each.team) > _LONG_STEP_TOKENS

    def charge(self, sequence: Sequence, tokens: int) -> None:
        if self.is_shared:
            sequence.account.lead += tokens / sequence.account.weight

    def charge_step(self, batch: ScheduledBatch, outcome: StepOutcome) -> None:
        """A stream does not pay for being computed again after a preemption."""
        for sequence, start, count in zip(batch.rows, batch.plan.starts, batch.plan.counts, strict=True):
            if start < sequence.given_length and len(sequence.tokens) <= sequence.given_length + 1:
                sequence.account.lead += count / sequence.account.weight
        for token in outcome.tokens:
            account = token.sequence.account
            account.lead += 1 / account.weight

    def advance(self, running: Iterable[Sequence]) -> None:
        """Measures the leads anew from the team that is furthest behind, of those that wait most urgently."""
        waits = [(min(each.waiting), each.lead) for each in self._accounts.values() if each.waiting]
        waits += [(each.priority, each.account.lead) for each in running if each.prefill]
        _, least = min(waits, default=(0, math.inf))
        for team, account in list(self._accounts.items()):
            account.lead = max(0.0, account.lead - least)
            if not (account.lead or account.slots or account.waiting):
                del self._accounts[team]

    def rerank(self) -> bool:
        """Returns whether the order of the teams has changed."""
        before = sorted(self._accounts.values(), key=lambda each: each.rank)
        after = sorted(before, key=lambda each: each.lead + _TOKENS_PER_SLOT * each.slots / each.weight)
        for rank, account in enumerate(after):
            account.rank = rank
        return after != before

    def for_next_step(self, prompts: list[Sequence], budget: int) -> list[Sequence]:
        """If the first team's prompts all fit the step, the others' wait, so that the step ends sooner.

        They never wait for two steps in a row, which keeps the device busy.
        """
        first = prompts[0].account
        own = [each for each in prompts if each.account is first]
        is_light = len(own) < len(prompts) and not first.waiting and sum(each.gap for each in own) <= budget
        is_ahead = prompts[: len(own)] == own
        self._was_step_short = is_light and is_ahead and not self._was_step_short
        return own if self._was_step_short else prompts
