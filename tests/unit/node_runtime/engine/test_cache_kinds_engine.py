"""Pins, manual steps and loans for every kind of cache, with two steps in flight on a symbolic device."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from decode_node import manual_steps
from decode_node.policy import DecodePolicy
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.backends.native import NativeBackend
from node_runtime.engine.core import Engine
from node_runtime.kv_transfer.connector import HandOffConnector
from node_runtime.scheduler.sequence import Purpose
from tests.support.symbolic_cache import KINDS, VOCAB, B, SymbolicDevice, SymbolicNode, answer, request, words

BLOCKS, EPOCH, SESSION = 200, 7, 1


@pytest.fixture(params=[kind for kind in KINDS if kind != "full"])
async def backend(request):
    device = SymbolicDevice(KINDS[request.param], BLOCKS)

    def launch(plan):
        result = device.run(plan)
        return SimpleNamespace(result=lambda: result)

    limits = {"max_model_len": 1 << 40, "max_num_seqs": 4, "max_num_batched_tokens": 128, "pipeline_depth": 2}
    runner = SimpleNamespace(
        layout=node_pb2.KvLayout(block_size=B),
        cache_groups=device.groups,
        num_blocks=BLOCKS,
        vocab_size=VOCAB,
        probe_token=0,
        launch=launch,
        memory_use=node_pb2.MemoryUse,
        device=device,
        **limits,
    )
    with ThreadPoolExecutor(1) as thread:
        engine = Engine(runner, thread, DecodePolicy(), EPOCH)
        yield NativeBackend(node_pb2.NodeInfo(), engine, None, HandOffConnector(engine, None, 60), {})
        assert not engine.steps.failure.done(), engine.steps.failure.result()
        engine.steps.close()


def ticket(number):
    return node_pb2.Ticket(owner=SESSION, node_epoch=EPOCH, request_id=number)


def decode(backend, number, prompt, max_tokens):
    call = node_pb2.RunDecoderRequest(
        ticket=ticket(number), prompt={"token_ids": prompt}, sampling={"max_tokens": max_tokens}
    )
    backend.decode(call, {})
    return backend.engine.find(call.ticket).sequences[0]


async def until(backend, condition):
    while not (condition() or backend.failure.done()):
        await asyncio.sleep(0)


def as_node(engine):
    return SimpleNamespace(kv_cache=engine.kv_cache, device=engine.runner.device)


async def test_a_pinned_prefix_outlasts_eviction_and_is_given_back(backend):
    engine, prefix = backend.engine, words(10 * B + 5)
    engine.attach(SESSION, EPOCH, None)
    pinned = await backend.preload_prefix(node_pb2.Prefix(prefix_id=1, token_ids=prefix))
    assert pinned == engine.pool.pinned == engine.kv_cache.sizes.blocks_held(10 * B)
    assert await backend.preload_prefix(node_pb2.Prefix(prefix_id=2, token_ids=[1, 2, 3])) == 0
    engine.pool.release(engine.pool.allocate(engine.pool.available))
    before, stream = engine.scheduler.counters.prefill_tokens, decode(backend, 1, [*prefix, 7], 3)
    await until(backend, lambda: stream.ended and not stream.writers)
    assert engine.scheduler.counters.prefill_tokens - before == 6
    assert stream.tokens[-3:].tolist() == answer([*prefix, 7], 0, 3)
    backend.release_prefix(0, 1)
    assert engine.kv_cache.available == BLOCKS


async def test_a_request_that_could_never_fit_is_refused_with_the_longest_that_does(backend):
    backend.engine.attach(SESSION, EPOCH, None)
    sizes = backend.engine.kv_cache.sizes
    with pytest.raises(RelayError, match=f"context length is {sizes.tokens_in(BLOCKS)} tokens"):
        decode(backend, 1, [1, 2], sizes.tokens_in(BLOCKS))


async def test_a_stream_that_is_lent_in_mid_step_goes_on_elsewhere(backend):
    engine, prompt = backend.engine, words(100)
    engine.attach(SESSION, EPOCH, None)
    stream = decode(backend, 1, prompt, 500)
    await until(backend, lambda: stream.generated > 20 and stream.writers == 2)
    (loan,) = (await backend.lend(node_pb2.LendKvRequest(ticket=ticket(1), loan_ids={0: 2}))).loans
    assert (loan.generated_tokens, loan.kv_tokens) == (stream.generated, len(stream.tokens) - 1)
    target = SymbolicNode(engine.kv_cache.groups, BLOCKS)
    rest = request(prompt, loan.generated_tokens + 9, begun=stream.tokens[100:])
    staging = target.add(
        engine.validator.sequence(Purpose.STAGE, node_pb2.Prompt(token_ids=stream.tokens[:-1]))
    )
    target.launch()
    target.pull(staging, as_node(engine), engine.find(ticket(2)).lease)
    target.scheduler.confirm(staging)
    target.scheduler.start(staging, [rest])
    target.run()
    assert rest.tokens[100:].tolist() == answer(prompt, 0, rest.max_tokens)
    assert not target.scheduler.counters.prefill_tokens


async def test_manual_steps_may_feed_any_token(backend):
    engine, text, rng = backend.engine, words(150), random.Random(0)
    session = engine.attach(SESSION, EPOCH, node_pb2.ManualClient(blocks=BLOCKS // 2, slots=2))
    prompt = {"token_ids": text}
    backend.prefill(node_pb2.RunPromptRequest(ticket=ticket(1), prompt=prompt, lend=True))
    lent = engine.find(ticket(1))
    await until(backend, lambda: lent.lease.complete)
    await backend.reserve(node_pb2.ReserveKvRequest(ticket=ticket(2), prompt=prompt))
    stepped = engine.find(ticket(2))
    SymbolicNode.pull(as_node(engine), stepped.sequences[0], as_node(engine), lent.lease)
    engine.end(lent)
    engine.scheduler.confirm(stepped.sequences[0])
    backend.merge(stepped)
    token = 9
    for _ in range(130):
        text.append(token)
        call = node_pb2.StepDecoderRequest(owner=SESSION, rows=[{"request_id": 2, "token_id": token}])
        (token,) = (await asyncio.wait_for(manual_steps.step(engine, call), 30)).token_ids
        assert [token] == answer(text, 0, 1)
        token = (token + (rng.random() < 0.3)) % VOCAB
    await engine.wait_for_writes(stepped.sequences)
    engine.end(stepped)
    assert session.quota.free_blocks == BLOCKS // 2 and engine.kv_cache.available == BLOCKS
