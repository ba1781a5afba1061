"""Renders a conversation with the model's chat template."""

from __future__ import annotations

import contextlib
import inspect
import re
from typing import Any

from coordinator import limits
from coordinator.bad_input import bad_request, check_count, quoted
from coordinator.frontend.chat.reply_format import (
    CALL_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    CallStyle,
    ReplyFormat,
    Thinking,
    Tool,
)
from coordinator.frontend.chat.tools import Message, parse_call_arguments, read_tools, with_tools_as_text
from coordinator.frontend.strict_json import parse_json
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import inference_pb2

_ROLES = ("system", "developer", "user", "assistant", "tool")
_JINJA_CODE = re.compile(r"\{[{%].*?[}%]\}", re.DOTALL)


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        templates = tokenizer.chat_template or ""
        # Some models have one template for plain chat and another for tools.
        self._source: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._words = frozenset(re.findall(r"\w+", " ".join(_JINJA_CODE.findall(self._source))))
        self.has_reasoning = THINK_OPEN in self._source or THINK_CLOSE in self._source
        self._call_style = self._find_call_style()
        # As variables these would reach transformers itself, and one of them replaces the template.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents"}
        # Compiles the template now, so that the first request does not.
        with contextlib.suppress(RelayError):
            self.render(inference_pb2.Chat(messages=[inference_pb2.ChatMessage(role="user", content="a")]))

    def mentions(self, word: str) -> bool:
        """Whether the template's code has a variable, member or string with this name."""
        return word in self._words

    def render(self, chat: inference_pb2.Chat) -> tuple[str, ReplyFormat]:
        if not self._source:
            raise bad_request("this model has no chat template. Send a plain prompt instead.", "messages")
        messages = self._read_messages(chat)
        declared = parse_json(chat.tools_json, "tools") if chat.tools_json else []
        tools, call_required = self._choose_tools(chat, read_tools(declared))
        shown = declared if tools else []
        if not self.mentions("tools"):
            messages, shown = with_tools_as_text(messages, shown), []

        continues = chat.continue_final_message
        opens_turn = chat.add_generation_prompt if chat.HasField("add_generation_prompt") else not continues
        if continues and opens_turn:
            raise bad_request(
                "continue_final_message needs add_generation_prompt to be false.", "continue_final_message"
            )
        variables = self._read_variables(chat)
        try:
            prompt = self._tokenizer.apply_chat_template(
                messages,
                tools=shown or None,
                add_generation_prompt=opens_turn,
                continue_final_message=continues,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise bad_request(
                f"the model's chat template refused the conversation: {quoted(str(error), 300)}", "messages"
            ) from None
        parallel = chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")
        return prompt, ReplyFormat(
            thinking=self._thinking_after(prompt, messages[-1]["content"] if continues else ""),
            call_style=self._call_style or CallStyle.BARE,
            tools=tools,
            call_required=call_required,
            parallel_calls=parallel and not chat.required_tool,
            is_new_message=not continues,
        )

    def _find_call_style(self) -> CallStyle | None:
        if not self.mentions("tools"):
            return CallStyle.TAGGED  # the style that with_tools_as_text asks for
        # Qwen3-Coder and GLM put XML between the same tags.
        if CALL_OPEN in self._source and not re.search("<function=|<arg_key>", self._source):
            return CallStyle.TAGGED
        if re.search(r'"parameters\\?":', self._source) and "[TOOL_CALLS]" not in self._source:
            return CallStyle.BARE
        return None

    def _thinking_after(self, prompt: str, reply_so_far: str) -> Thinking:
        if not self.has_reasoning:
            return Thinking.OFF
        if reply_so_far:
            is_open = THINK_OPEN in reply_so_far and THINK_CLOSE not in reply_so_far
            return Thinking.OPEN if is_open else Thinking.OFF
        ending = prompt[-64:].rstrip()
        if ending.endswith(THINK_OPEN):
            return Thinking.OPEN
        return Thinking.OFF if ending.endswith(THINK_CLOSE) else Thinking.MAY_OPEN

    def _read_messages(self, chat: inference_pb2.Chat) -> list[Message]:
        if not chat.messages:
            raise bad_request("messages is empty. Send at least one.", "messages")
        check_count("messages", len(chat.messages), limits.MAX_MESSAGES)
        messages = []
        for place, given in enumerate(chat.messages):
            field = f"messages[{place}]"
            role = given.role.lower() if given.role.lower() in _ROLES else given.role
            if role not in _ROLES and not self.mentions(role):
                raise bad_request(
                    f"{field} has the role {quoted(role)}. Use one of {', '.join(_ROLES)}.", field
                )
            if role == "developer" and not self.mentions(role):
                role = "system"
            message = {**_read_object(given.extra_json, field), "role": role, "content": given.content}
            if message.get("tool_calls"):
                parse_call_arguments(message, field)
            else:
                message.pop("tool_calls", None)  # templates test for the key, not for its length
            if "reasoning" in message:
                message.setdefault("reasoning_content", message["reasoning"])
            messages.append(message)
        return messages

    def _read_variables(self, chat: inference_pb2.Chat) -> dict[str, Any]:
        field = "chat_template_kwargs"
        variables = _read_object(chat.template_kwargs_json, field)
        if reserved := self._reserved.intersection(variables):
            raise bad_request(f"{field} cannot set {min(reserved)}, which is no template variable.", field)
        return variables

    def _choose_tools(
        self, chat: inference_pb2.Chat, tools: tuple[Tool, ...]
    ) -> tuple[tuple[Tool, ...], bool]:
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
                raise bad_request(
                    f"{field} names {quoted(chat.required_tool)}, which is not in tools.", field
                )
            return named, True
        if chat.tool_choice == "none":
            return (), False
        required = chat.tool_choice == "required"
        if required and not tools:
            raise bad_request(f"{field} is required, but there are no tools.", field)
        if tools and not required and self._call_style is None:
            raise bad_request(
                "this model writes tool calls in neither the Hermes nor the Llama 3 format, so they cannot "
                f"be told from text. Set {field} to required or to a named function.",
                field,
            )
        return tools, required


def _read_object(source: str, field: str) -> dict[str, Any]:
    content = parse_json(source, field) if source else {}
    if not isinstance(content, dict):
        raise bad_request(f"{field} must be a JSON object.", field)
    return content
