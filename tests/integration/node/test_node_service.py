"""The Node service, driven by hand."""

import asyncio
import threading

import pytest

from kvrelay.tools.node_driver import attach_to
from kvrelay_proto.errors import Reason
from kvrelay_proto.layout import block_bytes
from kvrelay_proto.v1.node_pb2 import ManualClient
from node_runtime.kv_transfer import block_reader
from node_runtime.kv_transfer.transports import TransportError
from tests.support.in_process import random_prompt, refused, until
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model

SAMPLING = {"max_tokens": 6}


class Pair:
    @classmethod
    async def start(cls, lab, manual=None, **settings):
        self = cls()
        self.p, self.d = await lab.node("prompt", **settings), await lab.node("decode", **settings)
        self.source, self.reader = await lab.driver(self.p, manual), await lab.driver(self.d, manual)
        await self.reader.link(self.source)
        return self

    async def offer(self, number, tokens, sampling=SAMPLING):
        prompt = {"token_ids": tokens}
        await self.reader.call("ReserveKv", ticket=self.reader.ticket(number), prompt=prompt)
        await self.source.call(
            "RunPrompt", ticket=self.source.ticket(number), prompt=prompt, sampling=sampling, lend=True
        )

    def pull(self, number):
        tickets = {"ticket": self.reader.ticket(number), "source": self.source.ticket(number)}
        return asyncio.ensure_future(self.reader.call("PullKv", **tickets))

    async def decode(self, number, tokens, first=()):
        ticket = self.reader.ticket(number)
        await self.reader.call("MergeKv", ticket=ticket)
        await self.reader.call(
            "RunDecoder",
            ticket=ticket,
            prompt={"token_ids": tokens},
            sampling=SAMPLING,
            continuations=[{"token_ids": first}],
        )
        rest = [await self.reader.next_token(number) for _ in range(6 - len(first))]
        return [*first, *(token.token_id for token in rest)]


async def test_the_explicit_operations_give_the_reference(lab):
    pair, tokens = await Pair.start(lab), random_prompt(70, 0)
    await pair.offer(1, tokens)
    pulled = await pair.pull(1)
    first = await pair.source.next_token(1)
    assert await pair.decode(1, tokens, [first.token_id]) == greedy_tokens(lab.folder, tokens, 6)
    assert pulled.kv_bytes == 5 * block_bytes(pair.d.info.layout)
    assert pair.p.load.kv_bytes_sent == pair.d.load.kv_bytes_received == pulled.kv_bytes
    assert pair.d.load.prefill_tokens == 0
    await asyncio.gather(pair.p.idle(), pair.d.idle())


@pytest.mark.parametrize(("lent", "computed_here"), [(40, 30), (48, 22), (70, 1)])
async def test_the_decode_node_computes_the_part_that_was_not_lent(lab, lent, computed_here):
    pair, tokens = await Pair.start(lab), random_prompt(70, 1)
    for number in (1, 2):  # cold, then warm
        before = pair.d.load.prefill_tokens
        await pair.offer(number, tokens[:lent], sampling=None)
        await pair.pull(number)
        assert await pair.decode(number, tokens) == greedy_tokens(lab.folder, tokens, 6)
        assert pair.d.load.prefill_tokens - before == computed_here
    await asyncio.gather(pair.p.idle(), pair.d.idle())


async def test_finished_chunks_are_pulled_while_later_ones_compute(lab):
    pair, tokens = await Pair.start(lab), random_prompt(100, 2)
    third_chunk = lab.gate(pair.p.runner, "launch", passes=2)
    reader, pages = pair.d.reader_of(pair.p), []
    read = reader.read_spans
    reader.read_spans = lambda spans, target: (read(spans, target), pages.append(len(spans)))
    await pair.offer(1, tokens)
    pull = pair.pull(1)
    await until(lambda: sum(pages) == 4 * pair.d.info.layout.layers, "two chunks are copied")
    assert not pull.done() and not pair.d.engine.pool.cached_keys
    third_chunk.open()
    await pull
    assert sum(pages) == 7 * pair.d.info.layout.layers


