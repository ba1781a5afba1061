"""Bursts, lost messages and a busy coordinator leave no leak, no retry storm and no false death."""

import asyncio
import gc
import time
import weakref

import pytest

from coordinator.cluster import admission, prefixes, reconciler
from coordinator.dispatch.attempt import Attempt
from coordinator.dispatch.request_state import RequestState
from kvrelay_common import rpc
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import admin_pb2, node_pb2
from node_runtime.server import app as node_app
from tests.support.clusters import greedy_request
from tests.support.in_process import collect, random_prompt, refused, until
from tests.support.simulated_device import VOCAB, SimulatedRunner, expected_answer


@pytest.fixture
def quick_inventories(monkeypatch):
    """Only for a test that loses something: on a busy machine, a call that is merely late counts as lost."""
    monkeypatch.setattr(reconciler, "INVENTORY_SECONDS", 0.05)


async def add(lab, role, blocks=64, **settings):
    return await lab.node(role, runner=SimulatedRunner(blocks), kv_transport="shm", **settings)


async def pair(lab):
    await lab.start_coordinator()
    return await add(lab, "prompt"), await add(lab, "decode")


def prompt_of(seed, length=40):
    return random_prompt(length, seed, VOCAB)


def assert_right(result, prompt, count):
    assert list(result.choices[0].token_ids) == expected_answer(prompt, 0, count)


def tamper_once(member, method, fate):
    """Returns the list to which the spoiled call is added."""
    real, spoiled = getattr(member.stub, method), []

    async def spoil(call):
        if fate == "answer lost":
            await real(call)
        if fate == "cancelled":
            raise RelayError(Reason.REQUEST_CANCELLED, "too many calls are pending")
        await asyncio.Future()

    def send(call, timeout=None):
        setattr(member.stub, method, real)
        spoiled.append(call)
        return asyncio.ensure_future(spoil(call))

    setattr(member.stub, method, send)
    return spoiled


@pytest.mark.parametrize("fate", ["call lost", "answer lost", "cancelled"])
@pytest.mark.parametrize("method", ["ReserveKv", "RunPrompt", "PullKv", "MergeKv", "RunDecoder"])
@pytest.mark.usefixtures("quick_inventories")
async def test_no_lost_call_strands_a_request_or_its_blocks(lab, method, fate):
    nodes = await pair(lab)
    member = lab.coordinator.registry.clients["prompt-0" if method == "RunPrompt" else "decode-0"]
    spoiled = tamper_once(member, method, fate)
    result = await lab.greedy(prompt_of(0), 5)
    assert_right(result, prompt_of(0), 5)
    # A decode node's tokens do not wait for its answer to RunDecoder.
    assert spoiled and (result.route.attempts == 2 or (method, fate) == ("RunDecoder", "answer lost"))
    await asyncio.gather(*(node.idle() for node in nodes))


@pytest.mark.usefixtures("quick_inventories")
async def test_a_node_ends_work_whose_completion_never_came(lab):
    _, decode = await pair(lab)
    stuck, member = lab.gate(decode.runner, "launch"), lab.coordinator.registry.clients["decode-0"]
    call = lab.greedy(prompt_of(0), 900)
    await stuck.reached()
    complete = member.reconciler.complete

    def drop(key):
        member.reconciler.complete = complete
        member.reconciler.forget(key)

    member.reconciler.complete = drop
    call.cancel()
    await until(lambda: not decode.requests, "the orphan is ended")
    assert member.reconciler.complete is complete
    stuck.open()
    await decode.idle()


@pytest.mark.usefixtures("quick_inventories")
async def test_a_request_that_the_node_has_dropped_unannounced_goes_on(lab):
    _, decode = await pair(lab)
    stuck = lab.gate(decode.runner, "launch", passes=3)
    call = lab.greedy(prompt_of(0), 20)
    await stuck.reached()
    decode.engine.end(*decode.requests)
    stuck.open()
    assert_right(result := await call, prompt_of(0), 20)
    assert result.route.attempts == 2


