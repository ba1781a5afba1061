"""The shapes of whole replies, for /openapi.json.

Replies are written as plain dicts, which is quicker. A test holds them to these shapes.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, WithJsonSchema

from kvrelay_common.message_dicts import plain_schema
from kvrelay_proto.v1 import inference_pb2

Json = dict[str, Any]
Route = Annotated[Json, WithJsonSchema(plain_schema(inference_pb2.Route.DESCRIPTOR))]


class ErrorDetails(BaseModel):
    message: str
    type: str
    param: str | None
    # kvrelay's own name for the error, which gRPC gives too.
    reason: str


class OpenAIErrorDetails(ErrorDetails):
    code: str


class AnthropicErrorDetails(ErrorDetails):
    details: Json | None = None


class OpenAIError(BaseModel):
    error: OpenAIErrorDetails


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicErrorDetails
    request_id: str | None


class Version(BaseModel):
    version: str


class OpenAPIDocument(BaseModel):
    openapi: str
    info: Json
    paths: Json
    components: Json
    security: list[Json]


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    max_model_len: int
    parent: str | None = None  # of a LoRA adapter


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[Model]


class Tokens(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(BaseModel):
    prompt: str


class TokenCount(BaseModel):
    input_tokens: int
    object: Literal["response.input_tokens"] | None = None


# Completions and chat completions


class CachedTokens(BaseModel):
    cached_tokens: int


class ReasoningTokens(BaseModel):
    reasoning_tokens: int


class CompletionUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens | None = None


class RankedLogprob(BaseModel):
    logprob: float
    rank: int | None
    decoded_token: str


class PromptDetails(BaseModel):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, RankedLogprob] | None] | None = None


class Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None
    token_ids: list[int] | None = None


class Choices(BaseModel):
    id: str
    created: int
    model: str
    usage: CompletionUsage
    route: Route


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice, PromptDetails):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(Choices):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class Logprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(Logprob):
    top_logprobs: list[Logprob]


class ChatLogprobs(BaseModel):
    content: list[ChosenLogprob]


class CalledFunction(BaseModel):
    name: str
    arguments: str


class ChatToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: CalledFunction


class ChatMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None


class ChatChoice(Choice):
    message: ChatMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(Choices, PromptDetails):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


# Responses


class OutputItem(BaseModel):
    id: str
    status: Literal["completed", "incomplete"]


class OutputText(BaseModel):
    type: Literal["output_text"]
    text: str
    annotations: list[Json]
    logprobs: list[Json]


class OutputMessage(OutputItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningText(BaseModel):
    type: Literal["reasoning_text"]
    text: str


class OutputReasoning(OutputItem):
    type: Literal["reasoning"]
    summary: list[Json]
    content: list[ReasoningText]
    encrypted_content: str | None = None


class OutputCall(OutputItem):
    call_id: str
    name: str
    namespace: str | None = None


class OutputFunctionCall(OutputCall):
    type: Literal["function_call"]
    arguments: str


class OutputCustomCall(OutputCall):
    type: Literal["custom_tool_call"]
    input: str


class ResponseInputTokens(CachedTokens):
    cache_write_tokens: int


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: ResponseInputTokens
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class IncompleteDetails(BaseModel):
    reason: Literal["max_output_tokens"]


class Response(BaseModel):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None = None
    model: str
    status: Literal["completed", "incomplete"]
    error: None
    incomplete_details: IncompleteDetails | None
    output: list[OutputReasoning | OutputMessage | OutputFunctionCall | OutputCustomCall]
    usage: ResponseUsage
    route: Route
    # The rest repeats the request.
    instructions: str | None
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool
    reasoning: Json
    text: Json
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    metadata: Json
    previous_response_id: None
    store: Literal[False]
    truncation: Literal["disabled"]


# Messages


class AnthropicText(BaseModel):
    type: Literal["text"]
    text: str


class AnthropicThinking(BaseModel):
    type: Literal["thinking"]
    thinking: str
    signature: str


class AnthropicToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ThinkingTokens(BaseModel):
    thinking_tokens: int


class AnthropicUsage(BaseModel):
    input_tokens: int
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class AnthropicMessage(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[AnthropicThinking | AnthropicText | AnthropicToolUse]
    stop_reason: Literal["end_turn", "tool_use", "max_tokens", "stop_sequence"]
    stop_sequence: str | None
    usage: AnthropicUsage
    route: Route
