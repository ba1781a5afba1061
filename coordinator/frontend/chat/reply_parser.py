"""Separates a reply's reasoning, content and tool calls as it streams.

The result does not depend on how the text is cut into pieces, so a streamed reply equals a whole one.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from coordinator.frontend.chat.reply_format import (
    CALL_CLOSE,
    CALL_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    CallStyle,
    ReplyFormat,
    Thinking,
)
from coordinator.frontend.strict_json import parse_json
from kvrelay_proto.errors import RelayError

_CALL_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass(slots=True)
class CallPiece:
    index: int
    # Only in a call's first piece.
    name: str | None
    arguments: str


@dataclass(slots=True)
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class _ObjectScanner:
    """Follows the nesting of a JSON object, a character at a time."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self._escaped = False

    def add(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif self.in_string:
            self._escaped = character == "\\"
            self.in_string = character != '"'
        elif character == '"':
            self.in_string = True
        elif character in "{[":
            self.depth += 1
        elif character in "}]":
            self.depth -= 1


class ReplyParser:
    """A state machine. Each state takes what it can of the unread text, and says whether to go on."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._tagged = reply_format.call_style is CallStyle.TAGGED
        self._unread = ""
        self._ended = False
        self._parsed = Parsed()
        self.call_count = 0
        # What was skipped on the way into a call, which is content after all if no call follows.
        self._skipped = ""
        self._call_source = ""
        self._scanner = _ObjectScanner()
        self._call_is_named = False
        self._in_arguments = False
        self._state: Callable[[], bool] = {
            Thinking.OFF: self._content_start,
            Thinking.MAY_OPEN: self._before_reasoning,
            Thinking.OPEN: self._reasoning_start,
        }[reply_format.thinking]

    def add(self, text: str, is_last: bool) -> Parsed:
        self._unread += text
        self._ended = is_last
        self._parsed = Parsed()
        while self._state():
            pass
        return self._parsed

    @property
    def is_inside_call(self) -> bool:
        return self._in_arguments

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _starts_with(self, marker: str, after: str = " \t\r\n") -> bool | None:
        """Whether `marker` is next, past any characters in `after`. None if it is too early to tell."""
        text = self._unread.lstrip(after)
        if text.startswith(marker):
            return True
        return None if marker.startswith(text) and not self._ended else False

    def _skip_through(self, marker: str) -> str:
        before, _, self._unread = self._unread.partition(marker)
        return before + marker

    def _take_text_before(self, marker: str) -> str:
        """Leaves the marker, or what may become it, with the newlines that lead up to it."""
        text = self._unread
        end = text.find(marker)
        if end < 0 and self._ended:
            self._unread = ""
            return text
        if end < 0:
            end = text.rfind(marker[0])
            if end < 0 or not marker.startswith(text[end:]):
                end = len(text)
        taken = text[:end].rstrip("\n")
        self._unread = text[len(taken) :]
        return taken

    def _before_reasoning(self) -> bool:
        opens = self._starts_with(THINK_OPEN)
        if opens:
            self._skip_through(THINK_OPEN)
        return opens is not None and self._go(self._reasoning_start if opens else self._content_start)

    def _reasoning_start(self) -> bool:
        self._unread = self._unread.lstrip("\n")
        return bool(self._unread) and self._go(self._reasoning)

    def _reasoning(self) -> bool:
        self._parsed.reasoning += self._take_text_before(THINK_CLOSE)
        if THINK_CLOSE not in self._unread:
            return False
        self._skip_through(THINK_CLOSE)
        return self._go(self._after_reasoning)

    def _after_reasoning(self) -> bool:
        # Only the blank line that templates put here: a grammar's output may start with one of its own.
        if self._unread in ("", "\n") and not self._ended:
            return False
        self._unread = self._unread.removeprefix("\n").removeprefix("\n")
        return self._go(self._content_start)

    def _content_start(self) -> bool:
        if not self._format.tools:
            return self._go(self._plain_content)
        return self._go(self._content_or_tag if self._tagged else self._before_call)

    def _plain_content(self) -> bool:
        self._add_content(self._unread)
        self._unread = ""
        return False

    def _content_or_tag(self) -> bool:
        self._add_content(self._take_text_before(CALL_OPEN))
        if CALL_OPEN not in self._unread:
            return False
        self._skipped = self._skip_through(CALL_OPEN)
        return self._go(self._before_call)

    def _before_call(self) -> bool:
        opens = self._starts_with("{")
        if opens is None:
            return False
        if not opens:
            return self._no_call()
        self._skipped += self._skip_through("{")[:-1]
        self._unread = "{" + self._unread
        self._scanner = _ObjectScanner()
        self._call_is_named = self._in_arguments = False
        return self._go(self._call)

    def _no_call(self) -> bool:
        self._add_content(self._skipped + self._call_source)
        self._skipped = self._call_source = ""
        return self._go(self._content_or_tag if self._tagged else self._plain_content)

    def _call(self) -> bool:
        scanner, text = self._scanner, self._unread
        for place, character in enumerate(text):
            scanner.add(character)
            if character == "<" and not scanner.in_string:
                # No JSON has this here: the model has left out a brace before the closing tag.
                self._unread = text[place:]
                return self._end_call()
            if self._in_arguments:
                self._add_arguments(character)
                self._in_arguments = scanner.depth > 1
            elif not self._call_is_named:
                self._call_source += character
                opens_member = character == "{" and scanner.depth == 2
                head = _CALL_HEAD.fullmatch(self._call_source) if opens_member else None
                if head and self._is_tool(head[1]):
                    self._start_call(head[1], "{")
                    self._in_arguments = True
            if scanner.depth == 0:
                self._unread = text[place + 1 :]
                return self._end_call()
        self._unread = ""
        return self._ended and self._end_call()

    def _end_call(self) -> bool:
        if not self._call_is_named:
            # Its keys came in another order, so it could not be streamed.
            call = _whole_call(self._call_source)
            if call is None or not self._is_tool(call[0]):
                return self._no_call()
            self._start_call(*call)
        return self._go(self._after_call)

    def _after_call(self) -> bool:
        closing = CALL_CLOSE if self._tagged else ";"
        closes = self._starts_with(closing)
        if closes:
            self._skip_through(closing)
        elif self._ended and closing.startswith(self._unread.lstrip()):
            self._unread = ""
        return closes is not None and self._go(self._between_calls)

    def _between_calls(self) -> bool:
        self._unread = self._unread.lstrip()
        return bool(self._unread) and self._go(self._content_start)

    def _is_tool(self, name: str) -> bool:
        # Without tags, only a known name tells a call from content in JSON.
        return self._tagged or any(tool.name == name for tool in self._format.tools)

    def _start_call(self, name: str, arguments: str) -> None:
        self._call_is_named = True
        self._skipped = self._call_source = ""
        self.call_count += 1
        if self._call_is_wanted():
            self._parsed.calls.append(CallPiece(self.call_count - 1, name, arguments))

    def _add_content(self, text: str) -> None:
        # Where a grammar allows only calls, any other text is the start of one that was cut short.
        if not self._format.call_required:
            self._parsed.content += text

    def _add_arguments(self, text: str) -> None:
        if self._call_is_wanted():
            if not self._parsed.calls:
                self._parsed.calls.append(CallPiece(self.call_count - 1, None, ""))
            self._parsed.calls[-1].arguments += text

    def _call_is_wanted(self) -> bool:
        return self._format.parallel_calls or self.call_count == 1


def _whole_call(source: str) -> tuple[str, str] | None:
    try:
        call = parse_json(source, "a tool call")
    except RelayError:
        return None
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
    if not isinstance(name, str) or not isinstance(arguments, dict | str):
        return None
    return name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
