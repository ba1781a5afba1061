"""Turns one prompt's tokens into the text of its answers."""

from __future__ import annotations

from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from coordinator.frontend.chat.reply_format import THINK_CLOSE, ReplyFormat, Thinking
from coordinator.frontend.detokenizer import ChatDetokenizer, Detokenizer
from coordinator.frontend.stop_strings import ReasoningStopScanner, StopScanner, StopStrings
from coordinator.frontend.tokenizer import ModelText
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import common_pb2, inference_pb2, node_pb2

# Keeps a slow reader's replies quick to encode, and far below gRPC's default message limit.
_MAX_TOKENS_IN_DELTA = 256


@dataclass(slots=True)
class Delta:
    """What is new in one answer."""

    prompt: OutputProcessor
    # Counted over all of the request's prompts.
    index: int
    is_first: bool
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: MutableSequence[common_pb2.TokenLogprob] = field(default_factory=list)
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

    def __init__(
        self, sampling: inference_pb2.Sampling, text: ModelText, reply: ReplyFormat, has_grammar: bool
    ) -> None:
        self._text = text
        self._skip_special = sampling.skip_special_tokens or not sampling.HasField("skip_special_tokens")
        self._thinking = reply.thinking
        # A grammar holds the tokens' very bytes to its rules, and an echo needs the space that follows it.
        self._decodes_alone = reply.is_new_message and not has_grammar and not sampling.echo
        # The model's own stop strings could end an answer before it fits its grammar.
        strings = sampling.stop or ([] if has_grammar else text.defaults.stop_strings)
        self._stops = StopStrings(strings) if strings else None
        self._reasoning_stops = None
        if strings and reply.thinking is not Thinking.OFF:
            # These are no ordinary words: they mark the end of the reasoning, or of the model's turn.
            marks = set(strings).intersection(text.special_tokens.values())
            self._reasoning_stops = StopStrings(marks.union(each for each in strings if THINK_CLOSE in each))
        self.hidden_tokens = text.special_tokens if self._skip_special else {}
        self.include_stop = sampling.include_stop_str_in_output
        self.min_tokens = sampling.min_tokens
        self.prompt_only = sampling.HasField("max_tokens") and sampling.max_tokens == 0
        self.unnamed_stops = frozenset(text.eos_token_ids).difference(sampling.stop_token_ids)

    def detokenizer(self) -> Detokenizer | ChatDetokenizer:
        if not self._decodes_alone:
            return Detokenizer(self._text.token_bytes(self._skip_special))
        stop_characters = self._stops.characters if self._stops else frozenset()
        return ChatDetokenizer(self._text, self._skip_special, stop_characters)

    def scanner(self) -> StopScanner | ReasoningStopScanner | None:
        if self._stops is None:
            return None
        if self._reasoning_stops is None:
            return StopScanner(self._stops, self.include_stop)
        return ReasoningStopScanner(self._stops, self._reasoning_stops, self.include_stop, self._thinking)


class _Answer:
    __slots__ = ("delta", "detokenizer", "length", "scanner")

    def __init__(self, rules: TextRules) -> None:
        self.detokenizer = rules.detokenizer()
        self.scanner = rules.scanner()
        self.length = 0
        self.delta: Delta | None = None


class OutputProcessor:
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
            may_stop = answer.length > rules.min_tokens
            text = scanner.add(text, may_stop)
            if token_id in rules.hidden_tokens and scanner.match is None and not at_stop_token:
                text += scanner.add(rules.hidden_tokens[token_id], may_stop, is_hidden=True)
            if finish and scanner.match is None:
                text += scanner.flush(may_stop)
            if scanner.match is not None:
                delta.text += text
                delta.finish_reason, delta.stop_reason = "stop", scanner.match
                return True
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
