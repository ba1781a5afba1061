"""Speculative decoding in the scheduler: which streams get drafts in a step, and how they have fared.

A step is planned while the one before it runs, so a stream's newest tokens are not known yet. A drafter reads
them on the device. A lookup or a grammar predicts them too, and its drafts are what it expects after them.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvrelay_common.cost_model.model import CostModel
from kvrelay_common.cost_model.token_budget import TokenBudget
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.scheduler.chunking import Chunks
from node_runtime.scheduler.draft_lengths import Offer, StepPrices, choose_lengths
from node_runtime.scheduler.lookup import AnswerHistory, Lookup
from node_runtime.scheduler.output import Drafts, SchedulerOutput, Speculation
from node_runtime.scheduler.sequence import Purpose, Sequence

# A grammar forces text, which the model may still divide into other tokens.
_FORCED_CHANCE = 0.95
# No step gains from a less likely match, so it is not even priced.
_LEAST_LOOKUP_CHANCE = 0.15
# In a larger batch the streams take turns to search, so that lookup costs a step little however large it is.
_SEARCHES_A_STEP = 8
# A drafter that does not pay is tried again, on a few streams, for this share of the time.
_PROBE_SHARE, _PROBED_STREAMS = 0.002, 8
# Beside prompts or other replicas, a row with drafts counts as a prompt's, and a graph holds only so many.
_MOST_MIXED_ROWS = 32
# A node starts from this chance, which counts as one trial. A stream starts from the node's, as a few.
_FIRST_ACCEPTANCE, _NODE_TRIALS = 0.7, 4.0
_NODE_MEMORY, _STREAM_MEMORY = 0.98, 0.95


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

    def chance(self, prior: float = _FIRST_ACCEPTANCE, trials: float = 1.0) -> float:
        return (self.hits + prior * trials) / (self.trials + trials)


@dataclass(slots=True)
class _Stream:
    # Its first step has no drafts, since after a hand-off the drafter lacks the target's last state.
    first_length: int
    lookup: Lookup
    acceptance: _Acceptance
    latest_drafts: list[int]  # empty if the drafter made them


class Speculator:
    def __init__(self, speculation: Speculation, kv_cache: KVCacheManager) -> None:
        self.speculation = speculation
        self.drafted_tokens = self.accepted_tokens = 0
        self._kv_cache = kv_cache
        self._history = AnswerHistory() if speculation.method == "suffix" else None
        self._streams: dict[Sequence, _Stream] = {}
        self._acceptance = _Acceptance()
        self._steps = 0
        self._probe_seconds = 0.0

    def must_wait(self, running: Iterable[Sequence]) -> bool:
        """Whether the next step can be scheduled only once those in flight have finished."""
        return not self.speculation.overlaps and any(each.unverified for each in running)

    def runnable(self, rows: Chunks) -> Chunks:
        """Leaves out the few streams that must first have the result of their row in flight.

        One will compute that row again, or may be about to save its state, which needs an exact position.
        """
        states = self._kv_cache.states
        return [
            (each, gap)
            for each, gap in rows
            if (each.slot_loaded or not each.pending_tokens)
            and not (states and each.unverified and states.saves_next(each))
        ]

    def draft(
        self, decoding: Chunks, chunks: Chunks, budget: TokenBudget | None, may_take: Callable[[int], bool]
    ) -> dict[Sequence, Drafts]:
        """A step's drafts. It takes their blocks, and moves their rows to the end of `decoding`.

        `may_take` says whether so many blocks can be spared.
        """
        self._steps += 1
        drafts: dict[Sequence, Drafts] = {}
        # The recurrent kernels cannot hold back some rows' states while they advance a prompt's.
        if chunks and self._kv_cache.states:
            return drafts
        for sequence, (count, tokens) in self._choose([each for each, _ in decoding], chunks, budget).items():
            if count := self._kv_cache.fit_drafts(sequence, count, may_take):
                drafts[sequence] = Drafts(count, tokens[:count])
                if stream := self._streams.get(sequence):
                    stream.latest_drafts = tokens[:count]
        if drafts:
            decoding.sort(key=lambda row: row[0] in drafts)
        return drafts

    def observe_drafts(self, sequence: Sequence, drafts: Drafts, accepted: int) -> None:
        self.drafted_tokens += drafts.length
        self.accepted_tokens += accepted
        if not drafts.tokens and (stream := self._streams.get(sequence)):
            self._acceptance.fade(_NODE_MEMORY)
            for acceptance in (self._acceptance, stream.acceptance):
                acceptance.add(drafts.length, accepted)

    def model_seconds(self, plan: SchedulerOutput, costs: CostModel, seconds: float) -> float:
        """The part of a step's time that the drafter's passes did not take."""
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
        self, streams: list[Sequence], chunks: Chunks, budget: TokenBudget | None
    ) -> dict[Sequence, Drafts]:
        speculation, prompt_tokens = self.speculation, sum(count for _, count in chunks)
        first_tokens = sum(each.slots_wanted for each, _ in chunks)  # that the prompts may sample
        room = min(speculation.most_verified - first_tokens, speculation.step_tokens - prompt_tokens)
        room -= len(streams)
        if room <= 0 or not (offers := self._offers(streams)):
            return {}
        if (chunks or speculation.is_in_lockstep) and len(offers) > (most := _MOST_MIXED_ROWS - len(chunks)):
            offers = dict(heapq.nlargest(most, offers.items(), key=lambda each: each[1].chances[0]))
        prices = None
        if budget and speculation.adaptive:
            context = budget.costs.total_context([each.scheduled for each in streams])
            prices = StepPrices(budget, speculation, len(streams), context, prompt_tokens)
        lengths = choose_lengths(list(offers.values()), room, prices)
        if prices and speculation.has_drafter and not (any(lengths) or prompt_tokens):
            lengths = [1] * self._probed_streams(min(len(offers), room), prices)
        chosen = zip(offers.items(), lengths, strict=False)
        return {sequence: Drafts(length, offer.tokens) for (sequence, offer), length in chosen if length}

    def _probed_streams(self, most: int, prices: StepPrices) -> int:
        """How many streams get one draft although that may not pay, so that the acceptance stays known."""
        count, plain = min(most, _PROBED_STREAMS), prices.seconds()
        self._probe_seconds += _PROBE_SHARE * plain
        if self._probe_seconds < 0:
            return 0
        self._probe_seconds = plain - prices.seconds(count, 1)
        return count

    def _offers(self, sequences: list[Sequence]) -> dict[Sequence, Offer]:
        speculation, offers = self.speculation, {}
        has_drafter, prior = speculation.has_drafter, self._acceptance.chance()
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
            reach = most + sequence.pending_tokens
            tokens, chances = lookup.propose(reach)
            offer = Offer(chances, tokens)
            if sequence.masked is not None:
                offer = _with_forced(sequence, offer, reach)
            if offer.tokens and sequence.pending_tokens:
                offer = _after_pending(sequence, stream, offer, most)
            if has_drafter and not offer.tokens:
                stream.acceptance.fade(_STREAM_MEMORY)
                offer = Offer([stream.acceptance.chance(prior, _NODE_TRIALS)] * most, [])
            if offer.chances:
                offers[sequence] = offer
        return offers

    def _begin(self, sequence: Sequence) -> _Stream | None:
        if sequence.purpose is not Purpose.GENERATE:
            return None
        stream = _Stream(sequence.scheduled + 1, Lookup(sequence.tokens), _Acceptance(), [])
        self._streams[sequence] = stream
        return stream


def _may_draft(sequence: Sequence, stream: _Stream) -> bool:
    has_quick_masks = sequence.masked is None or sequence.masks_keep_up
    return sequence.scheduled >= stream.first_length and has_quick_masks and not sequence.drafts_overflowed


def _after_pending(sequence: Sequence, stream: _Stream, expected: Offer, most: int) -> Offer:
    """Leaves out the tokens that the step in flight will give, if the text goes on as `expected`."""
    accepted = sequence.unverified
    if accepted and stream.latest_drafts:
        pairs = enumerate(zip(stream.latest_drafts, expected.tokens, strict=False))
        accepted = next((place for place, (draft, token) in pairs if draft != token), accepted)
    later = slice(accepted + 1, accepted + 1 + most)
    if chances := expected.chances[later]:
        chances[0] *= math.prod(expected.chances[: later.start])
    return Offer(chances, expected.tokens[later])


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
