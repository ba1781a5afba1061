"""Encodes the replies of /v1/completions and /v1/chat/completions."""

from __future__ import annotations

import abc
import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from json.encoder import encode_basestring
from typing import Any, ClassVar

from pydantic_core import to_json

from coordinator.frontend.chat.reply_format import Thinking
from coordinator.frontend.chat.reply_parser import CallPiece, ReplyParser
from coordinator.frontend.http.errors import error_body
from coordinator.frontend.http.openai.bodies import ChatBody, CompletionBody, GenerationBody, StreamOptions
from coordinator.frontend.http.openai.logprobs import (
    CompletionLogprobs,
    TokenNames,
    chat_logprobs,
    prompt_logprobs,
)
from coordinator.frontend.output_processor import Delta
from coordinator.frontend.output_stream import OutputStream
from coordinator.frontend.request_processor import RequestProcessor
from kvrelay_proto.errors import RelayError

Json = dict[str, Any]

# This many positions with 20 alternatives each take about a millisecond to encode.
_ITEMS_IN_PIECE = 32
_SAMPLE_TEXT = "\0"


class ReplyWriter(abc.ABC):
    """The ReplyEncoder of both routes. A stream is made of server-sent events."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, processor: RequestProcessor, stream: OutputStream, body: GenerationBody) -> None:
        self._stream = stream
        self._body = body
        self.repeats_prompt = body.return_token_ids or getattr(body, "echo", False)
        self._names = TokenNames(processor.tokenizer, body.return_tokens_as_token_ids)
        options = body.stream_options or StreamOptions()
        self._ends_with_usage = options.include_usage
        self._usage_in_every_chunk = options.include_usage and options.continuous_usage_stats
        self._tokens_sent = 0
        self._prompt_usage = (0, 0)
        self._header = {
            "id": self.id_prefix + stream.request_id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": processor.reply_name(stream),
        }
        self._event_start = b"data: " + to_json(self._header)[:-1] + b","
        # Whether events in the middle of a choice differ only in their text and their token ids.
        self._has_templates = False
        self._gives_token_ids = body.return_token_ids
        self._templates: dict[int, bytes] = {}  # by choice

    @abc.abstractmethod
    def whole_choice(self, delta: Delta) -> Json: ...

    @abc.abstractmethod
    def chunks(self, delta: Delta) -> list[Json]:
        """The JSON fields, besides the header, of each chunk that a delta produces."""

    def whole_extras(self) -> Json:
        return {}

    def whole(self, choices: Sequence[Delta]) -> bytes:
        return to_json(self._whole_reply(choices))

    def whole_pieces(self, choices: Sequence[Delta]) -> Iterator[bytes]:
        return _json_pieces(self._whole_reply(choices))

    def error_event(self, error: RelayError) -> bytes:
        return b"data: %b\n\n" % to_json(error_body(error))

    def ping(self) -> bytes:
        return b""

    def _whole_reply(self, deltas: Sequence[Delta]) -> Json:
        """Its long arrays are generators, which `to_json` and `_json_pieces` both take."""
        choices = (self.whole_choice(delta) for delta in deltas)
        rest = {"usage": self._usage(), "route": self._route(), **self.whole_extras()}
        return {**self._header, "choices": choices, **rest}

    def events(self, deltas: Sequence[Delta], is_last: bool) -> bytes:
        if self._has_templates and len(deltas) == 1 and not is_last:
            delta = deltas[0]
            if not (delta.is_first or delta.finish_reason):
                template = self._templates.get(delta.index) or self._make_template(delta)
                # For one short value, these are several times quicker than to_json.
                text, ids = encode_basestring(delta.text).encode(), delta.token_ids
                if self._gives_token_ids:
                    return template % (text, b"[%d]" % ids[0] if len(ids) == 1 else to_json(ids))
                return template % text
        return self._encode_chunks(self._all_chunks(deltas, is_last))

    def _encode_chunks(self, chunks: list[Json]) -> bytes:
        return b"".join([b"%b%b\n\n" % (self._event_start, to_json(chunk)[1:]) for chunk in chunks])

    def _make_template(self, delta: Delta) -> bytes:
        """Filling one in takes a fraction of the time of building a chunk and serialising it."""
        sample = Delta(delta.prompt, delta.index, is_first=False, text=_SAMPLE_TEXT)
        event = self._encode_chunks(self._all_chunks([sample], is_last=False)).replace(b"%", b"%%")
        head, _, tail = event.rpartition(to_json(_SAMPLE_TEXT))
        template = self._templates[delta.index] = head + b"%b" + tail.replace(b"[]", b"%b")
        return template

    def event_pieces(self, deltas: Sequence[Delta], is_last: bool) -> Iterator[bytes]:
        """The bytes of `events`, a little at a time."""
        for chunk in self._all_chunks(deltas, is_last):
            yield b"data: "
            yield from _json_pieces(self._header | chunk)
            yield b"\n\n"

    def _all_chunks(self, deltas: Sequence[Delta], is_last: bool) -> list[Json]:
        chunks = []
        for delta in deltas:
            new_chunks = self.chunks(delta)
            if self._usage_in_every_chunk:
                self._add_running_usage(delta, new_chunks)
            elif self._ends_with_usage:
                for chunk in new_chunks:
                    chunk["usage"] = None
            chunks += new_chunks
        if is_last:
            if self._ends_with_usage:
                chunks.append({"choices": [], "usage": self._usage()})
            chunks[-1]["route"] = self._route()
        return chunks

    def _add_running_usage(self, delta: Delta, chunks: list[Json]) -> None:
        if delta.is_first:
            usage = self._stream.usage()
            self._prompt_usage = usage.prompt_tokens, usage.cached_tokens
        for chunk in chunks[:-1]:
            chunk["usage"] = _usage_json(*self._prompt_usage, self._tokens_sent)
        self._tokens_sent += len(delta.token_ids)
        if chunks:
            chunks[-1]["usage"] = _usage_json(*self._prompt_usage, self._tokens_sent)

    def _usage(self) -> Json:
        usage = self._stream.usage()
        counts = _usage_json(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
        if self._stream.reply_format.thinking is not Thinking.OFF:
            counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
        return counts

    def _route(self) -> Json:
        route = self._stream.prompts[0].route
        return {field.name: getattr(route, field.name) for field in route.DESCRIPTOR.fields}


class CompletionWriter(ReplyWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, processor: RequestProcessor, stream: OutputStream, body: CompletionBody) -> None:
        super().__init__(processor, stream, body)
        self._echoes = body.echo
        self._wants_logprobs = body.logprobs is not None
        self._has_templates = not (self._wants_logprobs or self._usage_in_every_chunk)
        names, shown = self._names, processor.tokenizer.token_bytes(body.skip_special_tokens is not False)
        self._logprobs: dict[int, CompletionLogprobs] = defaultdict(lambda: CompletionLogprobs(names, shown))

    def whole_choice(self, delta: Delta) -> Json:
        choice = self._choice(delta)
        if self._body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(delta.prompt, self._names)
        return choice

    def chunks(self, delta: Delta) -> list[Json]:
        return [{"choices": [self._choice(delta)]}]

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {
            "index": delta.index,
            "text": delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._wants_logprobs:
            echoed = delta.prompt if self._echoes and delta.is_first else None
            choice["logprobs"] = self._logprobs[delta.index].write(delta.logprobs, echoed)
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if delta.is_first:
                choice["prompt_token_ids"] = (each for each in delta.prompt.token_ids)
        return choice


class ChatWriter(ReplyWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, processor: RequestProcessor, stream: OutputStream, body: ChatBody) -> None:
        super().__init__(processor, stream, body)
        self._wants_logprobs = body.logprobs
        self._wants_reasoning = body.include_reasoning
        reply_format = stream.reply_format
        self._is_plain = not reply_format.tools and reply_format.thinking is Thinking.OFF
        self._has_templates = self._is_plain and not (self._wants_logprobs or self._usage_in_every_chunk)
        self._parsers: dict[int, ReplyParser] = defaultdict(lambda: ReplyParser(reply_format))

    def whole_choice(self, delta: Delta) -> Json:
        message = self._message(delta)
        for call in message.get("tool_calls", ()):
            del call["index"]
        content = message.pop("content", None if "tool_calls" in message else "")
        return self._choice(delta, "message", {"role": "assistant", "content": content, **message})

    def whole_extras(self) -> Json:
        (prompt,) = self._stream.prompts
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
        return {"prompt_token_ids": (each for each in self._stream.prompts[0].token_ids)}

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


def _json_pieces(value: object, name: str = "") -> Iterator[bytes]:
    """The bytes of `to_json(value)`, in pieces that are each quick to make."""
    if isinstance(value, dict):
        yield b"{"
        for place, (key, member) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if place else b"", to_json(key))
            yield from _json_pieces(member, key)
        yield b"}"
    elif isinstance(value, list | Iterator):
        yield b"["
        items, comma = iter(value), b""
        if name == "choices":  # only these hold long arrays of their own
            for choice in items:
                yield comma
                yield from _json_pieces(choice)
                comma = b","
        while some := list(itertools.islice(items, _ITEMS_IN_PIECE)):
            yield comma + to_json(some)[1:-1]
            comma = b","
        yield b"]"
    else:
        yield to_json(value)


def _usage_json(prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
