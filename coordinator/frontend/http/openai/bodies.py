"""The JSON bodies that the routes accept. Types are checked here, and ranges in frontend/sampling.py."""

from __future__ import annotations

import difflib
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from coordinator import limits
from coordinator.bad_input import bad_request, quoted

T = TypeVar("T")


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_whole)]
Signed = Annotated[int, Field(ge=-(2**31), lt=2**31), BeforeValidator(_whole)]
# Without fail_fast, a million wrong items would make a million errors.
Items = Annotated[list[T], Field(fail_fast=True)]
TokenIds = Items[Annotated[int, Field(ge=0, lt=2**31)]]

# These describe the request or tune another server, and cannot change the output.
_HARMLESS = frozenset(
    {
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "session_id",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "cache_prompt",
        "stream_interval",
        "guided_decoding_backend",
    }
)
# Options that are not supported, with the values at which they ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "max_tokens": (None,),
    "suffix": ("",),
    "use_beam_search": (False,),
    "early_stopping": (False,),
    "length_penalty": (1,),
    "typical_p": (1,),
    "no_repeat_ngram_size": (0,),
    "spaces_between_special_tokens": (True,),
    "truncation_side": ("left",),
    "watermarking": (False,),
    "bad_words": ([],),
    "logits_processors": ([],),
    "vllm_xargs": ({},),
    "mm_processor_kwargs": ({},),
    "media_io_kwargs": ({},),
    "thinking_token_budget": (-1,),
    "return_prompt_text": (False,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("none",),
    "echo": (False,),
    "disable_fallback": (False, True),
    "disable_any_whitespace": (False, True),
    "disable_additional_properties": (False,),
}
_INSTEAD = {"functions": "tools", "function_call": "tool_choice", "bad_words": "logit_bias"}


class Body(BaseModel):
    """Null means unset. An unknown field is refused, because it may be meant to change the output."""

    model_config = ConfigDict(strict=True)
    ignores_unknown: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _settle_members(cls, members: Any) -> Any:
        if not isinstance(members, dict):
            return members
        known = cls.model_fields
        # A null max_tokens lifts the completion route's default, so it is kept.
        given = {name: value for name, value in members.items() if value is not None or name == "max_tokens"}
        for name in () if cls.ignores_unknown else given:
            if name not in known and name not in _HARMLESS and given[name] not in _NEUTRAL.get(name, ()):
                nearest = _INSTEAD.get(name) or "".join(difflib.get_close_matches(name[:80], known, 1, 0.8))
                fix = f"Use {nearest} instead, or leave it out." if nearest else "Leave it out."
                raise bad_request(f"the option {quoted(name)} is not supported here. {fix}", name[:80])
        return given


class StreamOptions(Body):
    ignores_unknown = True
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None


class StructuredOutputs(Body):
    # "json" would shadow a method of pydantic's.
    json_schema: Any = None
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class GenerationBody(Body):
    model: str = ""
    request_id: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    priority: Signed = 0
    cache_salt: str = ""
    prefix_id: Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_whole)] | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Signed | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    n: Count | None = None
    best_of: Count | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), BeforeValidator(_whole)] | None = None
    temperature: float | None = None
    top_k: Signed | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Annotated[dict[str, Any], Field(max_length=limits.MAX_BIASED_TOKENS)] | None = None
    prompt_logprobs: Count | None = None
    stop: Items[str] | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: object) -> object:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    @field_validator("structured_outputs", mode="before")
    @classmethod
    def _rename_json(cls, options: object) -> object:
        if not isinstance(options, dict):
            return options
        return {"json_schema" if name == "json" else name: value for name, value in options.items()}


class CompletionBody(GenerationBody):
    prompt: Any
    echo: bool = False
    logprobs: Count | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _counted(cls, logprobs: object) -> object:
        # Clients that share their options between the two routes send the chat's true or false.
        return (1 if logprobs else None) if isinstance(logprobs, bool) else logprobs


class Conversation(Body):
    # Fields other than role and content are passed to the template.
    messages: Items[dict[str, Any]]
    tools: Items[dict[str, Any]] | None = None
    documents: Items[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None


class ChatBody(GenerationBody, Conversation):
    logprobs: bool = False
    top_logprobs: Count = 0
    include_reasoning: bool = True


class TokenizeBody(Conversation):
    model: str = ""
    prompt: str | None = None
    messages: Items[dict[str, Any]] = Field(default_factory=list)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str = ""
    tokens: TokenIds
    skip_special_tokens: bool = False
