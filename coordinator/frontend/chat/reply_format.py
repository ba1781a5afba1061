"""How a model writes reasoning and tool calls, as its chat template shows."""

from __future__ import annotations

import enum
import json
from dataclasses import dataclass
from typing import Any

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
MARKERS = frozenset((THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE))


class CallStyle(enum.Enum):
    # Hermes and Qwen: <tool_call>{"name": ..., "arguments": {...}}</tool_call>, anywhere in the reply.
    TAGGED = enum.auto()
    # Llama 3: {"name": ..., "parameters": {...}} is the reply, with ";" between calls.
    BARE = enum.auto()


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
    call_style: CallStyle = CallStyle.TAGGED
    tools: tuple[Tool, ...] = ()
    call_required: bool = False
    parallel_calls: bool = True
    # Whether the reply is a message of its own. Otherwise it continues the prompt's text.
    is_new_message: bool = False

    def to_json(self) -> str:
        """Only the fields that a grammar depends on."""
        tools = [(tool.name, tool.parameters, tool.strict) for tool in self.tools]
        fields = (self.thinking.value, self.call_style.value, tools, self.call_required, self.parallel_calls)
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))

    @classmethod
    def from_json(cls, source: str) -> ReplyFormat:
        thinking, style, tools, required, parallel = json.loads(source)
        return cls(
            Thinking(thinking), CallStyle(style), tuple(Tool(*each) for each in tools), required, parallel
        )


PLAIN = ReplyFormat()
