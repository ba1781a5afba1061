"""Pools of unequal tensor-parallel size, whose workers are real processes: a hand-off, a drain and a kill."""

import asyncio
import os
import signal

import psutil
import pytest

from kvrelay_common.model_files import resolve_model
from kvrelay_proto.errors import NodeFault
from kvrelay_proto.v1 import admin_pb2
from tests.support.clusters import SMOLLM
from tests.support.in_process import random_prompt, until
from tests.support.reference import assert_greedy
from tests.support.tensor_parallel_nodes import bytes_for, tensor_parallel_node

NEW_TOKENS = 10


@pytest.mark.parametrize(
    ("model", "prompt_size", "decode_size", "successor_size"),
    [("tiny", 1, 2, 2), ("tiny", 4, 2, 1), (SMOLLM, 3, 1, 1)],
)
async def test_greedy_tokens_through_a_drain_and_a_kill(lab, model, prompt_size, decode_size, successor_size):
    if model == SMOLLM:
        lab.folder = resolve_model(SMOLLM)
    await lab.start_coordinator()
    source, decode = await asyncio.gather(
        tensor_parallel_node(lab, "prompt", prompt_size), tensor_parallel_node(lab, "decode", decode_size)
    )
    prompt_weights, decode_weights = source.load.memory.weights, decode.load.memory.weights
    assert prompt_weights * prompt_size == pytest.approx(
        decode_weights * decode_size, rel=0.1
    )  # each has only its shard
    first, second = random_prompt(41, "moved"), random_prompt(41, "killed")

    # The hand-off, and then a drain in the middle of the output.
    slow = lab.gate(decode.runner, "launch", passes=3)
    call = lab.greedy(first, NEW_TOKENS)
    await slow.reached()
    assert decode.load.kv_bytes_received == source.load.kv_bytes_sent == bytes_for(decode, len(first))
    successor = await tensor_parallel_node(lab, "decode", successor_size)
    drained = lab.admin.DrainNode(admin_pb2.DrainNodeRequest(node_id=decode.info.id))
    await until(lambda: all(request.lease for request in decode.requests), "the KV is lent")
    slow.open()
    result = await call
    assert_greedy(lab.folder, first, result.choices[0].token_ids, NEW_TOKENS)
    assert (result.route.moves, result.route.attempts, (await drained).reason) == (1, 1, "drained")
    assert decode.load.prefill_tokens == successor.load.prefill_tokens == 0
    assert successor.load.kv_bytes_received == bytes_for(successor, len(first) + 3)

    # A rank dies while its node has a step to run.
    victim = successor if successor_size > 1 else source
    slow = lab.gate(victim.runner, "launch", passes=1)
    call = lab.greedy(second, NEW_TOKENS)
    await slow.reached()
    if victim is successor:
        await lab.node("decode")
    pids = [rank.pid for rank in victim.info.ranks[1:]]
    os.kill(pids[-1], signal.SIGKILL)
    slow.open()
    with pytest.raises(NodeFault, match=f"rank {len(pids)} failed: it was killed by SIGKILL"):
        await victim.life
    assert not any(map(psutil.pid_exists, pids))
    result = await call
    assert_greedy(lab.folder, second, result.choices[0].token_ids, NEW_TOKENS)
    assert result.route.attempts == 2
