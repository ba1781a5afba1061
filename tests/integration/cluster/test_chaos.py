"""The real coordinator and nodes under seeded delay, loss, cancellation, drains and deaths.

The model is simulated, so that any wrong block changes the text.
"""

import asyncio
import contextlib
import random
from collections import Counter

import grpc
import pytest

from coordinator.cluster import node_client, reconciler
from coordinator.routing.router import Router
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2_grpc
from node_runtime.scheduler.scheduler import Scheduler
from tests.support.clusters import greedy_request
from tests.support.in_process import until
from tests.support.simulated_device import VOCAB, SimulatedRunner, expected_answer

UNRELIABLE = ("ReserveKv", "RunPrompt", "PullKv", "MergeKv", "RunDecoder", "Reconcile", "LendKv")


def unreliable_stub(rng):
    """Calls arrive late and out of order, and now and then a call or its answer is lost."""

    class Stub(node_pb2_grpc.NodeStub):
        def __init__(self, channel):
            super().__init__(channel)
            for name in UNRELIABLE:
                setattr(self, name, unreliable(getattr(self, name)))

    def unreliable(method):
        async def deliver(request, fate):
            await asyncio.sleep(rng.choice((0, 0, 0.002, 0.02)))
            with contextlib.suppress(grpc.aio.UsageError):
                if fate >= 0.01 and (reply := await method(request)) is not None and fate >= 0.02:
                    return reply
            raise RelayError(Reason.NOT_SERVING, "lost on the way")

        def call(request, timeout=None):
            # A call that is on its way arrives even if its caller has given up.
            sent = asyncio.ensure_future(deliver(request, rng.random()))
            sent.add_done_callback(lambda done: done.cancelled() or done.exception())
            return asyncio.shield(sent)

        return call

    return Stub


class SplitAnywhere(Router):
    """Ends the prompt node's part at any block, whether or not the decode node has room for the rest."""

    def __init__(self, rng):
        super().__init__("always")
        self._draw = rng

    def _settle(self, demand, way, reason):
        size = way.decode.node.block_size
        if way.prompt and (heads := range(size, demand.prompt_tokens, size)):
            way, reason = way._replace(head=self._draw.choice(heads)), "partial"
        return super()._settle(demand, way, reason)


def audit(node):
    """Each block is held exactly as often as sequences, leases and copies in flight account for."""
    engine, counts = node.engine, node.engine.pool.counts()
    assert counts.free + counts.cached + counts.pinned + counts.in_use == counts.total
    scheduler = engine.scheduler
    live = [each.kv for each in (*scheduler.running, *scheduler.staging)]
    live += [each.lease for each in node.requests if each.lease]
    held = Counter(block for holder in live for block in holder.blocks)
    assert all(engine.pool._ref_counts[block] >= times for block, times in held.items())
    assert sum(holders > 0 for holders in engine.pool._ref_counts) == counts.in_use + counts.pinned


@pytest.mark.parametrize("seed", range(4))
async def test_every_token_arrives_once_and_every_block_comes_back(lab, monkeypatch, seed):
    rng, nodes, faults, audits = random.Random(seed), [], [], Counter()
    monkeypatch.setattr(node_client.node_pb2_grpc, "NodeStub", unreliable_stub(rng))
    monkeypatch.setattr(reconciler, "INVENTORY_SECONDS", 0.05)
    for event in ("schedule", "update_from_output", "end", "confirm", "start"):
        act = getattr(Scheduler, event)

        def audited(scheduler, *arguments, act=act, event=event):
            outcome = act(scheduler, *arguments)
            for node in nodes:
                if node.engine.scheduler is scheduler:
                    try:
                        audit(node)
                    except AssertionError as fault:
                        faults.append(fault)
                    audits[event] += 1
            return outcome

        monkeypatch.setattr(Scheduler, event, audited)

    async def add(role):
        nodes.append(await lab.node(role, runner=SimulatedRunner(blocks=20), kv_transport="shm"))

    await lab.start_coordinator()
    if seed % 2:
        lab.coordinator.dispatcher.router = SplitAnywhere(rng)
    for role in ("prompt", "prompt", "decode", "decode"):
        await add(role)
    stem, routes = [rng.randrange(VOCAB) for _ in range(90)], []

    async def client():
        for _ in range(8):
            prompt, n, count = (
                [*stem[: rng.randrange(90)], rng.randrange(VOCAB)],
                rng.choice((1, 1, 3)),
                rng.randrange(1, 90),
            )
            call = lab.inference.Generate(greedy_request(prompt, count, n=n, temperature=1))
            expected, got = (
                [expected_answer(prompt, choice, count) for choice in range(n)],
                [[] for _ in range(n)],
            )
            hang_up_at = rng.randrange(count) if rng.random() < 0.2 else None
            async for reply in call:
                got[reply.index] += reply.token_ids
                assert got[reply.index] == expected[reply.index][: len(got[reply.index])]
                if hang_up_at is not None and len(got[reply.index]) > hang_up_at:
                    call.cancel()
                    break
            else:
                assert got == expected and reply.usage.completion_tokens == n * count
                routes.append(reply.route)

    clients = asyncio.gather(*(client() for _ in range(8)))
    while not (await asyncio.wait([clients], timeout=rng.uniform(0.1, 0.4)))[0]:
        victim = nodes.pop(rng.randrange(len(nodes)))
        if rng.random() < 0.5:
            victim.hosted.node.drain()
            await victim.hosted.run()
        await victim.stop()
        await add(victim.role)
    await clients
    await until(lambda: not lab.coordinator.registry.live_requests, "every request has ended")
    await asyncio.gather(*(node.idle() for node in nodes))
    assert not faults and len(audits) == 5
    assert any(route.attempts > 1 for route in routes) and any(route.kv_bytes for route in routes)
    for each in lab.coordinator.registry.clients.values():
        view = each.view
        assert not (each.handlers or view.prefills or view.prefill_tokens or view.prefill_pairs)
        assert not (view.streams or view.context_tokens or view.claimed_blocks)
    assert not seed % 2 or any(route.reason == "partial" and route.kv_bytes for route in routes)
