"""Translates a body of /v1/messages into the messages of inference.proto."""

from __future__ import annotations

import re

from coordinator.bad_input import bad_request, quoted
from coordinator.frontend.http.anthropic import bodies
from coordinator.frontend.http.conversation import (
    MEDIA_NOTE,
    ChatBuilder,
    Json,
    function_tool,
    json_or_empty,
    schema_constraint,
    unpack_reasoning,
)
from kvrelay_proto.v1 import inference_pb2

# Claude Code opens its system prompt with this line. It changes with every request, so nothing after it
# could be found in the prefix cache.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")
# The client runs these, but only Anthropic's models know their schemas.
_SCHEMALESS_TOOLS = ("bash_2", "text_editor_", "computer_", "memory_")
_TEXT_BLOCKS = ("text", "document", "search_result", "tool_addition", "tool_removal")
_ROLE_OF_BLOCK = {
    "thinking": "assistant",
    "tool_use": "assistant",
    "tool_result": "user",
    "tool_addition": "system",
}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
# The least budget_tokens for each effort.
_EFFORT_OF_BUDGET = ((16_384, "high"), (4_096, "medium"), (0, "low"))


def messages_request(body: bodies.MessagesBody) -> inference_pb2.GenerateRequest:
    output_format = body.output_config.format or body.output_format
    return body.generate_request(
        chat_message(body),
        max_tokens=1 if body.max_tokens == 0 else body.max_tokens,
        stop=body.stop_sequences,
        constraint=output_format and schema_constraint(output_format.json_schema),
    )


def chat_message(body: bodies.CountTokensBody) -> inference_pb2.Chat:
    if not body.messages:
        raise bad_request("messages is empty. Send at least one.", "messages")
    builder = ChatBuilder()
    _add_texts(builder, "system", [block["text"] for block in body.system])
    for place, message in enumerate(body.messages):
        _add_message(builder, message, place)
    choice = body.tool_choice
    if choice.type == "tool" and not choice.name:
        raise bad_request("a tool_choice of type tool needs the tool's name.", "tool_choice.name")
    return builder.chat(
        body,
        _tools(body),
        tool_choice=_TOOL_CHOICES[choice.type],
        required_tool=choice.name if choice.type == "tool" else "",
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=_effort(body),
        continue_final_message=builder.ends_in_assistant_text,
    )


def _add_message(builder: ChatBuilder, message: bodies.Message, place: int) -> None:
    """Text blocks in a row make one turn."""
    role = message["role"]
    texts: list[str] = []
    for block in message["content"]:
        if _ROLE_OF_BLOCK.get(block["type"], role) != role:
            field = f"messages[{place}]"
            raise bad_request(f"{field} has the role {role}, which has no {block['type']} blocks.", field)
        if block["type"] == "thinking":
            builder.add_reasoning(block.get("thinking") or unpack_reasoning(block.get("signature") or ""))
        elif block["type"] == "tool_use":
            builder.add_call(block["id"], block["name"], json_or_empty(block.get("input")) or "{}")
        elif block["type"] == "tool_result":
            _add_texts(builder, role, texts)
            texts = []
            text = "\n".join(map(_text, block.get("content") or ()))
            builder.add_result(block["tool_use_id"], f"Error: {text}" if block.get("is_error") else text)
        elif block["type"] in _TEXT_BLOCKS:
            texts.append(_text(block))
            if block["type"] == "document" and texts[-1] == MEDIA_NOTE:
                field = f"messages[{place}]"
                raise bad_request(f"{field} has a document that is a file. kvrelay serves only text.", field)
    _add_texts(builder, role, texts)


def _add_texts(builder: ChatBuilder, role: str, texts: list[str]) -> None:
    if role == "system":
        texts = [text for each in texts if (text := _BILLING_LINE.sub("", each))]
    if texts:
        builder.add_text(role, "\n".join(texts))


def _text(block: bodies.Content | bodies.ResultContent) -> str:
    if block["type"] == "text":
        return block["text"]
    if block["type"] == "document" and (source := block["source"])["type"] in ("text", "content"):
        parts = map(_text, source.get("content") or ())
        return "\n".join(filter(None, (block.get("title"), block.get("context"), source.get("data"), *parts)))
    if block["type"] == "search_result":
        return "\n".join((block["title"], block["source"], *map(_text, block["content"])))
    if block["type"] == "tool_reference":
        return f"The tool {block['tool_name']} is available."
    if block["type"] == "tool_addition":
        return f"The tool {(block['tool'].definition or block['tool']).name} is now available."
    if block["type"] == "tool_removal":
        return f"The tool {block['tool'].name} is no longer available."
    return MEDIA_NOTE


def _tools(body: bodies.CountTokensBody) -> list[Json]:
    """Tools that Anthropic's servers would run, such as web search, are left out."""
    added = {
        definition.name: definition
        for message in body.messages
        if message["role"] == "system"
        for block in message["content"]
        if block["type"] == "tool_addition" and (definition := block["tool"].definition)
    }
    tools = []
    for tool in (*(each for each in body.tools if each.name not in added), *added.values()):
        if tool.type == "custom" or tool.input_schema is not None:
            tools.append(function_tool(tool.name, tool.description, tool.input_schema, tool.strict))
        elif tool.type.startswith(_SCHEMALESS_TOOLS):
            raise bad_request(
                f"this model does not know the tool type {quoted(tool.type)}. Give the tool an input_schema.",
                "tools",
            )
    return tools


def _effort(body: bodies.CountTokensBody) -> str:
    thinking, effort = body.thinking, body.output_config.effort
    if thinking is None:
        return effort or "none"
    if thinking.type == "disabled":
        return "none"
    if effort or thinking.budget_tokens is None:
        return effort or "medium"
    return next(effort for least, effort in _EFFORT_OF_BUDGET if thinking.budget_tokens >= least)
