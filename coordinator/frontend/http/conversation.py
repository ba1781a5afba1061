"""What the requests of /v1/responses and /v1/messages share: kvrelay's own options, and the making of a Chat.

Both protocols send a turn as a run of blocks. A Chat has one message for it, in the shape of OpenAI's chat.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Field, ValidationError, WrapValidator
from pydantic_core import to_json

from coordinator import limits
from coordinator.bad_input import check_count, quoted
from coordinator.frontend.http.body import Body, Count, Signed, whole
from kvrelay_proto.v1 import inference_pb2

Json = dict[str, Any]

# A tool's result stays in the history, so refusing an image there would end the conversation for good.
MEDIA_NOTE = "[An attachment was left out here, because this model reads only text.]"
MAX_NAME_CHARS = 256
_PACKED_REASONING = "kvrelay.1."
_RANDOM_SEED = -1


class Part(Body):
    """An object inside a body. Clients add members to these that mean nothing here."""

    ignores_unknown = True


BY_TYPE = Discriminator("type")


def other_types(advice: str) -> WrapValidator:
    """The error for a type that a union lacks. pydantic's own quotes the user's text, of any length."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError as error:
            if (problem := error.errors(include_input=False)[0])["type"] == "union_tag_invalid":
                kind = quoted(problem["ctx"]["tag"], 40)
                raise ValueError(f"the type {kind} is not supported. {advice}") from None
            raise

    return WrapValidator(validate)


def text_or(part: Any, **text_part: str) -> BeforeValidator:
    """Reads a string as an array of one text part. A union would report the errors of both forms."""
    return BeforeValidator(
        lambda value: [{**text_part, "text": value}] if isinstance(value, str) else value,
        json_schema_input_type=str | list[part],
    )


class ConversationBody(Body):
    model: str = ""
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Signed | None = None

    # These mean what they do in a chat completion.
    request_id: str | None = None
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    priority: Signed = 0
    cache_salt: str = ""
    prefix_id: Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(whole)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), BeforeValidator(whole)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    min_tokens: Count = 0
    ignore_eos: bool = False
    chat_template_kwargs: Json | None = None

    def generate_request(self, chat: inference_pb2.Chat, **sampling: Any) -> inference_pb2.GenerateRequest:
        return inference_pb2.GenerateRequest(
            model=self.model,
            chat=chat,
            priority=self.priority,
            cache_salt=self.cache_salt,
            prefix_id=self.prefix_id,
            # Agents ask for the same large number of tokens, however full the context is.
            fit_max_tokens=True,
            sampling=inference_pb2.Sampling(
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=self.top_k,
                min_p=self.min_p,
                seed=None if self.seed is None or self.seed == _RANDOM_SEED else self.seed % 2**64,
                repetition_penalty=self.repetition_penalty,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                min_tokens=self.min_tokens,
                ignore_eos=self.ignore_eos,
                **sampling,
            ),
        )


@dataclass(slots=True)
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    members: Json = field(default_factory=dict)

    def add_to(self, chat: inference_pb2.Chat) -> None:
        if self.reasoning:
            self.members["reasoning_content"] = "\n".join(self.reasoning)
        chat.messages.add(
            role=self.role, content="\n".join(self.texts), extra_json=json_or_empty(self.members)
        )


class ChatBuilder:
    """Takes a history's blocks in order. It moves none, so a longer history keeps its prefix in the cache."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._tool_of_call: dict[str, str] = {}

    def add_text(self, role: str, text: str) -> None:
        if role != "assistant":
            self._turns.append(_Turn(role, [text]))
        elif text:
            self._assistant_turn().texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistant_turn().reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        self._tool_of_call[call_id] = name[:MAX_NAME_CHARS]  # any number of results may repeat it
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant_turn().members.setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, text: str) -> None:
        members = {"tool_call_id": call_id}
        if call_id in self._tool_of_call:
            members["name"] = self._tool_of_call[call_id]
        self._turns.append(_Turn("tool", [text], members=members))

    @property
    def ends_in_assistant_text(self) -> bool:
        last = self._turns[-1] if self._turns else _Turn("")
        return last.role == "assistant" and bool(last.texts) and not last.members

    def chat(self, body: ConversationBody, tools: list[Json], **fields: Any) -> inference_pb2.Chat:
        check_count("the conversation", len(self._turns), limits.MAX_MESSAGES, "messages")
        chat = inference_pb2.Chat(
            tools_json=json_or_empty(tools),
            template_kwargs_json=json_or_empty(body.chat_template_kwargs),
            **fields,
        )
        for turn in self._turns:
            turn.add_to(chat)
        return chat

    def _assistant_turn(self) -> _Turn:
        if not self._turns or self._turns[-1].role != "assistant":
            self._turns.append(_Turn("assistant"))
        return self._turns[-1]


def function_tool(name: str, description: str, parameters: Json | None, strict: bool) -> Json:
    """A tool as a Chat declares it."""
    function = {
        "name": name,
        "description": description,
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def schema_constraint(schema: Json) -> inference_pb2.Constraint:
    return inference_pb2.Constraint(json_schema=json.dumps(schema, ensure_ascii=False, separators=(",", ":")))


def pack_reasoning(text: str) -> str:
    """The opaque copy of reasoning that clients send back, some of them without its text. It is no secret."""
    return _PACKED_REASONING + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Empty for another provider's, which a conversation that began elsewhere has."""
    if not packed.startswith(_PACKED_REASONING):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED_REASONING)).decode()
    except ValueError:
        return ""


def json_or_empty(value: object) -> str:
    return to_json(value, inf_nan_mode="null").decode() if value else ""
