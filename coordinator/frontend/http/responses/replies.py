"""Encodes the replies of /v1/responses."""

from __future__ import annotations

import itertools
import time

from coordinator.frontend.http.blocks import Block, BlockWriter, Ending, Json, Kind, Step, named_event, new_id
from coordinator.frontend.http.conversation import pack_reasoning
from coordinator.frontend.http.errors import error_body
from coordinator.frontend.http.responses.bodies import HostedTool, ResponsesBody
from coordinator.frontend.http.responses.tools import ToolCatalog, custom_input
from coordinator.frontend.output_stream import OutputStream
from kvrelay_common.message_dicts import to_plain
from kvrelay_proto.errors import Reason, RelayError

# Codex acts on these codes, and retries after any other.
_ERROR_CODES = {
    Reason.TOO_LONG: "context_length_exceeded",
    Reason.OVERLOADED: "rate_limit_exceeded",
    Reason.BAD_REQUEST: "invalid_prompt",
    Reason.NUMERIC_OVERFLOW: "invalid_prompt",
}
# For each type of item: the stem of its events' types, and the member that has its whole text.
_TEXT_EVENTS = {
    "message": ("response.output_text", "text"),
    "reasoning": ("response.reasoning_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


def new_response(body: ResponsesBody, model: str) -> Json:
    """A response with no output yet. It repeats the request's options."""
    shown = {place for place, tool in enumerate(body.tools) if not isinstance(tool, HostedTool)}
    options = body.model_dump(include={"tools": dict.fromkeys(shown, True), "tool_choice": True})
    for tool in options["tools"]:
        for each in tool.get("tools", [tool]):
            if each["type"] == "custom" and each["format"]["type"] == "text":
                each["format"] = {"type": "text"}
    if not isinstance(body.tool_choice, str):
        options["tool_choice"] = body.tool_choice.model_dump(exclude_unset=True)
        if body.tool_choice.type == "allowed_tools":
            options["tool_choice"]["mode"] = body.tool_choice.mode
    wanted = body.text.format
    text_format = wanted.model_dump(by_alias=True) if wanted.type == "json_schema" else {"type": wanted.type}
    return {
        "id": f"resp_{new_id()}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        **options,
        "instructions": body.instructions,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "text": {"format": text_format},
        "max_output_tokens": body.max_output_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "metadata": body.metadata,
        "previous_response_id": None,
        "store": False,
        "truncation": "disabled",
    }


def refusal_events(response: Json, error: RelayError) -> bytes:
    """The whole stream of a response that fails before it starts."""
    events = (_state_event("created", response), _state_event("failed", response | _failure(error)))
    return b"".join(named_event(event | {"sequence_number": place}) for place, event in enumerate(events))


class ResponseWriter(BlockWriter):
    def __init__(self, stream: OutputStream, body: ResponsesBody, catalog: ToolCatalog, model: str) -> None:
        super().__init__(stream)
        self._response = new_response(body, model)
        self._catalog = catalog
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self._sequence_numbers = itertools.count()
        # The open block's item, as it was when it was added.
        self._added: Json = {}

    def encode(self, events: list[Json]) -> bytes:
        for event in events:
            event["sequence_number"] = next(self._sequence_numbers)
        return super().encode(events)

    def whole_reply(self) -> Json:
        reply = self._response | self._output() | {"route": to_plain(self._stream.prompts[0].route)}
        if self._reader.ending is Ending.LENGTH:
            return reply | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return reply | {"status": "completed", "completed_at": int(time.time())}

    def first_events(self) -> list[Json]:
        return [_state_event("created", self._response), self.ping_event()]

    def last_events(self) -> list[Json]:
        response = self.whole_reply()
        return [_state_event(response["status"], response)]

    def ping_event(self) -> Json:
        """Codex gives up on a stream without events, and does not count SSE comments."""
        return _state_event("in_progress", self._response)

    def error_event(self, error: RelayError) -> bytes:
        failed = _state_event("failed", self._response | self._output() | _failure(error))
        return self._begin() + self.encode([failed])

    def block_events(self, step: Step, block: Block, text: str) -> list[Json]:
        if step is Step.START:
            return self._start_events(block)
        if step is Step.STOP:
            return self._stop_events(block)
        # A custom tool's input is known only when the JSON around it has been read.
        is_held = self._added["type"] == "custom_tool_call"
        return [] if is_held else [self._text_event(block, "delta", delta=text)]

    def _start_events(self, block: Block) -> list[Json]:
        item = self._added = self._item(block) | {"status": "in_progress"}
        item.pop("encrypted_content", None)
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind is Kind.CALL:
            return [added]
        part = item["content"].pop()
        return [added, {"type": "response.content_part.added", **self._place(block), "part": part}]

    def _stop_events(self, block: Block) -> list[Json]:
        item, events = self._item(block), []
        member = _TEXT_EVENTS[item["type"]][1]
        holder = item if block.kind is Kind.CALL else item["content"][0]
        if item["type"] == "custom_tool_call":
            events.append(self._text_event(block, "delta", delta=item["input"]))
        events.append(self._text_event(block, "done", **{member: holder[member]}))
        if block.kind is not Kind.CALL:
            events.append({"type": "response.content_part.done", **self._place(block), "part": holder})
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]

    def _text_event(self, block: Block, stage: str, **members: str) -> Json:
        event = {"type": f"{_TEXT_EVENTS[self._added['type']][0]}.{stage}", **self._place(block), **members}
        if block.kind is Kind.TEXT:
            event["logprobs"] = []
        return event

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._added["id"], "output_index": block.index}
        return place if block.kind is Kind.CALL else place | {"content_index": 0}

    def _item(self, block: Block) -> Json:
        text = block.text
        item: Json
        if block.kind is Kind.TEXT:
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            item = {"type": "message", "id": f"msg_{block.id}", "role": "assistant", "content": [part]}
        elif block.kind is Kind.REASONING:
            part = {"type": "reasoning_text", "text": text}
            item = {"type": "reasoning", "id": f"rs_{block.id}", "summary": [], "content": [part]}
            if self._packs_reasoning:
                item["encrypted_content"] = pack_reasoning(text)
        else:
            callee = self._catalog.callee(block.name)
            if callee.is_custom:
                item = {"type": "custom_tool_call", "id": f"ctc_{block.id}", "input": custom_input(text)}
            else:
                item = {"type": "function_call", "id": f"fc_{block.id}", "arguments": text}
            item |= {"call_id": f"call_{block.id}", "name": callee.name}
            if callee.namespace:
                item["namespace"] = callee.namespace
        return item | {"status": "completed" if block.is_complete else "incomplete"}

    def _output(self) -> Json:
        usage = self._stream.usage()
        return {
            "output": [self._item(block) for block in self._reader.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }


def _state_event(state: str, response: Json) -> Json:
    return {"type": f"response.{state}", "response": response}


def _failure(error: RelayError) -> Json:
    code = _ERROR_CODES.get(error.reason, "server_error")
    return {"status": "failed", "error": error_body(error)["error"] | {"code": code}}
