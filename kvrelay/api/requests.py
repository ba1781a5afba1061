"""Builds and checks the messages that clients send."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from kvrelay.api.errors import invalid, shown
from kvrelay.api.prompts import Prompt, json_text, prompt_fields, token_ids_of
from kvrelay.api.sampling_params import GuidedDecodingParams, SamplingParams
from kvrelay_proto.v1 import admin_pb2, inference_pb2, lora_pb2, node_pb2, profiling_pb2

_Message = TypeVar("_Message")

_SAME_NAME_IN_REQUEST = (
    "model",
    "priority",
    "cache_salt",
    "prefix_id",
    "add_special_tokens",
    "truncate_prompt_tokens",
)
_SAME_NAME_IN_SAMPLING = (
    *("max_tokens", "min_tokens", "n", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("logprobs", "prompt_logprobs", "echo", "stop", "include_stop_str_in_output", "skip_special_tokens"),
    *("allowed_token_ids", "bad_words"),
)
_PROFILE_OPTIONS = profiling_pb2.ProfileOptions.DESCRIPTOR.fields_by_name
# This seed asks for a random one, as it does over HTTP.
_RANDOM_SEED = -1


def generate_request(
    prompt: Prompt, params: SamplingParams | None, options: Mapping[str, Any]
) -> inference_pb2.GenerateRequest:
    """`options` are request_id, and changes to `params`."""
    if not isinstance(params, SamplingParams | None):
        raise invalid(f"sampling_params is {shown(params)}. It must be a SamplingParams.", "sampling_params")
    options = dict(options)
    request_id = options.pop("request_id", None) or uuid.uuid4().hex
    # Always a copy, which also checks what was assigned after construction.
    params = SamplingParams(**options) if params is None else params.replace(**options)
    source = prompt_fields(prompt)
    if not any(source.values()) and params.prefix_id is None:
        raise invalid("the prompt is empty. Give at least one token.", "prompt")
    return _build(
        inference_pb2.GenerateRequest,
        **source,
        **{name: getattr(params, name) for name in _SAME_NAME_IN_REQUEST},
        sampling=_sampling_fields(params),
        request_id=str(request_id),
        return_prompt_token_ids=True,
    )


def tokenize_request(prompt: Prompt, add_special_tokens: bool | None) -> inference_pb2.TokenizeRequest:
    source = prompt_fields(prompt)
    if "prompt_token_ids" in source:
        raise invalid("tokenize takes text or a Chat, not token ids.", "prompt")
    return _build(inference_pb2.TokenizeRequest, **source, add_special_tokens=add_special_tokens)


def detokenize_request(token_ids: object, skip_special_tokens: bool) -> inference_pb2.DetokenizeRequest:
    return inference_pb2.DetokenizeRequest(
        token_ids=token_ids_of(token_ids), skip_special_tokens=skip_special_tokens
    )


def cancel_request(request_id: str) -> inference_pb2.CancelRequest:
    return _build(inference_pb2.CancelRequest, request_id=str(request_id))


def preload_request(prefix: object, prefix_id: int | None, cache_salt: str) -> admin_pb2.PreloadPrefixRequest:
    source = {"text": prefix} if isinstance(prefix, str) else {"token_ids": token_ids_of(prefix)}
    checked = SamplingParams(prefix_id=prefix_id, cache_salt=cache_salt)
    return _build(
        admin_pb2.PreloadPrefixRequest, **source, prefix_id=checked.prefix_id, cache_salt=checked.cache_salt
    )


def release_request(prefix_id: int) -> node_pb2.ReleasePrefixRequest:
    if prefix_id is None:  # on the wire it would be 0, which is a real id
        raise invalid("prefix_id is None. Give the id that preload_prefix returned.", "prefix_id")
    return node_pb2.ReleasePrefixRequest(prefix_id=SamplingParams(prefix_id=prefix_id).prefix_id)


def load_adapter_request(
    name: str, path: str | os.PathLike[str], replace: bool
) -> lora_pb2.LoadAdapterRequest:
    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    for field, value, kind in (("name", name, str), ("path", path, str), ("replace", replace, bool)):
        _check_type(field, value, kind)
    return lora_pb2.LoadAdapterRequest(lora_name=name, lora_path=path, load_inplace=replace)


def unload_adapter_request(name: str) -> lora_pb2.UnloadAdapterRequest:
    _check_type("name", name, str)
    return lora_pb2.UnloadAdapterRequest(lora_name=name)


def _build(message: Callable[..., _Message], **fields: Any) -> _Message:
    try:
        return message(**fields)
    except UnicodeError:
        raise invalid("the text has a lone surrogate or a byte that is not UTF-8. Remove it.") from None


def _sampling_fields(params: SamplingParams) -> dict[str, Any]:
    stop_token_ids = list(params.stop_token_ids or ())
    if params.end_id is not None and params.end_id >= 0 and not params.ignore_eos:
        stop_token_ids.append(params.end_id)
    # Each of the first five is sent even when neutral, or the model's generation_config would fill it in.
    return {
        "temperature": 0 if params.is_greedy else params.temperature or 1,
        "top_k": params.top_k or 0,
        "top_p": params.top_p or 1,
        "min_p": params.min_p or 0,
        "repetition_penalty": params.repetition_penalty or 1,
        "seed": None if params.seed is None or params.seed == _RANDOM_SEED else params.seed % 2**64,
        "stop_token_ids": stop_token_ids,
        "ignore_eos": params.ignore_eos or params.end_id is not None,
        "banned_token_ids": params.bad_token_ids,
        "constraint": _constraint_fields(params.guided_decoding) if params.guided_decoding else None,
        **{name: getattr(params, name) for name in _SAME_NAME_IN_SAMPLING},
    }


def _constraint_fields(guide: GuidedDecodingParams) -> dict[str, Any] | None:
    schema = guide.json.model_json_schema() if hasattr(guide.json, "model_json_schema") else guide.json
    asked = {
        "json_schema": schema if isinstance(schema, str | None) else json_text(schema, "guided_decoding"),
        "json_object": guide.json_object or None,
        "regex": guide.regex,
        "choice": None if guide.choice is None else {"values": guide.choice},
        "grammar": guide.grammar,
    }
    given = {kind: value for kind, value in asked.items() if value is not None}
    if len(given) > 1:
        raise invalid("give guided_decoding one of json, json_object, regex, choice and grammar.")
    return given or None


def start_profile_request(pool: str | None, options: Mapping[str, Any]) -> profiling_pb2.StartProfileRequest:
    for name, value in options.items():
        if name not in _PROFILE_OPTIONS:
            raise invalid(
                f"there is no option {shown(name)}. Choose from {', '.join(_PROFILE_OPTIONS)}. "
                "Traces always go to the cluster's profiler_dir.",
                name,
            )
        _check_type(name, value, type(_PROFILE_OPTIONS[name].default_value))
    return profiling_pb2.StartProfileRequest(pool=stop_profile_request(pool).pool, options=options)


def stop_profile_request(pool: str | None) -> profiling_pb2.StopProfileRequest:
    _check_type("pool", pool, str)
    return profiling_pb2.StopProfileRequest(pool=pool)


def _check_type(name: str, value: object, kind: type) -> None:
    is_usable = isinstance(value, kind) and (not isinstance(value, str) or value.isprintable())
    if value is not None and not is_usable:
        raise invalid(
            f"{name} is {shown(value)}. It must be {'text' if kind is str else 'True or False'}.", name
        )
