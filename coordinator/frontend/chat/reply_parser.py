"""Separates a reply's reasoning, content and tool calls as it streams, in any format of reply_format.py.

The result does not depend on how the text is cut into pieces, so a streamed reply equals a whole one.

transformers' `get_response_parser` is not used. It is missing from the older releases that kvrelay supports,
and needs a `response_template` that the tokenizer must ship. It streams a call as raw text and gives the
arguments only when the call ends, and no grammar can be written from its regexes.
"""

from __future__ import annotations

import functools
import json
import re
from dataclasses import dataclass, field

import regex

from coordinator.frontend.chat.arguments import TagReader, TagSyntax, read_json, read_keywords
from coordinator.frontend.chat.reply_format import CallFormat, ReasoningFormat, ReplyFormat, Thinking, units
from coordinator.frontend.chat.text_stream import (
    NAME_CHARACTERS,
    Markers,
    Reading,
    TextStream,
    marker_pattern,
)
from coordinator.frontend.strict_json import parse_json
from kvrelay_proto.errors import RelayError

_NEWLINE = regex.compile("\n")
_USUAL_NAME = re.compile(f"{NAME_CHARACTERS}+")
_SIMPLE_MEMBERS = r'(?:"(?:type|\w*id)"\s*:\s*(?:"[^"\\]*"|\d+)\s*,\s*)*'


@dataclass(slots=True)
class CallPiece:
    index: int
    # Only in a call's first piece.
    name: str | None
    arguments: str


@dataclass(slots=True)
class TextPiece:
    is_reasoning: bool
    text: str


@dataclass(slots=True)
class Parsed:
    # In the order in which the model wrote them. No text is empty.
    pieces: list[TextPiece | CallPiece] = field(default_factory=list)

    @property
    def reasoning(self) -> str:
        return "".join(
            [each.text for each in self.pieces if isinstance(each, TextPiece) and each.is_reasoning]
        )

    @property
    def content(self) -> str:
        return "".join(
            [each.text for each in self.pieces if isinstance(each, TextPiece) and not each.is_reasoning]
        )

    @property
    def calls(self) -> list[CallPiece]:
        return [each for each in self.pieces if isinstance(each, CallPiece)]


class _CallSyntax:
    """The patterns of one call format."""

    def __init__(self, call: CallFormat, name: str) -> None:
        self.format = call
        self.tags = TagSyntax(call) if call.arguments == "tags" else None
        if call.is_object:
            *_, last_key = keys = re.findall(r'"([^"]+)"\s*:', call.head)
            self.name_key = re.findall(r'"([^"]+)"\s*:\s*"\{name\}"', call.head)[0]
            self.argument_keys = (last_key, "arguments", "parameters")
            arguments = "|".join(map(regex.escape, self.argument_keys))
            self.object_head = regex.compile(
                rf'\{{\s*{_SIMPLE_MEMBERS}"{regex.escape(self.name_key)}"\s*:\s*"(?P<name>[^"\\]+)"\s*,\s*'
                rf'{_SIMPLE_MEMBERS}"(?:{arguments})"\s*:\s*(?P<rest>\{{)'
            )
            # Any other first key shows at once that the JSON is content, which can then stream.
            first_key = (
                "" if call.trigger else rf'\s*"(?:type|id|{arguments}|{"|".join(map(regex.escape, keys))})"'
            )
            head = rf"(?P<rest>\{{{first_key})"
        else:
            bracket = r"\(" if call.arguments == "keywords" and not call.quote else r"\{"
            follower = self.tags.follower if self.tags else bracket
            head = rf"{marker_pattern(call.head, name)}\s*(?P<rest>{follower})"
        self.first_call = rf"{marker_pattern(call.opening, name)}\s*{head}"
        self.at_start = regex.compile(rf"\s*{self.first_call}")
        between = call.closing + call.opening if call.between is None else call.between
        self.next_call = regex.compile(rf"\s*{marker_pattern(between, name)}\s*{head}")
        self.closing = [
            _after_spaces(unit) for unit in units(call.closing + call.ending) if not unit.isspace()
        ]


