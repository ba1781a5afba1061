"""Goes on with a stream that another coordinator began, from the tokens that its client has."""

from __future__ import annotations

from collections.abc import Sequence

from coordinator import limits
from coordinator.bad_input import bad_request, check_count, check_range
from coordinator.frontend.output_processor import Delta, Outbox, OutputProcessor, TextRules
from coordinator.frontend.prompts import check_token_ids
from coordinator.frontend.sampling import choice_count
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import common_pb2, inference_pb2, node_pb2

# A node draws a token even for a max_tokens of 0. The client never saw it, so any will do.
_UNSHOWN_TOKEN = (0,)


def settle_as_before(request: inference_pb2.GenerateRequest, vocab_size: int) -> None:
    """Checks `resume`, and fills in the first coordinator's choices, which this one might not make."""
    resume, sampling = request.resume, request.sampling
    if not resume.max_tokens or not resume.prompt_tokens:
        raise bad_request("resume is incomplete. Copy it from the broken call's first reply.", "resume")
    if not sampling.HasField("seed"):
        sampling.seed = resume.seed
    if not sampling.HasField("max_tokens"):
        sampling.max_tokens = resume.max_tokens
    if request.truncate_prompt_tokens == -1:
        request.truncate_prompt_tokens = min(resume.prompt_tokens, limits.MAX_TOKENIZED_TOKENS)
    check_range("resume.cached_tokens", resume.cached_tokens, 0, resume.prompt_tokens)
    _check_answers(resume.answers, choice_count(sampling), sampling.max_tokens, vocab_size)


def _check_answers(
    answers: Sequence[inference_pb2.ReceivedAnswer], choices: int, max_tokens: int, vocab_size: int
) -> None:
    field = "resume.answers"
    check_count(field, len(answers), choices)
    check_count(
        field, sum(len(answer.token_ids) for answer in answers), limits.MAX_TOKENIZED_TOKENS, "tokens"
    )
    if not answers or len({answer.index for answer in answers}) < len(answers):
        raise bad_request(f"{field} must list each answer that has had a reply, once.", field)
    for answer in answers:
        check_range(f"{field}.index", answer.index, 0, choices - 1)
        check_count(f"{field}.token_ids", len(answer.token_ids), max_tokens, "tokens")
        check_token_ids(f"{field}.token_ids", answer.token_ids, vocab_size)
        if max_tokens and not answer.token_ids:
            raise bad_request(f"answer {answer.index} in {field} has no tokens. Leave it out.", field)
    if sum(answer.finished for answer in answers) == choices:
        raise bad_request(f"all of {field} are finished, so nothing is left to resume.", field)


class Replay:
    """Stands on both sides of a OutputProcessor, as its job's listener and as its outbox.

    The client's tokens pass through it again, which restores held-back text and partial characters.
    The deltas that they make are dropped.
    """

    def __init__(
        self,
        resume: inference_pb2.Resume,
        outbox: Outbox,
        rules: TextRules,
        token_ids: Sequence[int],
        echo: str,
        indices: range,
    ) -> None:
        if len(token_ids) != resume.prompt_tokens:
            raise bad_request(
                f"the prompt has {len(token_ids)} tokens here, and had {resume.prompt_tokens} when the "
                "stream began. Send the same request, to a coordinator of the same model.",
                "resume.prompt_tokens",
            )
        self.answers = OutputProcessor(self, rules, token_ids, echo, indices)
        self.tokens = {answer.index: answer.token_ids or _UNSHOWN_TOKEN for answer in resume.answers}
        self._outbox = outbox
        self._cached_tokens = resume.cached_tokens
        self._finished = {answer.index for answer in resume.answers if answer.finished}
        self._tokens_left = {index: len(tokens) for index, tokens in self.tokens.items()}
        self._refused = False

    # The job's listener

    def on_prompt(self, cached_tokens: int, logprobs: Sequence[common_pb2.TokenLogprob]) -> None:
        self.answers.on_prompt(self._cached_tokens, ())

    def on_token(
        self, choice: int, token_id: int, logprob: common_pb2.TokenLogprob | None, finish: node_pb2.Finish
    ) -> bool:
        ended = self.answers.on_token(choice, token_id, logprob, finish)
        if not self._is_replaying:
            return ended
        self._tokens_left[choice] -= 1
        if not self._tokens_left[choice]:
            del self._tokens_left[choice]
            if choice in self._finished:
                return True
        if ended:
            self._refused = True
            self.fail(
                bad_request(
                    f"the tokens of answer {choice} in resume.answers end it, but it is given as going on. "
                    "Send the same request, with the tokens as they came, and set finished if it had ended.",
                    "resume.answers",
                )
            )
        return ended

    def on_done(self, route: inference_pb2.Route) -> None:
        if not self._refused:
            self.answers.on_done(route)

    def on_error(self, error: RelayError) -> None:
        self.answers.on_error(error)

    # The answers' outbox

    def post(self, delta: Delta) -> None:
        if self._is_replaying:
            delta.is_open = False  # or new tokens would join it, and be dropped too
        else:
            self._outbox.post(delta)

    def count_unread(self, tokens: int) -> None:
        if not self._is_replaying:
            self._outbox.count_unread(tokens)

    def prompt_done(self) -> None:
        self._outbox.prompt_done()

    def fail(self, error: RelayError) -> None:
        self._outbox.fail(error)

    @property
    def _is_replaying(self) -> bool:
        return bool(self._tokens_left)
