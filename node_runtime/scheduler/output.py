"""The messages between the scheduler and the model runner: integers in, tokens out.

The runner keeps the tokens and the block tables of each batch slot, so a step names only what has changed.
It appends each sampled token to the slot's tokens. The next step can therefore compute that token before
the scheduler has learnt what it is. The same holds for drafts: the scheduler plans as if those in flight
were all accepted, and the runner moves each such row back by the number that were not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay_common.settings.speculation import LOOKUPS
from kvrelay_proto.v1.node_pb2 import SamplingSpec

# Sampled in place of a token when the request's bans or grammar allow none.
NO_TOKEN = -1
# Sampled when the logits hold NaN or infinity.
BAD_LOGITS = -2
# Stands for a sample whose grammar mask came too late. The row is computed again in a later step.
MASK_LATE = -3


class SlotLoad(NamedTuple):
    """Hands a slot to a sequence, replacing all that the slot held."""

    slot: int
    tokens: Sequence[int]  # the prompt, then whatever has been generated
    prompt_length: int
    sampling: SamplingSpec
    choice: int
    adapter_slot: int = -1  # where its LoRA adapter is, if it has one


class BlockWrite(NamedTuple):
    """Sets entries of a slot's block table for one cache group, from `index` on.

    Entries that fall behind a window are not cleared. Their blocks may hold anything, and must not be read.
    """

    slot: int
    index: int  # type: ignore[assignment]
    blocks: Sequence[int]
    group: int = 0


@dataclass(frozen=True, slots=True)
class Speculation:
    """How a model runner speculates."""

    method: str
    most_drafts: int  # of a row
    most_verified: int  # a step with drafts has at most so many samples
    step_tokens: int
    adaptive: bool = True
    least_match: int = 2  # for a lookup
    # What a drafter's pass reads, as a share of what the model does, and how many drafts it gives a row.
    pass_share: float = 0.0
    drafts_a_pass: int = 1
    overlaps: bool = True  # whether a step may be launched behind one with drafts
    is_in_lockstep: bool = False  # whether other replicas take part in each step

    @property
    def has_drafter(self) -> bool:
        return self.method not in LOOKUPS

    def drafting_share(self, depth: int) -> float:
        """The time for so many drafts a row, as a share of a step without them."""
        return -(-depth // self.drafts_a_pass) * self.pass_share


class Drafts(NamedTuple):
    """Guesses at the tokens that follow a row's own. The row computes them too, and samples after each."""

    length: int
    tokens: list[int]  # if it is empty, the runner's drafter makes them


@dataclass(slots=True)
class SchedulerOutput:
    """The plan for one forward pass. The runner applies the fields in the order in which they stand."""

    loads: list[SlotLoad] = field(default_factory=list)
    block_writes: list[BlockWrite] = field(default_factory=list)
    # (source, target), in every layer: a shared block before it is written, or a state to save or resume.
    # No block is both a source and a target.
    copies: list[tuple[int, int]] = field(default_factory=list)
    # Blocks that may hold NaN, and are filled with zeros.
    zeroed_blocks: list[int] = field(default_factory=list)

    # One row a sequence: compute positions start to start + count of the slot's tokens.
    # Rows with a count of 1 come first. A row advances its state in place, from zero if its start is 0.
    slots: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    # One entry a sample: sample from the last position of a row, with a slot's settings, and store the
    # token at the next position of that slot. Several choices sample their first token from one row.
    sample_rows: list[int] = field(default_factory=list)
    sample_slots: list[int] = field(default_factory=list)

    # Rows in which each position also gives the log probability of the next prompt token.
    scored_rows: list[int] = field(default_factory=list)

    # By row, for rows of one token that sample. They follow the streams that have none. Such a row's state
    # advances only over the drafts that are accepted, and its pages beyond those hold nothing of use.
    drafts: dict[int, Drafts] = field(default_factory=dict, kw_only=True)
    # By row: the drafts that it has in the step before, which its start counts as accepted.
    unverified: dict[int, int] = field(default_factory=dict, kw_only=True)

    # For earlier pipeline stages, which cannot see the sampler: (slot, position, token). Applied first.
    sampled_tokens: list[tuple[int, int, int]] = field(default_factory=list)
    # It has nothing else. The replica runs its experts for the node's other replicas.
    is_idle: bool = False

    # Gives the grammars' masks by sample, one bit a token. It may wait, so it is called as late as possible.
    # A sample that has a grammar and gets no mask gives NO_TOKEN.
    masks: Callable[[], dict[int, bytes]] | None = None
    # Takes the drafts of rows with a grammar, by sample. Gives the mask after each, as far as it has them.
    draft_masks: Callable[[dict[int, list[int]]], dict[int, list[bytes]]] | None = None

    @property
    def counts_with_drafts(self) -> list[int]:
        counts = self.counts[:] if self.drafts else self.counts
        for row, drafts in self.drafts.items():
            counts[row] += drafts.length
        return counts


class Logprob(NamedTuple):
    """A token's log probability under the model's own logits, and the likeliest tokens, best first."""

    token_id: int
    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)
class ModelRunnerOutput:
    """What a plan produced. By the time that it exists, the plan's KV is written in every layer."""

    tokens: list[int]  # one a sample
    # By the sample of a row with drafts: the sample and the token that follow each accepted draft.
    accepted: dict[int, list[tuple[int, int]]] = field(default_factory=dict, kw_only=True)
    logprobs: dict[int, Logprob] = field(default_factory=dict)  # by sample
    logits: dict[int, bytes] = field(default_factory=dict)  # by sample, as little-endian float32
    # By row: the prompt's tokens from position start + 1 on, as far as the row and the prompt reach.
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    # Rows that computed NaN or infinity at any position. Nothing that they wrote or sampled may be used.
    overflowed_rows: set[int] = field(default_factory=set)
    # Whether another replica's far larger step decided how long it took.
    was_held_up: bool = False
