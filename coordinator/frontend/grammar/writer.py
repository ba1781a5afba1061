"""Writes the llguidance grammar for a request's constraint and tool calls."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from jsonschema import Draft7Validator
from jsonschema.exceptions import best_match
from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from coordinator.frontend.chat.reply_format import (
    CALL_CLOSE,
    CALL_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    CallStyle,
    ReplyFormat,
    Thinking,
    Tool,
)
from coordinator.frontend.grammar.schemas import SchemaRewriter

# With free whitespace, a model that would rather not write what the schema demands pads for ever.
_ONE_LINE_JSON: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_OBJECT = {"type": "object"}


class GrammarWriter:
    """Writes one grammar. `needs_check` then says whether it admits outputs that break a schema."""

    def __init__(self, vocabulary: LLTokenizer, tag_ids: dict[str, int | None]) -> None:
        self._vocabulary = vocabulary
        self._tag_ids = tag_ids
        self.needs_check = False

    def write(self, kind: str | None, value: Any, reply: ReplyFormat) -> str:
        """`kind` names a field of Constraint, and `value` is that field as JSON."""
        parts = {}
        if kind and not reply.call_required:
            parts["output"] = (
                self._schema_grammar(value) if kind == "json_schema" else _constraint_grammar(kind, value)
            )
            if not reply.tools and reply.thinking is Thinking.OFF:
                return json.dumps({"grammars": [parts["output"]]})
        rules = [*self._start_rules(reply.thinking), *self._reply_rules(reply, has_constraint=bool(parts))]
        # A grammar for each schema keeps "#/$defs/..." pointing where its author meant.
        parts |= {f"arguments_{place}": self._arguments(tool) for place, tool in enumerate(reply.tools)}
        named = [{**part, "name": name} for name, part in parts.items()]
        return json.dumps({"grammars": [{"lark_grammar": "\n".join([*rules, r"TEXT: /(?s:.*)/"])}, *named]})

    def _schema_grammar(self, schema: object) -> dict[str, Any]:
        if not isinstance(schema, dict):
            raise ValueError("a schema must be a JSON object.")
        rewriter = SchemaRewriter(schema)
        try:
            grammar = _json_grammar(rewriter.rewrite())
        except (TypeError, AttributeError):
            raise ValueError(_malformed(schema)) from None
        self.needs_check |= rewriter.needs_check
        return grammar

    def _arguments(self, tool: Tool) -> dict[str, Any]:
        if tool.strict:
            return self._schema_grammar(tool.parameters)
        # The schema of a tool that is not strict is followed as far as it can be.
        with contextlib.suppress(Exception):
            grammar = _json_grammar(SchemaRewriter(tool.parameters, best_effort=True).rewrite())
            if not LLMatcher.validate_grammar(json.dumps({"grammars": [grammar]})):
                return grammar
        return _json_grammar(_ANY_OBJECT)

    def _start_rules(self, thinking: Thinking) -> list[str]:
        if thinking is Thinking.OFF:
            return ["start: reply"]
        thought = r'thought "\n\n"'
        opening = thought if thinking is Thinking.OPEN else f"({self._tag(THINK_OPEN)} {thought})?"
        return [f"start: {opening} reply", self._text_through("thought", THINK_CLOSE)]

    def _reply_rules(self, reply: ReplyFormat, has_constraint: bool) -> list[str]:
        if not reply.tools:
            return ["reply: @output"]
        tagged = reply.call_style is CallStyle.TAGGED
        member = "arguments" if tagged else "parameters"
        heads = (f'{{"name": "{tool.name}", "{member}": ' for tool in reply.tools)
        options = (f'{_literal(head)} @arguments_{place} "}}"' for place, head in enumerate(heads))
        rules = [f"call: {' | '.join(options)}"]
        if tagged:
            opening, rest = self._tag(CALL_OPEN), rf'"\n" call "\n" {self._tag(CALL_CLOSE)}'
            further = rf'("\n" {opening} {rest})*'
        else:
            opening, rest, further = "", "call", '("; " call)*'
        rules.append(f"calls: {rest} {further if reply.parallel_calls else ''}")
        if reply.call_required:
            return [*rules, f"reply: {opening} calls"]
        if has_constraint:
            return [*rules, f"reply: {opening} calls | @output"]
        if tagged:
            return [*rules, "reply: preamble calls | TEXT", self._text_through("preamble", CALL_OPEN)]
        return [*rules, r"reply: calls | /\s*[^{\s](?s:.*)/"]

    def _special_token(self, tag: str) -> str | None:
        """llguidance never matches text against a token that it takes for special."""
        token_id = self._tag_ids.get(tag)
        return (
            f"<[{token_id}]>"
            if token_id is not None and self._vocabulary.is_special_token(token_id)
            else None
        )

    def _tag(self, tag: str) -> str:
        return self._special_token(tag) or _literal(tag)

    def _text_through(self, rule: str, tag: str) -> str:
        token = self._special_token(tag)
        return f"{rule}: TEXT {token}" if token else f"{rule}[lazy]: TEXT {_literal(tag)}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _constraint_grammar(kind: str, value: Any) -> dict[str, Any]:
    match kind:
        case "json_object":
            return _json_grammar(_ANY_OBJECT)
        case "regex":
            return _only_grammar(LLMatcher.grammar_from_regex(value))
        case "choice":
            if not value:
                raise ValueError("it is empty. Give at least one string.")
            options = " | ".join(map(_literal, value))
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {options}"}
        case _:
            return {"lark_grammar": any_to_lark(value)}


def _malformed(schema: dict[str, Any]) -> str:
    fault = best_match(Draft7Validator(Draft7Validator.META_SCHEMA).iter_errors(schema))
    return f"at {fault.json_path}, {fault.message}." if fault else "a keyword has a value of the wrong type."


def _json_grammar(schema: dict[str, Any]) -> dict[str, Any]:
    return _only_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_ONE_LINE_JSON))


def _only_grammar(serialised: str) -> dict[str, Any]:
    (grammar,) = json.loads(serialised)["grammars"]
    return grammar
