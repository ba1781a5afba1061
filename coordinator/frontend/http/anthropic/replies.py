"""Encodes the replies of /v1/messages."""

from __future__ import annotations

from pydantic_core import from_json, to_json

from coordinator.frontend.http.anthropic.bodies import MessagesBody
from coordinator.frontend.http.blocks import Block, BlockWriter, Ending, Json, Kind, Step, new_id
from coordinator.frontend.http.conversation import pack_reasoning
from coordinator.frontend.http.errors import anthropic_error_body
from coordinator.frontend.output_stream import OutputStream
from kvrelay_common.message_dicts import to_plain
from kvrelay_proto.errors import RelayError

_STOP_REASONS = {
    Ending.TURN: "end_turn",
    Ending.CALLS: "tool_use",
    Ending.LENGTH: "max_tokens",
    Ending.STOP_STRING: "stop_sequence",
}


class MessageWriter(BlockWriter):
    def __init__(self, stream: OutputStream, body: MessagesBody, model: str) -> None:
        super().__init__(stream)
        self._header = {"id": f"msg_{new_id()}", "type": "message", "role": "assistant", "model": model}
        self._shows_thinking = body.thinking is None or body.thinking.display != "omitted"
        self._eager_tools = {tool.name for tool in body.tools if tool.eager_input_streaming}
        self._stop_sequences = body.stop_sequences
        # Such a request only fills the prefix cache. It runs for one token, which is left out.
        self._is_warm_up = body.max_tokens == 0

    def whole_reply(self) -> Json:
        content = [self._content(block) for block in self._reader.blocks if not self._is_warm_up]
        return {**self._header, "content": content, **self._stop(), **self._totals()}

    def first_events(self) -> list[Json]:
        usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
        message: Json = {
            **self._header,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        return [{"type": "message_start", "message": message}]

    def block_events(self, step: Step, block: Block, text: str) -> list[Json]:
        if self._is_warm_up:
            return []
        index = block.index
        if step is Step.START:
            content = self._content(block) | ({"signature": ""} if block.kind is Kind.REASONING else {})
            return [{"type": "content_block_start", "index": index, "content_block": content}]
        delta = self._delta(block, text) if step is Step.DELTA else self._closing_delta(block)
        events: list[Json] = (
            [{"type": "content_block_delta", "index": index, "delta": delta}] if delta else []
        )
        if step is Step.STOP:
            events.append({"type": "content_block_stop", "index": index})
        return events

    def last_events(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), **self._totals()}, {"type": "message_stop"}]

    def ping_event(self) -> Json:
        return {"type": "ping"}

    def error_event(self, error: RelayError) -> bytes:
        return self.encode([anthropic_error_body(error, self._stream.request_id)])

    def _content(self, block: Block) -> Json:
        text = block.text
        if block.kind is Kind.TEXT:
            return {"type": "text", "text": text}
        if block.kind is Kind.CALL:
            return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": _input(text)}
        shown = text if self._shows_thinking else ""
        return {"type": "thinking", "thinking": shown, "signature": pack_reasoning(text)}

    def _delta(self, block: Block, text: str) -> Json | None:
        if block.kind is Kind.TEXT:
            return {"type": "text_delta", "text": text}
        if block.kind is Kind.REASONING:
            return {"type": "thinking_delta", "thinking": text} if self._shows_thinking else None
        # Anthropic's clients raise at malformed JSON, so input waits for its end unless the tool opts out.
        return {"type": "input_json_delta", "partial_json": text} if block.name in self._eager_tools else None

    def _closing_delta(self, block: Block) -> Json | None:
        if block.kind is Kind.REASONING:
            return {"type": "signature_delta", "signature": pack_reasoning(block.text)}
        if block.kind is Kind.CALL and block.name not in self._eager_tools:
            arguments = to_json(_input(block.text), inf_nan_mode="null").decode()
            return {"type": "input_json_delta", "partial_json": arguments}
        return None

    def _stop(self) -> Json:
        ending, string = self._reader.ending, self._reader.stop_string
        assert ending is not None
        if ending is Ending.STOP_STRING and string not in self._stop_sequences:
            ending, string = Ending.TURN, None  # it is one of the model's own
        return {"stop_reason": _STOP_REASONS[ending], "stop_sequence": string}

    def _totals(self) -> Json:
        return {"usage": self._usage(), "route": to_plain(self._stream.prompts[0].route)}

    def _usage(self) -> Json:
        """Anthropic's input_tokens leaves out the cached ones, and clients add the three counts up."""
        usage = self._stream.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _input(arguments: str) -> Json:
    """Always an object. Given an empty one, the client tells the model what its call lacked."""
    try:
        members = from_json(arguments, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return members if isinstance(members, dict) else {}
