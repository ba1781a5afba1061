"""Writes the rules for a tool's arguments in the formats that are not JSON, from its rewritten schema.

Whatever such a format writes as JSON is left to llguidance. The rules here cover the keys, strings without
quotes or escapes, and Gemma's objects and arrays.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from coordinator.frontend.chat.reply_format import KEY, CallFormat
from coordinator.frontend.grammar.lark import LarkBuilder, json_grammar, literal
from coordinator.frontend.grammar.schemas import KEY_FORMATS, Schema

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    **KEY_FORMATS,
    "time": f"^{_TIME}$",
    "date-time": f"{KEY_FORMATS['date'].removesuffix('$')}T{_TIME}$",
    "email": r"^[\w.+-]{1,64}@([a-zA-Z0-9-]{1,63}\.){1,4}[a-zA-Z]{2,24}$",
}
# For a value that may also be a bare string, and so must be one lexeme with it.
_BESIDE_STRINGS = {
    "null": '"null"',
    "boolean": "/true|false/",
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?/",
    "array": r"/\[(?s:.*)\]/",
    "object": r"/\{(?s:.*)\}/",
}


class ArgumentRules:
    """`needs_check` says afterwards whether the rules admit arguments that break the schema."""

    def __init__(self, lark: LarkBuilder, call: CallFormat, schema: Schema) -> None:
        self._lark = lark
        self._call = call
        self._schema = schema
        self._recursive: dict[str, str] = {}
        self.needs_check = False

    def arguments(self) -> str:
        call = self._call
        objects = [arm for arm in self._arms(self._schema) if arm["type"] == "object"]
        members = self._any_of([self._members(arm) for arm in objects])
        if call.arguments == "tags":
            return members
        return f'"{{" {members} "}}"' if call.quote else f'"(" {members} ")"'

    def _members(self, schema: Schema) -> str:
        """The listed properties in order or, if there are none, any others."""
        lark, call = self._lark, self._call
        self._note_unenforced(schema, "properties", "required", "additionalProperties")
        separator = lark.marker(call.separator)
        others, required = schema.get("additionalProperties", True), schema.get("required", [])
        properties = schema.get("properties", {})
        properties = properties | {key: others for key in required if key not in properties}
        if not properties:
            others = next(iter(schema.get("patternProperties", {}).values()), others)
            if others is False:
                return '""'
            member = self._member(KEY, others)
            return lark.rule(f"({member} ({separator} {member})*)?")
        # From the last property back: the members from here on, as the first ones and after another.
        first = later = '""'
        for key in sorted(properties, key=str.lower)[::-1] if call.sorts_keys else reversed(properties):
            if properties[key] is False and key not in required:
                continue
            member = self._member(key, properties[key])
            is_optional = key not in required
            first = lark.rule(f"{member} {later}" + (f" | {first}" if is_optional else ""))
            later = lark.rule(f"({separator} {member}){'?' if is_optional else ''} {later}")
        return first

    def _member(self, key: str, schema: Any) -> str:
        """KEY stands for any key."""
        lark, call = self._lark, self._call
        if call.arguments == "tags":
            value = self._rule_for([key, schema], lambda: self._tag_value(key, schema))
        elif call.quote:
            value = f"{lark.marker(call.value_open)} {self._quoted_value(schema)}"
        else:
            value = f"{lark.marker(call.value_open)} {self._json(schema, self._arms(schema))}"
        return lark.rule(
            f"{lark.marker(call.key_open)} {lark.marker(KEY) if key == KEY else literal(key)} {value}"
        )

    def _rule_for(self, subject: object, write: Callable[[], str]) -> str:
        """One rule for each subject, so that a schema may refer to itself."""
        key = json.dumps(subject)
        if key not in self._recursive:
            self._recursive[key] = name = self._lark.declare()
            self._lark.define(name, write())
        return self._recursive[key]

    def _tag_value(self, key: str, schema: Any) -> str:
        lark, call = self._lark, self._call
        opening, closing = lark.marker(call.value_open), call.value_close.replace(KEY, key)
        arms = self._arms(schema)
        strings = [self._string(arm) for arm in arms if arm["type"] == "string"]
        nested = [arm for arm in arms if call.item_key and arm["type"] in ("object", "array")]
        others = [arm for arm in arms if arm["type"] != "string" and arm not in nested]
        self.needs_check |= bool(nested) and len(arms) > 1  # an empty value may be any of them
        if nested and "TEXT" in strings and not lark.has_special_token(call.key_open):
            return f"{opening} {self._text_or_tags(closing)}"
        options = []
        for arm in nested:
            inner = (
                self._members(arm)
                if arm["type"] == "object"
                else self._items(arm, partial(self._member, call.item_key))
            )
            options.append(f"{opening} {inner} {lark.marker(closing)}")
        if strings and others and not call.json_open:
            # The parser reads text that looks like one of the other types as that type.
            self.needs_check |= others != [{"type": "null"}]
            strings += [_BESIDE_STRINGS[arm["type"]] for arm in others]
        elif others:
            value = self._json(schema if others == arms else {"anyOf": others}, others)
            options.append(f"{lark.marker(call.json_open) or opening} {value} {lark.marker(closing)}")
        if "TEXT" in strings:
            options.append(f"{opening} {lark.text_through(closing.lstrip())}")
        elif strings:
            options.append(f"{opening} {lark.text_through(closing, text=lark.terminal(' | '.join(strings)))}")
        return self._any_of(options)

    def _text_or_tags(self, closing: str) -> str:
        """Any value, and its closing tag.

        The lexer cannot back out of free text, so one lexeme reads to the next tag, opening or closing.
        """
        lark, call = self._lark, self._call
        first = self._rule_for([KEY, True], lambda: self._tag_value(KEY, True))
        children = f"{lark.marker(KEY)} {first} {self._member(KEY, True)}* {lark.marker(closing)}"
        end = lark.marker(closing.removeprefix(call.key_open))
        return f"{lark.text_through(call.key_open)} ({end} | {children})"

    def _quoted_value(self, schema: Any) -> str:
        return self._rule_for(
            schema, lambda: self._any_of([self._quoted_arm(arm) for arm in self._arms(schema)])
        )

    def _quoted_arm(self, arm: Schema) -> str:
        lark, call = self._lark, self._call
        if arm["type"] == "string":
            return f"{lark.marker(call.quote)} {lark.text_through(call.quote, text=self._string(arm))}"
        if arm["type"] not in ("object", "array"):
            return lark.subgrammar(json_grammar(arm))
        if "enum" in arm:
            return self._any_of([lark.marker(call.write_quoted(each)) for each in arm["enum"]])
        if arm["type"] == "object":
            return f'"{{" {self._members(arm)} "}}"'
        return f'"[" {self._items(arm, self._quoted_value)} "]"'

    def _items(self, schema: Schema, write: Callable[[Any], str]) -> str:
        self._note_unenforced(schema, "items", "prefixItems", "minItems", "maxItems")
        separator, least = self._lark.marker(self._call.separator), schema.get("minItems", 0)
        fixed = [write(each) for each in schema.get("prefixItems", [])][: schema.get("maxItems")]
        most = len(fixed) if schema.get("items") is False else schema.get("maxItems")
        if most == len(fixed):
            return f" {separator} ".join(fixed)
        item = write(schema.get("items", True))
        start = fixed or [item]
        items = f" {separator} ".join(start)
        if most != len(start):
            counts = f"{max(0, least - len(start))},{'' if most is None else most - len(start)}"
            items += f" ({separator} {item}){{{counts}}}"
        return items if least else f"({items})?"

    def _json(self, schema: Any, arms: list[Schema]) -> str:
        """Also admits Python's constants, which many templates write."""
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        if '"$ref"' in json.dumps(schema):
            schema = {**schema, "$defs": self._schema["$defs"]}
        constants = {"boolean": '"True" | "False"', "null": '"None"'}
        words = [constants[arm["type"]] for arm in arms if arm["type"] in constants and "enum" not in arm]
        return self._any_of([self._lark.subgrammar(json_grammar(schema)), *words])

    def _string(self, schema: Schema) -> str:
        """A terminal for the string's own characters."""
        self._note_unenforced(schema, "enum", "minLength", "maxLength", "patterns", "format")
        parts = []
        if "enum" in schema:
            parts.append(f"({' | '.join(map(literal, schema['enum']))})")
        if "minLength" in schema or "maxLength" in schema:
            parts.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/")
        for pattern in filter(None, [*schema.get("patterns", []), _FORMATS.get(schema.get("format", ""))]):
            if terminal := _pattern_terminal(pattern):
                parts.append(terminal)
            else:
                self.needs_check = True
        return self._lark.terminal(" & ".join(parts)) if parts else "TEXT"

    def _arms(self, schema: Any) -> list[Schema]:
        """The schema as alternatives that each have one type, and neither references nor combinations."""
        if not isinstance(schema, dict):
            return self._arms({}) if schema else []
        own = dict(schema)
        parts = [*own.pop("allOf", [])]
        if "$ref" in own:
            parts.append(self._schema["$defs"][own.pop("$ref").rpartition("/")[2]])
        choices = [self._arms(part) for part in parts]
        if "anyOf" in own:
            choices.append([arm for each in own.pop("anyOf") for arm in self._arms(each)])
        arms = _by_type(own)
        for others in choices:
            arms = [both for one in arms for other in others if (both := self._both(one, other))]
        return arms

    def _both(self, one: Schema, other: Schema) -> Schema | None:
        types = {one["type"], other["type"]}
        if len(types) > 1 and types != {"integer", "number"}:
            return None
        both = {**one, **other, "type": min(types)}
        for key in one.keys() & other.keys() - {"type"}:
            if key in ("required", "patterns"):
                both[key] = [*one[key], *other[key]]
            elif one[key] != other[key]:
                self.needs_check = True
                both[key] = one[key] | other[key] if key == "properties" else both[key]
        return both

    def _note_unenforced(self, schema: Schema, *enforced: str) -> None:
        self.needs_check |= bool(schema.keys() - {"type", *enforced})

    def _any_of(self, options: list[str]) -> str:
        if not options:
            raise ValueError("no value fits a part of the schema.")
        return self._lark.rule(" | ".join(options))


