"""Translates HTTP bodies into the messages of inference.proto, the one internal form of a request."""

from __future__ import annotations

import functools
import json
from typing import Any, TypeVar

from google.protobuf.message import Message
from pydantic import BaseModel

from coordinator import limits
from coordinator.bad_input import bad_request, check_count, check_range, quoted
from coordinator.frontend.chat.chat_template import ChatTemplate
from coordinator.frontend.http.openai.bodies import (
    ChatBody,
    CompletionBody,
    Conversation,
    GenerationBody,
)
from coordinator.frontend.prompts import PromptSource
from kvrelay_proto.v1 import inference_pb2

_DEFAULT_COMPLETION_TOKENS = 16
_RANDOM_SEED = -1

M = TypeVar("M", bound=Message)


def completion_request(body: CompletionBody) -> tuple[inference_pb2.GenerateRequest, list[PromptSource]]:
    request = _request(body)
    sampling = request.sampling
    # An explicit null asks for no limit, as it does of vLLM.
    if "max_tokens" not in body.model_fields_set and not sampling.HasField("max_tokens"):
        sampling.max_tokens = max(_DEFAULT_COMPLETION_TOKENS, body.min_tokens)
    if body.logprobs is not None:
        sampling.logprobs = body.logprobs
        if body.echo and body.prompt_logprobs is None:
            sampling.prompt_logprobs = body.logprobs
    return request, _prompts(body.prompt)


def chat_request(body: ChatBody, template: ChatTemplate) -> inference_pb2.GenerateRequest:
    request = _request(body)
    request.chat.CopyFrom(chat_message(body, template))
    check_range("top_logprobs", body.top_logprobs, 0, limits.MAX_LOGPROB_ALTERNATIVES)
    if body.logprobs:
        request.sampling.logprobs = body.top_logprobs
    elif body.top_logprobs:
        raise bad_request("top_logprobs needs logprobs to be true.", "top_logprobs")
    return request


def chat_message(body: Conversation, template: ChatTemplate) -> inference_pb2.Chat:
    check_count("messages", len(body.messages), limits.MAX_MESSAGES)
    chat = _copy_fields(
        body,
        inference_pb2.Chat,
        messages=[_message(message, f"messages[{place}]") for place, message in enumerate(body.messages)],
        template_kwargs_json=_json_or_empty(_template_variables(body, template)),
        tools_json=_json_or_empty(body.tools),
        tool_choice=None,
    )
    match body.tool_choice:
        case None:
            pass
        case str(choice):
            chat.tool_choice = choice
        case {"function": {"name": str(name)}} if name:
            chat.required_tool = name
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            chat.tool_choice = mode
            chat.tools_json = _json_or_empty(_allowed_tools(body.tools or [], allowed))
        case _:
            raise bad_request(
                "tool_choice must be auto, none, required, of the type allowed_tools, or "
                '{"type": "function", "function": {"name": ...}}.',
                "tool_choice",
            )
    return chat


def _allowed_tools(tools: list[dict[str, Any]], allowed: list[object]) -> list[dict[str, Any]]:
    names = set(map(_function_name, allowed))
    if unknown := names.difference(map(_function_name, tools)):
        raise bad_request(f"tool_choice names {quoted(min(unknown))}, which is not in tools.", "tool_choice")
    return [tool for tool in tools if _function_name(tool) in names]