class _Syntax:
    """The patterns of a reply, which all requests to one model share."""

    def __init__(
        self, reasoning: ReasoningFormat, calls: tuple[CallFormat, ...], names: tuple[str, ...]
    ) -> None:
        """`names` are the tools' names that hold characters which would otherwise end a name."""
        name = "|".join([*map(regex.escape, names), f"{NAME_CHARACTERS}{{1,256}}?"])
        syntaxes = [_CallSyntax(each, name) for each in calls]
        self.bare = [each for each in syntaxes if not each.format.trigger]
        self.marked = [each for each in syntaxes if each.format.trigger]
        self.reasoning_opening = regex.compile(rf"[ \t\r\n]*{regex.escape(reasoning.opening.strip())}")
        self.reasoning_closing = _after_spaces(reasoning.closing)
        self.reasoning_ends = Markers.of(reasoning.closing, reasoning.content_opening)
        self.answer_opening = _after_spaces(reasoning.answer_tags[0]) if reasoning.answer_tags else None
        patterns = [(each.format.trigger[0], each.first_call) for each in self.marked]
        frames = (reasoning.opening, reasoning.content_opening, reasoning.closing, *reasoning.framing)
        self.frames = frames if reasoning.content_opening else ()
        patterns += [(each.strip()[0], marker_pattern(each)) for each in self.frames]
        self.in_content = Markers(patterns)
        self.in_answer = Markers(
            [*patterns, *((tag[0], regex.escape(tag)) for tag in reasoning.answer_tags[1:])]
        )


