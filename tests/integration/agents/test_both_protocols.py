"""Pings, limits, keys, recovery and the prefix cache hold for /v1/responses and /v1/messages alike."""

import asyncio
import logging

import pytest

from coordinator.frontend.http import response
from tests.support import agent_protocols
from tests.support.agent_protocols import CITY, MESSAGES, RESPONSES, create
from tests.support.http_calls import call, send
from tests.support.scripted import eventually

each_protocol = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
BLOCK_SIZE = 16


def request(path, text="Hello", tokens=100, **options):
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": tokens, **options}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, **options}


def text_of(reply):
    return "".join(block["text"] for item in reply.get("output", [reply]) for block in item["content"])


def read_stream(path, body):
    return (agent_protocols.response_of_stream if path == RESPONSES else agent_protocols.message_of_stream)(
        body
    )


@each_protocol
@pytest.mark.parametrize("said", ["", "Hello the"], ids=["before the first token", "after it"])
def test_a_silent_stream_is_pinged(server, monkeypatch, path, said):
    monkeypatch.setattr(response, "PING_SECONDS", 0.01)
    server.runner.say(said, then_end=False)
    reply = send(server.url, path, request(path, stream=True)).getresponse()
    ping, body = (b"event: response.in_progress" if path == RESPONSES else b"event: ping"), b""
    while body.count(ping) < 4:
        body += reply.readline()
    (live,) = server.processor._live.values()
    live._loop.call_soon_threadsafe(live.cancel)
    assert read_stream(path, body + reply.read())["error"]["reason"] == "REQUEST_CANCELLED"


@each_protocol
def test_a_timeout_ends_the_request(server, path, stream):
    server.runner.say("Hello", then_end=False)
    reply = call(server.url, path, request(path, timeout=0.05, stream=stream))
    assert reply.status == (200 if stream else 504)
    assert (read_stream(path, reply.body) if stream else reply.json)["error"]["reason"] == "TIMED_OUT"
    eventually(lambda: not server.runner.running and not server.processor.live_requests)


@each_protocol
def test_a_client_that_leaves_cancels_its_request(server, path, stream):
    server.runner.say("Hello", then_end=False)
    connection = send(server.url, path, request(path, stream=stream))
    eventually(lambda: server.runner.running)
    connection.close()
    eventually(lambda: server.runner.abort_outcomes == ["cancelled"] and not server.processor.live_requests)


@each_protocol
def test_a_full_queue_is_a_status_and_not_a_broken_stream(server, path):
    server.runner.room_for_jobs = 0
    reply = call(server.url, path, request(path, stream=True))
    assert (reply.status, reply.error["type"], reply.headers["retry-after"]) == (429, "rate_limit_error", "1")


@each_protocol
def test_kvrelay_s_own_options_reach_the_job(server, path):
    body = request(path, priority=-3, cache_salt="team", seed=7, min_p=0.5)
    ids = {create(server.url, path, body, {"x-request-id": "trace"})["id"] for _ in range(2)}
    job = server.runner.jobs[0]
    assert (job.prompt.priority, job.prompt.cache_salt, job.origin.request_id) == (-3, "team", "trace")
    assert (job.sampling.seed, job.sampling.min_p, len(ids)) == (7, 0.5, 2)


async def test_a_key_is_taken_from_either_header(lab):
    await lab.start_coordinator(api_key="right")
    for headers, is_admitted in (
        ({"x-api-key": "right"}, True),
        ({"x-api-key": "placeholder", "authorization": "Bearer right"}, True),
        ({"x-api-key": "right", "authorization": "Bearer placeholder"}, True),
        ({"x-api-key": "wrong"}, False),
        ({"x-api-key": "wrong", "authorization": "Bearer wrong"}, False),
        ({}, False),
    ):
        path = f"{MESSAGES}/count_tokens"
        reply = await asyncio.to_thread(call, lab.coordinator.url, path, request(MESSAGES), headers)
        assert reply.status == (200 if is_admitted else 401), headers
        assert is_admitted or reply.error["type"] == "authentication_error"
    reply = await asyncio.to_thread(call, lab.coordinator.url, "/admin/status", None, {"x-api-key": "right"})
    assert reply.status == 401


