"""Turns the dispatcher's batches of tokens into text, and ends choices at their stop strings."""

from __future__ import annotations

from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from coordinator.bad_input import bad_request
from coordinator.frontend.chat.reply_format import ReplyFormat, Thinking
from coordinator.frontend.detokenizer import (
    ChatDetokenizer,
    Detokenizer,
    ReasoningCounter,
    ReasoningStopScanner,
    StopScanner,
    StopStrings,
)
from coordinator.frontend.tokenizer import ModelTokenizer
from coordinator.job import (
    AbortChoice,
    AbortJob,
    Ack,
    FrontendMessage,
    Job,
    JobRunner,
    OutputBatch,
    internal_error,
)
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import common_pb2, inference_pb2, node_pb2

# Keeps a slow reader's replies quick to encode, and far below gRPC's default message limit.
_MAX_TOKENS_IN_DELTA = 256
# A node samples a token even for a max_tokens of 0. The client never saw it, so any id will do.
_UNSHOWN_TOKEN = (0,)
_ACK = Ack()


@dataclass(slots=True)
class Delta:
    """What is new in one choice."""

    prompt: PromptOutput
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


class DeltaSink(Protocol):
    """The OutputStream of the request that a job belongs to."""

    def on_accepted(self) -> None: ...

    def post(self, delta: Delta) -> None: ...

    def count_unread(self, tokens: int) -> None: ...

    def on_choices_finished(self) -> None: ...

    def on_job_end(self) -> None: ...

    def fail(self, error: RelayError) -> None: ...


class OutputProcessor:
    """The front end's side of coordinator/job.py, for all of its requests."""

    def __init__(self, runner: JobRunner) -> None:
        self._runner = runner
        self._prompts: dict[int, PromptOutput] = {}  # by job id
        # Set while a batch is processed. These aborts follow its Ack, so that its tokens are counted.
        self._deferred: list[AbortJob] | None = None
        runner.connect(self._process)

    def submit(self, job: Job, prompt: PromptOutput) -> None:
        self._prompts[job.id] = prompt
        self._runner.send([job])

    def abort(self, job_ids: Sequence[int], outcome: str) -> None:
        aborts = [AbortJob(each, outcome) for each in job_ids if self._prompts.pop(each, None)]
        if self._deferred is not None:
            self._deferred += aborts
        elif aborts:
            self._runner.send(aborts)

    def _process(self, batch: OutputBatch) -> None:
        """Whatever was on its way to a job or a choice that has ended here is dropped."""
        prompts = self._prompts
        for job_id in batch.accepted_job_ids:
            if prompt := prompts.get(job_id):
                prompt.sink.on_accepted()
        if not (batch.tokens or batch.ends):
            return
        replies: list[FrontendMessage] = []
        deferred = self._deferred = []
        for result in batch.prompts:
            if prompt := prompts.get(result.job_id):
                prompt.cached_tokens, prompt.logprobs = result.cached_tokens, result.logprobs
        for job_id, choice, index, token_id, finish, logprob in batch.tokens:
            if prompt := prompts.get(job_id):
                try:
                    if prompt.add_token(choice, token_id, finish, logprob) and not finish:
                        replies.append(AbortChoice(job_id, choice, index + 1))
                except Exception as error:  # it must not cost the batch's other requests their tokens
                    prompt.sink.fail(internal_error(error))
        for end in batch.ends:
            if not (prompt := prompts.pop(end.job_id, None)):
                continue
            if end.error and prompt.open_choices:
                prompt.sink.fail(end.error)
                continue
            if end.error:  # it came from tokens after the stop strings, so the client has lost nothing
                replies.append(AbortJob(end.job_id, "finished"))
            prompt.route = end.route
            prompt.sink.on_job_end()
        self._deferred = None
        self._runner.send([*replies, _ACK, *deferred])


