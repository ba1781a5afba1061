"""Reads a request's tools, and describes them to a model whose chat template cannot."""

from __future__ import annotations

import json
import re
from typing import Any

from coordinator import limits
from coordinator.bad_input import bad_request, check_count, quoted
from coordinator.frontend.chat.reply_format import CALL_CLOSE, CALL_OPEN, Tool
from coordinator.frontend.strict_json import parse_json
from kvrelay_proto.errors import RelayError

Message = dict[str, Any]

_TOOL_NAME = re.compile(r'[^"\\\x00-\x1f]{1,256}')
_NO_PARAMETERS: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}


def read_tools(declared: object) -> tuple[Tool, ...]:
    if not isinstance(declared, list):
        raise bad_request("tools must be an array.", "tools")
    check_count("tools", len(declared), limits.MAX_TOOLS)
    tools: dict[str, Tool] = {}
    for place, entry in enumerate(declared):
        field = f"tools[{place}]"
        is_function = isinstance(entry, dict) and entry.get("type", "function") == "function"
        if not is_function or not isinstance(function := entry.get("function"), dict):
            raise bad_request(f'{field} must be {{"type": "function", "function": {{"name": ...}}}}.', field)
        name, parameters = function.get("name"), function.get("parameters")
        if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
            raise bad_request(
                f"{field} needs a name of 1 to 256 characters, with no quote or backslash.", field
            )
        if name in tools:
            raise bad_request(f"two tools are named {quoted(name)}.", field)
        strict = function.get("strict") is True
        schema: dict[str, Any]
        if _describes_object(parameters):
            schema = {**parameters, "type": "object"} if parameters else _NO_PARAMETERS
        elif strict:
            raise bad_request(f"the parameters of {field} must be the JSON schema of an object.", field)
        else:
            schema = {"type": "object"}
        tools[name] = Tool(name, schema, strict)
    return tuple(tools.values())


def _describes_object(parameters: Any) -> bool:
    if not isinstance(parameters, dict):
        return parameters is None
    named = parameters.get("type", "object")
    return "object" in (named if isinstance(named, list) else [named])


def parse_call_arguments(message: Message, field: str) -> None:
    """OpenAI's API sends an earlier call's arguments as a string, and templates want the object."""
    calls = message["tool_calls"]
    for call in calls if isinstance(calls, list) else [None]:
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise bad_request(f"{field}.tool_calls must be an array of calls with a function.name.", field)
        arguments = function.get("arguments") or {}
        try:
            function["arguments"] = parse_json(arguments, field) if isinstance(arguments, str) else arguments
        except RelayError:
            # A model wrote them, perhaps cut short, and the conversation must be able to go on.
            function["arguments"] = arguments


def with_tools_as_text(messages: list[Message], declared: list[Any]) -> list[Message]:
    """The conversation with its tools, calls and results written into ordinary turns."""
    rewritten = [_as_text(message) for message in messages]
    if not declared:
        return rewritten
    listing = "\n".join(json.dumps(entry["function"], ensure_ascii=False) for entry in declared)
    instructions = (
        f"You can call these functions:\n<tools>\n{listing}\n</tools>\n"
        f"To call one, reply in this form:\n{_tagged_call('function name', {'argument name': 'value'})}"
    )
    if rewritten[0]["role"] == "system":
        instructions = f"{rewritten.pop(0)['content']}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *rewritten]


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    functions = (call["function"] for call in message["tool_calls"])
    parts = [message["content"], *(_tagged_call(each["name"], each["arguments"]) for each in functions)]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}


def _tagged_call(name: str, arguments: object) -> str:
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"{CALL_OPEN}\n{call}\n{CALL_CLOSE}"