_syntax = functools.lru_cache(maxsize=256)(_Syntax)


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._schemas = {tool.name: tool.parameters for tool in reply_format.tools}
        unusual = tuple(name for name in self._schemas if not _USUAL_NAME.fullmatch(name))
        calls = reply_format.call_formats if reply_format.tools else ()
        self._syntax = _syntax(reply_format.reasoning, calls, unusual)
        self._text = TextStream()
        self._parsed = Parsed()
        self.call_count = 0
        self.is_inside_call = False
        self._reading = self._read_reply()

    def add(self, text: str, is_last: bool) -> Parsed:
        self._text.unread += text
        self._text.ended = is_last
        self._parsed = Parsed()
        next(self._reading, None)
        return self._parsed

    def _read_reply(self) -> Reading[None]:
        text, syntax, thinking = self._text, self._syntax, self._format.thinking
        markers = syntax.in_content
        if thinking is Thinking.OPEN or (
            thinking is Thinking.MAY_OPEN and (yield from text.skip(syntax.reasoning_opening))
        ):
            yield from self._read_reasoning()
            if syntax.answer_opening and (yield from text.skip(syntax.answer_opening)):
                yield from text.strip("\n")
                markers = syntax.in_answer
        elif self._format.reasoning.closes_unopened:
            yield from text.skip(syntax.reasoning_closing)
        trim = str.rstrip if markers.patterns else str
        # Whether no content has come since the reply began, or since a call or a message ended.
        at_start = True
        while True:
            if at_start and (yield from self._read_bare_calls()):
                continue
            number, found, padding = yield from text.until(markers, self._add_content, trim)
            if found is None:
                return
            if number < len(syntax.marked):
                at_start = yield from self._read_calls(syntax.marked[number], found)
                if not at_start:
                    self._add_content(padding + found[0][: found.start("rest") - found.start()])
            elif syntax.frames:
                frame = syntax.frames[number - len(syntax.marked)]
                self._add_content(padding.removesuffix(" " if frame.startswith(" ") else ""))
                at_start = frame != self._format.reasoning.content_opening
                if frame == self._format.reasoning.opening:
                    yield from self._read_reasoning()
            else:  # the tag that closes the answer
                yield from text.strip()

    def _read_reasoning(self) -> Reading[None]:
        text = self._text
        yield from text.strip("\n")
        number, found, _ = yield from text.until(
            self._syntax.reasoning_ends, self._add_reasoning, lambda part: part.rstrip("\n")
        )
        if found and number:  # the answer's header, which is read as usual
            text.unread = found[0] + text.unread
        # Only the blank line that templates put here: a grammar's output may start with one of its own.
        yield from text.skip(_NEWLINE)
        yield from text.skip(_NEWLINE)

    def _read_bare_calls(self) -> Reading[bool]:
        for syntax in self._syntax.bare:
            found = yield from self._text.skip(syntax.at_start)
            if found is None:
                continue
            if (yield from self._read_calls(syntax, found)):
                return True
            self._text.unread = found[0][: found.start("rest")] + self._text.unread
        return False

    def _read_calls(self, syntax: _CallSyntax, start: regex.Match) -> Reading[bool]:
        """Returns false, having read nothing more, if no call follows the opening after all."""
        text = self._text
        if not (yield from self._read_call(syntax, start)):
            return False
        while found := (yield from text.skip(syntax.next_call)):
            if not (yield from self._read_call(syntax, found)):
                text.unread = found[0][: found.start("rest")] + text.unread
                break
        else:
            text.drop_if_cut_short(syntax.next_call)
        for tag in syntax.closing:
            if not (yield from text.skip(tag)):
                text.drop_if_cut_short(tag)
        yield from text.strip()
        return True

    def _read_call(self, syntax: _CallSyntax, start: regex.Match) -> Reading[bool]:
        if syntax.format.is_object:
            return (yield from self._read_object(syntax))
        text, name = self._text, start["name"]
        if not self._is_tool(syntax, name):
            return False
        self._start_call(name)
        if syntax.tags:
            reading = TagReader(text, self._add_arguments, syntax.tags, self._schemas.get(name, {})).read()
        elif syntax.format.arguments == "keywords":
            reading = read_keywords(text, self._add_arguments, syntax.format.quote)
        else:
            reading = read_json(text, self._add_arguments)
        self.is_inside_call = not (yield from reading)
        return True

    def _read_object(self, syntax: _CallSyntax) -> Reading[bool]:
        text = self._text
        if head := (yield from text.peek(syntax.object_head)):
            if not self._is_tool(syntax, head["name"]):
                return False
            text.unread = text.unread[head.start("rest") :]
            self._start_call(head["name"])
            self.is_inside_call = not (yield from read_json(text, self._add_arguments))
            yield from read_json(text, len, depth=1)
            return True
        # Its keys came in another order, so it cannot be streamed.
        parts: list[str] = []
        yield from read_json(text, parts.append)
        call = _whole_call("".join(parts), syntax)
        if call is None or not self._is_tool(syntax, call[0]):
            text.unread = "".join(parts) + text.unread
            return False
        self._start_call(call[0])
        self._add_arguments(call[1])
        self.is_inside_call = False
        return True

    def _is_tool(self, syntax: _CallSyntax, name: str) -> bool:
        # Without a marker, only a known name tells a call from content.
        return bool(syntax.format.trigger) or name in self._schemas

    def _start_call(self, name: str) -> None:
        self.call_count += 1
        self.is_inside_call = True
        if self._call_is_wanted():
            self._parsed.pieces.append(CallPiece(self.call_count - 1, name, ""))

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._parsed.pieces.append(TextPiece(True, text))

    def _add_content(self, text: str) -> None:
        # Where a grammar allows only calls, any other text is the start of one that was cut short.
        if text and not self._format.call_required:
            self._parsed.pieces.append(TextPiece(False, text))

    def _add_arguments(self, text: str) -> None:
        if text and self._call_is_wanted():
            pieces = self._parsed.pieces
            if pieces and isinstance(pieces[-1], CallPiece):
                pieces[-1].arguments += text
            else:
                pieces.append(CallPiece(self.call_count - 1, None, text))

    def _call_is_wanted(self) -> bool:
        return self._format.parallel_calls or self.call_count == 1


def _after_spaces(marker: str) -> regex.Pattern:
    return regex.compile(rf"\s*{marker_pattern(marker)}")


def _whole_call(source: str, syntax: _CallSyntax) -> tuple[str, str] | None:
    try:
        call = parse_json(source, "a tool call")
    except RelayError:
        return None
    name = call.get(syntax.name_key)
    arguments: object = next((call[key] for key in syntax.argument_keys if call.get(key) is not None), {})
    if not isinstance(name, str) or not isinstance(arguments, dict | str):
        return None
    return name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
