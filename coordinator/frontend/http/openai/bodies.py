"""The JSON bodies that the routes accept. Types are checked here, and ranges in frontend/sampling.py."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from coordinator import limits
from coordinator.frontend.http.body import Body, Count, Items, Signed, TokenIds, whole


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
    prefix_id: Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(whole)] | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Signed | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    n: Count | None = None
    best_of: Count | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), BeforeValidator(whole)] | None = None
    temperature: float | None = None
    top_k: Signed | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Annotated[dict[str, Any], Field(max_length=limits.MAX_BIASED_TOKENS)] | None = None
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1)] | None = None
    bad_words: Items[str] | None = None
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

    @field_validator("stop", "bad_words", mode="before")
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
    generates = False
    model: str = ""
    prompt: str | None = None
    messages: Items[dict[str, Any]] = Field(default_factory=list)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    generates = False
    model: str = ""
    tokens: TokenIds
    skip_special_tokens: bool = False
