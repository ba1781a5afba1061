"""Learns how a model writes its replies, by rendering made-up ones through its chat template.

The made-up names and values are easy to find in the result, and the text around them is the format.
A format counts only if the parser then reads other calls, as the template renders them, back exactly.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from coordinator.frontend.chat.known_formats import CALL_FORMATS, HARMONY, LLAMA, REASONING_FORMATS, Family
from coordinator.frontend.chat.reply_format import (
    HERMES,
    ID,
    INDEX,
    KEY,
    NAME,
    PLACEHOLDER,
    THINK,
    Call,
    CallFormat,
    ReasoningFormat,
    ReplyFormat,
    Thinking,
    Tool,
    units,
)
from coordinator.frontend.chat.reply_parser import ReplyParser

Message = dict[str, Any]

QUESTION, ANSWER, THOUGHT = "Zquestion", "Zanswer", "Zthought"
_FIRST, _SECOND = "zfirst", "zsecond"
_TYPES = {"zb": "string", "za": "string", "zc": "integer", "zd": "array", "ze": "boolean"}
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "A value."} for key, kind in _TYPES.items()},
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _SCHEMA}}
    for name in (_FIRST, _SECOND)
]
# The keys are out of order, to show whether the template sorts them.
CALLS: list[Call] = [(_FIRST, {"zb": "Zvalueb", "za": "Zvaluea"}), (_SECOND, {"zb": "Zvaluec"})]
_NUMBER: Call = (_FIRST, {"zc": 7531})
_ARRAY: Call = (_FIRST, {"zd": [7531]})
_CHECK: list[Call] = [(_SECOND, {"za": "12", "zc": 3, "zd": ["a b", {"k": "c"}], "ze": True}), CALLS[0]]
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
# Reasoning goes into a list of content blocks, and under no key of the message.
IN_BLOCKS = "content"


class Prober:
    def __init__(self, render: Callable[..., str], source: str, end_tokens: Sequence[str]) -> None:
        """`render` takes the messages and the template's other variables."""
        self._render = render
        self.source = source
        self.end_tokens = end_tokens

    def render(
        self, messages: list[Message], tools: bool = False, opens: bool = True, **variables: Any
    ) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(
                messages, tools=TOOLS if tools else None, add_generation_prompt=opens, **variables
            )
        except Exception:  # a template is a program, and can fail in any way
            return ""

    def after_question(self, reply: Message | None, tools: bool = False, **variables: Any) -> str:
        """The text that follows a user's message: the reply, or without one the generation prompt."""
        messages = [turn("user", QUESTION), *([reply] if reply else [])]
        return self.render(messages, tools, reply is None, **variables).partition(QUESTION)[2]


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def with_reasoning(message: Message, key: str, reasoning: str) -> Message:
    if key != IN_BLOCKS:
        return {**message, key: reasoning}
    text = [{"type": "text", "text": message["content"]}] if message["content"] else []
    return {**message, "content": [{"type": "thinking", "thinking": reasoning}, *text]}


@dataclass(frozen=True, slots=True)
class CallInput:
    """The form in which a template takes earlier calls."""

    arguments_as_text: bool = False
    # Kimi's templates print only the id, which must then hold the name.
    name_in_id: bool = False

    def message(self, calls: Sequence[Call], content: str = "") -> Message:
        entries = [
            {
                "id": f"functions.{name}:{index}" if self.name_in_id else f"Zcallid0{index}",
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": json.dumps(values) if self.arguments_as_text else values,
                },
            }
            for index, (name, values) in enumerate(calls)
        ]
        return {**turn("assistant", content), "tool_calls": entries}


