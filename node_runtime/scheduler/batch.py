"""One step's rows: the plan that the runner gets, and the sequences that its results belong to."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay_proto.v1.node_pb2 import Finish, SamplingSpec
from node_runtime.kv_cache.sequence_kv import BlockWork
from node_runtime.scheduler.output import BlockWrite, Drafts, Logprob, SchedulerOutput, SlotLoad
from node_runtime.scheduler.sequence import Prefill, Sequence

_NO_SAMPLING = SamplingSpec()


@dataclass(slots=True)
class ScheduledBatch:
    """Results are matched to these sequences, never to slots, which may be given to others meanwhile."""

    planned_at: float
    plan: SchedulerOutput = field(default_factory=SchedulerOutput)
    rows: list[Sequence] = field(default_factory=list)
    sampled_sequences: list[Sequence] = field(default_factory=list)  # one a sample
    forks: list[Sequence] = field(default_factory=list)  # sampled sequences that have no row of their own
    work: BlockWork | None = None  # most steps have none

    def block_work(self) -> BlockWork:
        """The copies and zeroings that are added to it enter the plan."""
        if self.work is None:
            self.work = BlockWork(self.plan.copies, self.plan.zeroed_blocks)
        return self.work

    def write_tables(self, sequence: Sequence, changes: list[tuple[int, list[int], int]]) -> None:
        self.plan.block_writes += [BlockWrite(sequence.slots[0], *change) for change in changes]

    def add_row(self, sequence: Sequence, count: int, drafts: Drafts | None = None) -> None:
        plan = self.plan
        if sequence.unverified:
            plan.unverified[len(self.rows)] = sequence.unverified
        if not sequence.slot_loaded:
            self._load(sequence)
        if sequence.prefill and sequence.scores_prompt and sequence.scheduled < sequence.prompt_length - 1:
            plan.scored_rows.append(len(self.rows))
        plan.slots.append(sequence.slots[0])
        plan.starts.append(sequence.scheduled)
        plan.counts.append(count)
        if drafts:
            plan.drafts[len(self.rows)] = drafts
            sequence.count_drafts(drafts.length)
        self.rows.append(sequence)
        sequence.scheduled += count
        sequence.writers += 1

    def add_sample(self, sequence: Sequence) -> None:
        """Samples from the row added last."""
        self.plan.sample_rows.append(len(self.rows) - 1)
        self.plan.sample_slots.append(sequence.slots[0])
        self.sampled_sequences.append(sequence)
        sequence.pending_tokens += 1

    def add_fork(self, sibling: Sequence) -> None:
        self._load(sibling)
        self.add_sample(sibling)
        self.forks.append(sibling)
        sibling.writers += 1

    def _load(self, sequence: Sequence) -> None:
        sampling = sequence.sampling or _NO_SAMPLING
        self.plan.loads.append(
            SlotLoad(
                sequence.slots[0],
                sequence.tokens[:],
                sequence.prompt_length,
                sampling,
                sequence.choice,
                sequence.adapter_slot,
            )
        )
        sequence.slot_loaded = True


class NewToken(NamedTuple):
    sequence: Sequence
    position: int  # among its choice's generated tokens
    token_id: int
    finish: Finish
    sample_index: int  # where the step's result has its log probabilities and logits


@dataclass(slots=True)
class StepOutcome:
    """What a finished step means for the requests."""

    tokens: list[NewToken] = field(default_factory=list)
    prefills: list[tuple[Sequence, Prefill]] = field(default_factory=list)
    # Each with the prompt position of its first log probability.
    prompt_logprobs: list[tuple[Sequence, int, list[Logprob]]] = field(default_factory=list)
    verified: list[tuple[Sequence, int, int]] = field(default_factory=list)  # with drafted and accepted
    failed: list[Sequence] = field(default_factory=list)  # ended, since they had no token to sample
    overflowed: list[Sequence] = field(default_factory=list)  # now FAILED
    has_sound_row: bool = False  # whether any row was free of NaN and infinity
