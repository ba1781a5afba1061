"""An HTTP request's timeout is an error, never a finish reason, and frees the nodes."""

import asyncio
import contextlib
import json

from tests.support.http_calls import send
from tests.support.in_process import random_prompt, until

COMPLETION = ("/v1/completions", {"prompt": random_prompt(30, 0)})
CHAT = ("/v1/chat/completions", {"messages": [{"role": "user", "content": "hello"}]})


async def post(lab, route, **options):
    path, body = route

    def exchange():
        members = {**body, "max_tokens": 20, "ignore_eos": True, **options}
        with contextlib.closing(send(lab.coordinator.url, path, members)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    return await asyncio.to_thread(exchange)


def choices_before_the_timeout(stream):
    *events, last, done = (line.removeprefix("data: ") for line in stream.split("\n\n") if line)
    assert (json.loads(last)["error"]["reason"], done) == ("TIMED_OUT", "[DONE]")
    choices = [choice for event in events for choice in json.loads(event)["choices"]]
    assert not any(choice.get("finish_reason") for choice in choices)
    return choices


async def test_a_timeout_in_a_slowed_hand_off(lab):
    prompt_node, decode = await lab.pair()
    slow = lab.gate(decode.reader_of(prompt_node), "read_spans")
    for route in (COMPLETION, CHAT):
        status, text = await post(lab, route, timeout=0.5)
        error = json.loads(text)["error"]
        assert (status, error["reason"], error["param"]) == (504, "TIMED_OUT", "timeout")
        status, text = await post(lab, route, timeout=0.5, stream=True)
        assert status == 200
        choices_before_the_timeout(text)
    await slow.reached()
    await until(lambda: not lab.coordinator.registry.live_requests, "all four have ended")
    slow.open()
    await asyncio.gather(prompt_node.idle(), decode.idle())

    status, text = await post(lab, COMPLETION, timeout=600)
    assert (status, json.loads(text)["choices"][0]["finish_reason"]) == (200, "length")
    for bad in (0, -1, "soon", True):
        status, text = await post(lab, COMPLETION, timeout=bad)
        assert (status, json.loads(text)["error"]["param"]) == (400, "timeout")


async def test_a_timeout_while_a_grammar_is_compiled(lab, monkeypatch):
    await lab.start_coordinator()
    await lab.node("decode")
    processor = lab.coordinator.processor
    monkeypatch.setattr(processor._grammars, "compile", lambda *_: asyncio.Event().wait())
    status, _ = await post(lab, COMPLETION, timeout=0.05, stream=True, guided_regex="a+")
    assert (status, processor.live_requests) == (504, 0)
