"""How a model writes reasoning and tool calls, as data that the parser and the grammar both read."""

from __future__ import annotations

import dataclasses
import enum
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

# These stay in every output's text, even where they are special tokens.
MARKERS = frozenset(("<think>", "</think>", "<tool_call>", "</tool_call>"))

# In a format's text, these stand for the tool's name, the call's id, its number, and words without meaning.
NAME, ID, INDEX, ANY = "{name}", "{id}", "{index}", "{any}"
# This stands for an argument's key, in a closing tag that repeats it.
KEY = "{key}"
PLACEHOLDER = re.compile(r"(\{(?:name|id|index|any|key)\})")
_UNIT = re.compile(r"\s|[<\[]?[^\s<>\[\]]+[>\]]?|.")

Call = tuple[str, dict[str, Any]]


def units(text: str) -> list[str]:
    """Splits text into tags, words and single spaces, so that comparing two texts never cuts a tag."""
    return _UNIT.findall(text)


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls are written as: opening, call, (between, call)..., closing. A call is: head, arguments, tail."""

    opening: str
    head: str
    tail: str = ""
    # None if a reply has one call at most.
    between: str | None = None
    closing: str = ""
    # json: an object. tags: key_open, key, value_open, value, value_close for each argument, with strings
    # left bare. keywords: (key="value") as in Python, or {key:value} with strings inside `quote`.
    arguments: Literal["json", "tags", "keywords"] = "json"
    key_open: str = ""
    value_open: str = ""
    # Replaces value_open before a value that is no string, if the format tells the two apart.
    json_open: str = ""
    value_close: str = ""
    # Set if objects and arrays are nested tags, and not JSON. It is the key of each item of an array.
    item_key: str = ""
    # Whether a string may stand in an XML CDATA section.
    has_cdata: bool = False
    separator: str = ""
    quote: str = ""
    sorts_keys: bool = False
    # What the template adds after the closing. Gemma opens the result there, and its models stop at that.
    ending: str = ""

    @property
    def is_object(self) -> bool:
        """Whether a call is one JSON object, whose members a model may write in any order."""
        return self.head.startswith("{") and not self.head.startswith(NAME)

    @property
    def trigger(self) -> str:
        """The start of the opening, which tells calls from text. If empty, calls can only open a reply."""
        taken = ""
        for unit in units(PLACEHOLDER.split(self.opening)[0].lstrip()):
            taken += unit
            if any(map(str.isalpha, unit)):
                return taken
        return ""

    def write(self, calls: Sequence[Call], first_index: int = 0) -> str:
        between = f"{self.closing}\n{self.opening}" if self.between is None else self.between
        text = ""
        for index, (name, arguments) in enumerate(calls, first_index):
            values = {NAME: name, ID: f"call{index:05}", INDEX: str(index), ANY: ""}
            head, tail = (
                "".join(values.get(part, part) for part in PLACEHOLDER.split(each))
                for each in ((between if text else self.opening) + self.head, self.tail)
            )
            text += head + self._write_arguments(arguments) + tail
        return text + self.closing

    def _write_arguments(self, arguments: dict[str, Any]) -> str:
        if self.arguments == "json":
            return _json(arguments)
        if self.quote:
            return self.write_quoted(arguments)
        if self.arguments == "keywords":
            return f"({self.separator.join(f'{key}={_json(value)}' for key, value in arguments.items())})"
        return self._write_tags(arguments)

    def _write_tags(self, members: dict[str, Any] | list[Any]) -> str:
        pairs = []
        for key, value in (
            members.items() if isinstance(members, dict) else ((self.item_key, each) for each in members)
        ):
            if isinstance(value, str):
                text = self.value_open + value
            elif self.item_key and isinstance(value, dict | list):
                text = self.value_open + self._write_tags(value)
            else:
                text = (self.json_open or self.value_open) + _json(value)
            pairs.append(self.key_open + key + text + self.value_close.replace(KEY, key))
        return self.separator.join(pairs)

    def write_quoted(self, value: Any) -> str:
        """A value as Gemma writes it: JSON with bare keys, and with strings that need no escapes."""
        if isinstance(value, dict):
            members = (f"{key}{self.value_open}{self.write_quoted(each)}" for key, each in value.items())
            return f"{{{self.separator.join(members)}}}"
        if isinstance(value, list):
            return f"[{self.separator.join(map(self.write_quoted, value))}]"
        return self.quote + value + self.quote if isinstance(value, str) else _json(value)


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    opening: str
    closing: str
    # Set if a reply is a series of messages, as in Harmony, where the answer has a header of its own.
    content_opening: str = ""
    # The other text around such messages, which belongs to none of them.
    framing: tuple[str, ...] = ()
    # The tags that some models put around an answer that follows reasoning.
    answer_tags: tuple[str, ...] = ()
    # Whether a reply without reasoning begins with the closing alone.
    closes_unopened: bool = False


HERMES = CallFormat(
    opening="<tool_call>\n",
    head='{"name": "{name}", "arguments": ',
    tail="}",
    between="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
)
THINK = ReasoningFormat("<think>", "</think>")


class Thinking(enum.Enum):
    """The model's state at the end of the prompt."""

    OFF = enum.auto()
    MAY_OPEN = enum.auto()
    OPEN = enum.auto()


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    strict: bool


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """What one request's replies may hold besides plain text."""

    thinking: Thinking = Thinking.OFF
    # All of these are parsed. A grammar enforces the first.
    call_formats: tuple[CallFormat, ...] = (HERMES,)
    tools: tuple[Tool, ...] = ()
    call_required: bool = False
    parallel_calls: bool = True
    # Whether the reply is a message of its own. Otherwise it continues the prompt's text.
    is_new_message: bool = False
    reasoning: ReasoningFormat = THINK

    @property
    def is_plain(self) -> bool:
        return not self.tools and self.thinking is Thinking.OFF

    def to_json(self) -> str:
        """Only the fields that a grammar depends on."""
        tools = [(tool.name, tool.parameters, tool.strict) for tool in self.tools]
        calls = [dataclasses.astuple(each) for each in self.call_formats] if tools else []
        reasoning = dataclasses.astuple(self.reasoning)
        fields = (self.thinking.value, calls, tools, self.call_required, self.parallel_calls, reasoning)
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))

    @classmethod
    def from_json(cls, source: str) -> ReplyFormat:
        thinking, calls, tools, required, parallel, reasoning = json.loads(source)
        return cls(
            Thinking(thinking),
            tuple(CallFormat(*each) for each in calls),
            tuple(Tool(*each) for each in tools),
            required,
            parallel,
            reasoning=ReasoningFormat(*_with_tuples(reasoning)),
        )


PLAIN = ReplyFormat()


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_tuples(fields: list[Any]) -> list[Any]:
    return [tuple(each) if isinstance(each, list) else each for each in fields]