def _by_type(schema: Schema) -> list[Schema]:
    schema = {key: value for key, value in schema.items() if key not in ("$defs", "x-guidance")}
    if "pattern" in schema:
        schema["patterns"] = [schema.pop("pattern")]
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    named = schema.get("type", _TYPES)
    arms = [{**schema, "type": each} for each in ([named] if isinstance(named, str) else named)]
    if "enum" not in schema:
        return arms
    kinds = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
    for arm in arms:
        kind = arm["type"].replace("integer", "number")
        arm["enum"] = [each for each in schema["enum"] if kinds.get(type(each), "null") == kind]
    return [arm for arm in arms if arm["enum"]]


def _pattern_terminal(pattern: str) -> str | None:
    """A schema's pattern may match any part of a string, and a terminal matches all of it."""
    body = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
    # In "^a|b$", each anchor holds for one arm only.
    outline = re.sub(r"\\.|\[(?:\\.|[^\]])*\]", "", body)
    while (flatter := re.sub(r"\([^()]*\)", "", outline)) != outline:
        outline = flatter
    if "|" in outline and body != pattern:
        return None
    before, after = (
        "" if anchored else "(?s:.*)" for anchored in (pattern[:1] == "^", not pattern.endswith(body))
    )
    terminal = f"/{before}({regex_to_lark(body, 'dw')}){after}/"
    return None if LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {terminal}")) else terminal
