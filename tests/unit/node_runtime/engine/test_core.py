"""The engine over two cache groups, on a device without tensors."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from decode_node import manual_steps
from decode_node.policy import DecodePolicy
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.engine.core import Engine
from node_runtime.scheduler.sequence import Purpose
from tests.support.simulated_device import VOCAB, SimulatedDevice, expected_answer, kv_cache_of, kv_of

BLOCKS, B, EPOCH, SESSION = 40, 4, 7, 1


@pytest.fixture
async def engine():
    device = SimulatedDevice(BLOCKS, B)

    def launch(plan):
        result = device.run(plan)
        return SimpleNamespace(result=lambda: result)

    runner = SimpleNamespace(
        layout=node_pb2.KvLayout(block_size=B),
        cache_groups=kv_cache_of(1, B, groups=2).groups,
        num_blocks=BLOCKS,
        vocab_size=VOCAB,
        max_model_len=1000,
        max_num_seqs=4,
        max_num_batched_tokens=16,
        probe_token=0,
        pipeline_depth=2,
        launch=launch,
        memory_use=node_pb2.MemoryUse,
        device=device,
    )
    with ThreadPoolExecutor(1) as thread:
        engine = Engine(runner, thread, DecodePolicy(), EPOCH)
        yield engine
        assert not engine.steps.failure.done()
        engine.steps.close()


def ticket(number):
    return node_pb2.Ticket(owner=SESSION, node_epoch=EPOCH, request_id=number)


async def until(request, condition):
    while not condition():
        request.changed.clear()
        await asyncio.wait_for(request.changed.wait(), 30)


async def test_the_longest_request_fills_the_pool_with_both_groups(engine):
    engine.attach(SESSION, EPOCH, None)

    def choices(max_tokens):
        prompt, sampling = node_pb2.Prompt(token_ids=range(10)), node_pb2.SamplingSpec(max_tokens=max_tokens)
        return engine.validator.choices(Purpose.GENERATE, prompt, sampling, engine.validator.first_choices(1))

    with pytest.raises(RelayError, match="maximum context length is 80 tokens"):
        engine.open(ticket(1), choices(72))
    (sequence,) = choices(71)
    request = engine.open(ticket(2), [sequence])
    await until(request, lambda: request.ended)
    assert sequence.tokens[10:].tolist() == expected_answer(range(10), 0, 71)
    assert engine.pool.counts().in_use == 0


async def test_manual_steps_roll_back_and_never_cache_a_rejected_draft(engine):
    session, rng = engine.attach(SESSION, EPOCH, node_pb2.ManualClient(blocks=BLOCKS)), random.Random(0)
    text = list(range(6))
    staging = engine.validator.sequence(Purpose.STAGE, node_pb2.Prompt(token_ids=text))
    request = engine.open(ticket(1), [staging])
    await until(request, lambda: staging.kv.tables)
    for group, table in enumerate(staging.kv.tables):
        for at, entry in enumerate(kv_of(text, group)):
            engine.runner.device.pool[table[at // B]][at % B] = entry
    engine.scheduler.confirm(staging)
    engine.scheduler.merge(staging)
    token, rejected = 9, 0
    for _ in range(60):
        text.append(token)
        call = node_pb2.StepDecoderRequest(owner=SESSION, rows=[{"request_id": 1, "token_id": token}])
        reply = await asyncio.wait_for(manual_steps.step(engine, call), 30)
        assert list(reply.token_ids) == expected_answer(text, 0, 1)
        sequence, token = request.sequences[-1], reply.token_ids[0]
        if rng.random() < 0.3:
            token, rejected = (token + 1) % VOCAB, rejected + (sequence.scheduled > len(text))
    assert rejected >= 5
    await engine.wait_for_writes([sequence])
    hit = engine.kv_cache.find_hit(sequence, len(text))
    assert hit.tokens == 64
    for group, table in enumerate(hit.tables):
        assert engine.runner.device.read(table, 64) == kv_of(text[:64], group)
    engine.end(request)
    assert session.quota.free_blocks == BLOCKS and engine.pool.counts().in_use == 0
