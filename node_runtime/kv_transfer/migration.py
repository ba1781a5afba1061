"""Lends out the KV of running answers, so that they can go on elsewhere without computing it again."""

from __future__ import annotations

import asyncio

from kvrelay_proto.block_hash import prompt_digest
from kvrelay_proto.v1 import node_pb2
from node_runtime.engine.core import Engine
from node_runtime.scheduler.sequence import Purpose


async def lend_running(engine: Engine, call: node_pb2.LendKvRequest, seconds: float) -> node_pb2.LendKvReply:
    reply, request = node_pb2.LendKvReply(), engine.find(call.ticket)
    if not request:
        return reply
    answers = [each for each in request.sequences if each.purpose is Purpose.GENERATE and not each.ended]
    for answer in answers:
        kv_tokens = answer.computed if answer.choice in call.loan_ids else 0
        reply.loans.add(choice=answer.choice, generated_tokens=answer.generated, kv_tokens=kv_tokens)
        if kv_tokens:
            ticket = node_pb2.Ticket()
            ticket.CopyFrom(call.ticket)
            ticket.request_id = call.loan_ids[answer.choice]
            loan = engine.open(ticket, [])
            loan.prompt_digest = prompt_digest(answer.root_key, answer.tokens[:kv_tokens])
            engine.lend(loan, seconds).offer(
                answer.blocks[: engine.pool.blocks_for(kv_tokens)], complete=True
            )
    engine.end(request)
    # A step in flight still writes past the lent tokens, which would fail a checksum on the way.
    while any(answer.writers for answer in answers):
        await asyncio.sleep(0.001)
    return reply
