"""Listing and cancelling requests and seeing who holds blocks, over gRPC and with the command."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay_proto.errors import Reason
from kvrelay_proto.v1 import inference_pb2, requests_pb2, requests_pb2_grpc
from tests.support.admin_calls import fetch
from tests.support.in_process import random_prompt, refused, until

HOSTILE_ID = "[bold]a/b?c#\x1b[2J\n%41"


async def command(lab, *arguments):
    return await asyncio.to_thread(
        CliRunner().invoke, app, ["requests", *arguments, "--url", lab.coordinator.url]
    )


async def test_a_request_is_listed_with_its_blocks_until_it_is_cancelled(lab):
    prompt, decode = await lab.pair()
    stub = requests_pb2_grpc.RequestsStub(lab.channel)
    gate = lab.gate(decode.runner, "launch")
    call = lab.greedy(random_prompt(40, 0), 50, request_id=HOSTILE_ID)
    await gate.reached()

    (live,) = (await stub.ListRequests(requests_pb2.ListRequestsRequest())).live
    assert (live.request_id, live.state) == (HOSTILE_ID, "decode")
    assert (live.prompt_tokens, live.generated_tokens, live.max_tokens) == (40, 1, 50)
    assert [(each.name, each.node) for each in live.phases] == [
        ("prepare", ""),
        ("queue", "decode-0"),
        ("queue", "prompt-0"),
        ("prefill", "prompt-0"),
        ("transfer", "decode-0"),
        ("decode", "decode-0"),
    ]
    assert sum(each.duration_ms for each in live.phases) == pytest.approx(live.age_ms)
    of_prompt, of_decode = (await stub.ListHolders(requests_pb2.ListHoldersRequest())).nodes
    assert not of_prompt.holders and not of_prompt.error
    assert [(each.request_id, each.state, each.blocks) for each in of_decode.holders] == [
        (HOSTILE_ID, "running", 3)
    ]
    assert of_decode.blocks.in_use == 3
    with refused(Reason.UNKNOWN_NODE):
        await stub.ListHolders(requests_pb2.ListHoldersRequest(node_id="nobody"))
    with refused(Reason.BAD_REQUEST):
        await stub.CancelRequest(inference_pb2.CancelRequest())

    for arguments, words in (((), "prompt-0 -> decode-0"), (("blocks", "decode-0"), "3 of 64 blocks")):
        shown = (await command(lab, *arguments)).stdout
        assert words in shown and "[bold]a/b?c#\\x1b[2J\\n%41" in shown and "\x1b" not in shown
    assert (await command(lab, "cancel", HOSTILE_ID)).exit_code == 0
    with refused(Reason.REQUEST_CANCELLED):
        await call
    gate.open()
    await asyncio.gather(prompt.idle(), decode.idle())
    assert "no live request" in str((await command(lab, "cancel", HOSTILE_ID)).exception)
    assert "No request is live" in (await command(lab)).stdout
    (ended,) = json.loads((await command(lab, "recent", "--json")).stdout)["requests"]
    assert (ended["request_id"], ended["state"]) == (HOSTILE_ID, "cancelled")


async def test_each_prompt_of_a_batch_is_listed_and_the_replys_id_cancels_them_all(lab):
    prompt, _ = await lab.pair()
    url, gate = lab.coordinator.url, lab.gate(prompt.runner, "launch")
    body = {"prompt": [[5, 6], [7, 8]], "max_tokens": 5, "request_id": "pair"}
    posting = asyncio.create_task(asyncio.to_thread(fetch, f"{url}/v1/completions", body))
    await until(lambda: len(prompt.requests) == 2, "both prompts reach the prompt node")

    listing = json.loads((await asyncio.to_thread(fetch, f"{url}/admin/requests?limit=1"))[2])
    assert (listing["live_count"], len(listing["live"])) == (2, 1)
    staged = json.loads((await command(lab, "blocks", "--json")).stdout)["nodes"][1]["holders"]
    assert [(each["request_id"], each["state"]) for each in staged] == [("pair", "staging")] * 2
    assert (await command(lab, "cancel", "cmpl-pair")).exit_code == 0
    assert (await posting)[0] == 499
    gate.open()

    gate = lab.gate(prompt.runner, "launch")
    assert (await asyncio.to_thread(fetch, f"{url}/v1/completions", body | {"timeout": 0.3}))[0] == 504
    recent = json.loads((await command(lab, "recent", "--json")).stdout)["requests"]
    assert [(each["prompt_index"], each["state"]) for each in recent] == [
        (1, "timed_out"),
        (0, "timed_out"),
        (1, "cancelled"),
        (0, "cancelled"),
    ]
