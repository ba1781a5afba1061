"""The series agree with what clients and nodes saw."""

import asyncio
import math
import random

import pytest

from coordinator.observability import counters
from coordinator.observability.histogram import Histogram, Scale, added, quantile
from kvrelay_proto.errors import Reason
from kvrelay_proto.v1 import admin_pb2
from tests.support.admin_calls import scrape
from tests.support.clusters import greedy_request
from tests.support.in_process import random_prompt, refused, until


async def test_split_requests_are_counted_by_pool_and_node(lab):
    await lab.start_coordinator(ttft_slo_ms=777)
    prompt, decode = await lab.node("prompt"), await lab.node("decode", node_id='a "b"\n\\c')
    results = [await lab.greedy(random_prompt(40, 0), 6, n=n) for n in (1, 2)]
    with refused(Reason.TOO_LONG):
        await lab.greedy(random_prompt(40, 0), 10**6)
    await decode.idle()
    value, on_decode = await scrape(lab), {"pool": "decode", "node": decode.info.id}

    assert value("requests_total", outcome="finished") == 2 and value("requests_total") == 3
    assert value("time_to_first_token_seconds_count", pool="prompt", node="prompt-0") == 2
    assert value("time_to_first_token_target_seconds") == 0.777
    assert value("time_to_first_token_seconds_bucket", le="0.777") <= 2
    assert value("inter_token_latency_seconds_count", **on_decode) == 3 * 5
    assert value("generated_tokens_total") == 3 * 6
    for pool, phases in (("prompt", "queue prefill"), ("decode", "queue transfer decode")):
        assert [value("phase_seconds_count", pool=pool, phase=each) for each in phases.split()] == [
            2 for _ in phases.split()
        ]
    assert value("phase_seconds_sum", phase="prefill") == pytest.approx(
        sum(each.route.prefill_ms for each in results) / 1000, rel=0.01
    )
    moved = sum(each.route.kv_bytes for each in results)
    assert moved == value("kv_sent_bytes_total", pool="prompt") == value("kv_received_bytes_total") > 0
    assert value("kv_transfer_bytes_total", **on_decode) == moved and value("kv_transfer_seconds_total") > 0
    for pool in ("prompt", "decode"):
        assert value("prefix_queried_tokens_total", pool=pool) == 80
        assert value("prefix_hit_tokens_total", pool=pool) == 32
    assert value("prefill_tokens_total") == prompt.load.prefill_tokens == 48
    assert value("kv_blocks", **on_decode) == 64
    assert value("kv_blocks", state="cached", **on_decode) == decode.load.blocks.cached > 0
    assert (value("nodes", state="ready"), value("serving"), value("live_requests")) == (2, 1, 0)


async def test_a_lost_node_counts_as_a_loss_and_a_recovery_and_a_drained_one_as_a_move(lab):
    await lab.start_coordinator(split="never")
    first = await lab.node("decode")
    gate = lab.gate(first.runner, "launch", passes=3)
    call = lab.greedy(random_prompt(20, 1), 200)
    await gate.reached()
    second = await lab.node("decode")
    gate_of_second = lab.gate(second.runner, "launch", passes=3)
    await first.stop()
    await gate_of_second.reached()
    await lab.node("decode", node_id="last")
    drain = lab.admin.DrainNode(admin_pb2.DrainNodeRequest(node_id=second.info.id))
    await until(lambda: not second.engine.scheduler.running, "the stream is lent")
    gate_of_second.open()
    route = (await call).route
    await drain
    value = await scrape(lab)

    assert (route.attempts, route.moves) == (2, 1)
    assert value("recoveries_total") == value("recoveries_total", node="decode-0", cause="node") == 1
    assert value("moves_total") == value("moves_total", node="decode-1") == 1
    assert value("node_losses_total") == 1
    assert value("time_to_first_token_seconds_count") == 1
    assert value("inter_token_latency_seconds_count") == 199
    assert value("kv_blocks") == value("kv_blocks", node="last")
    faults = [each.text for each in lab.coordinator.monitor.events.newest_first if each.is_fault]
    faults = [text for text in faults if "stood still" not in text]  # as it may on a busy machine
    assert len(faults) == 1 and faults[0].startswith("decode-0 was lost")


