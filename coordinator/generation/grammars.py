"""Writes and checks the llguidance grammar that holds an answer to a constraint or to tool calls."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from coordinator import limits
from coordinator.bad_input import bad_request, check_count
from coordinator.text.model_text import ModelText
from coordinator.text.reply_format import (
    CALL_CLOSE,
    CALL_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    CallStyle,
    ReplyFormat,
    Thinking,
)
from coordinator.text.strict_json import parse_json
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import inference_pb2

# With free whitespace, a model that would rather not write what the schema demands pads for ever.
_ONE_LINE_JSON: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_OBJECT = {"type": "object"}
_REMEMBERED_GRAMMARS = 64

_compilers = ThreadPoolExecutor(2, "kvrelay-grammar")


class Grammars:
    def __init__(self, text: ModelText) -> None:
        self._text = text
        self._valid: OrderedDict[tuple[bytes, str], str] = OrderedDict()
        self._vocabulary: llguidance.LLTokenizer | None = None
        # Built now, because building it holds the GIL for too long to do beside live streams.
        if text.eos_token_ids:
            with contextlib.suppress(ValueError):
                self._vocabulary = llguidance.LLTokenizer(
                    text.tokenizer_json(), eos_token=text.eos_token_ids[0], slices=[]
                )

    async def for_request(self, constraint: inference_pb2.Constraint, reply: ReplyFormat) -> str:
        """The serialised grammar, or "" if the answer is free."""
        if not (_kind(constraint) or reply.call_required or any(tool.strict for tool in reply.tools)):
            return ""
        check_count("the schema or grammar", constraint.ByteSize(), limits.MAX_GRAMMAR_BYTES, "bytes")
        key = constraint.SerializeToString(), repr(reply)
        grammar = self._valid.get(key)
        if grammar is None:
            loop = asyncio.get_running_loop()
            grammar = await loop.run_in_executor(_compilers, self._compile, constraint, reply)
        self._valid[key] = grammar
        self._valid.move_to_end(key)
        if len(self._valid) > _REMEMBERED_GRAMMARS:
            self._valid.popitem(last=False)
        return grammar

    def _compile(self, constraint: inference_pb2.Constraint, reply: ReplyFormat) -> str:
        if self._vocabulary is None:
            raise bad_request(
                "structured output needs a byte-level or byte-fallback tokenizer and an end-of-text token, "
                "which this model lacks."
            )
        what = (
            "the tools' schemas"
            if reply.call_required or not _kind(constraint)
            else f"the {_kind(constraint)}"
        )
        try:
            grammar = self._write(constraint, reply)
        except RelayError:
            raise
        except Exception as error:  # the GBNF converter raises plain Exception
            raise bad_request(f"{what} cannot be used: {str(error)[:500]}") from None
        # Compiling and masking release the GIL. The first mask finds a grammar that no text fits.
        matcher = LLMatcher(
            self._vocabulary, grammar, log_level=0, limits=llguidance.LLParserLimits(verbose_errors=False)
        )
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            raise bad_request(f"{what} cannot be used: {matcher.get_error().strip()[:500]}")
        return grammar

    def _write(self, constraint: inference_pb2.Constraint, reply: ReplyFormat) -> str:
        parts = {}
        if _kind(constraint) and not reply.call_required:
            parts["answer"] = _constraint_grammar(constraint)
            if not reply.tools and reply.thinking is Thinking.OFF:
                return json.dumps({"grammars": [parts["answer"]]})
        rules = [*self._start_rules(reply.thinking), *self._reply_rules(reply, has_answer=bool(parts))]
        schemas = [
            tool.parameters if tool.strict or reply.call_required else _ANY_OBJECT for tool in reply.tools
        ]
        check_count("tools", len(json.dumps(schemas)), limits.MAX_GRAMMAR_BYTES, "bytes of schemas")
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
        token_id = self._text.token_id(tag)
        if token_id is None or self._vocabulary is None or not self._vocabulary.is_special_token(token_id):
            return None
        return f"<[{token_id}]>"

    def _tag(self, tag: str) -> str:
        return self._special_token(tag) or _literal(tag)

    def _text_through(self, rule: str, tag: str) -> str:
        token = self._special_token(tag)
        return f"{rule}: TEXT {token}" if token else f"{rule}[lazy]: TEXT {_literal(tag)}"


def _kind(constraint: inference_pb2.Constraint) -> str | None:
    kind = constraint.WhichOneof("kind")
    return None if kind == "json_object" and not constraint.json_object else kind


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _constraint_grammar(constraint: inference_pb2.Constraint) -> dict[str, Any]:
    match _kind(constraint):
        case "json_object":
            return _schema_grammar(_ANY_OBJECT)
        case "json_schema":
            return _schema_grammar(parse_json(constraint.json_schema, "the schema"))
        case "regex":
            return _only_grammar(LLMatcher.grammar_from_regex(constraint.regex))
        case "choice":
            if not constraint.choice.values:
                raise ValueError("it is empty. Give at least one string.")
            options = " | ".join(map(_literal, constraint.choice.values))
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {options}"}
        case _:
            return {"lark_grammar": any_to_lark(constraint.grammar)}


def _schema_grammar(schema: object) -> dict[str, Any]:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object.")
    return _only_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_ONE_LINE_JSON))


def _only_grammar(serialised: str) -> dict[str, Any]:
    (grammar,) = json.loads(serialised)["grammars"]
    return grammar
