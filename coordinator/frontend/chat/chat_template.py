"""Renders a conversation with the model's chat template."""

from __future__ import annotations

import dataclasses
import inspect
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jinja2 import Environment
from jinja2.runtime import LoopContext

from coordinator import limits
from coordinator.bad_input import bad_request, check_count, quoted
from coordinator.frontend.chat.conversation import alternating, fit, probe_support
from coordinator.frontend.chat.known_formats import CALL_FORMATS, REASONING_FORMATS, check_parser_names
from coordinator.frontend.chat.probing import QUESTION, Message, Prober, learn_calls, learn_reasoning, turn
from coordinator.frontend.chat.reasoning_effort import EFFORTS, probe_efforts
from coordinator.frontend.chat.reply_format import (
    THINK,
    CallFormat,
    ReasoningFormat,
    ReplyFormat,
    Thinking,
    Tool,
)
from coordinator.frontend.chat.tools import check_calls, describe_tools, read_tools, with_optional_members
from coordinator.frontend.strict_json import parse_json
from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1 import inference_pb2

log = logging.getLogger(__name__)

_ROLES = ("system", "developer", "user", "assistant", "tool")
_JINJA_CODE = re.compile(r"\{[{%].*?[}%]\}", re.DOTALL)
_LOOP_COUNTS = frozenset({"first", "last", "index", "index0", "length"})
_DICT_ATTRIBUTES = frozenset(dir(dict))


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        end_tokens: Sequence[str] = (),
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        default_variables: Mapping[str, Any] | None = None,
    ) -> None:
        """`end_tokens` are the texts of the tokens that end a reply."""
        check_parser_names(tool_call_parser, reasoning_parser)
        self._tokenizer = tokenizer
        templates = tokenizer.chat_template or ""
        # Some models have one template for plain chat and another for tools.
        self._source: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._words = frozenset(re.findall(r"\w+", " ".join(_JINJA_CODE.findall(self._source))))
        # As variables these would reach transformers itself, and one of them replaces the template.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents"}
        self._defaults = dict(default_variables or {})
        if reserved := self._reserved.intersection(self._defaults):
            raise StartupError(
                f"--default-chat-template-kwargs cannot set {min(reserved)}, which is no template variable."
            )
        self._special_tokens = tokenizer.special_tokens_map

        prober = Prober(self._apply, self._source, end_tokens)
        # The templates of some multimodal models read content only as a list of blocks.
        self._needs_blocks = False
        if QUESTION not in prober.render(question := [turn("user", QUESTION)]):
            self._needs_blocks = True
            self._needs_blocks = QUESTION in prober.render(question)
        reasoning, reasoning_key = learn_reasoning(prober)
        forced = REASONING_FORMATS.get(reasoning_parser or "")
        if forced and (reasoning is None or reasoning.closing != forced.closing):
            reasoning = forced
        calls = learn_calls(prober, reasoning, CALL_FORMATS.get(tool_call_parser or ""))
        self.reasoning = reasoning
        self.call_formats = calls.formats
        self._support = {tools: probe_support(prober, calls, reasoning_key, tools) for tools in (False, True)}
        self._efforts = probe_efforts(prober)
        # Without a switch, thinking is turned off by a prompt that has ended it already.
        self._has_off_switch = self._efforts["none"] != self._efforts["minimal"]
        if self._source:
            example = calls.formats[0].write([("name", {"key": "value"})])
            log.debug("The model writes a tool call as %r, and reasoning as %r.", example, reasoning)

    def mentions(self, word: str) -> bool:
        """Whether the template's code has a variable, member or string with this name."""
        return word in self._words

    def markers(self) -> str:
        """All the text that the formats of calls and reasoning have, in which to look for special tokens."""
        formats: tuple[CallFormat | ReasoningFormat, ...] = (*self.call_formats, self.reasoning or THINK)
        fields = (value for each in formats for value in dataclasses.astuple(each))
        return "\n".join("\n".join(each) if isinstance(each, tuple) else str(each) for each in fields)

    def render(self, chat: inference_pb2.Chat) -> tuple[str, ReplyFormat]:
        if not self._source:
            raise bad_request("this model has no chat template. Send a plain prompt instead.", "messages")
        messages = self._read_messages(chat)
        declared = parse_json(chat.tools_json, "tools") if chat.tools_json else []
        tools, call_required = _choose_tools(chat, read_tools(declared))
        continues = chat.continue_final_message
        opens_turn = chat.add_generation_prompt if chat.HasField("add_generation_prompt") else not continues
        if continues and opens_turn:
            raise bad_request(
                "continue_final_message needs add_generation_prompt to be false.", "continue_final_message"
            )
        prompt = self._render_fitted(
            messages,
            declared if tools else [],
            add_generation_prompt=opens_turn,
            continue_final_message=continues,
            **self._read_variables(chat),
        )
        thinking = self._thinking_after(prompt, messages[-1]["content"] if continues else "")
        if chat.reasoning_effort == "none" and opens_turn and not self._has_off_switch:
            prompt, thinking = self._without_thinking(prompt, thinking)
        parallel = chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")
        return prompt, ReplyFormat(
            thinking=thinking,
            call_formats=self.call_formats,
            tools=tools,
            call_required=call_required,
            parallel_calls=parallel and not chat.required_tool,
            is_new_message=not continues,
            reasoning=self.reasoning or THINK,
        )

    def _apply(self, messages: list[Message], continue_final_message: bool = False, **variables: Any) -> str:
        """Gives the text of `apply_chat_template`, which spends half of its time copying the messages."""
        if self._needs_blocks:
            messages = [_with_blocks(message) for message in messages]
        if continue_final_message:
            return self._tokenizer.apply_chat_template(
                messages, continue_final_message=True, tokenize=False, **variables
            )
        # Imported here, as the commands that only check settings do not load transformers.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        template = _compile_jinja_template(self._tokenizer.get_chat_template(None, variables["tools"]))
        _speed_up_attributes(template.environment)
        return template.render({"documents": None, **self._special_tokens, **variables, "messages": messages})

    def _render_fitted(self, messages: list[Message], declared: list[Any], /, **options: Any) -> str:
        refusal = ""
        for fitted, shown in self._fittings(messages, declared):
            try:
                prompt = self._apply(fitted, tools=shown or None, **options)
            except Exception as error:  # a template is a program, and can fail in any way
                refusal = refusal or str(error)
                continue
            names = (entry["function"]["name"] for entry in shown)
            if all(name in prompt or json.dumps(name) in prompt for name in names):
                return prompt
        raise bad_request(
            f"the model's chat template refused the conversation: {quoted(refusal, 300)}", "messages"
        )

    def _fittings(
        self, messages: list[Message], declared: list[Any]
    ) -> Iterator[tuple[list[Message], list[Any]]]:
        """The messages and tools to give the template, from the least changed to plain turns of text.

        No probe can foresee every refusal, such as that of an unusual schema or order of roles.
        """
        support = self._support[bool(declared)]
        if declared and support.tools:
            fitted = fit(messages, support)
            yield fitted, declared
            yield fitted, (filled := with_optional_members(declared))
            yield alternating(fitted), filled
        support = self._support[False] if support.tools else support
        instructions = describe_tools(declared, support.call_format) if declared else ""
        yield (fitted := fit(messages, support, instructions)), []
        yield alternating(fitted), []
        plain = dataclasses.replace(
            support, call_input=None, results=False, later_system=False, reasoning_key=None
        )
        yield alternating(fit(messages, plain, instructions)), []

    def _thinking_after(self, prompt: str, reply_so_far: str) -> Thinking:
        if self.reasoning is None:
            return Thinking.OFF
        opening, closing = self.reasoning.opening.strip(), self.reasoning.closing
        if reply_so_far:
            return Thinking.OPEN if opening in reply_so_far and closing not in reply_so_far else Thinking.OFF
        ending = prompt[-256:].rstrip()
        if ending.endswith(opening):
            return Thinking.OPEN
        # In a reply of several messages, what closes reasoning also opens the turn.
        is_closed = ending.endswith(closing) and not self.reasoning.content_opening
        return Thinking.OFF if is_closed else Thinking.MAY_OPEN

    def _without_thinking(self, prompt: str, thinking: Thinking) -> tuple[str, Thinking]:
        reasoning = self.reasoning
        if reasoning is None or reasoning.content_opening or thinking is Thinking.OFF:
            return prompt, thinking
        if thinking is Thinking.OPEN:
            gap = "\n" if prompt.endswith("\n") else ""
            return prompt + gap + reasoning.closing + 2 * gap, Thinking.OFF
        if self._support[False].reasoning_key:  # otherwise the model may never have seen these markers
            return prompt + reasoning.opening + reasoning.closing, Thinking.OFF
        return prompt, thinking

    def _read_messages(self, chat: inference_pb2.Chat) -> list[Message]:
        if not chat.messages:
            raise bad_request("messages is empty. Send at least one.", "messages")
        check_count("messages", len(chat.messages), limits.MAX_MESSAGES)
        messages = []
        for place, given in enumerate(chat.messages):
            if not given.extra_json and (role := given.role) in _ROLES:
                messages.append({"role": role, "content": given.content})
                continue
            field = f"messages[{place}]"
            role = given.role.lower() if given.role.lower() in _ROLES else given.role
            if role not in _ROLES and not self.mentions(role):
                raise bad_request(
                    f"{field} has the role {quoted(role)}. Use one of {', '.join(_ROLES)}.", field
                )
            extra = {
                key: each for key, each in _read_object(given.extra_json, field).items() if each is not None
            }
            message = {**extra, "role": role, "content": given.content}
            if message.get("tool_calls"):
                check_calls(message["tool_calls"], field)
            else:
                message.pop("tool_calls", None)  # templates test for the key, not for its length
            messages.append(message)
        return messages

    def _read_variables(self, chat: inference_pb2.Chat) -> dict[str, Any]:
        field = "chat_template_kwargs"
        variables = _read_object(chat.template_kwargs_json, field)
        if reserved := self._reserved.intersection(variables):
            raise bad_request(f"{field} cannot set {min(reserved)}, which is no template variable.", field)
        if chat.reasoning_effort and chat.reasoning_effort not in EFFORTS:
            raise bad_request(
                f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {quoted(chat.reasoning_effort)}.",
                "reasoning_effort",
            )
        if not chat.reasoning_effort:
            return self._defaults | variables
        # An effort also lifts a default that it has no value for, as a high one does a budget.
        decided = {name for each in self._efforts.values() for name in each}
        defaults = {name: value for name, value in self._defaults.items() if name not in decided}
        return defaults | self._efforts[chat.reasoning_effort] | variables


