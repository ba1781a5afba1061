"""What the replies of the completion and chat routes have in common."""

from __future__ import annotations

import abc
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from pydantic_core import to_json

from coordinator.frontend.http.openai.bodies import GenerationBody, StreamOptions
from coordinator.frontend.http.openai.logprobs import TokenNames
from coordinator.frontend.output_processor import Delta
from coordinator.frontend.output_stream import OutputStream
from coordinator.frontend.request_processor import RequestProcessor

Json = dict[str, Any]

# This many positions with 20 alternatives each take about a millisecond to encode.
_ITEMS_IN_PIECE = 32


class ReplyWriter(abc.ABC):
    """Encodes one request's reply, whole or as server-sent events."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generator: RequestProcessor, generation: OutputStream, body: GenerationBody) -> None:
        self._generation = generation
        self._body = body
        self.repeats_prompt = body.return_token_ids or getattr(body, "echo", False)
        self._names = TokenNames(generator.text, body.return_tokens_as_token_ids)
        options = body.stream_options or StreamOptions()
        self._ends_with_usage = options.include_usage
        self._usage_in_every_chunk = options.include_usage and options.continuous_usage_stats
        self._tokens_sent = 0
        self._prompt_usage = (0, 0)
        self._header = {
            "id": self.id_prefix + generation.request_id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": generator.model_name,
        }
        self._event_start = b"data: " + to_json(self._header)[:-1] + b","

    @abc.abstractmethod
    def whole_choice(self, answer: Delta) -> Json: ...

    @abc.abstractmethod
    def chunks(self, delta: Delta) -> list[Json]:
        """The members, beyond the header, of each chunk that a delta makes."""

    def whole_extras(self) -> Json:
        return {}

    def whole(self, answers: Sequence[Delta]) -> Json:
        """Its long arrays are generators, which `to_json` and `json_pieces` both take."""
        choices = (self.whole_choice(answer) for answer in answers)
        rest = {"usage": self._usage(), "route": self._route(), **self.whole_extras()}
        return {**self._header, "choices": choices, **rest}

    def events(self, deltas: Sequence[Delta], is_last: bool) -> bytes:
        chunks = self._all_chunks(deltas, is_last)
        return b"".join([b"%b%b\n\n" % (self._event_start, to_json(chunk)[1:]) for chunk in chunks])

    def event_pieces(self, deltas: Sequence[Delta], is_last: bool) -> Iterator[bytes]:
        """The bytes of `events`, a little at a time."""
        for chunk in self._all_chunks(deltas, is_last):
            yield b"data: "
            yield from json_pieces(self._header | chunk)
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
            usage = self._generation.usage()
            self._prompt_usage = usage.prompt_tokens, usage.cached_tokens
        for chunk in chunks[:-1]:
            chunk["usage"] = _usage_json(*self._prompt_usage, self._tokens_sent)
        self._tokens_sent += len(delta.token_ids)
        if chunks:
            chunks[-1]["usage"] = _usage_json(*self._prompt_usage, self._tokens_sent)

    def _usage(self) -> Json:
        usage = self._generation.usage()
        return _usage_json(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)

    def _route(self) -> Json:
        route = self._generation.prompts[0].route
        return {field.name: getattr(route, field.name) for field in route.DESCRIPTOR.fields}


def json_pieces(value: object, name: str = "") -> Iterator[bytes]:
    """The bytes of `to_json(value)`, in pieces that are each quick to make."""
    if isinstance(value, dict):
        yield b"{"
        for place, (key, member) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if place else b"", to_json(key))
            yield from json_pieces(member, key)
        yield b"}"
    elif isinstance(value, list | Iterator):
        yield b"["
        items, comma = iter(value), b""
        if name == "choices":  # only these hold long arrays of their own
            for choice in items:
                yield comma
                yield from json_pieces(choice)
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
