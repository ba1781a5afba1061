"""A request's committed tokens: the one record that every attempt adds to and resumes from."""

from __future__ import annotations

import time

from coordinator.job import Job, JobListener
from kvrelay_proto.v1 import common_pb2, inference_pb2, node_pb2


class Ledger:
    def __init__(self, job: Job, listener: JobListener) -> None:
        self.job = job
        self.route = inference_pb2.Route()
        self.begun = False  # a token has been committed
        self.open_choices: dict[int, list[int]] = {choice: [] for choice in range(job.choices)}
        self._listener = listener
        self._arrived_at = time.monotonic()
        self._cached_tokens = 0
        self._prompt_scores: list[common_pb2.TokenLogprob] = []

    def note_prefill(self, report: node_pb2.PrefillReport) -> None:
        """Only the prefill that leads to the first token counts as the request's own."""
        if not self.begun:
            self._cached_tokens = report.cached_tokens
            self.route.prefill_ms = report.prefill_ms
            self.route.queue_ms = max(0.0, (time.monotonic() - self._arrived_at) * 1000 - report.prefill_ms)

    def note_prompt_scores(self, scores: node_pb2.PromptScores) -> None:
        if not self.begun:
            self._prompt_scores[scores.position - 1 :] = scores.logprobs

    def commit(
        self,
        choice: int,
        index: int,
        token_id: int,
        finish: node_pb2.Finish,
        logprob: common_pb2.TokenLogprob | None,
    ) -> bool:
        """Takes a token if it is the choice's next. Returns whether that has ended the choice."""
        tokens = self.open_choices.get(choice)
        if tokens is None or index != len(tokens):
            return False
        if not self.begun:
            self.begun = True
            self._listener.on_prompt(self._cached_tokens, self._prompt_scores)
            self._prompt_scores = []
        tokens.append(token_id)
        if self._listener.on_token(choice, token_id, logprob, finish) or finish:
            del self.open_choices[choice]
            return True
        return False

    @property
    def has_first_tokens(self) -> bool:
        return all(self.open_choices.values())

    def continuations(self) -> list[node_pb2.Continuation]:
        return [
            node_pb2.Continuation(choice=choice, token_ids=tokens)
            for choice, tokens in self.open_choices.items()
        ]