@pytest.mark.usefixtures("quick_inventories")
async def test_a_slow_hand_off_is_not_taken_for_a_lost_one(lab, monkeypatch):
    monkeypatch.setattr(node_app, "MIN_RESERVATION_SECONDS", 0.3)
    await lab.start_coordinator()
    prompt_node, decode = await add(lab, "prompt"), await add(lab, "decode", lease_seconds=0.1)
    decode.hosted.node.links.silence_seconds = 60
    slow, asked = lab.gate(prompt_node.runner, "launch"), []
    decode.engine.sessions[0].renew_reservations = lambda: asked.append(True)
    call = lab.greedy(prompt_of(0), 5)
    await until(lambda: len(asked) > 12, "many inventories have been taken")
    slow.open()
    assert (await call).route.attempts == 1


@pytest.mark.usefixtures("quick_inventories")
async def test_inventories_that_are_read_late_do_not_condemn_a_newer_ticket():
    calls, missing = [], []

    async def send(call):
        calls.append(call)

    book = reconciler.Reconciler(send)
    running = asyncio.create_task(book.run())
    book.take_load(node_pb2.NodeLoad(running=1))
    await until(lambda: len(calls) >= 3, "reservations are renewed meanwhile")
    asked = sum(call.inventory for call in calls)
    calls.clear()
    book.want((1, 1), lambda: missing.append(True))
    for _ in range(asked):
        book.take_inventory(node_pb2.Inventory())
    assert asked and not missing
    await until(lambda: any(call.inventory for call in calls), "a fresh inventory is asked for")
    book.take_inventory(node_pb2.Inventory())
    running.cancel()
    assert missing


async def test_a_reservation_that_nobody_uses_expires(lab, monkeypatch):
    monkeypatch.setattr(node_app, "MIN_RESERVATION_SECONDS", 0.3)
    node = await add(lab, "decode", lease_seconds=0.1)
    driver = await lab.driver(node)
    await driver.call("ReserveKv", ticket=driver.ticket(1), prompt={"token_ids": prompt_of(0)})
    assert node.load.blocks.in_use == 3
    await node.idle()


async def test_a_lost_release_of_a_prefix_is_repeated(lab):
    _, decode = await pair(lab)
    await lab.admin.PreloadPrefix(admin_pb2.PreloadPrefixRequest(prefix_id=1, token_ids=prompt_of(0)))
    assert decode.load.blocks.pinned == 2
    spoiled = tamper_once(lab.coordinator.registry.clients["decode-0"], "ReleasePrefix", "cancelled")
    await lab.admin.ReleasePrefix(node_pb2.ReleasePrefixRequest(prefix_id=1))
    assert spoiled and decode.load.blocks.pinned == 0


@pytest.mark.parametrize("fate", ["call lost", "answer lost"])
async def test_a_lost_preload_is_repeated(lab, monkeypatch, fate):
    monkeypatch.setattr(prefixes, "CALL_SECONDS", 0.05)
    _, decode = await pair(lab)
    spoiled = tamper_once(lab.coordinator.registry.clients["decode-0"], "PreloadPrefix", fate)
    request = admin_pb2.PreloadPrefixRequest(prefix_id=1, token_ids=prompt_of(0))
    assert (await lab.admin.PreloadPrefix(request, timeout=15)).nodes == ["decode-0", "prompt-0"]
    assert spoiled and decode.load.blocks.pinned == 2


async def test_a_repeated_preload_still_waits_for_the_kv(lab, monkeypatch):
    monkeypatch.setattr(prefixes, "CALL_SECONDS", 0.02)
    await lab.start_coordinator()
    decode, calls = await add(lab, "decode"), []
    stuck, stub = lab.gate(decode.runner, "launch"), lab.coordinator.registry.clients["decode-0"].stub
    real = stub.PreloadPrefix
    stub.PreloadPrefix = lambda call, timeout: calls.append(call) or real(call)
    preload = lab.admin.PreloadPrefix(admin_pb2.PreloadPrefixRequest(prefix_id=1, token_ids=prompt_of(0)))
    await until(lambda: len(calls) > 3, "the call has been repeated")
    assert not preload.done()
    stuck.open()
    assert (await preload).nodes == ["decode-0"] and decode.load.blocks.pinned == 2


async def test_a_lost_link_call_does_not_leave_a_new_node_unlinked(lab):
    await lab.start_coordinator()
    await add(lab, "decode")
    spoiled = tamper_once(lab.coordinator.registry.clients["decode-0"], "Link", "cancelled")
    await add(lab, "prompt")
    assert spoiled and (await lab.greedy(prompt_of(0), 3)).route.kv_bytes


