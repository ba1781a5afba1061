"""Writes the llguidance grammar for a request's constraint and tool calls."""

from __future__ import annotations

import contextlib
import json
import re
from dataclasses import replace
from typing import Any

from jsonschema import Draft7Validator
from jsonschema.exceptions import best_match
from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from coordinator.frontend.chat.reply_format import NAME, CallFormat, ReplyFormat, Thinking, Tool
from coordinator.frontend.grammar.arguments import ArgumentRules
from coordinator.frontend.grammar.lark import LarkBuilder, json_grammar, literal, only_grammar
from coordinator.frontend.grammar.schemas import Schema, SchemaRewriter

_ANY_OBJECT = {"type": "object"}
_BLANK_LINE = r'"\n"? "\n"?'


class GrammarWriter:
    """Writes one grammar. `needs_check` then says whether it admits outputs that break a schema."""

    def __init__(self, vocabulary: LLTokenizer, tag_ids: dict[str, int]) -> None:
        """`tag_ids` has the added tokens that occur in the model's markers."""
        # llguidance never matches text against a token that it takes for special.
        self._lark = LarkBuilder(
            {tag: each for tag, each in tag_ids.items() if vocabulary.is_special_token(each)}
        )
        self.needs_check = False

    def write(self, kind: str | None, value: Any, reply: ReplyFormat) -> str:
        """`kind` names a field of Constraint, and `value` is that field as JSON."""
        lark, reasoning, output = self._lark, reply.reasoning, ""
        if kind and not reply.call_required:
            grammar = (
                json_grammar(self._rewritten(value))
                if kind == "json_schema"
                else _constraint_grammar(kind, value)
            )
            if reply.is_plain:
                return json.dumps({"grammars": [grammar]})
            output = lark.subgrammar(grammar)
        start = lark.rule(" | ".join(self._replies(reply, output)))
        if reply.thinking is not Thinking.OFF:
            # The parser drops one blank line. Text that may begin with a newline must follow all of it.
            gap = r'"\n" "\n"' if output and kind not in ("json_schema", "json_object") else _BLANK_LINE
            thought = f"{lark.text_through(reasoning.closing)} {'' if reasoning.content_opening else gap}"
            if reply.thinking is Thinking.MAY_OPEN:
                skipped = f"| {lark.marker(reasoning.closing)}" if reasoning.closes_unopened else ""
                thought = f"({self._opening(reasoning.opening)} {thought} {skipped})?"
            start = f"{thought} {start}"
        return lark.serialise(start)

    def _replies(self, reply: ReplyFormat, output: str) -> list[str]:
        """The alternatives for all that follows the reasoning."""
        lark = self._lark
        header = lark.marker(reply.reasoning.content_opening) if reply.thinking is not Thinking.OFF else ""
        if not reply.tools:
            return [f"{header} {output}"]
        call = reply.call_formats[0]
        if call.is_object and call.trigger:
            call = replace(call, opening=call.opening.rstrip("\n"))
        calls = self._calls(reply, call)
        opened = f"{self._opening(call.opening)} {calls}"
        if reply.call_required:
            return [opened]
        if output or header:
            return [opened, f"{header} {output or 'TEXT'}"]
        if call.trigger:
            return [f"{lark.text_through(call.opening.lstrip(), call.trigger)} {calls}", "TEXT"]
        first = (call.opening.strip() + call.head.replace(NAME, "a"))[0]
        self.needs_check |= first.isalpha()  # a reply that opens with a bare name cannot be told from text
        return [opened, "TEXT" if first.isalpha() else rf"/\s*[^{re.escape(first)}\s](?s:.*)/"]

    def _opening(self, marker: str) -> str:
        """The newlines before a marker depend on what precedes it, so they are optional."""
        text = marker.lstrip("\n")
        return r'"\n"? ' * (len(marker) - len(text)) + self._lark.marker(text)

    def _calls(self, reply: ReplyFormat, call: CallFormat) -> str:
        """All that follows the opening."""
        lark = self._lark
        options = []
        for tool in reply.tools:
            if call.is_object:
                head = lark.json_marker(call.head.replace(NAME, tool.name))
            else:
                head = f" {literal(tool.name)} ".join(map(lark.marker, call.head.split(NAME)))
            options.append(f"{head} {self._arguments(tool, call)}")
        one = f"{lark.rule(' | '.join(options))} {lark.marker(call.tail)}"
        marker = lark.marker
        if call.is_object and call.trigger:  # models differ in which tags they put on lines of their own
            one, marker = rf'"\n"? {one}', lark.marker_on_any_lines
        repeats = reply.parallel_calls and call.between is not None
        further = f"({marker(call.between or '')} {one})*" if repeats else ""
        return lark.rule(f"{one} {further} {marker(call.closing)}")

    def _arguments(self, tool: Tool, call: CallFormat) -> str:
        schema = self._rewritten(tool.parameters) if tool.strict else _best_effort(tool.parameters)
        if call.arguments == "json":
            return self._lark.subgrammar(json_grammar(schema))
        if error := tool.strict and LLMatcher.validate_grammar(
            json.dumps({"grammars": [json_grammar(schema)]})
        ):
            raise ValueError(error)
        rules = ArgumentRules(self._lark, call, schema)
        arguments = rules.arguments()
        self.needs_check |= tool.strict and rules.needs_check
        return arguments

    def _rewritten(self, schema: object) -> Schema:
        if not isinstance(schema, dict):
            raise ValueError("a schema must be a JSON object.")
        rewriter = SchemaRewriter(schema)
        try:
            rewritten = rewriter.rewrite()
        except (TypeError, AttributeError):
            raise ValueError(_malformed(schema)) from None
        self.needs_check |= rewriter.needs_check
        return rewritten


def _best_effort(schema: Schema) -> Schema:
    """The schema of a tool that is not strict is followed as far as it can be."""
    with contextlib.suppress(Exception):
        rewritten = SchemaRewriter(schema, best_effort=True).rewrite()
        if not LLMatcher.validate_grammar(json.dumps({"grammars": [json_grammar(rewritten)]})):
            return rewritten
    return _ANY_OBJECT


def _constraint_grammar(kind: str, value: Any) -> dict[str, Any]:
    match kind:
        case "json_object":
            return json_grammar(_ANY_OBJECT)
        case "regex":
            return only_grammar(LLMatcher.grammar_from_regex(value))
        case "choice":
            if not value:
                raise ValueError("it is empty. Give at least one string.")
            options = " | ".join(map(literal, value))
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {options}"}
        case _:
            return {"lark_grammar": any_to_lark(value)}


def _malformed(schema: dict[str, Any]) -> str:
    fault = best_match(Draft7Validator(Draft7Validator.META_SCHEMA).iter_errors(schema))
    return f"at {fault.json_path}, {fault.message}." if fault else "a keyword has a value of the wrong type."
