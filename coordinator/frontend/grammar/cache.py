"""Compiles each grammar once, in another process, and remembers the most recent ones."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from coordinator import limits
from coordinator.bad_input import bad_request, check_count
from coordinator.frontend.chat.reply_format import ReplyFormat, Tool
from coordinator.frontend.grammar.compiler_pool import CompilerPool, Outcome
from coordinator.frontend.strict_json import parse_json
from coordinator.frontend.tokenizer import ModelTokenizer
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import inference_pb2

_REMEMBERED_GRAMMARS = 64

# The team is a part of it, so that a hit's speed does not tell what another has asked for.
_Key = tuple[bytes, str, str]


@dataclass(frozen=True, slots=True)
class Grammar:
    # Empty if the output is unconstrained.
    serialised: str = ""
    # Set if the grammar admits outputs that break the schema. It takes a whole output's tokens, and raises.
    check: Callable[[Sequence[int]], Awaitable[None]] | None = None


@dataclass(slots=True)
class _Compilation:
    task: asyncio.Task[Outcome]
    requests: int = 0


class GrammarCache:
    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer
        # Serialised now, because that holds the GIL for too long to do beside live streams.
        setup = tokenizer.tokenizer_json(), next(iter(tokenizer.eos_token_ids), None), tokenizer.marker_ids
        self._pool = CompilerPool(json.dumps(setup).encode())
        self._compiled: LRUCache[_Key, Outcome] = LRUCache(_REMEMBERED_GRAMMARS)
        self._compiling: dict[_Key, _Compilation] = {}

    async def compile(
        self, constraint: inference_pb2.Constraint, reply: ReplyFormat, team: str = ""
    ) -> Grammar:
        """Cancelling this ends the compilation, unless another request waits for the same one."""
        if not (_kind(constraint) or reply.call_required or any(tool.strict for tool in reply.tools)):
            return Grammar()
        if not self._tokenizer.eos_token_ids:
            raise bad_request("structured output needs an end-of-text token, which this model lacks.")
        check_count("the schema or grammar", constraint.ByteSize(), limits.MAX_GRAMMAR_BYTES, "bytes")
        if reply.call_required and not all(tool.strict for tool in reply.tools):
            try:
                return await self._grammar(constraint, reply, team)
            except RelayError:
                pass  # a tool that is not strict never fails a request, so try without its schema
        tools = (tool if tool.strict else Tool(tool.name, {"type": "object"}, False) for tool in reply.tools)
        return await self._grammar(constraint, dataclasses.replace(reply, tools=tuple(tools)), team)

    async def _grammar(self, constraint: inference_pb2.Constraint, reply: ReplyFormat, team: str) -> Grammar:
        reply_json = reply.to_json()
        check_count("tools", len(reply_json), limits.MAX_GRAMMAR_BYTES, "bytes of schemas")
        key = constraint.SerializeToString(), reply_json, team
        outcome = self._compiled.get(key) or await self._compile(key, lambda: _task(constraint, reply))
        self._compiled[key] = outcome
        if "error" in outcome:
            what = "tools" if reply.call_required else _kind(constraint) or "tools"
            raise bad_request(f"the {what} cannot be used: {_shortened(outcome['error'].strip())}")
        if reply.is_plain and not outcome["needs_check"]:
            return Grammar(outcome["grammar"])
        check = functools.partial(self._check, constraint, reply, outcome["needs_check"])
        return Grammar(outcome["grammar"], check)

    async def _compile(self, key: _Key, make_task: Callable[[], Any]) -> Outcome:
        if key not in self._compiling:
            running = self._pool.run(make_task, size=sum(map(len, key)))
            self._compiling[key] = _Compilation(asyncio.create_task(running))
        compilation = self._compiling[key]
        compilation.requests += 1
        try:
            return await asyncio.shield(compilation.task)
        finally:
            compilation.requests -= 1
            if not compilation.requests:
                del self._compiling[key]
                compilation.task.cancel()

    async def _check(
        self,
        constraint: inference_pb2.Constraint,
        reply: ReplyFormat,
        needs_check: bool,
        token_ids: Sequence[int],
    ) -> None:
        table = self._tokenizer.token_bytes(skip_special_tokens=True, keep_markers=not reply.is_plain)
        output = b"".join([table[token_id] for token_id in token_ids]).decode(errors="replace")
        was_free = self._escaped_grammar(reply, output, token_ids)
        if not (needs_check or was_free):
            return

        def make_task() -> dict[str, Any]:
            return {**_task(constraint, reply), "output": output, "was_free": was_free}

        # The tokens are generated already, so this is never refused. The limit on requests bounds it.
        outcome = await self._pool.run(make_task, size=0, may_refuse=False)
        if "error" in outcome:
            raise bad_request(
                f"the output cannot be checked against its schema: {_shortened(outcome['error'])}"
            )
        if outcome["violation"]:
            raise bad_request(
                "the model's output broke a rule of the schema that no grammar can enforce "
                f"({_shortened(outcome['violation'])}). Try another seed, "
                "state the rule in the prompt, or take it out of the schema."
            )

    def _escaped_grammar(self, reply: ReplyFormat, output: str, token_ids: Sequence[int]) -> bool:
        """Whether the parser may find a marker in text that the grammar left free."""
        if reply.is_plain:
            return False
        enforced, *others = reply.call_formats
        # A grammar knows a tag only by its token, and a model can also spell it in pieces.
        ends_of_text = f"{reply.reasoning.closing} {enforced.trigger} {enforced.value_close} {enforced.quote}"
        tags = ((tag, each) for tag, each in self._tokenizer.marker_ids.items() if tag in ends_of_text)
        if any(output.count(tag) > token_ids.count(each) for tag, each in tags):
            return True
        # It also knows only the first of the formats that are parsed.
        known = output.count(enforced.trigger) if enforced.trigger else 0
        starts = {each.trigger or each.opening for each in others} - {enforced.trigger or enforced.opening}
        is_free = any(tool.strict for tool in reply.tools) and not reply.call_required
        return is_free and any(output.count(start) > known for start in starts)


def _kind(constraint: inference_pb2.Constraint) -> str | None:
    kind = constraint.WhichOneof("kind")
    return None if kind == "json_object" and not constraint.json_object else kind


def _task(constraint: inference_pb2.Constraint, reply: ReplyFormat) -> dict[str, Any]:
    kind = _kind(constraint)
    value: Any = kind and getattr(constraint, kind)
    if kind == "json_schema":
        value = parse_json(value, "the schema")
    elif kind == "choice":
        value = list(value.values)
    return {"kind": kind, "value": value, "reply": reply.to_json()}


def _shortened(message: str) -> str:
    """llguidance quotes the grammar in the middle of its messages, and gives the cause at either end."""
    return message if len(message) <= 500 else f"{message[:250]} ... {message[-250:]}"
