"""Reads a request's tools, and describes them to a model whose chat template cannot."""

from __future__ import annotations

import json
import re
from typing import Any

from coordinator import limits
from coordinator.bad_input import bad_request, check_count, quoted
from coordinator.frontend.chat.reply_format import CallFormat, Tool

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


def check_calls(calls: object, field: str) -> None:
    for call in calls if isinstance(calls, list) else [None]:
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise bad_request(f"{field}.tool_calls must be an array of calls with a function.name.", field)


def with_optional_members(declared: list[Any]) -> list[Any]:
    """The tools with the members that OpenAI's API lets a client leave out, and many templates need."""
    filled = []
    for entry in declared:
        function = {key: value for key, value in entry["function"].items() if value is not None}
        parameters = function.get("parameters")
        parameters = {"type": "object", "properties": {}} | (
            parameters if isinstance(parameters, dict) else {}
        )
        function = {"name": function["name"], "description": "", **function, "parameters": parameters}
        filled.append({"type": "function", "function": function})
    return filled


def describe_tools(declared: list[Any], call_format: CallFormat) -> str:
    listing = "\n".join(json.dumps(entry["function"], ensure_ascii=False) for entry in declared)
    example = call_format.write([("function_name", {"argument_name": "value"})]).strip()
    return (
        f"You can call these functions:\n<tools>\n{listing}\n</tools>\n"
        f"To call one, reply in this form:\n{example}"
    )
