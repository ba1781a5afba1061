"""What the replies of the completion and chat routes have in common."""

from __future__ import annotations

import abc
import time
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic_core import to_json

from coordinator.generation.answers import Delta
from coordinator.generation.generation import Generation
from coordinator.generation.generator import Generator
from coordinator.openai_api.bodies import GenerationBody, StreamOptions
from coordinator.openai_api.logprobs import TokenNames

Json = dict[str, Any]


class ReplyWriter(abc.ABC):
    """Encodes one request's reply, whole or as server-sent events."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generator: Generator, generation: Generation, body: GenerationBody) -> None:
        self._generation = generation
        self._body = body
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

    def whole(self, answers: Sequence[Delta]) -> bytes:
        # One choice at a time, because each call of the encoder holds the GIL.
        choices = b",".join(to_json(self.whole_choice(answer)) for answer in answers)
        rest = {"usage": self._usage(), "route": self._route(), **self.whole_extras()}
        return b'%b,"choices":[%b],%b' % (to_json(self._header)[:-1], choices, to_json(rest)[1:])

    def events(self, deltas: Sequence[Delta], is_last: bool) -> bytes:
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
        return b"".join([b"%b%b\n\n" % (self._event_start, to_json(chunk)[1:]) for chunk in chunks])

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


def _usage_json(prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