def learn_reasoning(prober: Prober) -> tuple[ReasoningFormat | None, str | None]:
    """The format of reasoning, and the key of a message under which the template takes it."""
    key, shown, variables = _find_reasoning_key(prober)
    prompt = prober.after_question(None, **variables)
    plain = prober.after_question(turn("assistant", ANSWER), **variables)
    header, _, ending = plain.removeprefix(prompt).partition(ANSWER)
    # A template without a generation prompt leaves the role's name here, which is no header of the answer.
    if not (plain.startswith(prompt) and "<" in header and "assistant" not in header.lower()):
        header = ""
    before, _, after = shown.partition(THOUGHT)
    found = next((each for each in REASONING_FORMATS.values() if each.opening in before), None)
    if found is None and ANSWER in after and (closing := after.partition(ANSWER)[0].strip()):
        opening = before[len(_common_start(before, prompt)) :].rstrip() or "".join(
            units(before.rstrip())[-1:]
        )
        if closing != header.strip():
            closing = closing.removesuffix(header.strip()).strip()
        found = ReasoningFormat(opening, closing) if opening.strip() else None
    found = found or _named_reasoning(prober.source)
    if found is THINK:
        asked = prober.render([turn("user", QUESTION)], enable_thinking=True, thinking=True)
        tagged = (each for each in REASONING_FORMATS.values() if each.answer_tags)
        found = next((each for each in tagged if all(tag in asked for tag in each.answer_tags)), THINK)
    if found and before.removeprefix(prompt).rstrip() == "\n" + found.opening:
        found = replace(found, opening="\n" + found.opening)
    if found and header.strip() == found.closing and found.opening not in prompt:
        found = replace(found, closes_unopened=True)
    is_empty_reasoning = found and (found.closing in header or found.opening in header)
    if header and not is_empty_reasoning and not (found and found.content_opening):
        framing = tuple(unit for unit in units(ending.strip())[:1] if unit.startswith("<"))
        found = replace(found or THINK, content_opening=header, framing=framing)
    return found, key


def _named_reasoning(source: str) -> ReasoningFormat | None:
    """Many templates never render reasoning, but take it out of earlier turns, so they name its tags."""
    for each in REASONING_FORMATS.values():
        if each.opening in source or (each.closing in source and not each.content_opening):
            return each
    return None


def _find_reasoning_key(prober: Prober) -> tuple[str | None, str, dict[str, Any]]:
    """Some templates render reasoning only before calls, or only while thinking is on."""
    replies = turn("assistant", ANSWER), CallInput().message(CALLS[:1])
    switches: tuple[dict[str, Any], ...] = {}, {"enable_thinking": True, "thinking": True}
    for reply, variables, key in itertools.product(replies, switches, (*_REASONING_KEYS, IN_BLOCKS)):
        if key == IN_BLOCKS or key in prober.source:
            shown = prober.after_question(
                with_reasoning(reply, key, THOUGHT), "tool_calls" in reply, **variables
            )
            if THOUGHT in shown and not re.search(f"['\"]{THOUGHT}", shown):  # not the blocks printed whole
                return key, shown, variables
    return None, "", {}


@dataclass(frozen=True, slots=True)
class LearnedCalls:
    formats: Family
    # None if the template cannot render calls in these formats, so that kvrelay writes them as content.
    input: CallInput | None = None
    # Whether kvrelay chose the format, and so must describe it to the model along with the tools.
    is_fallback: bool = False


def learn_calls(prober: Prober, reasoning: ReasoningFormat | None, forced: Family | None) -> LearnedCalls:
    renders_calls = False
    for as_text, name_in_id in itertools.product((False, True), repeat=2):
        probe = _CallProbe(prober, reasoning, CallInput(as_text, name_in_id))
        if not probe.reply(CALLS[:1]):
            continue
        renders_calls = True
        own = probe.derive()
        if own and not probe.reads_back((own,)):
            own = None
        family = next(filter(probe.reads_back, [forced] if forced else CALL_FORMATS.values()), ())
        if not family and (forced or not own):
            continue
        # These two families' models do not write what their templates render.
        is_exact = own and family is not HARMONY and not (family is LLAMA and own.head == LLAMA[0].head)
        formats = tuple(dict.fromkeys((own, *family))) if own and is_exact else family
        return LearnedCalls(formats, CallInput(as_text, name_in_id or f"{NAME}:{INDEX}" in formats[0].head))
    if forced:
        return LearnedCalls(forced)
    # The template renders no calls, but may still name their markers. Its model may follow either format.
    for family in () if renders_calls else CALL_FORMATS.values():
        if _is_named(family[0], prober.source):
            return LearnedCalls(tuple(dict.fromkeys((*family, HERMES))))
    return LearnedCalls((HERMES,), is_fallback=True)


