"""Dummy steps that take every path through the runner, for measuring memory and for warming up."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator

from kvrelay_common.cache_sizes import CacheSizes
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.scheduler.output import BlockWrite, Drafts, SchedulerOutput, SlotLoad, Speculation

_EVERY_OPTION = SamplingSpec(
    temperature=1.0,
    top_k=50,
    top_p=0.9,
    min_p=0.01,
    repetition_penalty=1.1,
    logit_bias={0: 1.0},
    logprobs=20,
    prompt_logprobs=20,
)


def whole_tables(sizes: CacheSizes, slot: int, tokens: int, free: Iterator[int]) -> list[BlockWrite]:
    """Gives a slot a state, and pages for all its tokens in every group, those behind a window too."""
    lengths = (group.state_blocks or sizes.table_length(tokens) for group in sizes.groups)
    return [
        BlockWrite(slot, 0, list(itertools.islice(free, length)), group)
        for group, length in enumerate(lengths)
    ]


def whole_table_blocks(sizes: CacheSizes, tokens: int) -> int:
    """How many blocks `whole_tables` takes."""
    return sizes.state_blocks + sizes.paged_groups * sizes.table_length(tokens)


def whole_table_tokens(sizes: CacheSizes, blocks: int) -> int:
    """The most tokens for which `whole_tables` takes no more than so many blocks."""
    if not sizes.paged_groups:
        return sizes.tokens_in(blocks + sizes.state_blocks)
    return max(0, blocks - sizes.state_blocks) // sizes.paged_groups * sizes.block_size


def dummy_step(
    tokens: int, samples: int, max_len: int, sizes: CacheSizes, own_blocks: int = 0
) -> SchedulerOutput:
    """Computes up to `tokens` tokens, with their logprobs, and samples in `samples` slots.

    All of them share one block a group and one state, unless there are `own_blocks`, of which each is then
    used once.
    """
    plan, used = SchedulerOutput(), 0
    for slot in range(samples):
        count = min(max_len, tokens - sum(plan.counts))
        if own_blocks:
            count = min(count, whole_table_tokens(sizes, own_blocks - used))
        spec = copy.copy(_EVERY_OPTION)
        spec.return_logits = slot == 0
        plan.loads.append(SlotLoad(slot, [0] * max(1, count), max(1, count), spec, choice=0))
        plan.sample_rows.append(0)
        plan.sample_slots.append(slot)
        if count:
            if own_blocks:
                free: Iterator[int] = itertools.count(used)
                used += whole_table_blocks(sizes, count)
            else:
                pages = sorted(list(range(sizes.paged_groups)) * sizes.table_length(count))
                free = itertools.chain(pages, itertools.count(sizes.paged_groups))
            plan.block_writes += whole_tables(sizes, slot, count, free)
            plan.scored_rows.append(len(plan.slots))
            plan.slots.append(slot)
            plan.starts.append(0)
            plan.counts.append(count)
    return plan


def dummy_drafts(
    speculation: Speculation, tokens: int, slots: int, max_len: int, sizes: CacheSizes, own_blocks: int = 0
) -> SchedulerOutput:
    """Verifies as many drafts as fit `tokens`, in rows that begin at position 1."""
    tokens = min(tokens, speculation.most_verified)
    row_tokens = min(speculation.most_drafts + 1, tokens, max_len - 1)
    rows = min(slots, tokens // row_tokens)
    plan = dummy_step(rows * (row_tokens + 1), rows, row_tokens + 1, sizes, own_blocks)
    lengths = [count - 2 for count in plan.counts if count > 2]
    plan.drafts = {
        row: Drafts(length, [] if speculation.has_drafter else [0] * length)
        for row, length in enumerate(lengths)
    }
    plan.slots = plan.sample_slots = plan.sample_rows = list(plan.drafts)
    plan.starts = plan.counts = [1] * len(lengths)
    plan.scored_rows = []
    return plan


def single_token_step(token: int, sizes: CacheSizes) -> SchedulerOutput:
    """Samples after a prompt of one token, in slot 0 and the first blocks."""
    return SchedulerOutput(
        loads=[SlotLoad(0, [token], 1, SamplingSpec(), choice=0)],
        block_writes=whole_tables(sizes, 0, 1, itertools.count()),
        slots=[0],
        starts=[0],
        counts=[1],
        sample_rows=[0],
        sample_slots=[0],
    )
