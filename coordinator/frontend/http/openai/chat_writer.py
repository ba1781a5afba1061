"""The replies of /v1/chat/completions."""

from __future__ import annotations

import secrets
from collections import defaultdict

from coordinator.frontend.chat.reply_format import Thinking
from coordinator.frontend.chat.reply_parser import CallPiece, ReplyParser
from coordinator.frontend.http.openai.bodies import ChatBody
from coordinator.frontend.http.openai.logprobs import chat_logprobs, prompt_logprobs
from coordinator.frontend.http.openai.reply_writer import Json, ReplyWriter
from coordinator.frontend.output_processor import Delta
from coordinator.frontend.output_stream import OutputStream
from coordinator.frontend.request_processor import RequestProcessor


class ChatWriter(ReplyWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generator: RequestProcessor, generation: OutputStream, body: ChatBody) -> None:
        super().__init__(generator, generation, body)
        self._wants_logprobs = body.logprobs
        self._wants_reasoning = body.include_reasoning
        reply_format = generation.reply_format
        self._is_plain = not reply_format.tools and reply_format.thinking is Thinking.OFF
        self._parsers: dict[int, ReplyParser] = defaultdict(lambda: ReplyParser(reply_format))

    def whole_choice(self, answer: Delta) -> Json:
        message = self._message(answer)
        for call in message.get("tool_calls", ()):
            del call["index"]
        content = message.pop("content", None if "tool_calls" in message else "")
        return self._choice(answer, "message", {"role": "assistant", "content": content, **message})

    def whole_extras(self) -> Json:
        (prompt,) = self._generation.prompts
        extras = self._prompt_token_ids()
        if self._body.prompt_logprobs is not None:
            extras["prompt_logprobs"] = prompt_logprobs(prompt, self._names)
        return extras

    def chunks(self, delta: Delta) -> list[Json]:
        chunk = {"choices": [self._choice(delta, "delta", self._message(delta))]}
        if not delta.is_first:
            return [chunk]
        # Sent with the first token and no sooner, because benchmarks time the first chunk.
        role = {"role": "assistant", "content": ""}
        opening = {"index": delta.index, "delta": role, "logprobs": None, "finish_reason": None}
        return [{"choices": [opening], **self._prompt_token_ids()}, chunk]

    def _prompt_token_ids(self) -> Json:
        if not self._body.return_token_ids:
            return {}
        return {"prompt_token_ids": (each for each in self._generation.prompts[0].token_ids)}

    def _message(self, delta: Delta) -> Json:
        if self._is_plain:
            return {"content": delta.text}
        parsed = self._parsers[delta.index].add(delta.text, is_last=delta.finish_reason is not None)
        message: Json = {}
        if parsed.reasoning and self._wants_reasoning:
            # vLLM has used both names, and clients read one or the other.
            message["reasoning"] = message["reasoning_content"] = parsed.reasoning
        if parsed.content:
            message["content"] = parsed.content
        if parsed.calls:
            message["tool_calls"] = [_tool_call(piece) for piece in parsed.calls]
        return message

    def _choice(self, delta: Delta, member: str, message: Json) -> Json:
        finish_reason = delta.finish_reason
        if finish_reason == "stop" and not self._is_plain:
            parser = self._parsers[delta.index]
            # A client would run a call whose arguments its own stop has cut short.
            if parser.call_count and not (parser.is_inside_call and delta.stop_reason is not None):
                finish_reason = "tool_calls"
        choice = {
            "index": delta.index,
            member: message,
            "logprobs": chat_logprobs(delta.logprobs, self._names) if self._wants_logprobs else None,
            "finish_reason": finish_reason,
        }
        if finish_reason:
            choice["stop_reason"] = delta.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice


def _tool_call(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {
        "index": piece.index,
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": piece.name, "arguments": piece.arguments},
    }