def _is_named(call: CallFormat, source: str) -> bool:
    if call is LLAMA[0]:
        return bool(re.search(r'"name\\?":.{1,40}"parameters\\?":', source))
    markers = call.opening, call.key_open, call.quote, "" if call.is_object else call.head
    words = [unit for text in markers for part in PLACEHOLDER.split(text)[::2] for unit in units(part)]
    return call.trigger.startswith(("<", "[")) and all(each in source for each in words if len(each) > 2)


class _CallProbe:
    def __init__(self, prober: Prober, reasoning: ReasoningFormat | None, form: CallInput) -> None:
        self._prober = prober
        self._reasoning = reasoning
        self._form = form
        self._prompt = prober.after_question(None, tools=True)
        self._ending = (
            prober.after_question(turn("assistant", ANSWER), tools=True).partition(ANSWER)[2].strip()
        )
        self._is_parallel = _SECOND in self.reply(CALLS)
        self._checked = _CHECK if self._is_parallel else _CHECK[:1]
        self._sample = self.reply(self._checked)

    def reply(self, calls: Sequence[Call]) -> str:
        """What a model writes to make these calls, after any reasoning and before its end of turn."""
        text = self._prober.after_question(self._form.message(calls), tools=True)
        text = text[len(_common_start(text, self._prompt)) :]
        if (name := text.find(calls[0][0])) < 0:
            return ""
        if self._reasoning and self._reasoning.closing in text[:name]:
            text = text[text.rindex(self._reasoning.closing, 0, name) + len(self._reasoning.closing) :]
        if ends := [
            text.index(end) for end in (self._ending, *self._prober.end_tokens) if end and end in text
        ]:
            return text[: min(ends)].rstrip()
        return text.rstrip().removesuffix(_common_end(text.rstrip(), self._ending)).rstrip()

    def reads_back(self, formats: Family) -> bool:
        tools = tuple(Tool(name, _SCHEMA, False) for name in (_FIRST, _SECOND))
        # A quick test, which spares compiling the patterns of every family.
        if not any(each.trigger in self._sample for each in formats):
            return False
        reply = ReplyFormat(Thinking.OFF, formats, tools, reasoning=self._reasoning or THINK)
        parsed = ReplyParser(reply).add(self._sample, is_last=True)
        try:
            calls = [(call.name, json.loads(call.arguments)) for call in parsed.calls]
        except ValueError:
            return False
        # A family's format has no ending, so one tag may be left over.
        return (
            calls == self._checked
            and self._sample.endswith(parsed.content)
            and len(units(parsed.content)) < 2
        )

    def derive(self) -> CallFormat | None:
        text = self.reply(CALLS if self._is_parallel else CALLS[:1])
        text = re.sub(r"Zcallid0\d", ID, text)
        try:
            call, spans = self._find_arguments(text)
            starts = [_call_start(text, name, span[0]) for (name, _), span in zip(CALLS, spans, strict=False)]
        except (ValueError, IndexError):
            return None
        heads = [
            text[start : span[0]].replace(name, NAME)
            for (name, _), start, span in zip(CALLS, starts, spans, strict=False)
        ]
        call = replace(call, head=heads[0])
        if call.is_object:
            call = replace(call, tail=text[spans[0][1] : _object_end(text, spans[0][1])])
        ends = [span[1] + len(call.tail) for span in spans]
        opening, closing = text[: starts[0]], text[ends[-1] :]
        between = text[ends[0] : starts[1]] if self._is_parallel else None
        if between is not None and opening.strip() and between.endswith(opening.strip("\n") or opening):
            closing = _common_start(closing, between).rstrip()  # with no section, only the call is closed
            call = replace(call, ending=text[ends[-1] + len(closing) :])
        call = replace(call, opening=opening, between=between, closing=closing)
        # A number in the markers counts the calls, if the second call has a higher one.
        first, second = (
            re.findall(r"\b\d\b", each) for each in (opening + heads[0], (between or "") + heads[-1])
        )
        if between is not None and first[-1:] != second[-1:]:
            texts = {name: getattr(call, name) for name in ("opening", "head", "between")}
            numbered: dict[str, Any] = {name: re.sub(r"\b\d\b", INDEX, each) for name, each in texts.items()}
            call = replace(call, **numbered)
        return call

    def _find_arguments(self, text: str) -> tuple[CallFormat, list[tuple[int, int]]]:
        """The format of the arguments, and where each call's arguments start and end."""
        one, two = sorted(("zb", "za"), key=text.index)
        keys = [text.index(one), text.index(two)]
        values = [text.index(CALLS[0][1][key]) for key in (one, two)]
        # The first key and the end of the last value, in each call.
        bounds = [(keys[0], values[1] + len("Zvaluea"))]
        if self._is_parallel:
            bounds.append((text.index("zb", bounds[0][1]), text.index("Zvaluec") + len("Zvaluec")))
        before_key = text[: keys[0]]
        value_open = text[keys[0] + len(one) : values[0]]
        to_next_key = text[values[0] + len("Zvaluea") : keys[1]]
        if re.search(r'\{\s*"$', before_key):
            spans = [(text.rindex("{", 0, start), text.index("}", end) + 1) for start, end in bounds]
            return CallFormat("", ""), spans
        call = CallFormat("", "", sorts_keys=one == "za")
        if before_key.endswith(("{", "(")):
            quote = value_open[1:].lstrip()
            call = replace(
                call,
                arguments="keywords",
                value_open=value_open.removesuffix(quote),
                separator=to_next_key.removeprefix(quote),
                quote=quote if before_key.endswith("{") else "",
            )
            return call, [(start - 1, end + len(quote) + 1) for start, end in bounds]
        key_open = _common_end(before_key, to_next_key)
        value_close = _common_start(to_next_key.removesuffix(key_open), text[bounds[-1][1] :])
        separator = to_next_key.removesuffix(key_open).removeprefix(value_close)
        if one + value_open in to_next_key:  # <key>value</key>
            start, _, key_open = to_next_key.partition(one + value_open)
            value_close, separator = start + KEY + value_open, ""
        if not (key_open.strip() and value_open.strip() and value_close.strip()):
            raise ValueError("the arguments have no tags")
        item = re.search(
            rf"{re.escape(key_open.strip())}(\w+){re.escape(value_open)}7531", self.reply([_ARRAY])
        )
        json_open = self.reply([_NUMBER]).partition("zc")[2].partition("7531")[0]
        call = replace(
            call,
            arguments="tags",
            key_open=key_open,
            value_open=value_open,
            json_open="" if json_open == value_open else json_open,
            value_close=value_close,
            has_cdata="<![CDATA[" in self.reply([(_FIRST, {"zb": "<a>\n"})]),
            separator=separator,
            item_key=item[1] if item else "",
        )
        return call, [
            (start - len(key_open), end + len(value_close.replace(KEY, one))) for start, end in bounds
        ]


def _call_start(text: str, name: str, arguments: int) -> int:
    """At the name, or at the brace of the JSON object that has the name and the arguments as members."""
    place = text.index(name, 0, arguments)
    member = re.search(r'\{(?:\s*"[^"]+"\s*:\s*(?:"[^"]*"|\d+)\s*,)*\s*"[^"]+"\s*:\s*"$', text[:place])
    return member.start() if member else place


def _object_end(text: str, place: int) -> int:
    return text.replace(ID, " " * len(ID)).index("}", place) + 1


def _common_start(one: str, other: str) -> str:
    if one.startswith(other):
        return other
    pairs = zip(units(one), units(other), strict=False)
    return "".join(unit for unit, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _common_end(one: str, other: str) -> str:
    pairs = zip(reversed(units(one)), reversed(units(other)), strict=False)
    return "".join(
        reversed([unit for unit, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)])
    )