class TextRules:
    """What a request says about turning tokens into text, read once from its message."""

    def __init__(
        self,
        sampling: inference_pb2.Sampling,
        tokenizer: ModelTokenizer,
        reply: ReplyFormat,
        has_grammar: bool,
    ) -> None:
        self._tokenizer = tokenizer
        skips_special = sampling.skip_special_tokens or not sampling.HasField("skip_special_tokens")
        self._token_bytes = tokenizer.token_bytes(skips_special, keep_markers=not reply.is_plain)
        self.reply = reply
        # A grammar constrains the tokens' exact bytes, and an echo needs the space that follows it.
        self._decodes_alone = reply.is_new_message and not has_grammar and not sampling.echo
        # The model's own stop strings could end a choice before it fits its grammar.
        strings = sampling.stop or ([] if has_grammar else tokenizer.defaults.stop_strings)
        self._stops = StopStrings(strings) if strings else None
        self._reasoning_stops = None
        if strings and reply.thinking is not Thinking.OFF:
            # Inside reasoning, only a stop string that ends the reasoning or the model's turn applies.
            marks = set(strings).intersection(tokenizer.special_tokens.values())
            closing = reply.reasoning.closing
            self._reasoning_stops = StopStrings(marks.union(each for each in strings if closing in each))
        self.hidden_tokens = tokenizer.special_tokens if skips_special else {}
        self.include_stop = sampling.include_stop_str_in_output
        self.min_tokens = sampling.min_tokens
        self.prompt_only = sampling.HasField("max_tokens") and sampling.max_tokens == 0
        self.unnamed_stops = frozenset(tokenizer.eos_token_ids).difference(sampling.stop_token_ids[:])

    def is_hidden(self, token_id: int) -> bool:
        return token_id in self.hidden_tokens and not self._token_bytes[token_id]

    def detokenizer(self) -> Detokenizer | ChatDetokenizer:
        if not self._decodes_alone:
            return Detokenizer(self._token_bytes)
        stop_characters = self._stops.characters if self._stops else frozenset()
        return ChatDetokenizer(self._tokenizer, self._token_bytes, stop_characters)

    def scanner(self) -> StopScanner | ReasoningStopScanner | None:
        if self._stops is None:
            return None
        if self._reasoning_stops is None:
            return StopScanner(self._stops, self.include_stop)
        return ReasoningStopScanner(
            self._stops, self._reasoning_stops, self.include_stop, self.reply.thinking, self.reply.reasoning
        )


class _Choice:
    __slots__ = ("delta", "detokenizer", "is_finished", "length", "reasoning", "scanner")

    def __init__(self, rules: TextRules) -> None:
        self.detokenizer = rules.detokenizer()
        self.scanner = rules.scanner()
        self.reasoning = ReasoningCounter(rules.reply.thinking, rules.reply.reasoning)
        self.length = 0
        self.is_finished = False
        self.delta: Delta | None = None