def _function_name(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return ""


def _request(body: GenerationBody) -> inference_pb2.GenerateRequest:
    if body.best_of not in (None, body.n or 1):
        raise bad_request("best_of is supported only when it equals n.", "best_of")
    if body.stream and body.prompt_logprobs is not None:
        raise bad_request("prompt_logprobs cannot be streamed. Set stream to false.", "prompt_logprobs")
    sampling = _copy_fields(
        body,
        inference_pb2.Sampling,
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        seed=None if body.seed is None or body.seed == _RANDOM_SEED else body.seed % 2**64,
        logit_bias=_logit_bias(body.logit_bias or {}),
        constraint=_constraint(body),
        logprobs=None,  # a count in one route, and a flag in the other
    )
    return _copy_fields(
        body,
        inference_pb2.GenerateRequest,
        sampling=sampling,
        return_prompt_token_ids=body.return_token_ids,
        prompt=None,  # there may be several, so they travel beside the message
    )


def _copy_fields(body: BaseModel, message: type[M], **translated: Any) -> M:
    """A field that is not in `translated` takes the body's value of the same name. None leaves it unset."""
    names = _shared_names(type(body), message.DESCRIPTOR)
    return message(**{name: getattr(body, name) for name in names} | translated)


@functools.cache
def _shared_names(body: type[BaseModel], descriptor: Any) -> set[str]:
    return body.model_fields.keys() & set(descriptor.fields_by_name)


def _prompts(prompt: object) -> list[PromptSource]:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts: Any = prompt if is_batch else [prompt]
    check_count("prompt", len(prompts), limits.MAX_PROMPTS, "prompts")
    for each in prompts:
        if not isinstance(each, str) and not (isinstance(each, list) and all(type(i) is int for i in each)):
            raise bad_request(
                "prompt must be a string, an array of token ids, or an array of either.", "prompt"
            )
    return prompts


def _logit_bias(biases: dict[str, Any]) -> dict[int, float]:
    for token, bias in biases.items():
        if not (token.isascii() and token.isdigit() and len(token) < 10):
            raise bad_request(f"logit_bias has the key {quoted(token)}, which is no token id.", "logit_bias")
        if type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise bad_request(
                f"logit_bias for token {token} must be a number from -100 to 100.", "logit_bias"
            )
    return {int(token): bias for token, bias in biases.items()}


def _constraint(body: GenerationBody) -> inference_pb2.Constraint | None:
    asked = [
        ("json_schema", body.guided_json),
        ("regex", body.guided_regex),
        ("choice", body.guided_choice),
        ("grammar", body.guided_grammar),
    ]
    if body.structured_outputs is not None:
        asked += [(kind, None if value is False else value) for kind, value in body.structured_outputs]
    if (wanted := body.response_format) is not None:
        if wanted.type == "json_object":
            asked.append(("json_object", True))
        elif wanted.type == "json_schema":
            schema = (wanted.json_schema or {}).get("schema")
            if schema is None:
                raise bad_request("response_format needs json_schema.schema.", "response_format")
            asked.append(("json_schema", schema))
    given: list[tuple[str, Any]] = [(kind, value) for kind, value in asked if value is not None]
    if not given:
        return None
    if len(given) > 1:
        raise bad_request(
            "give one constraint only, in response_format, structured_outputs or a guided_ option.",
            "response_format",
        )
    kind, value = given[0]
    if kind == "json_schema" and not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if kind == "choice":
        value = inference_pb2.Choices(values=value)
    return inference_pb2.Constraint(**{kind: value})


def _message(message: dict[str, Any], field: str) -> dict[str, str]:
    """The fields of a ChatMessage. Protobuf would serialise and parse a finished one to add it."""
    extra = {name: value for name, value in message.items() if value is not None}
    role, content = extra.pop("role", None), extra.pop("content", None)
    if not isinstance(role, str):
        raise bad_request(f"{field} needs a role, such as user.", f"{field}.role")
    if unsupported := {"audio", "function_call"}.intersection(extra):
        raise bad_request(f"{field}.{min(unsupported)} is not supported. Send text and tool_calls.", field)
    if extra.get("images"):  # as Ollama's clients send them
        raise bad_request(f"{field} has images, but kvrelay serves only text. Leave them out.", field)
    if isinstance(content, list):
        content = "\n".join(_part_text(part, f"{field}.content") for part in content)
    elif content is None and role == "assistant":
        content = ""
    elif not isinstance(content, str):
        raise bad_request(f"{field}.content must be a string or an array of text parts.", f"{field}.content")
    return {"role": role, "content": content, "extra_json": _json_or_empty(extra)}


def _part_text(part: object, field: str) -> str:
    match part:
        case (
            str(text)
            | {"type": "text" | "input_text" | "output_text", "text": str(text)}
            | {"type": "refusal", "refusal": str(text)}
        ):
            return text
    kind = part.get("type") if isinstance(part, dict) else None
    cause = (
        f" has a part of the type {quoted(kind, 40)}, but" if isinstance(kind, str) and kind != "text" else ""
    )
    raise bad_request(f'{field}{cause} may have only text parts: {{"type": "text", "text": "..."}}.', field)


def _template_variables(body: Conversation, template: ChatTemplate) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if body.documents:
        if not template.mentions("documents"):
            raise bad_request("this model's chat template has no place for documents.", "documents")
        variables["documents"] = body.documents
    return variables | (body.chat_template_kwargs or {})


def _json_or_empty(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if value else ""
