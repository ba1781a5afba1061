"""Turns one prompt's tokens into the text of its answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from coordinator.text.detokenizer import Detokenizer
from coordinator.text.model_text import ModelText
from coordinator.text.stop_strings import StopScanner, StopStrings
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import common_pb2, inference_pb2, node_pb2

# Keeps a slow reader's replies quick to encode, and far below gRPC's default message limit.
_MAX_TOKENS_IN_DELTA = 256


@dataclass(slots=True)
class Delta:
    """What is new in one answer."""

    prompt: PromptAnswers
    # Counted over all of the request's prompts.
    index: int
    is_first: bool
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[common_pb2.TokenLogprob] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    # Whether new tokens may still be added to it.
    is_open: bool = True


class Outbox(Protocol):
    def post(self, delta: Delta) -> None: ...

    def count_unread(self, tokens: int) -> None: ...

    def prompt_done(self) -> None: ...

    def fail(self, error: RelayError) -> None: ...


class TextRules:
    """What a request says about turning tokens into text, read once from its message."""

    def __init__(self, sampling: inference_pb2.Sampling, text: ModelText) -> None:
        skip_special = sampling.skip_special_tokens or not sampling.HasField("skip_special_tokens")
        self.token_bytes = text.token_bytes(skip_special)
        self.stops = StopStrings(sampling.stop) if sampling.stop else None
        self.include_stop = sampling.include_stop_str_in_output
        self.min_tokens = sampling.min_tokens
        self.prompt_only = sampling.HasField("max_tokens") and sampling.max_tokens == 0
        self.unnamed_stops = frozenset(text.eos_token_ids).difference(sampling.stop_token_ids)


class _Answer:
    __slots__ = ("delta", "detokenizer", "length", "scanner")

    def __init__(self, rules: TextRules) -> None:
        self.detokenizer = Detokenizer(rules.token_bytes)
        self.scanner = StopScanner(rules.stops, rules.include_stop) if rules.stops else None
        self.length = 0
        self.delta: Delta | None = None


class PromptAnswers:
    """The JobListener of one prompt. A token joins its answer's last delta if that is still unread."""

    def __init__(
        self, outbox: Outbox, rules: TextRules, token_ids: Sequence[int], echo: str, indices: range
    ) -> None:
        self.token_ids = token_ids
        self.echo = echo
        self.cached_tokens = 0
        self.logprobs: Sequence[common_pb2.TokenLogprob] = ()
        self.route = inference_pb2.Route()
        self._outbox = outbox
        self._rules = rules
        self._indices = indices
        self._answers = [_Answer(rules) for _ in indices]

    @property
    def completion_tokens(self) -> int:
        return sum(answer.length for answer in self._answers)

    def forget_answers(self) -> None:
        self._answers.clear()

    def on_prompt(self, cached_tokens: int, logprobs: Sequence[common_pb2.TokenLogprob]) -> None:
        self.cached_tokens = cached_tokens
        self.logprobs = logprobs

    def on_token(
        self, choice: int, token_id: int, logprob: common_pb2.TokenLogprob | None, finish: node_pb2.Finish
    ) -> bool:
        rules = self._rules
        answer = self._answers[choice]
        delta = answer.delta
        if delta is None or not delta.is_open or len(delta.token_ids) >= _MAX_TOKENS_IN_DELTA:
            is_first = delta is None
            delta = answer.delta = Delta(self, self._indices[choice], is_first, self.echo if is_first else "")
            self._outbox.post(delta)
        if rules.prompt_only:
            delta.finish_reason = "length"
            return True

        answer.length += 1
        delta.token_ids.append(token_id)
        if logprob is None:
            self._outbox.count_unread(1)
        else:
            # A copy, because the original keeps the node's whole message alive.
            delta.logprobs.append(common_pb2.TokenLogprob.FromString(logprob.SerializeToString()))
            self._outbox.count_unread(1 + len(logprob.top_token_ids))

        at_stop_token = finish == node_pb2.FINISH_STOP
        text = "" if at_stop_token and not rules.include_stop else answer.detokenizer.add(token_id)
        if finish:
            text += answer.detokenizer.flush()
        if scanner := answer.scanner:
            text = scanner.add(text, may_stop=answer.length > rules.min_tokens)
            if scanner.match is not None:
                delta.text += text
                delta.finish_reason, delta.stop_reason = "stop", scanner.match
                return True
            if finish:
                text += scanner.flush()
        delta.text += text
        if not finish:
            return False
        delta.finish_reason = "stop" if at_stop_token else "length"
        if at_stop_token and token_id not in rules.unnamed_stops:
            delta.stop_reason = token_id
        return True

    def on_done(self, route: inference_pb2.Route) -> None:
        self.route = route
        self._outbox.prompt_done()

    def on_error(self, error: RelayError) -> None:
        self._outbox.fail(error)
