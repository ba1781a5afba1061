"""The JSON bodies of /v1/messages and its count_tokens.

The parts of a history are TypedDicts, which are checked several times faster than models are made.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator
from typing_extensions import NotRequired, TypedDict

from coordinator.bad_input import bad_request
from coordinator.frontend.http.body import Body, Count, Items
from coordinator.frontend.http.conversation import BY_TYPE, ConversationBody, Part, other_types, text_or


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


Texts = Annotated[Items[TextBlock], text_or(TextBlock, type="text")]


class DocumentSource(TypedDict):
    type: str
    # For the types text and content. The others are files, which the model cannot read.
    data: NotRequired[str | None]
    content: NotRequired[Texts | None]


class DocumentBlock(TypedDict):
    type: Literal["document"]
    source: DocumentSource
    title: NotRequired[str | None]
    context: NotRequired[str | None]


class SearchResultBlock(TypedDict):
    type: Literal["search_result"]
    source: str
    title: str
    content: Texts


class ToolReferenceBlock(TypedDict):
    type: Literal["tool_reference"]
    tool_name: str


class MediaBlock(TypedDict):
    type: Literal["image", "browser_state"]


ResultContent = Annotated[
    TextBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock | MediaBlock,
    BY_TYPE,
    other_types("Send the result as text"),
]


class ToolResultBlock(TypedDict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: NotRequired[Annotated[Items[ResultContent], text_or(ResultContent, type="text")] | None]
    is_error: NotRequired[bool | None]


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: NotRequired[dict[str, Any] | None]


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: NotRequired[str | None]
    signature: NotRequired[str | None]


class ProviderBlock(TypedDict):
    """What only Anthropic's servers can read, in a conversation that began there. It is left out."""

    type: Literal[
        "redacted_thinking",
        "server_tool_use",
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "advisor_tool_result",
    ]


class Tool(Part):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    eager_input_streaming: bool = False


class ChangedTool(Part):
    name: str = ""
    definition: Tool | None = None


class ToolChangeBlock(TypedDict):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


Content = Annotated[
    TextBlock
    | ToolUseBlock
    | ToolResultBlock
    | ThinkingBlock
    | DocumentBlock
    | SearchResultBlock
    | ToolChangeBlock
    | ProviderBlock,
    BY_TYPE,
    other_types(
        "kvrelay serves only text. Send text, thinking, tool_use, tool_result, document or search_result"
    ),
]


class Message(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Content], text_or(Content, type="text")]


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Part):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: str = "summarized"


class OutputFormat(Part):
    type: Literal["json_schema"]
    # "schema" would shadow a method of pydantic's.
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    tolerated = frozenset({"task_budget"})
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountTokensBody(ConversationBody):
    generates = False
    tolerated = frozenset(
        """
        anthropic_beta anthropic_version betas billing_policy compaction context_management diagnostics
        fallbacks fallback_credit_token inference_geo user_profile_id workspace_id
        """.split()  # noqa: SIM905
    )
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "container": (),
        "mcp_servers": ([],),
        "resumption": (),
    }

    messages: Items[Message]
    system: Texts = Field(default_factory=list)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    # The earlier place of output_config.format.
    output_format: OutputFormat | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_thread(cls, members: Any) -> Any:
        if isinstance(members, dict) and members.get("thread"):
            raise bad_request("kvrelay stores no threads. Send the whole history in messages.", "thread")
        return members


class MessagesBody(CountTokensBody):
    generates = True
    max_tokens: Count | None = None
    stop_sequences: Items[str] = Field(default_factory=list)
