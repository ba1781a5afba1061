"""One run of tokens and the KV computed for it so far."""

from __future__ import annotations

import enum
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvrelay_common.cost_model.token_budget import PATIENCE
from node_runtime.scheduler.output import SamplingSpec
from node_runtime.scheduler.quota import Quota


class Purpose(enum.Enum):
    GENERATE = enum.auto()  # compute the tokens, then draw more until a stop
    PREFILL = enum.auto()  # compute the tokens, draw at most one, and end
    STEP = enum.auto()  # compute each token that it is fed, and draw one that is only a suggestion
    STAGE = enum.auto()  # compute nothing: hold blocks and slots for KV from elsewhere


class State(enum.Enum):
    WAITING = enum.auto()  # holds nothing
    RESERVED = enum.auto()  # staging whose blocks may still be written
    STAGED = enum.auto()  # staging whose blocks are confirmed
    MERGED = enum.auto()  # in the batch, waiting for its first token
    RUNNING = enum.auto()
    FAILED = enum.auto()  # it computed NaN or infinity, and only waits to be ended
    ENDED = enum.auto()


@dataclass(slots=True)
class Prefill:
    """An account of catching up with the known tokens."""

    cached_tokens: int
    computed_tokens: int = 0
    started_at: float | None = None
    seconds: float = 0.0


@dataclass(eq=False, slots=True)
class Sequence:
    purpose: Purpose
    tokens: array[int]  # the prompt, then what has been generated
    prompt_length: int
    root_key: bytes
    priority: int = 0
    sampling: SamplingSpec | None = None  # None draws nothing
    max_tokens: int = 0
    choice: int = 0
    # Other answers to the same prompt. They wait here, and fork off when it has been computed.
    siblings: list[Sequence] = field(default_factory=list)
    # Batch slots to hold: its own, and one for each answer that will fork from it.
    slots_wanted: int = 1
    quota: Quota | None = None  # None for automatic work
    # Called when it is admitted or confirmed, when a chunk of its prefill is written, and when it ends.
    watcher: Callable[[Sequence], None] | None = None
    request: Any = None  # the caller's, never looked at
    # With a grammar: the number of generated tokens that its newest mask follows, or -1 before the first.
    masked: int | None = None
    # Whether its masks come quickly enough for it to join a step before its mask has come.
    masks_keep_up: bool = False

    # The rest belongs to the scheduler.
    state: State = State.WAITING
    arrival: int = 0
    tokens_before: int = 0  # uncached prompt tokens that had come to the node before it
    queued_tokens: int = 0  # its own, when it was queued
    blocks_wanted: int = 0  # while it waits, the available blocks that it would take, as last counted
    delayed_from: int | None = None  # the step since which only those that passed it have kept it waiting
    slots: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    computed: int = 0  # tokens whose KV is written
    scheduled: int = 0  # the same, once the steps in flight have landed
    pending_tokens: int = 0  # tokens that steps in flight will add
    published: int = 0  # leading blocks that the prefix cache has been offered
    writers: int = 0  # steps and transfers in flight that write its blocks
    shares_tail: bool = False  # the next block that it writes may belong to others too
    slot_loaded: bool = False
    blocks_loaded: int = 0  # leading entries of the runner's block table that are right
    prefill: Prefill | None = None
    fed: int = 0  # in manual steps, the tokens that the client has given; later ones are only suggested
    unanswered: bool = False  # its client has not had the result of its last manual step
    # Why it was ended.
    over_quota: bool = False
    overflowed: bool = False

    @property
    def ended(self) -> bool:
        return self.state is State.ENDED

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
    def final_length(self) -> int:
        """The most tokens that it will hold KV for. The last one drawn is never computed."""
        return self.prompt_length + max(self.sample_limit - 1, 0)

    @property
    def gap(self) -> int:
        """Tokens that are known, or being drawn, and that no step has been given yet."""
        return min(len(self.tokens) + self.pending_tokens, self.final_length) - self.scheduled

    @property
    def awaits_mask(self) -> bool:
        """Whether it must sit the next step out."""
        if self.masked is None or self.masks_keep_up:
            return False
        return self.masked != self.generated + self.pending_tokens

    @property
    def scores_prompt(self) -> bool:
        return self.sampling is not None and self.sampling.prompt_logprobs is not None and self.generated == 0

    def expects(self, token: int, sampling: SamplingSpec) -> bool:
        """Whether a manual client's next step is the one that the runner is set up for."""
        return sampling == self.sampling and self.tokens[self.fed : self.fed + 1].tolist() == [token]

    @property
    def rank(self) -> tuple[int, int]:
        """Lower is preempted later."""
        return self.priority, self.arrival

    @property
    def turn(self) -> tuple[int, int, int]:
        """Lower is admitted and computed sooner: the shortest first, but only so far ahead of its arrival."""
        left = self.queued_tokens if self.state is State.WAITING else self.gap
        # A manual client keeps its own order, and an answer that has begun has a reader waiting.
        patience = 0 if self.quota or self.generated else PATIENCE * left
        return self.priority, self.tokens_before + patience, self.arrival