async def test_an_idle_node_copies_at_once_when_it_knows_that_to_be_brief(lab, monkeypatch):
    monkeypatch.setattr(block_reader, "_INLINE_TRANSPORT", "shm")
    pair, threads = await Pair.start(lab), []
    reader = pair.d.reader_of(pair.p)
    read = reader.read_spans
    reader.read_spans = lambda *pages: (read(*pages), threads.append(threading.current_thread()))
    for number, brief in enumerate((1e9, 1e9, 0), start=1):  # the first copy shows the link's rate
        monkeypatch.setattr(block_reader, "_INLINE_SECONDS", brief)
        await pair.offer(number, random_prompt(16, number))
        assert (await pair.pull(number)).kv_bytes == block_bytes(pair.d.info.layout)
        await pair.reader.call("CompleteRequest", ticket=pair.reader.ticket(number))
    assert [thread is threading.current_thread() for thread in threads] == [False, True, False]
    await pair.d.idle()


async def test_a_stalled_transfer_does_not_stall_the_batch(lab):
    pair, tokens = await Pair.start(lab), random_prompt(20, 3)
    copy = lab.gate(pair.d.reader_of(pair.p), "read_spans")
    await pair.offer(1, random_prompt(50, 3))
    pull = pair.pull(1)
    await copy.reached()
    await pair.reader.call(
        "RunDecoder", ticket=pair.reader.ticket(2), prompt={"token_ids": tokens}, sampling=SAMPLING
    )
    assert [(await pair.reader.next_token(2)).token_id for _ in range(6)] == greedy_tokens(
        lab.folder, tokens, 6
    )
    copy.open()
    await pull


async def test_a_cancelled_transfer_keeps_its_blocks_until_it_stops_writing(lab):
    pair = await Pair.start(lab)
    copy = lab.gate(pair.d.reader_of(pair.p), "read_spans")
    await pair.offer(1, random_prompt(30, 4))
    pull = pair.pull(1)
    await copy.reached()
    await pair.reader.call("CompleteRequest", ticket=pair.reader.ticket(1))
    with refused(Reason.REQUEST_CANCELLED):
        await pull
    await pair.p.idle()
    assert pair.d.load.blocks.in_use == 2
    copy.open()
    await pair.d.idle()
    assert not pair.d.engine.pool.cached_keys


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_a_read_that_outlives_its_lease_is_discarded(lab, transport):
    pair = await Pair.start(lab, lease_seconds=0.2, kv_transport=transport)
    copy = lab.gate(pair.d.reader_of(pair.p), "read_spans")
    prefill = lab.gate(pair.p.runner, "launch")
    await pair.offer(1, random_prompt(30, 5))
    pull = pair.pull(1)
    await until(lambda: any(request.lease.claimed for request in pair.p.engine._lending), "it is claimed")
    prefill.open()
    await pair.p.idle()  # renewals go on, but nothing is copied
    copy.open()
    with refused(Reason.LEASE_ENDED):
        await pull
    with refused(Reason.KV_NOT_FOUND):
        await pair.reader.call("MergeKv", ticket=pair.reader.ticket(1))
    assert not pair.d.engine.pool.cached_keys
    assert pair.d.load.kv_bytes_received == pair.p.load.kv_bytes_sent == 0


@pytest.mark.parametrize("transport", ["shm", "tcp"])  # the lease goes by its socket, or by gRPC
@pytest.mark.parametrize("fault", ["the link breaks", "the caller hangs up"])
async def test_a_manual_pull_that_fails_in_mid_copy_can_be_tried_again(lab, transport, fault):
    pair = await Pair.start(lab, ManualClient(cluster_id=5), kv_transport=transport)
    tokens, reader = random_prompt(40, 9), pair.d.reader_of(pair.p)
    read = reader.read_spans

    def fail(*pages):
        raise TransportError("connection reset")

    reader.read_spans = fail
    copy = lab.gate(reader, "read_spans")
    await pair.offer(1, tokens)
    first = await pair.source.next_token(1)
    pull = pair.pull(1)
    await copy.reached()
    (staging,) = pair.d.requests
    if fault == "the caller hangs up":
        pull.cancel()
        await until(lambda: not staging.tasks, "the node has stopped the pull")
        with refused(Reason.DUPLICATE_REQUEST, "being pulled"):  # the copy still writes its blocks
            await pair.pull(1)
        copy.open()
        await until(lambda: not staging.sequences[0].writers, "the copy has stopped")
    else:
        copy.open()
        with refused(Reason.LINK_FAILED, "connection reset"):
            await pull
    reader.read_spans = read

    await pair.source.call("FindPrompt", cluster_id=5, request_id=1)
    assert (await pair.pull(1)).kv_bytes == 3 * block_bytes(pair.d.info.layout)
    await pair.reader.call("MergeKv", ticket=pair.reader.ticket(1))
    rows = [{"request_id": 1, "token_id": first.token_id}]
    stepped = await pair.reader.call("StepDecoder", owner=pair.reader.owner, rows=rows)
    assert [first.token_id, *stepped.token_ids] == greedy_tokens(lab.folder, tokens, 2)
    await pair.p.idle()  # the pull that succeeded has consumed the KV


