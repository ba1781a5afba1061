"""Shows the Responses API's tools to a model as plain functions, and maps its calls back.

No chat template has namespaces or free-text tools. A namespace becomes a prefix of its tools' names, and a
custom tool becomes a function of one string.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from pydantic_core import from_json

from coordinator import limits
from coordinator.bad_input import bad_request, check_count, quoted
from coordinator.frontend.http.conversation import Json, function_tool, json_or_empty
from coordinator.frontend.http.responses import bodies

_CUSTOM_ARGUMENT = "input"


@dataclass(frozen=True, slots=True)
class Callee:
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    is_custom: bool = False


class ToolCatalog:
    def __init__(self, body: bodies.ResponsesBody) -> None:
        # By namespace and name. A tool that an item declares again keeps its place.
        self._declared: dict[tuple[str, str], tuple[bodies.FunctionTool | bodies.CustomTool, str]] = {}
        self._declare(body.tools)
        for item in body.input:
            if item["type"] == "additional_tools" or item["type"] == "tool_search_output":
                self._declare(item["tools"])
        check_count("tools", len(self._declared), limits.MAX_TOOLS)
        self._shown_names: dict[tuple[str, str], str] = {}
        self._callees: dict[str, Callee] = {}
        # Tools outside namespaces come first, so that they keep their own names.
        for namespace, name in sorted(self._declared, key=lambda key: bool(key[0])):
            shown = _prefixed(namespace, name)
            while shown in self._callees:
                shown += "_"
            self._shown_names[namespace, name] = shown
            tool, _ = self._declared[namespace, name]
            self._callees[shown] = Callee(name, namespace, tool.type == "custom")

    def functions(self, allowed: Iterable[bodies.AllowedTool] | None = None) -> list[Json]:
        """The tools as a Chat declares them."""
        keys = self._declared.keys() if allowed is None else self._allowed(allowed)
        return [
            _function(self._shown_names[key], *declared)
            for key, declared in self._declared.items()
            if key in keys
        ]

    def shown_name(self, namespace: str, name: str) -> str:
        """An earlier call may be of a tool that is no longer declared."""
        return self._shown_names.get((namespace, name)) or _prefixed(namespace, name)

    def chosen_name(self, choice: bodies.NamedTool) -> str:
        return self._shown_names[self._chosen(choice.namespace, choice.name)]

    def callee(self, shown_name: str) -> Callee:
        """Models sometimes drop the prefix. A name that is no tool's goes to the client, to be answered."""
        if shown_name in self._callees:
            return self._callees[shown_name]
        named = [each for each in self._callees.values() if each.name == shown_name]
        return named[0] if len(named) == 1 else Callee(shown_name)

    def _declare(self, tools: Iterable[bodies.Tool]) -> None:
        seen = set()
        for entry in tools:
            if isinstance(entry, bodies.HostedTool):
                continue
            namespace, members, note = "", [entry], ""
            if isinstance(entry, bodies.NamespaceTool):
                namespace, members = entry.name, list(entry.tools)
                if entry.description:
                    note = f"About the {_prefixed(namespace, '*')} tools: {entry.description}"
            for tool in members:
                assert not isinstance(tool, bodies.NamespaceTool)
                key = namespace, tool.name
                if key in seen:
                    raise bad_request(f"two tools are named {quoted(_prefixed(*key))}.", "tools")
                seen.add(key)
                self._declared[key], note = (tool, note), ""  # only the first tool carries the note

    def _allowed(self, allowed: Iterable[bodies.AllowedTool]) -> set[tuple[str, str]]:
        keys = set()
        for entry in allowed:
            if entry.type == "namespace":
                keys |= {key for key in self._declared if key[0] == entry.name}
            elif entry.type in ("function", "custom"):
                keys.add(self._chosen(entry.namespace, entry.name))
        return keys

    def _chosen(self, namespace: str, name: str) -> tuple[str, str]:
        """OpenAI's tool_choice has no namespace, and its Agents SDK writes one as `namespace.name`."""
        if (namespace, name) in self._declared:
            return namespace, name
        keys = [key for key in self._declared if not namespace and name in (key[1], ".".join(key))]
        if len(keys) != 1:
            fault = "is in several namespaces. Give its namespace too" if keys else "is not in tools"
            raise bad_request(f"tool_choice names {quoted(name)}, which {fault}.", "tool_choice")
        return keys[0]


def custom_arguments(text: str) -> str:
    return json_or_empty({_CUSTOM_ARGUMENT: text})


def custom_input(arguments: str) -> str:
    """The one string of a call, under whatever name the model gave it. Anything else is passed as it is."""
    try:
        members = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    if isinstance(members, dict):
        values = [members[_CUSTOM_ARGUMENT]] if _CUSTOM_ARGUMENT in members else list(members.values())
        if len(values) == 1 and isinstance(values[0], str):
            return values[0]
    return arguments


def _prefixed(namespace: str, name: str) -> str:
    # Not a dot, which some models' call formats use themselves.
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _function(shown_name: str, tool: bodies.FunctionTool | bodies.CustomTool, note: str) -> Json:
    description = "\n\n".join(filter(None, (tool.description, note)))
    if isinstance(tool, bodies.FunctionTool):
        return function_tool(shown_name, description, tool.parameters, tool.strict)
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    grammar = tool.format
    if grammar.type == "grammar" and grammar.syntax == "regex":
        text["pattern"] = f"^(?:{grammar.definition})$"
    elif grammar.type == "grammar":
        text["description"] += f" It must follow this Lark grammar:\n{grammar.definition}"
    parameters = {
        "type": "object",
        "properties": {_CUSTOM_ARGUMENT: text},
        "required": [_CUSTOM_ARGUMENT],
        "additionalProperties": False,
    }
    return function_tool(shown_name, description, parameters, strict="pattern" in text)