async def burst(lab, decode, count):
    """Fills a stuck node's window of 12, and queues the rest in the coordinator."""
    stuck = lab.gate(decode.runner, "launch")
    calls = [lab.greedy(prompt_of(n), 3) for n in range(count)]
    await until(lambda: lab.coordinator.registry.live_requests == count, "all have been accepted")
    await until(lambda: len(decode.requests) == 12, "the window is full")
    return stuck, calls


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr(admission, "QUEUED_ON_NODE", 12 - SimulatedRunner.max_num_seqs)


async def test_a_burst_queues_in_the_coordinator_and_an_urgent_request_passes_it(lab, small_window):
    _, decode = await pair(lab)
    stuck, calls = await burst(lab, decode, 100)
    urgent = lab.greedy(prompt_of("urgent"), 3, priority=-1)
    await until(lambda: len(decode.requests) == 13, "the urgent request is on the node")
    statuses = lab.coordinator.registry.statuses
    await until(lambda: statuses()[1].waiting + statuses()[1].running == 101, "status counts them all")
    stuck.open()
    for n, result in enumerate(await asyncio.gather(*calls, urgent)):
        assert_right(result, prompt_of(n if n < 100 else "urgent"), 3)
        assert result.route.attempts == 1 and result.route.kv_bytes


async def test_a_mass_disconnect_takes_few_calls_and_frees_everything(lab, small_window):
    nodes = await pair(lab)
    stuck, calls = await burst(lab, nodes[1], 200)
    for call in reversed(calls):
        call.cancel()
    await until(lambda: not lab.coordinator.registry.live_requests, "all have ended")
    stuck.open()
    await asyncio.gather(*(node.idle() for node in nodes))
    window = lab.coordinator.registry.clients["decode-0"].window
    assert not (window.waiting or window._admitted or window._priorities)
    assert len(nodes[1].engine.sessions[0]._completed) < 100


async def test_an_abandoned_call_is_answered_by_its_node_because_cancelling_it_would_leak(lab):
    _, decode = await pair(lab)
    stub, sent = lab.coordinator.registry.clients["decode-0"].stub, []
    real = stub.ReserveKv
    stub.ReserveKv = lambda call: sent.append(real(call)) or sent[-1]
    stuck = lab.gate(decode.runner, "launch")
    calls = [lab.greedy(prompt_of(n), 3) for n in range(60)]
    await until(lambda: len(decode.requests) == 60, "all are on the node")
    assert not all(each.done() for each in sent)
    for call in calls:
        call.cancel()
    await until(lambda: not lab.coordinator.registry.live_requests, "all have ended")
    stuck.open()
    await until(lambda: all(each.done() for each in sent), "the node has answered")
    causes = [await each.details() for each in sent]
    assert len(causes) == 60 and any(causes) and not any("Locally cancelled" in each for each in causes)


async def test_a_question_with_a_timeout_outlasts_its_caller_too(lab):
    await pair(lab)
    client, sent = lab.coordinator.registry.clients["decode-0"], []
    real = client.stub.Describe

    def send_and_lose_the_caller(request, timeout):
        sent.append(real(request, timeout=timeout))
        asking.cancel()
        return sent[0]

    client.stub.Describe = send_and_lose_the_caller
    asking = asyncio.create_task(client.ask("Describe", node_pb2.DescribeRequest(), 60))
    await until(lambda: sent and sent[0].done(), "the node has answered")
    assert asking.cancelled() and (await sent[0]).id == "decode-0"


async def test_a_lost_call_that_was_abandoned_is_cancelled_in_the_end(monkeypatch):
    monkeypatch.setattr(rpc, "_ABANDONED_CALL_SECONDS", 0.01)
    lost = asyncio.Future()
    rpc.outlasting_cancellation(lost).cancel()
    await until(lost.cancelled, "it is cancelled")


