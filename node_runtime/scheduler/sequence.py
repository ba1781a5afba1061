"""One run of tokens, and how much of its KV has been computed."""

from __future__ import annotations

import enum
import sys
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvrelay_common.cost_model.token_budget import PATIENCE
from kvrelay_proto.v1.node_pb2 import FINISH_LENGTH, FINISH_NONE, FINISH_STOP, Finish, SamplingSpec
from node_runtime.kv_cache.sequence_kv import PrefixHit, SequenceKV


class Purpose(enum.Enum):
    GENERATE = enum.auto()  # compute the tokens, then sample more until a stop
    PREFILL = enum.auto()  # compute the tokens, sample at most one, and end
    STEP = enum.auto()  # compute each token that the caller feeds it, and sample a suggestion for the next
    STAGE = enum.auto()  # compute nothing: hold blocks and slots for KV from another node


class State(enum.Enum):
    WAITING = enum.auto()  # holds nothing
    RESERVED = enum.auto()  # staging whose blocks may still be written
    STAGED = enum.auto()  # staging whose blocks are confirmed
    MERGED = enum.auto()  # in the batch, waiting for its first token
    LOADING = enum.auto()  # admitted, and waiting for the part of its prefix hit that is in a tier
    RUNNING = enum.auto()
    FAILED = enum.auto()  # it computed NaN or infinity, and only waits to be ended
    ENDED = enum.auto()


@dataclass(slots=True)
class Prefill:
    """What it took to compute a sequence's known tokens."""

    cached_tokens: int
    computed_tokens: int = 0
    started_at: float | None = None
    seconds: float = 0.0
    # Of the cached tokens, those that were loaded from each tier.
    host_tokens: int = 0
    disk_tokens: int = 0


@dataclass(eq=False, slots=True)
class Account:
    """What one team has had of a node, and has on it now."""

    weight: float = 1.0
    rank: int = 0  # the team's place in the order of service
    lead: float = 0.0  # its tokens over its weight, beyond those of the waiting team that is furthest behind
    slots: int = 0
    waiting: Counter[int] = field(default_factory=Counter)  # its queued sequences, by priority


_NO_ACCOUNT = Account()