@each_protocol
async def test_a_stream_outlives_its_node_and_is_counted_and_logged(lab, caplog, path):
    caplog.set_level(logging.INFO, "coordinator.observability.request_log")
    _, dying = await lab.pair()
    url, body = lab.coordinator.url, request(path, tokens=40, temperature=0, ignore_eos=True)
    gate = lab.gate(dying.runner, "launch", passes=9)
    connection = send(url, path, body | {"stream": True}, {"x-request-id": "survivor"})
    reply = await asyncio.to_thread(connection.getresponse)
    await gate.reached()
    opening = await asyncio.to_thread(reply.readline)
    spare = await lab.node("decode")
    await dying.stop()
    gate.open()
    streamed = read_stream(path, opening + await asyncio.to_thread(reply.read))
    undisturbed = await asyncio.to_thread(create, url, path, body)
    assert text_of(streamed) == text_of(undisturbed) != ""
    assert (streamed["route"]["attempts"], streamed["usage"]["output_tokens"]) == (2, 40)
    await spare.idle()
    metrics = await asyncio.to_thread(call, url, "/metrics")
    assert b'kvrelay_requests_total{outcome="finished"} 2' in metrics.body
    (line,) = (
        each
        for each in caplog.records
        if getattr(each, "request_id", "") == "survivor" and "ended" in each.msg
    )
    assert (line.outcome, line.generated_tokens, line.attempts) == ("finished", 40, 2)


def test_claude_code_s_habits_keep_the_prefix_cache_warm(tiny_cluster):
    """Each turn has a new billing line, a further system message, and cache_control on another block."""
    history, earlier_tokens = [], 0
    for turn in range(3):
        billing = f"x-anthropic-billing-header: cc_version=2.1.{turn}; cch={turn}f3a{turn};"
        rules = "You are a careful agent. " * 8
        blocks = [{"type": "text", "text": each} for each in (billing, rules)]
        question = {"type": "text", "text": f"Question {turn}. " * 6, "cache_control": {"type": "ephemeral"}}
        reminder = {"role": "system", "content": f"Reminder {turn}. " * 4}
        body = {
            "system": f"{billing}\n{rules}" if turn == 1 else blocks,
            "messages": [*history, {"role": "user", "content": [question]}, reminder],
            "tools": [{"name": "weather", "input_schema": CITY}],
            "metadata": {"user_id": f"turn {turn}"},
            "context_management": {"edits": []},
            "max_tokens": 4,
            "temperature": 0,
            "cache_salt": "claude code",
            "stream": True,
        }
        message = create(tiny_cluster.url, f"{MESSAGES}?beta=true", body, {"anthropic-beta": "anything"})
        cached = message["usage"]["cache_read_input_tokens"]
        assert cached > earlier_tokens - BLOCK_SIZE - 1 if turn else cached == 0
        earlier_tokens = cached + message["usage"]["input_tokens"]
        answer = {"role": "assistant", "content": message["content"]}
        history += [{"role": "user", "content": question["text"]}, reminder, answer]


def test_a_further_response_finds_its_history_in_the_prefix_cache(tiny_cluster):
    history, earlier_tokens = [], 0
    for turn in range(3):
        history += [{"role": role, "content": f"Turn {turn}. " * 8} for role in ("developer", "user")]
        body = {"instructions": "Be brief.", "input": history, "max_output_tokens": 4, "cache_salt": "codex"}
        reply = create(tiny_cluster.url, RESPONSES, body | {"temperature": 0})
        cached = reply["usage"]["input_tokens_details"]["cached_tokens"]
        assert cached > earlier_tokens - BLOCK_SIZE - 1 if turn else cached == 0
        earlier_tokens = reply["usage"]["input_tokens"]
        history += reply["output"]
