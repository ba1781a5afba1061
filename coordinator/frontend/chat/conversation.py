"""Fits a conversation to what a chat template can render, which probes of it show.

A message is changed only where the template would refuse it, lose it or move it. It always stays in its
place, so that one turn's prompt remains a prefix of the next one's and is found in the cache.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from coordinator.frontend.chat.probing import (
    ANSWER,
    CALLS,
    QUESTION,
    THOUGHT,
    CallInput,
    LearnedCalls,
    Message,
    Prober,
    turn,
    with_reasoning,
)
from coordinator.frontend.chat.reply_format import HERMES, CallFormat
from coordinator.frontend.strict_json import parse_json
from kvrelay_proto.errors import RelayError

SYSTEM_ROLES = ("system", "developer")
_RULE, _LATER_RULE, _RESULT = "Zrule", "Zlater", "Zresult"
# Stands in where a template demands a turn that the conversation lacks. Some refuse an empty one.
_FILLER = "..."


@dataclass(frozen=True, slots=True)
class TemplateSupport:
    """What a template renders as it is given."""

    call_format: CallFormat
    # None if calls must be written into the content.
    call_input: CallInput | None
    reasoning_key: str | None
    tools: bool
    developer_role: bool
    first_system: bool
    # Mistral Nemo shows the system message only inside a user's message that comes last.
    system_before_results: bool
    later_system: bool
    results: bool
    # Gemma 4 drops a result that does not follow its call, and gpt-oss refuses it.
    lone_results: bool
    parallel_calls: bool
    any_call_id: bool
    # gpt-oss refuses it beside reasoning. Gemma 4 puts it after the results, and ends the turn there.
    content_beside_calls: bool
    # Mistral refuses it. Qwen drops the reasoning so far, which changes the cached prompt.
    user_after_results: bool


def probe_support(
    prober: Prober, calls: LearnedCalls, reasoning_key: str | None, tools: bool
) -> TemplateSupport:
    """`tools` says whether requests offer any, as some models have another template for those."""
    question, answer, rule = turn("user", QUESTION), turn("assistant", ANSWER), turn("system", _RULE)
    with_tools = prober.render([question], tools=True)
    shows_tools = not calls.is_fallback and all(name in with_tools for name, _ in CALLS)

    def shows(messages: list[Message], *words: str) -> bool:
        """Whether the words appear, in this order."""
        text = prober.render(messages, tools and shows_tools)
        for word in words:
            _, found, text = text.partition(word)
            if not found:
                return False
        return True

    def tool_loop(count: int, call_id: str = "") -> list[Message]:
        message = (calls.input or CallInput()).message(CALLS[:count])
        results = []
        for index, call in enumerate(message["tool_calls"]):
            call["id"] = call_id or call["id"]
            names = {"tool_call_id": call["id"], "name": call["function"]["name"]}
            results.append(turn("tool", f"{_RESULT}{index}") | names)
        return [question, message if calls.input else answer, *results]

    def shows_later(role: str) -> bool:
        later = turn(role, _LATER_RULE)
        is_kept = shows(
            [rule, question, answer, later, turn("user", "Zlast")], _RULE, ANSWER, _LATER_RULE, "Zlast"
        )
        # As the last message, it must not cost the prompt its opening of the assistant's turn.
        opened, closed = (
            prober.render([question, later], tools and shows_tools, each) for each in (True, False)
        )
        needs_opening = prober.render([question]) != prober.render([question], opens=False)
        return is_kept and _LATER_RULE in opened and (opened != closed or not needs_opening)

    # Many templates print any role, but a model that knows nothing of tools has not seen this one.
    knows_results = shows_tools or calls.input is not None or calls.formats != (HERMES,)
    results = knows_results and shows(tool_loop(1), _RESULT)
    later_system = shows_later("system")
    reasoned = tool_loop(1)
    reasoned[1] = with_reasoning({**reasoned[1], "content": ANSWER}, reasoning_key or "reasoning", THOUGHT)
    with_content, without = (prober.render(each, tools and shows_tools) for each in (reasoned, tool_loop(1)))
    kept = [THOUGHT] if THOUGHT in with_content else []
    return TemplateSupport(
        call_format=calls.formats[0],
        call_input=calls.input,
        reasoning_key=reasoning_key,
        tools=shows_tools,
        developer_role="developer" in prober.source
        and shows([turn("developer", _RULE), question], _RULE)
        and (shows_later("developer") or not later_system),
        first_system=shows([rule, question], _RULE),
        system_before_results=not results or shows([rule, *tool_loop(1)], _RULE),
        later_system=later_system,
        results=results,
        lone_results=shows([question, tool_loop(1)[-1]], _RESULT),
        parallel_calls=shows(
            tool_loop(2), *(["Zvaluec"] if calls.input else []), f"{_RESULT}0", f"{_RESULT}1"
        ),
        any_call_id=not results or shows(tool_loop(1, "call_" + "0" * 24), _RESULT),
        content_beside_calls=not results
        or (_RESULT in with_content and with_content.endswith(without.partition(_RESULT)[2])),
        user_after_results=shows(
            [*(reasoned if kept else tool_loop(1)), turn("user", "Zlast")], *kept, "Zlast"
        ),
    )


def fit(messages: list[Message], support: TemplateSupport, instructions: str = "") -> list[Message]:
    """`instructions` are added to the system message. The given messages are left as they are."""
    fitted = _fit_system(_fit_calls(messages, support), support, instructions)
    return [_fit_reasoning(each, support) if len(each) > 2 else each for each in fitted]


def alternating(messages: list[Message]) -> list[Message]:
    """For templates that demand a user's turn first, then the assistant's, and so on, and none empty."""
    fitted: list[Message] = []
    for message in messages:
        role, last = message["role"], fitted[-1]["role"] if fitted else "system"
        if role == "assistant" and not (message["content"] or "tool_calls" in message):
            message = {**message, "content": _FILLER}
        if role == last and role in ("user", "assistant") and "tool_calls" not in fitted[-1]:
            earlier = fitted.pop()
            if isinstance(earlier["content"], str) and isinstance(message["content"], str):
                message = {**earlier, **message, "content": _joined(earlier["content"], message["content"])}
            else:
                fitted += [earlier, turn("user", _FILLER)]
        elif (
            role == "user"
            and last in ("tool", "assistant")
            and (last == "tool" or "tool_calls" in fitted[-1])
        ):
            fitted.append(turn("assistant", _FILLER))
        elif role == "assistant" and last in SYSTEM_ROLES and len(fitted) < 2:
            fitted.append(turn("user", _FILLER))
        fitted.append(message)
    if all(message["role"] in SYSTEM_ROLES for message in fitted):
        fitted.append(turn("user", _FILLER))
    return fitted


def _fit_system(messages: list[Message], support: TemplateSupport, instructions: str) -> list[Message]:
    if not support.developer_role:
        messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
    count = next(
        (place for place, each in enumerate(messages) if each["role"] not in SYSTEM_ROLES), len(messages)
    )
    leading, rest = messages[:count], messages[count:]
    if len(leading) > 1 and not support.later_system:
        leading = [{**leading[0], "content": _joined(*(each["content"] for each in leading))}]
    if instructions:
        first = leading[0] if leading else turn("system", "")
        leading = [{**first, "content": _joined(first["content"], instructions)}, *leading[1:]]
    if not support.first_system or not (support.system_before_results or messages[-1]["role"] == "user"):
        leading, rest = [], leading + rest
    elif support.later_system:
        return leading + rest
    # A system message becomes a user's, and joins any such message next to it.
    joins = False
    for message in rest:
        is_system = message["role"] in SYSTEM_ROLES
        if is_system and leading and leading[-1]["role"] == "tool" and not support.user_after_results:
            note = f"<system>\n{message['content']}\n</system>"
            leading[-1] = {**leading[-1], "content": _joined(leading[-1]["content"], note)}
            continue
        message = turn("user", message["content"]) if is_system else message
        if (is_system or joins) and message["role"] == "user" and leading and leading[-1]["role"] == "user":
            message = {**message, "content": _joined(leading.pop()["content"], message["content"])}
        leading.append(message)
        joins = is_system
    return leading


def _fit_calls(messages: list[Message], support: TemplateSupport) -> list[Message]:
    fitted: list[Message] = []
    place = call_count = 0
    while place < len(messages):
        message = messages[place]
        end = place + 1
        if message["role"] != "tool" and "tool_calls" not in message:
            fitted.append(message)
        else:
            while end < len(messages) and messages[end]["role"] == "tool":
                end += 1
            if message["role"] == "tool":  # its call is gone, or another message came between
                fitted += _fit_results(messages[place:end], support.results and support.lone_results)
            else:
                fitted += _fit_exchange(message, messages[place + 1 : end], call_count, support)
                call_count += len(message["tool_calls"])
        place = end
    return fitted


def _fit_exchange(
    message: Message, results: list[Message], first_index: int, support: TemplateSupport
) -> list[Message]:
    """One message with calls, and their results."""
    given = message["tool_calls"]
    calls = [_fit_call(call, index, support) for index, call in enumerate(given, first_index)]
    # Most templates pair a result with its call by their order alone.
    places = {str(call.get("id")): place for place, call in enumerate(given)}
    owners = [places.get(str(result.get("tool_call_id")), -1) for result in results]
    if -1 in owners or len(places) < len(given):
        owners = [min(place, len(calls) - 1) for place in range(len(results))]
    answers: list[list[Message]] = [[] for _ in calls]
    for owner, result in zip(owners, results, strict=True):
        call = calls[owner]
        answers[owner].append({"name": call["function"]["name"], **result, "tool_call_id": call["id"]})

    fitted: list[Message] = []
    step = len(calls) if support.parallel_calls or not support.call_input else 1
    for start in range(0, len(calls), step):
        part = {**(turn("assistant", "") if start else message), "tool_calls": calls[start : start + step]}
        if not support.call_input:
            functions = [
                (call["function"]["name"], call["function"]["arguments"]) for call in part.pop("tool_calls")
            ]
            written = support.call_format.write(functions, first_index).lstrip("\n")
            part["content"] = "\n".join(filter(None, (part["content"], written)))
        own_results = [each for some in answers[start : start + step] for each in some]
        fitted += [part, *_fit_results(own_results, support.results)]
    return fitted


def _fit_call(call: dict[str, Any], index: int, support: TemplateSupport) -> dict[str, Any]:
    function, form = call["function"], support.call_input
    call_id = call.get("id")
    if form and form.name_in_id:
        call_id = f"functions.{function['name']}:{index}"
    elif not isinstance(call_id, str) or not (
        support.any_call_id or (len(call_id) == 9 and call_id.isalnum())
    ):
        # Mistral takes nine letters or digits. They must be the same in every turn.
        call_id = hashlib.sha256(f"{call_id}{index}".encode()).hexdigest()[:9]
    arguments = function.get("arguments") or {}
    if form and form.arguments_as_text:
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    else:
        arguments = _as_object(arguments)
    return {"type": "function", **call, "id": call_id, "function": {**function, "arguments": arguments}}


def _as_object(arguments: Any) -> dict[str, Any]:
    """OpenAI's API sends an earlier call's arguments as a string, and templates want the object."""
    try:
        value = parse_json(arguments, "arguments") if isinstance(arguments, str) else arguments
    except RelayError:
        # A model wrote them, perhaps cut short, and the conversation must be able to go on.
        value = arguments
    return value if isinstance(value, dict) else {"arguments": value}


def _fit_results(results: list[Message], is_supported: bool) -> list[Message]:
    if is_supported or not results:
        return results
    return [
        turn("user", "\n".join(f"<tool_response>\n{each['content']}\n</tool_response>" for each in results))
    ]


def _fit_reasoning(message: Message, support: TemplateSupport) -> Message:
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    if not (isinstance(reasoning, str) and message["role"] == "assistant"):
        return message
    if support.reasoning_key and "tool_calls" in message and not support.content_beside_calls:
        message, reasoning = {**message, "content": ""}, _joined(reasoning, message["content"])
    if not reasoning:
        return message
    message = {key: value for key, value in message.items() if key not in ("reasoning_content", "reasoning")}
    return with_reasoning(message, support.reasoning_key or "reasoning_content", reasoning)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
