"""Calls /v1/responses and /v1/messages, and holds every reply to the official clients' own types."""

import copy
import functools
import json
import tempfile
import typing
from pathlib import Path

import anthropic.types
import openai.types.responses
import pydantic

from coordinator.frontend.tokenizer import ModelTokenizer
from tests.support.http_calls import call
from tests.support.model_folders import write_sentencepiece_style

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"

# It shows everything that a history holds, in the order in which it came.
TEMPLATE = """\
{%- if tools %}[tools]{{ tools | tojson }} Call them inside <tool_call></tool_call>.</s>{% endif %}
{%- for message in messages %}[{{ message.role }}]
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}[assistant]
{%- if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
THOUGHT = "<think>Look it up.</think>"

# Members that the clients' types lack: kvrelay's own, and two that OpenAI's servers send too.
_EXTRA_MEMBERS = {"route", "reason", "param", "store", "status"}


@functools.cache
def agent_tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        return ModelTokenizer(write_sentencepiece_style(Path(folder), TEMPLATE))


def written_call(name, **arguments):
    """A call as the model writes it, and as the template renders it."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


def validated(kind, data):
    """The clients themselves check nothing, and keep members that they do not know."""
    assert _unknown_members(kind.model_validate(data, strict=True)) <= _EXTRA_MEMBERS
    return data


def _unknown_members(value):
    if isinstance(value, list):
        return set().union(*map(_unknown_members, value))
    if isinstance(value, pydantic.BaseModel):
        return set(value.model_extra or ()) | _unknown_members(list(vars(value).values()))
    return set()


@functools.cache
def _types_by_name(union):
    members = typing.get_args(typing.get_args(union)[0])
    return {typing.get_args(each.model_fields["type"].annotation)[0]: each for each in members}


def named_events(body):
    *texts, rest = body.decode().split("\n\n")
    assert rest == ""
    events = [json.loads(text.split("\n")[1].removeprefix("data: ")) for text in texts]
    assert [text.split("\n")[0] for text in texts] == [f"event: {event['type']}" for event in events]
    return events


def response_of_stream(body):
    """The last event's response, once the deltas have been shown to add up to it."""
    events = named_events(body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    done, item, text = [], None, ""
    for event in events:
        checked = copy.deepcopy(event)
        # OpenAI's servers send this code, which its client's type does not list.
        if (error := checked.get("response", {}).get("error")) and error["code"] == "context_length_exceeded":
            error["code"] = "invalid_prompt"
        validated(_types_by_name(openai.types.responses.ResponseStreamEvent)[event["type"]], checked)
        assert event.get("output_index", len(done)) == len(done)
        if event["type"] == "response.output_item.added":
            assert item is None
            item, text = event["item"], ""
        elif event["type"] == "response.output_item.done":
            assert (event["item"]["id"], item_text(event["item"])) == (item["id"], text)
            done.append(event["item"])
            item = None
        elif "item_id" in event:
            assert event["item_id"] == item["id"]
            text += event.get("delta", "")
            assert all(event.get(name, text) == text for name in ("text", "arguments", "input"))
    response = events[-1]["response"]
    assert events[-1]["type"] == f"response.{response['status']}"
    assert response["id"] == events[0]["response"]["id"]
    assert response["output"][: len(done) if response["status"] == "failed" else None] == done
    return response


def item_text(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def message_of_stream(body):
    """The message that the events add up to, or else the error event."""
    message = block = None
    events = named_events(body)
    for event in events:
        if event["type"] == "error":
            assert event is events[-1]
            return validated(anthropic.types.ErrorResponse, event)
        if event["type"] == "ping":
            assert message
            continue
        validated(_types_by_name(anthropic.types.RawMessageStreamEvent)[event["type"]], event)
        assert "index" not in event or event["index"] == len(message["content"])
        match event["type"]:
            case "message_start":
                message = event["message"]
            case "content_block_start":
                assert block is None
                block = event["content_block"]
            case "content_block_delta":
                (name,) = event["delta"].keys() - {"type"}
                block[name] = block.get(name, "") + event["delta"][name]
            case "content_block_stop":
                if "partial_json" in block:
                    block["input"] = json.loads(block.pop("partial_json"))
                message["content"].append(block)
                block = None
            case "message_delta":
                message |= event["delta"] | {"usage": event["usage"], "route": event["route"]}
    assert [event["type"] for event in events[-2:]] == ["message_delta", "message_stop"] and block is None
    return message


def create(url, path, body, headers=None):
    """The reply to a request that is accepted, streamed or not."""
    reply = call(url, path, body, headers)
    assert reply.status == 200, reply.body
    if body.get("stream"):
        assert reply.headers["content-type"].startswith("text/event-stream")
        return (response_of_stream if path == RESPONSES else message_of_stream)(reply.body)
    kind = openai.types.responses.Response if path == RESPONSES else anthropic.types.Message
    return validated(kind, reply.json)
