"""The forms in which a prompt can be given, and their fields on the wire."""

from __future__ import annotations

import dataclasses
import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from kvrelay.api.errors import invalid, shown


@dataclasses.dataclass
class Chat:
    """A conversation for the model's chat template. Messages and tools are in OpenAI's form."""

    messages: Sequence[Mapping[str, Any]]
    _: dataclasses.KW_ONLY
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


# A mapping has "prompt", "prompt_token_ids", or the fields of a Chat.
Prompt = str | Sequence[int] | Chat | Mapping[str, Any]

CHAT_FIELDS = tuple(field.name for field in dataclasses.fields(Chat))


def split_chat(messages: Any, options: Mapping[str, Any]) -> tuple[Chat, dict[str, Any]]:
    """The conversation with the options that belong to it, and the other options."""
    chat = Chat(messages, **{name: value for name, value in options.items() if name in CHAT_FIELDS})
    return chat, {name: value for name, value in options.items() if name not in CHAT_FIELDS}


def prompt_fields(prompt: object) -> dict[str, Any]:
    """One of `prompt`, `prompt_token_ids` and `chat`."""
    if isinstance(prompt, Mapping):
        prompt = _only_prompt(prompt)
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, Chat):
        return {"chat": _chat_fields(prompt)}
    return {"prompt_token_ids": token_ids_of(prompt)}


def token_ids_of(tokens: Any) -> list[int]:
    """From a list, an array or a tensor."""
    try:
        items = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if not isinstance(items, list | tuple | range) or any(isinstance(item, bool) for item in items):
            raise TypeError
        token_ids = [operator.index(item) for item in items]
    except TypeError:
        raise invalid(f"{shown(tokens)} is neither text nor one list of token ids.", "prompt") from None
    for token_id in token_ids:
        if not 0 <= token_id < 2**32:
            raise invalid(f"the token id {token_id} is outside the vocabulary.", "prompt")
    return token_ids


def json_text(value: object, field: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"{field} cannot be written as JSON: {error}.", field) from None


def _only_prompt(members: Mapping[str, Any]) -> object:
    given = {name: value for name, value in members.items() if value is not None}
    if "messages" in given and set(given) <= set(CHAT_FIELDS):
        return Chat(**given)
    if set(given) == {"prompt_token_ids"}:
        return token_ids_of(given["prompt_token_ids"])
    if set(given) == {"prompt"}:
        return given["prompt"]
    found = f", not {shown(list(given))}" if given else ""
    raise invalid(f'give exactly one of "prompt", "prompt_token_ids" and "messages"{found}.', "prompt")


def _chat_fields(chat: Chat) -> dict[str, Any]:
    if not isinstance(chat.messages, list | tuple) or not chat.messages:
        raise invalid('messages must be a list such as [{"role": "user", "content": "Hello"}].', "messages")
    fields: dict[str, Any] = {
        "messages": [_message_fields(each, f"messages[{place}]") for place, each in enumerate(chat.messages)]
    }
    for name in ("parallel_tool_calls", "add_generation_prompt", "continue_final_message"):
        fields[name] = getattr(chat, name)
        if not isinstance(fields[name], bool | None):
            raise invalid(f"{name} is {shown(fields[name])}. It must be true or false.", name)
    if chat.tools:
        fields["tools_json"] = json_text(chat.tools, "tools")
    if chat.chat_template_kwargs:
        fields["template_kwargs_json"] = json_text(chat.chat_template_kwargs, "chat_template_kwargs")
    match chat.tool_choice:
        case None | str():
            fields["tool_choice"] = chat.tool_choice
        case {"function": {"name": str(name)}} if name:
            fields["required_tool"] = name
        case _:
            raise invalid(
                'tool_choice must be auto, none, required or {"function": {"name": ...}}.', "tool_choice"
            )
    return fields


def _message_fields(message: object, field: str) -> dict[str, str]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise invalid(f'{field} must have a role, as in {{"role": "user", "content": "Hello"}}.', field)
    extra = {name: value for name, value in message.items() if value is not None}
    if extra.get("images"):  # as Ollama's clients give them
        raise invalid(f"{field} has images, but kvrelay serves only text. Leave them out.", field)
    role = extra.pop("role")
    content = extra.pop("content", "" if role == "assistant" else None)
    parts = content if isinstance(content, list) else [content]
    return {
        "role": role,
        "content": "\n".join(_part_text(part, field) for part in parts),
        "extra_json": json_text(extra, field) if extra else "",
    }


def _part_text(part: object, field: str) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise invalid(f"{field} has a part of the type {shown(kind)}. Give only text parts.", field)
    raise invalid(f"the content of {field} must be a string or a list of text parts.", field)
