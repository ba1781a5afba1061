"""A lease that is followed over a Unix socket is held to the same rules as one over gRPC."""

import asyncio
import sys

import pytest

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.kv_transfer import lease_socket, link, sender
from node_runtime.kv_transfer.receiver import KVReceiver
from tests.integration.node.test_node_service import Pair
from tests.support.in_process import random_prompt, refused, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the socket")


def link_of(pair):
    return pair.d.hosted.node.links.get(pair.d.engine.session(pair.reader.owner), pair.p.info.epoch)


@pytest.mark.parametrize("peer", ["near", "asked for tcp", "in another container", "another user's"])
async def test_the_socket_is_used_again_and_again_where_it_can_be_and_grpc_elsewhere(lab, monkeypatch, peer):
    if peer == "in another container":
        nowhere = node_pb2.LeaseSocket(path=b"\0kvrelay-test-unbound")
        monkeypatch.setattr(link, "open_call", lambda place: lease_socket.open_call(nowhere))
    monkeypatch.setattr(lease_socket, "is_with_another_user", lambda stream: peer == "another user's")
    pair, received = await Pair.start(lab, kv_transport="tcp" if peer == "asked for tcp" else "auto"), 0
    for number in range(2):
        await pair.offer(number, random_prompt(40, number))
        received += (await pair.pull(number)).kv_bytes
    (call,) = link_of(pair)._idle_calls
    assert isinstance(call, lease_socket.SocketCall) == (peer == "near")
    assert pair.p.load.kv_bytes_sent == pair.d.load.kv_bytes_received == received > 0
    await pair.p.idle()


@pytest.mark.parametrize("fate", ["cancelled", "lent anew", "new epoch", "gone", "frozen"])
async def test_a_read_is_discarded_if_the_sender_fails_after_the_last_offer(lab, monkeypatch, fate):
    pair, tokens = await Pair.start(lab), random_prompt(30, 0)
    await pair.offer(0, random_prompt(20, 0))
    counted = (await pair.pull(0)).kv_bytes  # its "confirmed" must not vouch for the next on that call
    cached = set(pair.d.engine.pool.cached_keys)
    assert isinstance(link_of(pair)._idle_calls[0], lease_socket.SocketCall)
    if fate == "frozen":

        async def deaf(*_):
            await asyncio.Event().wait()

        monkeypatch.setattr(sender._Read, "listen", deaf)
    pulls, run = [], KVReceiver.run
    monkeypatch.setattr(KVReceiver, "run", lambda pull: pulls.append(pull) or run(pull))
    copy = lab.gate(pair.d.reader_of(pair.p), "read_spans")
    await pair.offer(1, tokens)
    pull = pair.pull(1)
    await copy.reached()
    if fate == "cancelled":
        await pair.source.call("CompleteRequest", ticket=pair.source.ticket(1))
    elif fate == "lent anew":
        again = pair.source.ticket(1, attempt=1)
        await pair.source.call("RunPrompt", ticket=again, prompt={"token_ids": tokens}, lend=True)
    elif fate == "new epoch":
        pair.p.hosted.node.take_new_epoch()
    elif fate == "gone":
        await pair.p.stop()
    else:
        pulls[0]._silence_seconds = 0.05
    copy.open()
    with pytest.raises(RelayError) as caught:
        await pull
    assert caught.value.reason in (Reason.LEASE_ENDED, Reason.LINK_FAILED)
    assert set(pair.d.engine.pool.cached_keys) == cached
    assert pair.p.load.kv_bytes_sent == pair.d.load.kv_bytes_received == counted


async def test_each_chunk_is_offered_once_and_as_its_step_finishes(lab, monkeypatch):
    pair, events, send = await Pair.start(lab), [], sender._Read.offer_now
    steps, update_from_output = lab.gate(pair.p.runner, "launch"), pair.p.engine.scheduler.update_from_output

    def watched(reading, send_now):
        send(reading, lambda offer: (events.append((len(offer.blocks), offer.complete)), send_now(offer)))

    monkeypatch.setattr(sender._Read, "offer_now", watched)
    pair.p.engine.scheduler.update_from_output = lambda *step: (
        update_from_output(*step),
        events.append("updated"),
    )[0]
    await pair.offer(1, random_prompt(40, 0))
    pull = pair.pull(1)
    await until(lambda: pair.p.requests[0].lease.claimed, "it is claimed")
    assert not events
    steps.open()
    await pull
    assert events == [(2, False), "updated", (1, True), "updated"]


async def test_only_a_reader_with_the_secret_is_served_and_it_learns_of_the_senders_end():
    heard = []

    async def serve(messages, send, send_now):
        async for message in messages:
            heard.append(message.renew)
            await send(node_pb2.LenderMessage(blocks=range(200_000)))

    async with lease_socket.serve_lease_socket(serve) as place:
        stranger = lease_socket.open_call(node_pb2.LeaseSocket(path=place.path, secret=bytes(32)))
        await stranger.write(node_pb2.ReaderMessage(renew=1))
        with refused(Reason.UNAUTHENTICATED):
            await stranger.read()
        stranger.cancel()
        call = lease_socket.open_call(place)
        await call.write(node_pb2.ReaderMessage(renew=2))
        assert list((await call.read()).blocks) == list(range(200_000)) and heard == [2]
    with refused(Reason.NOT_SERVING):
        await call.read()
    await until(call.done, "the call is over")
    call.cancel()
    assert lease_socket.open_call(place) is None
