"""Reads a call's arguments in any format, and emits them as JSON while they arrive.

Each reader returns whether the arguments were complete. Those that were cut short stay unclosed, so that no
client takes them for whole.
"""

from __future__ import annotations

import functools
import json
import re
from typing import Any

import regex

from coordinator.frontend.chat.reply_format import KEY, CallFormat, units
from coordinator.frontend.chat.text_stream import (
    KEY_PATTERN,
    Emit,
    Markers,
    Reading,
    TextStream,
    marker_pattern,
)
from coordinator.frontend.strict_json import parse_json
from kvrelay_proto.errors import RelayError

Schema = dict[str, Any]

_IN_STRING, _OUTSIDE_STRING = re.compile(r'["\\]'), re.compile(r'["{}\[\]<]')
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
# Deeper tags are read as text, which bounds the recursion.
_MAX_TAG_DEPTH = 32
_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[^ux])"
_PYTHON_STRING_ENDS = {
    # Some templates do not escape quotes, so one ends a string only where a value can end.
    quote: Markers([(quote, rf"{quote}(?P<rest>\s*[,:)}}\]])"), ("\\", _ESCAPE)])
    for quote in "\"'"
}
_CDATA, _CDATA_END = regex.compile(r"<!\[CDATA\["), Markers.of("]]>")


def read_json(text: TextStream, emit: Emit, depth: int = 0) -> Reading[bool]:
    """Reads to the end of an object, of which `depth` levels are open already."""
    in_string, place = False, 0
    while True:
        source = text.unread
        while found := (_IN_STRING if in_string else _OUTSIDE_STRING).search(source, place):
            character, place = found[0], found.end()
            if character == "\\":
                place += 1
            elif character == '"':
                in_string = not in_string
            elif character in "{[":
                depth += 1
            else:
                depth -= 1
                # No JSON has "<" here: the model has left out a brace before the closing tag.
                if character == "<" or not depth:
                    place -= character == "<"
                    emit(source[:place])
                    text.unread = source[place:]
                    return character != "<"
        emit(source)
        text.unread, place = "", max(0, place - len(source))
        if text.ended:
            return False
        yield


class TagSyntax:
    """The patterns of a format that puts each argument between tags."""

    def __init__(self, call: CallFormat) -> None:
        opens = f"(?P<plain>{marker_pattern(call.value_open)})"
        if call.json_open:
            opens += f"|{marker_pattern(call.json_open)}"
        key = marker_pattern(call.separator + call.key_open) + f"(?P<key>{KEY_PATTERN})"
        self.pair = regex.compile(
            rf"\s*(?:{key}|{key.removeprefix(marker_pattern(call.separator))})(?:{opens})"
        )
        self.format = call
        self.padding = regex.compile(regex.escape(call.value_open[len(call.value_open.rstrip()) :]))
        self.end_padding = call.value_close[: -len(call.value_close.lstrip())]
        firsts = (each.split() for each in (call.key_open, call.separator, call.closing, call.between or ""))
        # What may follow the name or a value. A closing tag before anything else is part of its value.
        self.follower = "|".join(regex.escape(units(words[0])[0]) for words in firsts if words)

    def value_ends(self, key: str) -> Markers:
        call = self.format
        follower = "" if KEY in call.value_close else rf"(?P<rest>\s*(?:{self.follower}))"
        return _value_ends(call.value_close.strip().replace(KEY, key), follower, call.closing.strip())


@functools.lru_cache(maxsize=1024)
def _value_ends(value_close: str, follower: str, closing: str) -> Markers:
    ends = [(value_close[0], marker_pattern(value_close) + follower)]
    if len(closing.split()) > 1:  # a model may forget to close its last value
        ends.append((closing[0], f"(?P<rest>{marker_pattern(closing)})"))
    return Markers(ends)


class TagReader:
    """The schema says which values are strings, as the text does not."""

    def __init__(self, text: TextStream, emit: Emit, syntax: TagSyntax, schema: Schema) -> None:
        self._text = text
        self._emit = emit
        self._syntax = syntax
        self._root = schema

    def read(self) -> Reading[bool]:
        return self._read_members(_alternatives([self._root], self._root), is_array=False, depth=0)

    def _read_members(self, schemas: list[Schema], is_array: bool, depth: int) -> Reading[bool]:
        text, emit, comma = self._text, self._emit, ""
        emit("[" if is_array else "{")
        while pair := (yield from text.skip(self._syntax.pair)):
            key = pair["key"].strip()
            emit(comma if is_array else f"{comma}{_json(key)}: ")
            comma = ", "
            members = [
                each.get("items")
                if is_array
                else _member(each.get("properties"), key) or each.get("additionalProperties")
                for each in schemas
            ]
            if self._syntax.format.json_open:
                members = [{"type": "string"}] if pair["plain"] is not None else []
            if not (yield from self._read_value(key, _alternatives(members, self._root), depth)):
                return False
        if text.drop_if_cut_short(self._syntax.pair):
            return False
        emit("]" if is_array else "}")
        return True

    def _read_value(self, key: str, schemas: list[Schema], depth: int) -> Reading[bool]:
        text, syntax, call = self._text, self._syntax, self._syntax.format
        types, ends = _types(schemas), syntax.value_ends(key)
        containers = types & {"array", "object"}
        yield from text.skip(syntax.padding)
        may_nest = call.item_key and types != {"string"} and depth < _MAX_TAG_DEPTH
        if may_nest and (child := (yield from text.peek(syntax.pair))):
            is_array = child["key"] == call.item_key and containers != {"object"}
            if not (yield from self._read_members(schemas, is_array, depth + 1)):
                return False
            return (yield from text.until(ends, len))[1] is not None

        def trim(value: str) -> str:
            return value.removesuffix(syntax.end_padding)

        is_cdata = call.has_cdata and (yield from text.skip(_CDATA))
        if is_cdata or types == {"string"}:
            self._emit('"')
            if is_cdata:
                yield from text.until(_CDATA_END, self._emit_string)
            _, end, _ = yield from text.until(ends, self._emit_string, trim)
            value = '"'
        else:
            parts: list[str] = []
            _, end, _ = yield from text.until(ends, parts.append, trim)
            value = _typed("".join(parts), types)
            if value == '""' and containers and "string" not in types:
                value = "[]" if "array" in types else "{}"
        self._emit(value if end else "")
        return end is not None

    def _emit_string(self, part: str) -> None:
        self._emit(_escaped(part))


