"""A request's committed tokens: the one record that every attempt adds to and resumes from."""

from __future__ import annotations

import asyncio
import functools
import time
from array import array

import numpy as np

from coordinator.dispatch.output_queue import OutputQueue
from coordinator.job import Job, PromptResult
from coordinator.observability.timeline import Timeline, Timelines
from coordinator.routing.adapter_index import RoutedAdapter
from coordinator.routing.request import RoutingRequest
from kvrelay_proto.block_hash import TOKEN_TYPECODE, extend_keys, root_key, short_key
from kvrelay_proto.v1 import common_pb2, inference_pb2, node_pb2

# After a failure, each choice must gain this many tokens before the request counts as making progress.
# A prefill gives one token by itself, even if every decode step after it kills its node.
_PROGRESS_TOKENS = 4
# Each turn of a conversation repeats the blocks of the last, so their keys are cached, in about 20 MB.
_SPAN_BLOCKS = 128
_CACHED_SPANS = 2048


class RequestState:
    def __init__(self, request_id: int, job: Job, output: OutputQueue, timelines: Timelines) -> None:
        self.request_id = request_id  # as the nodes know it
        self.job = job
        self.route = inference_pb2.Route()
        self.timeline = Timeline(timelines, job, self.route)
        self.begun = False  # a token has been committed
        self.open_choices: dict[int, list[int]] = {choice: [] for choice in range(job.choices)}
        self.progressed = asyncio.Event()  # since `expect_progress`
        self._progress_goals: dict[int, int] = {}  # by choice: the length that it has yet to reach
        self._output = output
        self.keys: list[int] | None = None
        self.adapter: RoutedAdapter | None = None
        self._arrived_at = time.monotonic()
        self.cached_tokens = 0
        self._prompt_logprobs: list[common_pb2.TokenLogprob] = []

    def note_prefill(self, report: node_pb2.PrefillReport, is_tail: bool = False) -> None:
        """Only the prefill that leads to the first token counts. The two parts of a partial split add up."""
        if self.begun:
            return
        if is_tail:
            self.route.prefill_ms += report.prefill_ms
        else:
            self.cached_tokens = self.timeline.cached_tokens = report.cached_tokens
            self.route.host_cached_tokens, self.route.disk_cached_tokens = (
                report.host_tokens,
                report.disk_tokens,
            )
            # What was fetched may have been evicted since, or have gone to the node of a failed attempt.
            self.route.peer_cached_tokens = min(self.route.peer_cached_tokens, report.cached_tokens)
            self.route.prefill_ms = report.prefill_ms
            self.route.queue_ms = max(0.0, (time.monotonic() - self._arrived_at) * 1000 - report.prefill_ms)

    def note_prompt_logprobs(self, scores: node_pb2.PromptScores) -> None:
        if not self.begun:
            self._prompt_logprobs[scores.position - 1 :] = scores.logprobs

    def commit(
        self,
        choice: int,
        index: int,
        token_id: int,
        finish: node_pb2.Finish,
        logprob: common_pb2.TokenLogprob | None,
    ) -> None:
        """Takes a token if it is the choice's next, and queues it for the front end."""
        tokens = self.open_choices.get(choice)
        if tokens is None or index != len(tokens):
            return
        batch = self._output.batch
        if not self.begun:
            self.begun = True
            batch.prompts.append(PromptResult(self.job.id, self.cached_tokens, self._prompt_logprobs))
            self._prompt_logprobs = []
        tokens.append(token_id)
        batch.tokens.append((self.job.id, choice, index, token_id, finish, logprob))
        if finish:
            self.close_choice(choice)
        elif self._progress_goals and len(tokens) == self._progress_goals.get(choice):
            self._note_progress(choice)

    def close_choice(self, choice: int) -> None:
        del self.open_choices[choice]
        if choice in self._progress_goals:
            self._note_progress(choice)

    def resume(self) -> None:
        """Starts from the tokens that another coordinator committed. The front end has them already."""
        self.begun = True
        self.open_choices = {choice: list(tokens) for choice, tokens in self.job.resumed.items()}

    def _note_progress(self, choice: int) -> None:
        del self._progress_goals[choice]
        if not self._progress_goals:
            self.progressed.set()

    def expect_progress(self) -> None:
        self.progressed.clear()
        self._progress_goals = {
            choice: len(tokens) + _PROGRESS_TOKENS for choice, tokens in self.open_choices.items()
        }

    @property
    def needed_tokens(self) -> int:
        """The sequence length that a decode node must be able to hold."""
        job = self.job
        longest = max(map(len, self.open_choices.values()), default=0)
        return len(job.prompt.token_ids) + (longest + 1 if job.has_default_limit else job.sampling.max_tokens)

    def sampling_within(self, token_limit: int) -> node_pb2.SamplingSpec:
        """A default max_tokens is lowered to what the node holds."""
        sampling, room = self.job.sampling, token_limit - len(self.job.prompt.token_ids)
        if sampling.max_tokens <= room or not self.job.has_default_limit:
            return sampling
        lowered = node_pb2.SamplingSpec()
        lowered.CopyFrom(sampling)
        lowered.max_tokens = room
        return lowered

    @property
    def has_first_tokens(self) -> bool:
        return all(self.open_choices.values())

    def routing_request(self, layout: node_pb2.KvLayout, may_split: bool) -> RoutingRequest:
        prompt = self.job.prompt
        if self.keys is None:
            self.keys = _routing_keys(prompt, layout)
        return RoutingRequest(
            prompt_tokens=len(prompt.token_ids),
            max_tokens=self.job.sampling.max_tokens,
            choices=len(self.open_choices),
            keys=self.keys,
            may_split=may_split and not self.begun,
            generated_tokens=sum(map(len, self.open_choices.values())),
            has_prompt_logprobs=self.job.sampling.HasField("prompt_logprobs") and not self.begun,
            least_tokens=self.needed_tokens if self.job.has_default_limit else None,
            adapter=self.adapter,
        )


def _routing_keys(prompt: node_pb2.Prompt, layout: node_pb2.KvLayout) -> list[int]:
    tokens = np.asarray(prompt.token_ids, TOKEN_TYPECODE)
    parent, span = (
        root_key(layout, prompt.cache_salt, prompt.adapter.digest),
        _SPAN_BLOCKS * layout.block_size,
    )
    keys: list[int] = []
    for start in range(0, len(tokens), span):
        # Only whole spans come again in the next turn.
        hash_span = _span_keys if start + span <= len(tokens) else _span_keys.__wrapped__
        span_keys, parent = hash_span(parent, tokens[start : start + span].tobytes(), layout.block_size)
        keys += span_keys
    return keys


@functools.lru_cache(_CACHED_SPANS)
def _span_keys(parent: bytes, span: bytes, block_size: int) -> tuple[array[int], bytes]:
    """The short keys of the span's full blocks, and the parent of the next span."""
    tokens = array(TOKEN_TYPECODE, span)
    keys: list[bytes] = []
    extend_keys(keys, parent, tokens, block_size, len(tokens) // block_size)
    return array("Q", map(short_key, keys)), keys[-1] if keys else parent
