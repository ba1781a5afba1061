"""Speculative decoding in the scheduler: which streams get drafts in a step, and how they have fared.

The next step's positions depend on how many drafts are accepted, so a step with drafts is the only one in
flight. That costs the overlap of host and device, which is a part of its price.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvrelay_common.cost_model.model import CostModel
from kvrelay_common.cost_model.token_budget import TokenBudget
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.scheduler.chunking import Chunks
from node_runtime.scheduler.draft_lengths import Offer, StepPrices, choose_lengths, least_pause
from node_runtime.scheduler.lookup import AnswerHistory, Lookup
from node_runtime.scheduler.output import Drafts, SchedulerOutput, Speculation
from node_runtime.scheduler.sequence import Purpose, Sequence

# A grammar forces text, which the model may still divide into other tokens.
_FORCED_CHANCE = 0.95
# No step gains from a less likely match, so it is not even priced.
_LEAST_LOOKUP_CHANCE = 0.15
# In a larger batch the streams take turns to search, so that lookup costs a step little however large it is.
_SEARCHES_A_STEP = 8
_MOST_SKIPPED_WAITS = 32
# A drafter that does not pay is tried again, on a few streams, for this share of the time.
_PROBE_SHARE, _PROBED_STREAMS = 0.005, 8
_FIRST_ACCEPTANCE, _PRIOR_TRIALS = 0.7, 4.0
_NODE_MEMORY, _STREAM_MEMORY = 0.98, 0.95
_PAUSE_MEMORY = 0.9


@dataclass(slots=True)
class _Acceptance:
    """Recent drafts that were accepted, of those that were reached."""

    hits: float = 0.0
    trials: float = 0.0

    def fade(self, memory: float) -> None:
        self.hits *= memory
        self.trials *= memory

    def add(self, drafted: int, accepted: int) -> None:
        self.hits += accepted
        self.trials += accepted + (accepted < drafted)

    def chance(self, prior: float) -> float:
        return (self.hits + prior * _PRIOR_TRIALS) / (self.trials + _PRIOR_TRIALS)


@dataclass(slots=True)
class _Stream:
    # Its first step has no drafts, since after a hand-off the drafter lacks the target's last state.
    first_length: int
    lookup: Lookup
    acceptance: _Acceptance


class Speculator:
    def __init__(self, speculation: Speculation, kv_cache: KVCacheManager, overlaps: bool) -> None:
        """`overlaps` says whether steps without drafts hide the host's work."""
        self.speculation = speculation
        self.is_verifying = False  # whether the newest step has drafts
        self.drafted_tokens = self.accepted_tokens = 0
        self._kv_cache = kv_cache
        self._overlaps = overlaps
        self._history = AnswerHistory() if speculation.method == "suffix" else None
        self._streams: dict[Sequence, _Stream] = {}
        self._acceptance = _Acceptance()
        self._steps = self._searched_at = 0
        self._pause = self._probe_seconds = 0.0
        self._has_waited = False
        self._waits_from = self._skipped_waits = 0

    def must_wait(self, running: Iterable[Sequence], budget: TokenBudget | None) -> bool:
        """With a step in flight: whether the next one should be scheduled only once that has finished."""
        if self.is_verifying or self._has_waited:
            return True
        if self._steps >= self._waits_from:
            streams = [each for each in running if not each.prefill and each.gap == 1]
            self._has_waited = bool(self._choose(streams, 0, budget, is_final=False))
        return self._has_waited

    def draft(
        self,
        decoding: Chunks,
        chunks: Chunks,
        budget: TokenBudget | None,
        may_take: Callable[[int], bool] | None,
    ) -> dict[Sequence, Drafts]:
        """A step's drafts. It takes their blocks, and moves their rows to the end of `decoding`.

        `may_take` says whether so many blocks can be spared. It is None if another step is in flight.
        """
        self._steps += 1
        drafts = {}
        # The recurrent kernels cannot hold back some rows' states while they advance a prompt's.
        if may_take and not (chunks and self._kv_cache.states):
            streams, prompt_tokens = [each for each, _ in decoding], sum(count for _, count in chunks)
            for sequence, (count, tokens) in self._choose(streams, prompt_tokens, budget).items():
                if count := self._kv_cache.fit_drafts(sequence, count, may_take):
                    drafts[sequence] = Drafts(count, tokens[:count])
        if drafts:
            decoding.sort(key=lambda row: row[0] in drafts)
            self._skipped_waits = 0
        elif self._has_waited:  # in vain, so the next steps overlap whatever is on offer
            self._waits_from = self._steps + self._skipped_waits
            self._skipped_waits = min(2 * self._skipped_waits + 1, _MOST_SKIPPED_WAITS)
        self.is_verifying, self._has_waited = bool(drafts), False
        return drafts

    def observe_drafts(self, sequence: Sequence, drafts: Drafts, accepted: int) -> None:
        self.drafted_tokens += drafts.length
        self.accepted_tokens += accepted
        if not drafts.tokens and (stream := self._streams.get(sequence)):
            self._acceptance.fade(_NODE_MEMORY)
            for acceptance in (self._acceptance, stream.acceptance):
                acceptance.add(drafts.length, accepted)

    def observe_step(
        self, plan: SchedulerOutput, costs: CostModel, seconds: float, pause: float | None
    ) -> float:
        """Takes the time of a step with drafts and the device's wait for it. Returns the model's own time."""
        if pause is not None:
            pause = min(pause, 2 * max(self._pause, least_pause(0)))  # an outlier counts little
            self._pause += (1 - _PAUSE_MEMORY) * (pause - self._pause)
        if not (depth := max(0 if each.tokens else each.length for each in plan.drafts.values())):
            return seconds
        load = costs.load(plan.starts, plan.counts_with_drafts)
        drafting = self.speculation.drafting_share(depth) * costs.step_seconds(
            load.rows, load.rows, load.context
        )
        return seconds / (1 + drafting / costs.step_seconds(*load))

    def forget(self, sequence: Sequence) -> None:
        if self._streams.pop(sequence, None) and self._history and sequence.generated:
            self._history.add(sequence.root_key, sequence.tokens, sequence.prompt_length)

    def _choose(
        self, streams: list[Sequence], prompt_tokens: int, budget: TokenBudget | None, is_final: bool = True
    ) -> dict[Sequence, Drafts]:
        speculation = self.speculation
        room = min(speculation.most_verified, speculation.step_tokens - prompt_tokens) - len(streams)
        if room <= 0 or not (offers := self._offers(streams)):
            return {}
        prices = None
        if budget and speculation.adaptive:
            rows, context = len(streams), budget.costs.total_context([each.scheduled for each in streams])
            self._pause *= 1 - _PROBE_SHARE  # or one slow spell would end drafting, and so its measuring
            pause = self._overlaps * max(self._pause, least_pause(rows))
            prices = StepPrices(budget, speculation, rows, context, prompt_tokens, pause)
        lengths = choose_lengths(list(offers.values()), room, prices)
        if prices and speculation.has_drafter and not (any(lengths) or prompt_tokens):
            lengths = [1] * self._probed_streams(min(len(offers), room), prices, is_final)
        chosen = zip(offers.items(), lengths, strict=False)
        return {sequence: Drafts(length, offer.tokens) for (sequence, offer), length in chosen if length}

    def _probed_streams(self, most: int, prices: StepPrices, is_final: bool) -> int:
        """How many streams get one draft although that may not pay, so that the acceptance stays known."""
        count, plain = min(most, _PROBED_STREAMS), prices.seconds()
        self._probe_seconds += _PROBE_SHARE * plain
        if self._probe_seconds < 0:
            return 0
        if is_final:
            gained = count * self._acceptance.chance(_FIRST_ACCEPTANCE) / prices.rows
            self._probe_seconds = min(0.0, plain * (1 + gained) - prices.seconds(count, 1) - prices.pause)
        return count

    def _offers(self, sequences: list[Sequence]) -> dict[Sequence, Offer]:
        speculation, offers = self.speculation, {}
        has_drafter, prior = speculation.has_drafter, self._acceptance.chance(_FIRST_ACCEPTANCE)
        least_chance = _LEAST_LOOKUP_CHANCE * speculation.adaptive
        turns = -(-len(sequences) // _SEARCHES_A_STEP)
        for place, sequence in enumerate(sequences, self._steps):
            if not (stream := self._streams.get(sequence) or self._begin(sequence)):
                continue
            lookup = stream.lookup
            if not has_drafter:
                lookup.follow()
                if not (lookup.source or place % turns):
                    history = self._history.of(sequence.root_key) if self._history else None
                    lookup.search(speculation.least_match, history)
                if lookup.chance <= least_chance and sequence.masked is None:
                    continue
            most = min(speculation.most_drafts, sequence.final_length - sequence.scheduled - 1)
            if most <= 0 or not _may_draft(sequence, stream):
                continue
            if has_drafter:
                stream.acceptance.fade(_STREAM_MEMORY)
                offer = Offer([stream.acceptance.chance(prior)] * most, [])
            else:
                tokens, chances = lookup.propose(most)
                offer = Offer(chances, tokens)
            if sequence.masked is not None:
                offer = _with_forced(sequence, offer, most)
            if offer.chances:
                offers[sequence] = offer
        return offers

    def _begin(self, sequence: Sequence) -> _Stream | None:
        if sequence.purpose is not Purpose.GENERATE:
            return None
        stream = _Stream(sequence.scheduled + 1, Lookup(sequence.tokens), _Acceptance())
        self._streams[sequence] = stream
        return stream


def _may_draft(sequence: Sequence, stream: _Stream) -> bool:
    has_quick_masks = sequence.masked is None or sequence.masks_keep_up
    return sequence.scheduled >= stream.first_length and has_quick_masks and not sequence.drafts_overflowed


def _with_forced(sequence: Sequence, offer: Offer, most: int) -> Offer:
    """The tokens that its grammar forces come first, and a lookup that agrees with them goes on after."""
    position, forced = sequence.forced
    since = sequence.tokens[sequence.prompt_length + position :].tolist() if forced else []
    if forced[: len(since)] != since or not (forced := forced[len(since) :][:most]):
        return offer
    chances = [_FORCED_CHANCE] * len(forced)
    if offer.tokens[: len(forced)] == forced:
        return Offer(chances + offer.chances[len(forced) :], offer.tokens)
    return Offer(chances, forced)
