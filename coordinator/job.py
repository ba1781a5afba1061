"""The seam between the fronts, which speak text, and dispatch, which speaks token ids."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay_common.tracing import Span
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, inference_pb2, node_pb2


@dataclass(slots=True)
class Origin:
    """The client's request, which has a job for each of its prompts."""

    request_id: str = ""
    span: Span = field(default_factory=Span)
    arrived_at: float = field(default_factory=time.monotonic)
    outcome: str = ""  # set by whatever ends it first, before its jobs are cancelled

    @property
    def log_fields(self) -> dict[str, str]:
        return {"request_id": self.request_id, "trace_id": self.span.trace_id}


def outcome_of(error: RelayError) -> str:
    return "cancelled" if error.reason is Reason.REQUEST_CANCELLED else error.reason.name.lower()


@dataclass(frozen=True, slots=True)
class Job:
    """A validated request with every default settled, the seed included."""

    request_id: str
    prompt: node_pb2.Prompt
    sampling: node_pb2.SamplingSpec
    choices: int
    # By choice: tokens that another coordinator has committed. The listener is told them again.
    resumed: Mapping[int, Sequence[int]] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    prompt_index: int = 0
    # The client gave no max_tokens, so the job may run on any node that has room for its next token.
    has_default_limit: bool = False


class JobListener(Protocol):
    """Is told of a job's progress, on the event loop. It must neither block nor raise."""

    def on_prompt(self, cached_tokens: int, logprobs: Sequence[common_pb2.TokenLogprob]) -> None:
        """Called once, before the first token."""

    def on_token(
        self, choice: int, token_id: int, logprob: common_pb2.TokenLogprob | None, finish: node_pb2.Finish
    ) -> bool:
        """Each token comes once and in order. Returning True ends this choice here."""

    def on_done(self, route: inference_pb2.Route) -> None:
        """Called in the same turn of the loop as the token that ended the last choice."""

    def on_error(self, error: RelayError) -> None:
        """The job has failed, and nothing follows."""


class RunningJob(Protocol):
    def cancel(self) -> None:
        """Frees all that the job holds. The listener hears no more. Harmless once the job has ended."""


class JobRunner(Protocol):
    """What the fronts need of the pools."""

    @property
    def serving(self) -> bool:
        """Whether a request can be served now."""

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and one answer may have together."""

    def prefix(self, prefix_id: int) -> node_pb2.Prefix:
        """A preloaded prefix. Raises UNKNOWN_PREFIX."""

    def submit(self, job: Job, listener: JobListener) -> RunningJob:
        """Starts a job, or raises at once if no node could ever run it."""
