"""Dummy steps that take every path through the runner, for measuring memory and for warming up."""

from __future__ import annotations

import copy
import math

from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.scheduler.output import BlockWrite, SchedulerOutput, SlotLoad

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


def dummy_step(
    tokens: int, samples: int, max_len: int, block_size: int, own_blocks: int = 0
) -> SchedulerOutput:
    """Computes up to `tokens` tokens, with their logprobs, and samples in `samples` slots.

    All of them are in block 0, unless there are `own_blocks`, of which each is then used once.
    """
    plan, used = SchedulerOutput(), 0
    for slot in range(samples):
        count = min(max_len, tokens - sum(plan.counts))
        if own_blocks:
            count = min(count, (own_blocks - used) * block_size)
        spec = copy.copy(_EVERY_OPTION)
        spec.return_logits = slot == 0
        plan.loads.append(SlotLoad(slot, [0] * max(1, count), max(1, count), spec, choice=0))
        plan.sample_rows.append(0)
        plan.sample_slots.append(slot)
        if count:
            blocks = range(used, used + math.ceil(count / block_size))
            used = blocks.stop
            plan.block_writes.append(BlockWrite(slot, 0, list(blocks) if own_blocks else [0] * len(blocks)))
            plan.scored_rows.append(len(plan.slots))
            plan.slots.append(slot)
            plan.starts.append(0)
            plan.counts.append(count)
    return plan


def single_token_step(token: int) -> SchedulerOutput:
    """Samples after a prompt of one token, in slot 0 and block 0."""
    return SchedulerOutput(
        loads=[SlotLoad(0, [token], 1, SamplingSpec(), choice=0)],
        block_writes=[BlockWrite(0, 0, [0])],
        slots=[0],
        starts=[0],
        counts=[1],
        sample_rows=[0],
        sample_slots=[0],
    )
