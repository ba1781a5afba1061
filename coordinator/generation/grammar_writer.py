"""Writes the llguidance grammar that holds an answer to a constraint or to tool calls."""

from __future__ import annotations

import json
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from coordinator.text.reply_format import (
    CALL_CLOSE,
    CALL_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    CallStyle,
    ReplyFormat,
    Thinking,
)

# With free whitespace, a model that would rather not write what the schema demands pads for ever.
_ONE_LINE_JSON: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_OBJECT = {"type": "object"}


class GrammarWriter:
    def __init__(self, vocabulary: LLTokenizer, tag_ids: dict[str, int | None]) -> None:
        self._vocabulary = vocabulary
        self._tag_ids = tag_ids

    def write(self, kind: str | None, value: Any, reply: ReplyFormat) -> str:
        """`kind` names a field of Constraint, and `value` is that field as JSON."""
        parts = {}
        if kind and not reply.call_required:
            parts["answer"] = _constraint_grammar(kind, value)
            if not reply.tools and reply.thinking is Thinking.OFF:
                return json.dumps({"grammars": [parts["answer"]]})
        rules = [*self._start_rules(reply.thinking), *self._reply_rules(reply, has_answer=bool(parts))]
        schemas = [
            tool.parameters if tool.strict or reply.call_required else _ANY_OBJECT for tool in reply.tools
        ]
        # A grammar for each schema keeps "#/$defs/..." pointing where its author meant.
        parts |= {f"arguments_{place}": _schema_grammar(schema) for place, schema in enumerate(schemas)}
        named = [{**part, "name": name} for name, part in parts.items()]
        return json.dumps({"grammars": [{"lark_grammar": "\n".join([*rules, r"TEXT: /(?s:.*)/"])}, *named]})

    def _start_rules(self, thinking: Thinking) -> list[str]:
        if thinking is Thinking.OFF:
            return ["start: reply"]
        thought = r'thought "\n\n"'
        opening = thought if thinking is Thinking.OPEN else f"({self._tag(THINK_OPEN)} {thought})?"
        return [f"start: {opening} reply", self._text_through("thought", THINK_CLOSE)]

    def _reply_rules(self, reply: ReplyFormat, has_answer: bool) -> list[str]:
        if not reply.tools:
            return ["reply: @answer"]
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
        if has_answer:
            return [*rules, f"reply: {opening} calls | @answer"]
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
            return _schema_grammar(_ANY_OBJECT)
        case "json_schema":
            return _schema_grammar(value)
        case "regex":
            return _only_grammar(LLMatcher.grammar_from_regex(value))
        case "choice":
            if not value:
                raise ValueError("it is empty. Give at least one string.")
            options = " | ".join(map(_literal, value))
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {options}"}
        case _:
            return {"lark_grammar": any_to_lark(value)}


def _schema_grammar(schema: object) -> dict[str, Any]:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object.")
    return _only_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_ONE_LINE_JSON))


def _only_grammar(serialised: str) -> dict[str, Any]:
    (grammar,) = json.loads(serialised)["grammars"]
    return grammar