async def test_an_ended_request_is_freed_without_the_cycle_collector(lab):
    """A dispatcher's process seldom runs it."""
    _, decode = await pair(lab)
    stuck = lab.gate(decode.runner, "launch")
    gc.disable()
    try:
        call = lab.greedy(prompt_of(0), 5)
        handlers = lab.coordinator.registry.clients["decode-0"].handlers
        await until(lambda: handlers, "it has been placed")
        (request,) = (weakref.ref(attempt._request) for attempt in handlers.values())
        stuck.open()
        assert (await call).route.kv_bytes
        await until(lambda: request() is None, "it is freed")
    finally:
        gc.enable()


async def test_queued_requests_go_to_a_new_node_and_lose_no_try_to_a_death(lab, small_window):
    _, dying = await pair(lab)
    _, calls = await burst(lab, dying, 60)
    spare = await add(lab, "decode")
    await until(lambda: spare.load.generated_tokens, "the new node takes from the queue")
    await dying.stop()
    attempts = [result.route.attempts for result in await asyncio.gather(*calls)]
    assert attempts.count(1) == 48


async def test_queued_requests_lose_no_try_to_a_prompt_nodes_death(lab, small_window):
    dying, decode = await pair(lab)
    lab.gate(dying.runner, "launch")
    stuck, calls = await burst(lab, decode, 60)
    await dying.stop()
    stuck.open()
    attempts = [result.route.attempts for result in await asyncio.gather(*calls)]
    assert attempts.count(1) == 48


async def test_a_draining_prompt_node_does_not_wait_for_the_coordinators_queue(lab, small_window):
    leaving, decode = await pair(lab)
    stuck, calls = await burst(lab, decode, 60)
    member = lab.coordinator.registry.clients["prompt-0"]
    leaving.hosted.node.drain()
    await until(lambda: len(member.handlers) <= 12, "only admitted requests need the node")
    stuck.open()
    assert [result.route.attempts for result in await asyncio.gather(*calls)] == [1] * 60


async def test_queued_requests_use_a_new_prompt_node(lab, small_window):
    await lab.start_coordinator()
    stuck, calls = await burst(lab, await add(lab, "decode"), 60)
    await add(lab, "prompt")
    await until(lambda: len(lab.coordinator.registry.clients["prompt-0"].handlers) == 48, "they are split")
    stuck.open()
    assert sum(bool(result.route.kv_bytes) for result in await asyncio.gather(*calls)) == 48


async def test_the_coordinators_own_backlog_condemns_no_node(lab):
    """Each turn of its loop is slow, and for 3 s it gets round to none of the node's heartbeats."""
    await lab.start_coordinator()
    await add(lab, "decode")
    member = lab.coordinator.registry.clients["decode-0"]
    take, member._take = member._take, lambda event: None
    for _ in range(10):
        time.sleep(0.3)
        await asyncio.sleep(0)
    member._take = take
    assert not member.lost.is_set()
    assert (await lab.greedy(prompt_of(0), 3)).route.attempts == 1


async def test_nodes_that_fall_silent_together_are_given_longer(lab):
    await pair(lab)
    clients = list(lab.coordinator.registry.clients.values())
    for client in clients:
        client._take, client.silent_seconds = lambda event: None, 2.2
    await asyncio.sleep(0.7)
    assert not any(client.lost.is_set() for client in clients)
    del clients[0]._take  # this one is heard again, so the other's silence is its own
    await clients[1].lost.wait()
    assert not clients[0].lost.is_set()


@pytest.mark.parametrize(("kind", "method"), [(Attempt, "_note_pull"), (RequestState, "commit")])
async def test_an_unexpected_exception_fails_only_its_request(lab, monkeypatch, kind, method):
    nodes = await pair(lab)
    real = getattr(kind, method)

    def fail_once(*arguments):
        monkeypatch.setattr(kind, method, real)
        raise ZeroDivisionError

    monkeypatch.setattr(kind, method, fail_once)
    with refused(Reason.INTERNAL_ERROR, "ZeroDivisionError"):
        await lab.greedy(prompt_of(0), 5)
    await asyncio.gather(*(node.idle() for node in nodes))
    assert (await lab.greedy(prompt_of(1), 5)).route.attempts == 1


def unlimited(prompt, **fields):
    request = greedy_request(prompt, 1, **fields)
    request.sampling.ClearField("max_tokens")
    return request


