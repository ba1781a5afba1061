"""Translates a body of /v1/responses into the messages of inference.proto."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from coordinator.bad_input import bad_request
from coordinator.frontend.http.conversation import (
    MEDIA_NOTE,
    ChatBuilder,
    schema_constraint,
    unpack_reasoning,
)
from coordinator.frontend.http.responses import bodies
from coordinator.frontend.http.responses.tools import ToolCatalog, custom_arguments
from kvrelay_proto.v1 import inference_pb2


def responses_request(body: bodies.ResponsesBody) -> tuple[inference_pb2.GenerateRequest, ToolCatalog]:
    if "message.output_text.logprobs" in body.include:
        raise bad_request("this route has no logprobs. Ask /v1/chat/completions for them.", "include")
    catalog = ToolCatalog(body)
    request = body.generate_request(
        _chat(body, catalog), max_tokens=body.max_output_tokens, constraint=_constraint(body.text.format)
    )
    return request, catalog


def _chat(body: bodies.ResponsesBody, catalog: ToolCatalog) -> inference_pb2.Chat:
    if not (body.input or body.instructions):
        raise bad_request("input is empty. Send text, or at least one item.", "input")
    builder = ChatBuilder()
    if body.instructions:
        builder.add_text("system", body.instructions)
    for item in body.input:
        _add_item(builder, catalog, item)

    allowed, required_tool = None, ""
    match body.tool_choice:
        case bodies.NamedTool() as choice:
            mode, required_tool = "required", catalog.chosen_name(choice)
        case bodies.AllowedTools() as choice:
            mode, allowed = choice.mode, choice.tools
        case str(mode):
            pass
    return builder.chat(
        body,
        catalog.functions(allowed),
        tool_choice=mode,
        required_tool=required_tool,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
    )


def _add_item(builder: ChatBuilder, catalog: ToolCatalog, item: bodies.Item) -> None:
    if item["type"] == "message":
        builder.add_text(item["role"], _text(item["content"]))
    elif item["type"] == "reasoning":
        text = _text(item.get("content")) or unpack_reasoning(item.get("encrypted_content") or "")
        builder.add_reasoning(text or _text(item.get("summary")))
    elif item["type"] == "function_call":
        name = catalog.shown_name(item.get("namespace") or "", item["name"])
        builder.add_call(item["call_id"], name, item.get("arguments") or "{}")
    elif item["type"] == "custom_tool_call":
        name = catalog.shown_name(item.get("namespace") or "", item["name"])
        builder.add_call(item["call_id"], name, custom_arguments(item.get("input") or ""))
    elif item["type"] == "function_call_output" or item["type"] == "custom_tool_call_output":
        builder.add_result(item["call_id"], _text(item.get("output")))


def _text(parts: Iterable[Mapping[str, Any]] | None) -> str:
    return "\n".join([part.get("text", part.get("refusal", MEDIA_NOTE)) for part in parts or ()])


def _constraint(wanted: bodies.TextFormat) -> inference_pb2.Constraint | None:
    if wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return inference_pb2.Constraint(json_object=True)
    if wanted.json_schema is None:
        raise bad_request("a text.format of type json_schema needs a schema.", "text.format.schema")
    return schema_constraint(wanted.json_schema)
