"""The page's figures, the status and the metrics tell the same true story about real nodes."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from coordinator.observability import monitor
from kvrelay.cli.main import app
from kvrelay_proto.errors import Reason
from kvrelay_proto.v1 import admin_pb2, inference_pb2, requests_pb2, requests_pb2_grpc
from tests.integration.autoscaler.test_acting import told
from tests.integration.cluster.test_scaling import launched
from tests.support.admin_calls import fetch, scrape
from tests.support.clusters import greedy_request
from tests.support.in_process import random_prompt, refused, until


async def activity(lab):
    await lab.coordinator.monitor.next_sample()
    return json.loads((await asyncio.to_thread(fetch, f"{lab.coordinator.url}/admin/activity"))[2])


async def printed_status(lab):
    result = await asyncio.to_thread(CliRunner().invoke, app, ["status", "--url", lab.coordinator.url])
    return " ".join(result.stdout.split())


async def held_stream(lab, node, max_tokens=50):
    """A stream that has had a few tokens, and gets no more until the gate opens."""
    gate = lab.gate(node.runner, "launch", passes=3)
    call = lab.greedy(random_prompt(20, 0), max_tokens)
    await gate.reached()
    return gate, call


async def test_requests_that_time_out_have_failed(lab):
    await lab.start_coordinator(split="never", ttft_slo_ms=60_000)
    lab.gate((await lab.node("decode")).runner, "launch")
    body = {"prompt": [5, 6], "max_tokens": 5, "timeout": 0.2}
    calls = (asyncio.to_thread(fetch, f"{lab.coordinator.url}/v1/completions", body) for _ in range(3))
    assert [status for status, _, _ in await asyncio.gather(*calls)] == [504] * 3
    shown = await activity(lab)
    assert shown["recent"]["failures"] == shown["recent"]["requests"] > 0
    assert shown["verdict"]["sentence"] == "3 of the last 3 requests failed: 3 timed out."


async def test_a_request_that_gave_up_on_its_first_token_was_late(lab):
    await lab.start_coordinator(split="never", ttft_slo_ms=50)
    lab.gate((await lab.node("decode")).runner, "launch")
    body = {"prompt": [5, 6], "max_tokens": 5, "timeout": 0.2}
    await asyncio.to_thread(fetch, f"{lab.coordinator.url}/v1/completions", body)
    assert "100% of first tokens take over 50 ms" in (await activity(lab))["verdict"]["sentence"]


async def test_one_stalled_stream_needs_no_further_node_by_the_verdict_or_the_autoscaler(lab):
    await lab.start_coordinator(split="never", ttft_slo_ms=60_000, itl_slo_ms=500, autoscale_dry_run=True)
    gate, call = await held_stream(lab, await lab.node("decode"))
    await told(lab, "More nodes would not help")
    await until(lambda: lab.coordinator.monitor.verdict().state == "slow", "the monitor has seen it too")
    verdict = (await lab.admin.GetStatus(admin_pb2.GetStatusRequest())).verdict
    assert verdict.state == "slow" and "More nodes would not help" in verdict.advice
    assert (await scrape(lab))("bottleneck") == 0
    gate.open()
    await call


async def test_a_node_that_switches_to_prompt_shows_the_tokens_of_its_stream(lab):
    await lab.start_coordinator(split="never")
    gate, call = await held_stream(lab, await lab.node("decode"))
    await lab.node("decode")
    await lab.admin.SetNodeRole(admin_pb2.SetNodeRoleRequest(node_id="decode-0", role="prompt"))
    await activity(lab)
    lab.coordinator.monitor.node_samples.clear()
    gate.open()
    await call
    await scrape(lab)
    rates = dict((await activity(lab))["tokens_by_node"])["decode-0"]
    assert rates["generated"] > 0 == rates["prefill"]


async def test_a_node_that_dies_while_it_drains_is_lost(lab):
    await lab.start_coordinator(split="never")
    node = await lab.node("decode")
    _, call = await held_stream(lab, node)
    member = lab.coordinator.registry.clients["decode-0"]
    drain = lab.admin.DrainNode(admin_pb2.DrainNodeRequest(node_id="decode-0"))
    await member.draining.wait()
    lab.coordinator.registry.note_exit("decode-0", "it was killed")
    with refused(Reason.NOT_SERVING, "before it had drained"):
        await drain
    event = (await activity(lab))["events"][0]
    assert (event["text"], event["is_fault"]) == ("decode-0 was lost while it drained: it was killed", True)
    assert (await scrape(lab))("node_losses_total") == 1
    call.cancel()


async def test_a_coordinator_that_shuts_down_says_so(lab):
    await lab.start_coordinator(split="never")
    gate, call = await held_stream(lab, await lab.node("decode"))
    finishing = asyncio.create_task(lab.coordinator.finish_streams())
    assert (await activity(lab))["verdict"]["state"] == "stopping"
    printed = await printed_status(lab)
    assert "not serving" in printed and "is shutting down" in printed and "finishes 1 request." in printed
    gate.open()
    await asyncio.gather(call, finishing)


async def test_a_request_that_waits_for_a_node_is_counted_everywhere(lab):
    await lab.start_coordinator()
    await (await lab.node("decode")).stop()
    await until(lambda: not lab.coordinator.registry.clients, "the node has gone")
    call = lab.greedy(random_prompt(20, 0), 2)
    await until(lambda: lab.coordinator.registry.live_requests, "the request has arrived")
    shown = await activity(lab)
    assert shown["recent"]["coordinator_waiting"] > 0 and not shown["points"][-1]["serving"]
    assert "holds 1 request" in shown["verdict"]["advice"]
    assert (await scrape(lab))("queued_requests") == 1
    assert "1 of them waiting in the coordinator" in await printed_status(lab)
    await lab.node("prompt")
    await call
    assert lab.coordinator.monitor.verdict().state == "degraded"
    assert (await scrape(lab))("queued_requests") == 0


async def test_a_stall_of_the_coordinator_is_an_event(lab, monkeypatch):
    await lab.start_coordinator()
    monkeypatch.setattr(monitor, "STALL_SECONDS", 0.0)
    assert "The coordinator stood still" in (await activity(lab))["events"][0]["text"]


async def test_of_two_requests_with_one_id_an_operator_cancels_the_one_that_is_meant(lab):
    await lab.start_coordinator(api_key=("a", "b"), admin_key="adm1n", split="never")
    gate = lab.gate((await lab.node("decode")).runner, "launch")
    calls = []
    for key in "ab":
        request = greedy_request(random_prompt(20, 0), 2, request_id="same")
        calls.append(lab.inference.GenerateUnary(request, metadata=[("authorization", f"Bearer {key}")]))
        await until(lambda: lab.coordinator.registry.live_requests == len(calls), "it is live")
    stub, as_admin = requests_pb2_grpc.RequestsStub(lab.channel), [("authorization", "Bearer adm1n")]
    _, second = (await stub.ListRequests(requests_pb2.ListRequestsRequest(), metadata=as_admin)).live

    def cancel(name):
        return stub.CancelRequest(inference_pb2.CancelRequest(request_id=name), metadata=as_admin)

    with refused(Reason.BAD_REQUEST, second.handle):
        await cancel("same")
    assert [(await cancel(second.handle)).cancelled for _ in range(2)] == [True, False]
    with refused(Reason.REQUEST_CANCELLED):
        await calls[1]
    gate.open()
    assert len((await calls[0]).choices[0].token_ids) == 2


@pytest.mark.parametrize("role", ["prompt", "decode"])
async def test_the_only_ready_node_is_not_taken_down_for_a_replacement(lab, role):
    launcher = await launched(lab, role, room=1)
    with refused(Reason.CANNOT_SCALE, "no other node could decode"):
        await lab.admin.ReplaceNode(admin_pb2.ReplaceNodeRequest(node_id="n0"))
    assert not launcher.events
