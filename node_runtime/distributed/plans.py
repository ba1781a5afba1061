"""A step's plan on its way to the other ranks, as msgpack. They draw nothing, so sampling is left out."""

from __future__ import annotations

import socket
from collections.abc import Iterator

import msgpack

from node_runtime.step import BlockWrite, SamplingSpec, SlotLoad, StepPlan

_NO_SAMPLING = SamplingSpec()
_READ_BYTES = 1 << 16


def pack_plan(plan: StepPlan) -> bytes:
    loads = [(load.slot, list(load.tokens), load.prompt_length) for load in plan.loads]
    writes = [(slot, index, list(blocks)) for slot, index, blocks in plan.block_writes]
    rows = plan.slots, plan.starts, plan.counts, plan.sample_rows, plan.sample_slots, plan.scored_rows
    return msgpack.packb((loads, writes, plan.copies, *rows, plan.zeroed_blocks))


def receive_plans(source: socket.socket) -> Iterator[StepPlan]:
    """Blocks for each, until rank 0 hangs up."""
    unpacker = msgpack.Unpacker(max_buffer_size=0)
    while received := source.recv(_READ_BYTES):
        unpacker.feed(received)
        for loads, writes, copies, *rows in unpacker:
            yield StepPlan(
                [SlotLoad(slot, tokens, length, _NO_SAMPLING, 0) for slot, tokens, length in loads],
                [BlockWrite(*write) for write in writes],
                [(source_block, target_block) for source_block, target_block in copies],
                *rows,
            )