def _choose_tools(chat: inference_pb2.Chat, tools: tuple[Tool, ...]) -> tuple[tuple[Tool, ...], bool]:
    """The tools that the reply may call, and whether it must call one."""
    field = "tool_choice"
    if chat.tool_choice not in ("", "auto", "none", "required"):
        raise bad_request(
            f"{field} must be auto, none, required or a named function, not {quoted(chat.tool_choice)}.",
            field,
        )
    if chat.required_tool:
        named = tuple(tool for tool in tools if tool.name == chat.required_tool)
        if not named:
            raise bad_request(f"{field} names {quoted(chat.required_tool)}, which is not in tools.", field)
        return named, True
    if chat.tool_choice == "none":
        return (), False
    required = chat.tool_choice == "required"
    if required and not tools:
        raise bad_request(f"{field} is required, but there are no tools.", field)
    return tools, required


def _with_blocks(message: Message) -> Message:
    content = message["content"]
    return (
        {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
    )


def _read_object(source: str, field: str) -> dict[str, Any]:
    content = parse_json(source, field) if source else {}
    if not isinstance(content, dict):
        raise bad_request(f"{field} must be a JSON object.", field)
    return content


def _speed_up_attributes(environment: Environment) -> None:
    """The sandbox's checks of `message.role` and `loop.first`, which always pass, are most of a render."""
    if "getattr" in vars(environment):
        return
    checked = environment.getattr

    def get(owner: Any, name: str) -> Any:
        if type(owner) is dict and name not in _DICT_ATTRIBUTES and name in owner:
            return owner[name]
        if type(owner) is LoopContext and name in _LOOP_COUNTS:
            return getattr(owner, name)
        return checked(owner, name)

    vars(environment)["getattr"] = get
