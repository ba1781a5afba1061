"""The JSON body of /v1/responses.

The parts of a history are TypedDicts, which are checked several times faster than models are made.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator
from typing_extensions import NotRequired, TypedDict

from coordinator import limits
from coordinator.bad_input import bad_request
from coordinator.frontend.http.body import Body, Count, Items
from coordinator.frontend.http.conversation import (
    BY_TYPE,
    MAX_NAME_CHARS,
    ConversationBody,
    Part,
    other_types,
    text_or,
)

_SEND_HISTORY = "Send the whole history in input, with the output items of earlier responses."
_STATEFUL_FIELDS = ("previous_response_id", "conversation")


class FunctionTool(Part):
    type: Literal["function"]
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class CustomFormat(Part):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Part):
    """Its input is free text, not JSON."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: CustomFormat = CustomFormat(type="text")


class NamespaceTool(Part):
    type: Literal["namespace"]
    name: Annotated[str, Field(max_length=MAX_NAME_CHARS)]
    description: str = ""
    tools: Items[
        Annotated[
            FunctionTool | CustomTool, BY_TYPE, other_types("A namespace holds function and custom tools")
        ]
    ]


class HostedTool(Part):
    """A tool that only OpenAI's servers or models know, such as web_search. The model is not shown it."""

    type: str


def _tool_kind(tool: object) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return kind if kind in ("function", "custom", "namespace") else "hosted"


Tool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[NamespaceTool, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_tool_kind),
]


class NamedTool(Part):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class AllowedTool(Part):
    type: str
    name: str = ""
    namespace: str = ""


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[AllowedTool], Field(max_length=limits.MAX_TOOLS)]


def _choice_kind(choice: object) -> str:
    kind = choice.get("type") if isinstance(choice, dict) else getattr(choice, "type", "mode")
    return "named" if kind in ("function", "custom") else str(kind)


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("mode")]
    | Annotated[NamedTool, Tag("named")]
    | Annotated[AllowedTools, Tag("allowed_tools")],
    Discriminator(
        _choice_kind,
        custom_error_type="unknown_type",
        custom_error_message="no hosted tool runs here. Use the type function, custom or allowed_tools",
    ),
]


class TextPart(TypedDict):
    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text"]
    text: str


class RefusalPart(TypedDict):
    type: Literal["refusal"]
    refusal: str


class MediaPart(TypedDict):
    type: Literal["input_image", "input_file", "input_audio", "encrypted_content"]


MessagePart = Annotated[
    TextPart | RefusalPart,
    BY_TYPE,
    other_types("kvrelay serves only text. Send input_text, output_text or refusal"),
]
OutputPart = Annotated[TextPart | MediaPart, BY_TYPE, other_types("Send the output as input_text")]


class MessageItem(TypedDict):
    type: NotRequired[Literal["message"]]
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Items[MessagePart], text_or(MessagePart, type="input_text")]


class ReasoningItem(TypedDict):
    type: Literal["reasoning"]
    content: NotRequired[Items[TextPart] | None]
    summary: NotRequired[Items[TextPart] | None]
    encrypted_content: NotRequired[str | None]


class FunctionCallItem(TypedDict):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: NotRequired[str | None]
    arguments: NotRequired[str | None]


class CustomCallItem(TypedDict):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: NotRequired[str | None]
    input: NotRequired[str | None]


class CallOutputItem(TypedDict):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: NotRequired[Annotated[Items[OutputPart], text_or(OutputPart, type="input_text")] | None]


class ToolsItem(TypedDict):
    """Declares more tools in the course of a conversation."""

    type: Literal["additional_tools", "tool_search_output"]
    tools: Items[Tool]


class HostedItem(TypedDict):
    """What a hosted tool did, in a conversation that began elsewhere. It is left out."""

    type: Literal[
        "web_search_call",
        "file_search_call",
        "code_interpreter_call",
        "image_generation_call",
        "tool_search_call",
        "mcp_list_tools",
        "mcp_call",
        "mcp_approval_request",
        "mcp_approval_response",
    ]


Item = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem | ToolsItem | HostedItem,
    BY_TYPE,
    other_types(
        "kvrelay stores nothing. Send each item whole, as a message, reasoning, function_call, "
        "function_call_output, custom_tool_call or custom_tool_call_output"
    ),
]


def _typed_items(items: object) -> object:
    """A string is one message of the user's, and a message or a reference may leave out its type."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list):
        return items
    return [
        item | {"type": "message" if "role" in item else "item_reference"}
        if isinstance(item, dict) and not item.get("type") and ("role" in item or "id" in item)
        else item
        for item in items
    ]


class Reasoning(Part):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class TextFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    # "schema" would shadow a method of pydantic's.
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    tolerated = frozenset({"verbosity"})
    format: TextFormat = TextFormat(type="text")


class ResponsesBody(ConversationBody):
    tolerated = frozenset(
        """
        access_programs client_metadata context_management image max_tool_calls storage_routing
        stream_options truncation
        """.split()  # noqa: SIM905
    )
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"moderation": ()}

    input: Annotated[Items[Item], BeforeValidator(_typed_items, json_schema_input_type=str | list[Item])] = (
        Field(default_factory=list)
    )
    instructions: str | None = None
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    max_output_tokens: Annotated[Count, Field(ge=1)] | None = None
    include: Items[str] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _refuse_stored_state(cls, members: Any) -> Any:
        for name in _STATEFUL_FIELDS if isinstance(members, dict) else ():
            if members.get(name):
                raise bad_request(
                    f"kvrelay stores no responses, so {name} cannot work. {_SEND_HISTORY}", name
                )
        return members