async def test_the_default_limit_spreads_requests_and_each_runs_to_the_largest_nodes_limit(lab):
    await lab.start_coordinator()
    nodes = [await add(lab, "decode", blocks) for blocks in (5, 5, 6)]
    results = await asyncio.gather(*(lab.inference.GenerateUnary(unlimited(prompt_of(n))) for n in range(6)))
    for n, result in enumerate(results):
        assert_right(result, prompt_of(n), 6 * 16 - 40)
        assert result.choices[0].finish_reason == "length"
    assert all(node.load.generated_tokens >= 40 for node in nodes)


async def test_the_default_limit_lets_a_stream_recover_on_a_smaller_node(lab):
    await lab.start_coordinator()
    large = await add(lab, "decode", 6)
    stuck = lab.gate(large.runner, "launch", passes=5)
    stream = asyncio.create_task(collect(lab.inference.Generate(unlimited(prompt_of(0)))))
    await stuck.reached()
    await add(lab, "decode", 5)
    await large.stop()
    assert_right(await stream, prompt_of(0), 5 * 16 - 40)


async def test_a_stream_too_long_for_the_remaining_node_waits_for_its_own_to_return(lab):
    await lab.start_coordinator()
    _, large = await add(lab, "decode", 4), await add(lab, "decode", 8)
    stuck = lab.gate(large.runner, "launch", passes=5)
    call = lab.greedy(prompt_of(0), 60)
    await stuck.reached()
    await large.stop()
    await add(lab, "decode", 8)
    assert_right(await call, prompt_of(0), 60)


async def test_a_prompt_node_takes_over_while_no_decode_node_is_ready(lab):
    prompt_node, dying = await pair(lab)
    stuck = lab.gate(dying.runner, "launch", passes=3)
    call = lab.greedy(prompt_of(0), 20)
    await stuck.reached()
    await dying.stop()
    assert_right(result := await call, prompt_of(0), 20)
    assert result.route.decode_node == "prompt-0" and lab.coordinator.registry.serving
    await add(lab, "decode")
    route = (await lab.greedy(prompt_of(1), 3)).route
    assert (route.prompt_node, route.decode_node) == ("prompt-0", "decode-0") and route.kv_bytes
    await prompt_node.idle()


async def test_the_weights_outlive_the_last_node(lab):
    await lab.start_coordinator()

    async def start(weights):
        runner = SimulatedRunner(8)
        runner.layout.model_fingerprint = weights
        return await lab.node("decode", runner=runner, ready=False)

    await lab.joined(first := await start("first"))
    await first.stop()
    await until(lambda: not lab.coordinator.registry.clients, "the cluster is empty")
    with pytest.raises(Exception, match=r"other weights .*kvrelay apply"):
        await (await start("second")).hosted.run()
    await lab.joined(veteran := await start("first"))

    # A node that has served goes first at a restarted coordinator, even if another calls before it.
    port = int(lab.coordinator.grpc_address.rpartition(":")[2])
    await lab.stop_coordinator()
    await lab.start_coordinator(grpc_port=port)
    registry, newcomer = lab.coordinator.registry, node_pb2.NodeInfo()
    registry.expect_rejoins()
    newcomer.CopyFrom(veteran.info)
    newcomer.has_served, newcomer.layout.model_fingerprint = False, "second"
    with pytest.raises(RelayError, match=r"rejoin first|other weights"):
        registry.add(newcomer, owner=1)
    await lab.joined(veteran)
    assert registry.weights_digest == "first"


async def test_a_move_over_a_broken_link_relinks_the_pair_that_moved(lab):
    _, leaving = await pair(lab)
    stuck = lab.gate(leaving.runner, "launch", passes=3)
    call = lab.greedy(prompt_of(0), 20)
    await stuck.reached()
    await add(lab, "decode")
    members, linked = dict(lab.coordinator.registry.clients), []
    for member in members.values():

        def link(call, timeout, member=member, real=member.stub.Link):
            linked.append((member.id, call.peer_epoch))
            return real(call, timeout=timeout)

        member.stub.Link = link

    async def not_linked(call):
        raise RelayError(Reason.NOT_LINKED, "there is no link")

    members["decode-1"].stub.PullKv = not_linked
    leaving.hosted.node.drain()
    await until(lambda: all(request.lease for request in leaving.requests), "the KV is lent")
    stuck.open()
    assert_right(await call, prompt_of(0), 20)
    assert linked == [("decode-1", leaving.info.epoch)] * 2