def read_keywords(text: TextStream, emit: Emit, quote: str = "") -> Reading[bool]:
    """Reads Python's call syntax and literals, or Gemma's, whose strings stand inside `quote`."""
    key_token, value_token, string_end = _keyword_syntax(quote)
    closers: list[str] = []
    wants_key, comma = False, ""
    while token := (yield from text.skip(key_token if wants_key else value_token)):
        mark = token["mark"]
        if mark == ",":
            wants_key, comma = closers[-1] == "}", ", "
            continue
        if mark in ("}", "]", ")"):
            emit(closers.pop())
            if not closers:
                return True
        elif mark in (":", "="):
            emit(": ")
        elif mark in ("{", "[", "("):
            is_object = mark == "{" or (mark == "(" and not closers)
            emit(comma + ("{" if is_object else "["))
            closers.append("}" if is_object else "]")
            wants_key, comma = is_object, ""
            continue
        elif mark:
            emit(comma + '"')
            if not (yield from _read_string(text, emit, _PYTHON_STRING_ENDS.get(mark, string_end))):
                return False
            emit('"')
        else:
            word = token["word"].strip()
            emit(comma + (_json(word) if wants_key else _scalar(word) or _json(word)))
        wants_key, comma = False, ""
    text.unread = ""
    return False


@functools.cache
def _keyword_syntax(quote: str) -> tuple[regex.Pattern, regex.Pattern, Markers]:
    marks = "|".join(map(regex.escape, filter(None, [quote, *"\"',:={}[]()"])))
    key, value = (
        regex.compile(rf"\s*+(?:(?P<mark>{marks})|(?P<word>[^{ends}]+)(?P<rest>[{ends}]))")
        for ends in (r",:=)}", r",)}\]")
    )
    return key, value, Markers.of(quote)


def _read_string(text: TextStream, emit: Emit, ends: Markers) -> Reading[bool]:
    while True:
        number, found, _ = yield from text.until(ends, lambda part: emit(_escaped(part)))
        if found is None or number == 0:
            return found is not None
        escape = found[0]
        if escape[1] == "x":
            emit(rf"\u00{escape[2:]}")
        else:
            emit(escape if escape[1] in '"\\/bfnrtu' else "'" if escape[1] == "'" else _escaped(escape))


def _typed(source: str, types: set[str]) -> str:
    """The value as JSON. Text that is no value of the wanted types stays a string."""
    literal = _scalar(source.strip()) or _from_python(source.strip())
    if literal and ("string" not in types or _type(json.loads(literal)) in types - {"string"}):
        return literal
    return _json(source)


def _scalar(source: str) -> str | None:
    """The source, if it is JSON or one of Python's constants."""
    try:
        parse_json(source, "an argument")
    except RelayError:
        return _CONSTANTS.get(source.lower())
    return source.removeprefix("\ufeff")


def _from_python(source: str) -> str | None:
    """Some templates print a list or a dict as Python does, and their models have learned that."""
    if not source.startswith(("[", "{")):
        return None
    parts: list[str] = []
    text = TextStream(source, ended=True)
    next(read_keywords(text, parts.append), None)
    return None if text.unread else _scalar("".join(parts))


def _types(schemas: list[Schema]) -> set[str]:
    """The JSON types that the schemas allow. Empty if they do not say."""
    types: set[str] = set()
    for each in schemas:
        named, listed = each.get("type"), [each["const"]] if "const" in each else each.get("enum")
        types.update(
            name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)
        )
        types.update(map(_type, listed) if isinstance(listed, list) else ())
        types.update(["null"] if each.get("nullable") is True else ())
    return {"number" if name == "integer" else name for name in types}


def _alternatives(schemas: list[Any], root: Schema) -> list[Schema]:
    """The schemas, and all that they refer to or combine. A tool's schema may be malformed in any way."""
    found: dict[int, Schema] = {}
    while schemas:
        if not isinstance(schema := schemas.pop(), dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            schemas += arms if isinstance(arms := schema.get(keyword), list) else ()
        if isinstance(reference := schema.get("$ref"), str):
            schemas.append(functools.reduce(_member, reference.split("/")[1:], root))
    return list(found.values())


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _type(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    return _json(text)[1:-1]