async def test_preemptions_are_counted(lab):
    await lab.start_coordinator(split="never")
    node = await lab.node("decode", kv_blocks=8)
    await asyncio.gather(*(lab.greedy(random_prompt(20, seed), 80) for seed in range(3)))
    assert (await scrape(lab))("preemptions_total") == node.load.preemptions > 0


@pytest.mark.parametrize("slow", ["prompt", "decode"])
async def test_the_pool_that_stands_still_is_named_as_the_bottleneck(lab, slow):
    """Either way the longer queue is at the decode node, whose slots are all taken."""
    await lab.start_coordinator(ttft_slo_ms=1, itl_slo_ms=60_000)
    prompt, decode = await lab.node("prompt"), await lab.node("decode", max_num_seqs=2)
    monitor = lab.coordinator.monitor
    gate = lab.gate((prompt if slow == "prompt" else decode).runner, "launch")
    calls = [lab.inference.GenerateUnary(greedy_request(random_prompt(20, seed), 4)) for seed in range(6)]
    await gate.reached()
    await until(
        lambda: lab.coordinator.registry.clients["decode-0"].load.waiting == 4, "the queue is reported"
    )
    if slow == "decode":
        await until(lambda: len(decode.engine.scheduler.running) == 2, "two requests decode")
    monitor.take_sample()
    monitor.history.samples.clear()
    await asyncio.sleep(0.01)
    monitor.take_sample()
    value = await scrape(lab)
    assert value("bottleneck") == value("bottleneck", stage=slow) == 1
    assert value("waiting_sequences", pool="decode") == 4
    assert monitor.verdict().sentence.startswith(f"The {slow} pool is the bottleneck")
    gate.open()
    await asyncio.gather(*calls)


def test_series_stay_bounded_as_nodes_come_and_go():
    book = counters.CountersByNode(counters.Scales(2000, 100))
    for moment in range(200):
        book.of("decode", "steady")
        book.of("decode", f"passing-{moment}")
        book.keep_only({"steady", f"passing-{moment}"}, moment)
    nodes = {each.node for each in book}
    assert len(nodes) == 2 + counters.MAX_DEPARTED and {"steady", "passing-198"} <= nodes
    book.keep_only({"steady"}, 200 + counters.KEPT_SECONDS)
    assert [each.node for each in book] == ["steady"]


def test_a_histogram_is_exact_at_its_target_and_close_elsewhere():
    histogram = Histogram(Scale(target=0.07))
    for milliseconds in range(1, 101):
        histogram.observe(milliseconds / 1000)
    buckets = dict(histogram.buckets())
    assert (buckets["0.01"], buckets["0.07"], buckets["+Inf"]) == (10, 70, 100)
    observed = histogram.take_news()
    assert [quantile(observed, share) for share in (0.5, 0.95)] == pytest.approx([0.05, 0.095])
    assert quantile(histogram.take_news(), 0.5) is None


@pytest.mark.parametrize("seconds", [0.0, 3.4, 1e6])
def test_the_quantiles_of_equal_durations_are_that_duration(seconds):
    histogram = Histogram(Scale(target=2))
    histogram.observe(seconds + 0.5)
    histogram.take_news()
    histogram.observe(seconds)
    histogram.observe(seconds)
    observed = histogram.take_news()
    assert quantile(observed, 0.5) == quantile(observed, 0.95) == seconds


def test_a_quantile_stays_within_what_was_observed_and_on_the_right_side_of_the_target():
    for seed in range(200):
        draw, histogram, parts = random.Random(seed), Histogram(Scale(target=1.1)), []
        durations = [draw.lognormvariate(0, 1) for _ in range(draw.randint(1, 40))]
        for seconds in durations:
            histogram.observe(seconds)
            if draw.random() < 0.3:
                parts.append(histogram.take_news())
        found = quantile(added([*parts, histogram.take_news()]), 0.95)
        exact = sorted(durations)[math.ceil(0.95 * len(durations)) - 1]
        assert min(durations) <= found <= max(durations) and (found > 1.1) == (exact > 1.1)
        assert found == pytest.approx(exact, rel=0.34)