async def test_a_manual_read_is_discarded_if_its_prompt_is_completed_meanwhile(lab):
    pair = await Pair.start(lab, ManualClient(cluster_id=5))
    copy = lab.gate(pair.d.reader_of(pair.p), "read_spans")
    await pair.offer(1, random_prompt(30, 10))
    pull = pair.pull(1)
    await copy.reached()
    await pair.source.call("CompleteRequest", ticket=pair.source.ticket(1))
    await pair.p.idle()
    copy.open()
    with refused(Reason.LEASE_ENDED):
        await pull
    with refused(Reason.KV_NOT_FOUND):
        await pair.pull(1)
    assert not pair.d.engine.pool.cached_keys


async def test_an_unclaimed_lease_expires_with_no_traffic(lab):
    pair = await Pair.start(lab, lease_seconds=0.05)
    await pair.offer(1, random_prompt(30, 6))
    await pair.source.next_token(1)
    await pair.p.idle()
    with refused(Reason.KV_NOT_FOUND):
        await pair.pull(1)


async def test_kv_is_not_handed_to_another_prompt(lab):
    pair, tokens = await Pair.start(lab), random_prompt(30, 7)
    await pair.reader.call(
        "ReserveKv", ticket=pair.reader.ticket(1), prompt={"token_ids": tokens, "cache_salt": "x"}
    )
    await pair.source.call("RunPrompt", ticket=pair.source.ticket(1), prompt={"token_ids": tokens}, lend=True)
    with refused(Reason.BAD_REQUEST, "another prompt"):
        await pair.pull(1)
    await pair.offer(2, tokens)
    await pair.pull(2)
    with refused(Reason.BAD_REQUEST, "does not start with the merged"):
        await pair.decode(2, [5, *tokens])


async def test_calls_out_of_order_are_refused(lab):
    pair, prompt = await Pair.start(lab), {"token_ids": [5, 6]}
    reader, source = pair.reader, pair.source
    with refused(Reason.KV_NOT_FOUND, "ReserveKv"):
        await pair.pull(1)
    await pair.offer(1, [5, 6])
    with refused(Reason.KV_NOT_FOUND, "PullKv"):
        await reader.call("MergeKv", ticket=reader.ticket(1))
    with refused(Reason.KV_NOT_FOUND, "MergeKv"):
        await reader.call("RunDecoder", ticket=reader.ticket(1), prompt=prompt, sampling=SAMPLING)
    with refused(Reason.DUPLICATE_REQUEST):
        await source.call("RunPrompt", ticket=source.ticket(1), prompt=prompt)
    with refused(Reason.WRONG_ROLE):
        await reader.call("RunPrompt", ticket=reader.ticket(2), prompt=prompt)
    with refused(Reason.WRONG_ROLE):
        await source.call("RunDecoder", ticket=source.ticket(2), prompt=prompt, sampling=SAMPLING)
    assert (await reader.link(source)).already_linked
    await reader.call("Unlink", owner=reader.owner, peer_epoch=source.info.epoch)
    with refused(Reason.NOT_LINKED):
        await pair.pull(1)
    with refused(Reason.NOT_LINKED):
        await reader.call("Unlink", owner=reader.owner, peer_epoch=source.info.epoch)
    assert not (await reader.link(source)).already_linked
    await pair.pull(1)
    await reader.call("MergeKv", ticket=reader.ticket(1))
    with refused(Reason.KV_NOT_FOUND):
        await reader.call("MergeKv", ticket=reader.ticket(1))