class PromptOutput:
    """The choices of one job. A token joins its choice's last delta if that is still unread."""

    def __init__(
        self, sink: DeltaSink, rules: TextRules, token_ids: Sequence[int], echo: str, indices: range
    ) -> None:
        self.sink = sink
        self.token_ids = token_ids
        self.echo = echo
        self.cached_tokens = 0
        self.logprobs: Sequence[common_pb2.TokenLogprob] = ()
        self.route = inference_pb2.Route()
        self.open_choices = len(indices)
        self._rules = rules
        self._indices = indices
        self._choices = [_Choice(rules) for _ in indices]

    @property
    def completion_tokens(self) -> int:
        return sum(choice.length for choice in self._choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning.tokens for choice in self._choices)

    def forget_choices(self) -> None:
        self._choices.clear()

    def add_token(
        self, number: int, token_id: int, finish: node_pb2.Finish, logprob: common_pb2.TokenLogprob | None
    ) -> bool:
        """Returns whether this token has ended the choice."""
        choice = self._choices[number]
        if choice.is_finished:
            return False
        delta = choice.delta
        if delta is None or not delta.is_open or len(delta.token_ids) >= _MAX_TOKENS_IN_DELTA:
            is_first = delta is None
            text = self.echo if is_first else ""
            delta = choice.delta = Delta(self, self._indices[number], is_first, text, [], [])
            self.sink.post(delta)
        if not self._rules.prompt_only:
            delta.token_ids.append(token_id)
            if logprob is None:
                self.sink.count_unread(1)
            else:
                # A copy, because the original keeps the node's whole message alive.
                delta.logprobs.append(common_pb2.TokenLogprob.FromString(logprob.SerializeToString()))
                self.sink.count_unread(1 + len(logprob.top_token_ids))
        self._detokenize(choice, delta, token_id, finish)
        if delta.finish_reason:
            self._finish(choice)
        return choice.is_finished

    def replay(self, resume: inference_pb2.Resume, spec: node_pb2.SamplingSpec) -> dict[int, list[int]]:
        """Detokenizes the tokens that the client has, which restores held-back text and partial characters.

        Returns the tokens of each choice that goes on.
        """
        self.cached_tokens = resume.cached_tokens
        going_on: dict[int, list[int]] = {number: [] for number in range(len(self._choices))}
        stop_token_ids = set(spec.stop_token_ids)
        for received in resume.answers:
            choice, token_ids = self._choices[received.index], list(received.token_ids or _UNSHOWN_TOKEN)
            # The client has this delta's text, so it is never posted, and new tokens must not join it.
            delta = choice.delta = Delta(self, received.index, is_first=False, is_open=False)
            for length, token_id in enumerate(token_ids, start=1):
                finish = node_pb2.FINISH_LENGTH if length >= spec.max_tokens else node_pb2.FINISH_NONE
                if token_id in stop_token_ids:
                    finish = node_pb2.FINISH_STOP
                delta.text = ""
                self._detokenize(choice, delta, token_id, finish)
                if delta.finish_reason and not (received.finished and length == len(token_ids)):
                    raise bad_request(
                        f"the tokens of choice {received.index} in resume.answers end it, but it is given as "
                        "going on. Send the same request, with the tokens as they came, and set finished if "
                        "it had ended.",
                        "resume.answers",
                    )
            if received.finished:
                self._finish(choice)
                del going_on[received.index]
            else:
                going_on[received.index] = token_ids
        return going_on

    def _detokenize(self, choice: _Choice, delta: Delta, token_id: int, finish: node_pb2.Finish) -> None:
        """Adds the token's text to the delta, and the finish reason if the choice ends with it."""
        rules = self._rules
        if rules.prompt_only:
            delta.finish_reason = "length"
            return
        choice.length += 1
        at_stop_token = finish == node_pb2.FINISH_STOP
        text = "" if at_stop_token and not rules.include_stop else choice.detokenizer.add(token_id)
        if finish:
            text += choice.detokenizer.flush()
        if not choice.reasoning.is_done:
            choice.reasoning.add(text, choice.length)
        if scanner := choice.scanner:
            may_stop = choice.length > rules.min_tokens
            text = scanner.add(text, may_stop)
            if rules.is_hidden(token_id) and scanner.match is None and not at_stop_token:
                text += scanner.add(rules.hidden_tokens[token_id], may_stop, is_hidden=True)
            if finish and scanner.match is None:
                text += scanner.flush(may_stop)
            if scanner.match is not None:
                delta.finish_reason, delta.stop_reason = "stop", scanner.match
        delta.text += text
        if finish and not delta.finish_reason:
            delta.finish_reason = "stop" if at_stop_token else "length"
            if at_stop_token and token_id not in rules.unnamed_stops:
                delta.stop_reason = token_id

    def _finish(self, choice: _Choice) -> None:
        choice.is_finished = True
        self.open_choices -= 1
        if not self.open_choices:
            self.sink.on_choices_finished()