@dataclass(eq=False, slots=True)
class Sequence:
    purpose: Purpose
    tokens: array[int]  # the prompt, then what has been generated
    prompt_length: int
    root_key: bytes
    priority: int = 0
    sampling: SamplingSpec | None = None  # None samples nothing
    max_tokens: int = 0
    choice: int = 0
    # The other choices for the same prompt. They wait here, and fork when it has been computed.
    siblings: list[Sequence] = field(default_factory=list)
    # Batch slots to hold: its own, and one for each choice that will fork from it.
    slots_wanted: int = 1
    keeps_order: bool = False  # it is served by its arrival, however short or long it is
    # Tokens from this position on are drafts. They are computed, but not cached, and cannot fail it.
    draft_start: int = sys.maxsize
    # Called when it is admitted or confirmed, when a chunk of its prefill is written, and when it ends.
    watcher: Callable[[Sequence], None] | None = None
    request: Any = None  # for the caller; the scheduler never reads it
    # With a grammar: the number of generated tokens that its newest mask follows, or -1 before the first.
    masked: int | None = None
    # Whether its masks come quickly enough for it to join a step before its mask has come.
    masks_keep_up: bool = False
    careful_until: int = 0  # until it has generated so many tokens, it waits for every mask
    # The number of generated tokens after which its grammar last forced some, and those tokens.
    forced: tuple[int, list[int]] = (0, [])
    team: str = ""
    team_weight: float = 1.0
    adapter: str = ""  # its LoRA adapter's digest

    # The rest belongs to the scheduler.
    account: Account = _NO_ACCOUNT
    stop_token_ids: frozenset[int] = frozenset()
    kv: SequenceKV = field(default_factory=SequenceKV)
    state: State = State.WAITING
    arrival: int = 0
    given_length: int = 0  # the tokens that it came with, those of a resumed stream included
    tokens_before: int = 0  # uncached prompt tokens that had come to the node before it
    queued_tokens: int = 0  # its own uncached tokens, when it was queued
    blocks_wanted: int = 0  # while it waits, the available blocks that it would take, as last counted
    delayed_from: int | None = None  # the step since which only those that passed it have kept it waiting
    slots: list[int] = field(default_factory=list)
    adapter_slot: int = -1
    slot_loaded: bool = False  # whether the model runner has its tokens and sampling settings
    computed: int = 0  # tokens whose KV is written
    scheduled: int = 0  # the same, once the steps in flight have finished
    pending_tokens: int = 0  # tokens that steps in flight will add
    # The drafts in flight. Until their step has finished, the two counts above take them as accepted.
    unverified: int = 0
    writers: int = 0  # steps and transfers in flight that write its blocks
    loads: int = 0  # of those, the copies from a tier
    prefill: Prefill | None = None
    drafts_overflowed: bool = False  # it gets no more, since one of them computed NaN or infinity
    # Why it was ended.
    over_quota: bool = False
    overflowed: bool = False
    displaced: bool = False  # staging whose room went to another

    def __post_init__(self) -> None:
        self.given_length = len(self.tokens)
        if self.sampling is not None:  # a set is much quicker to search than the message's list
            self.stop_token_ids = frozenset(self.sampling.stop_token_ids)

    @property
    def ended(self) -> bool:
        return self.state is State.ENDED

    @property
    def is_staging(self) -> bool:
        return self.purpose is Purpose.STAGE

    @property
    def needed_adapter(self) -> str:
        """One that takes no batch slot only moves KV between caches, and so needs none."""
        return self.adapter if self.slots_wanted else ""

    @property
    def samples(self) -> bool:
        return self.sampling is not None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def sample_limit(self) -> int:
        """The most generated tokens that it will have on this node."""
        if self.sampling is None:
            return 0
        return 1 if self.purpose is Purpose.PREFILL else self.max_tokens

    @property
    def computing_choices(self) -> int:
        """How many choices will compute on its KV here. A first token is only sampled from its logits."""
        return self.slots_wanted if self.is_staging or self.sample_limit > 1 else 1

    @property
    def final_length(self) -> int:
        """The most tokens that it will hold KV for. The last one sampled is never computed."""
        return self.prompt_length + max(self.sample_limit - 1, 0)

    @property
    def gap(self) -> int:
        """Tokens that are known, or being sampled, and that no step has been given yet."""
        return min(len(self.tokens) + self.pending_tokens, self.final_length) - self.scheduled

    @property
    def awaits_mask(self) -> bool:
        """Whether it must skip the next step, because its grammar's mask is not ready."""
        if self.masked is None or self.masks_keep_up:
            return False
        return self.masked != self.generated + self.pending_tokens

    @property
    def scores_prompt(self) -> bool:
        """Whether it has yet to give its prompt's log probabilities."""
        return self.sampling is not None and self.sampling.HasField("prompt_logprobs") and self.generated == 0

    @property
    def reusable_tokens(self) -> int:
        """The most that a prefix hit may cover. The other positions are computed for their logits."""
        return 0 if self.scores_prompt else len(self.tokens) - (self.sampling is not None)

    @property
    def standing(self) -> tuple[int, int]:
        """A sequence may displace only those whose standing is greater."""
        return self.priority, self.account.rank

    @property
    def turn(self) -> tuple[int, int, int, int]:
        """Its sort key. Shorter prompts go first, but can overtake only a bounded amount of earlier work."""
        left = self.queued_tokens if self.state is State.WAITING else self.gap
        # A client is waiting for a stream that has begun, so later arrivals never overtake it.
        patience = 0 if self.keeps_order or self.generated else PATIENCE * left
        return self.priority, self.account.rank, self.tokens_before + patience, self.arrival

    def finish_reason(self, token: int, position: int) -> Finish:
        """Whether `token`, at that position among the generated tokens, is its last."""
        if token in self.stop_token_ids:
            return FINISH_STOP
        return FINISH_LENGTH if position + 1 >= self.max_tokens else FINISH_NONE

    def count_drafts(self, count: int) -> None:
        """Takes so many more drafts as accepted. A negative count takes that back."""
        self.scheduled += count
        self.pending_tokens += count
        self.unverified += count

    def compute_up_to(self, length: int) -> None:
        """Sets `final_length`."""
        self.max_tokens = length - self.prompt_length + 1

    def shorten_to(self, hit: PrefixHit) -> None:
        """For lending a cached prefix. It needs a slot only to compute what the disk may fail to give."""
        self.tokens, self.prompt_length = self.tokens[: hit.tokens], hit.tokens
        self.slots_wanted = int(hit.disk_blocks > 0)

    def notify(self) -> None:
        if self.watcher:
            self.watcher(self)