async def test_bad_input_is_refused_and_the_node_goes_on(lab):
    node = await lab.node("decode", kv_blocks=4, max_num_seqs=2)
    driver = await lab.driver(node)

    def run(tokens=(5,), continuations=(), **sampling):
        fields = {
            "prompt": {"token_ids": tokens},
            "sampling": SAMPLING | sampling,
            "continuations": continuations,
        }
        return driver.call("RunDecoder", ticket=driver.ticket(1), **fields)

    for reason, words, call in [
        (Reason.BAD_REQUEST, "empty", run(())),
        (Reason.BAD_REQUEST, "0 to 511", run([512])),
        (Reason.BAD_REQUEST, "0 to 511", run(logit_bias={512: 1})),
        (Reason.BAD_REQUEST, "0 to 511", run(continuations=[{"token_ids": [600]}])),
        (Reason.BAD_REQUEST, "max_tokens", run(max_tokens=0)),
        (Reason.BAD_REQUEST, "temperature", run(temperature=float("nan"))),
        (Reason.BAD_REQUEST, "logit_bias", run(logit_bias={1: float("nan")})),
        (Reason.BAD_REQUEST, "max-num-seqs", run(continuations=[{"choice": n} for n in range(3)])),
        (Reason.TOO_LONG, "length is 64 tokens on this node.*--kv-blocks", run([5] * 60)),
        (Reason.TOO_LONG, "length is 64 tokens, but", run([5] * 59)),
    ]:
        with refused(reason, words):
            await call
    await run([5] * 58)
    assert [(await driver.next_token(1)).token_id for _ in range(6)] == greedy_tokens(lab.folder, [5] * 58, 6)


async def test_a_completion_that_overtakes_its_start_is_remembered(lab):
    node = await lab.node("decode")
    driver, work = await lab.driver(node), {"prompt": {"token_ids": [5]}, "sampling": {"max_tokens": 900}}
    assert not (await driver.call("CompleteRequest", ticket=driver.ticket(1, attempt=2))).found
    for attempt in (1, 2):
        with refused(Reason.REQUEST_CANCELLED):
            await driver.call("RunDecoder", ticket=driver.ticket(1, attempt), **work)
    for attempt in (3, 4):
        await driver.call("RunDecoder", ticket=driver.ticket(1, attempt), **work)
    assert node.load.running + node.load.waiting == 1


async def test_a_sessions_requests_and_links_end_with_it(lab):
    pair = await Pair.start(lab)
    await pair.offer(1, random_prompt(20, 8))
    async with attach_to(pair.d.address) as visitor:
        await visitor.link(pair.source)
        await visitor.call("ReserveKv", ticket=visitor.ticket(1), prompt={"token_ids": [5] * 100})
        assert pair.d.load.blocks.in_use == 2 + 7
    await until(lambda: pair.d.load.blocks.in_use == 2, "the visitor's staging is freed")
    with refused(Reason.STALE_EPOCH, "not attached"):
        await pair.reader.call("CompleteRequest", ticket=visitor.ticket(1))
    assert (await pair.pull(1)).kv_bytes


async def test_a_dead_epoch_is_unmapped_and_means_nothing_to_its_successor(lab):
    pair = await Pair.start(lab)
    reader, closed = pair.d.reader_of(pair.p), []
    close = reader.close
    reader.close = lambda: closed.append(close())
    await pair.p.stop()
    await until(lambda: closed, "the dead node's pool is unmapped")
    with refused(Reason.LINK_FAILED, "--advertise-host"):
        await pair.reader.link(pair.source)
    successor = await lab.driver(await lab.node("prompt", port=pair.p.info.port))
    with refused(Reason.STALE_EPOCH):
        await pair.reader.link(pair.source)
    with refused(Reason.STALE_EPOCH):
        await successor.call("RunPrompt", ticket=pair.source.ticket(1), prompt={"token_ids": [5]})


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"block_size": 32}, "block_size"),
        ({"dtype": "bfloat16"}, "dtype"),
        ({"seed": 1}, "model_fingerprint"),
    ],
)
async def test_other_kv_is_never_linked(lab, settings, field):
    folder = tiny_model(seed=1) if "seed" in settings else lab.folder
    source = await lab.node("prompt", folder, **{} if "seed" in settings else settings)
    reader = await lab.driver(await lab.node("decode"))
    with refused(Reason.INCOMPATIBLE, field):
        await reader.link(await lab.driver(source))
