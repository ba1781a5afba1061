"""The messages between a front end, which works with text, and the dispatcher, which works with token ids.

A front end sends jobs and aborts. The dispatcher sends output batches, and the front end acknowledges
those that have tokens or ends. All are plain data, and each direction keeps its order.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvrelay_common.auth import DEFAULT_TEAM
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, inference_pb2, node_pb2

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    """The client's request, which has a job for each of its prompts."""

    # Tells apart requests of different API keys that have the same request_id.
    number: int
    request_id: str
    traceparent: str
    # By time.monotonic, which all processes of a machine share.
    arrived_at: float
    team: str = DEFAULT_TEAM

    @property
    def trace_id(self) -> str:
        return self.traceparent[3:35]

    @property
    def log_fields(self) -> dict[str, str]:
        return {"request_id": self.request_id, "trace_id": self.trace_id}


class Job(NamedTuple):
    """One prompt of a validated request, with every default filled in, the seed included."""

    id: int
    origin: Origin
    prompt_index: int
    prompt: node_pb2.Prompt
    sampling: node_pb2.SamplingSpec
    choices: int
    # The client gave no max_tokens, so the job may run on any node that has room for its next token.
    has_default_limit: bool
    # Only for a resumed stream: the choices that go on, each with the tokens that the client has.
    resumed: Mapping[int, Sequence[int]]

    @property
    def given_tokens(self) -> int:
        """What its team pays for as a prompt. The tokens of a resumed stream are computed just the same."""
        return len(self.prompt.token_ids) + sum(map(len, self.resumed.values()))


class AbortJob(NamedTuple):
    """Frees all that the job holds. No JobEnd follows. It does no harm if the job has ended."""

    job_id: int
    outcome: str


class AbortChoice(NamedTuple):
    """Ends a choice at a stop string. Its tokens after the first `length` are not counted."""

    job_id: int
    choice: int
    length: int


class Ack:
    """The front end has processed the next batch of tokens or ends, and has sent its AbortChoices.

    Only then does the dispatcher know which of the batch's tokens to count in metrics and logs.
    """


FrontendMessage = Job | AbortJob | AbortChoice | Ack

# The job's id, the choice, the token's index in the choice, its id, whether it is the last, its logprob.
# There is one for every token, and a plain tuple is the cheapest thing to build.
Token = tuple[int, int, int, int, "node_pb2.Finish", common_pb2.TokenLogprob | None]


class PromptResult(NamedTuple):
    """Comes once, in the batch of the job's first token. A resumed job has none."""

    job_id: int
    cached_tokens: int
    logprobs: Sequence[common_pb2.TokenLogprob]


class JobEnd(NamedTuple):
    """The last that is heard of a job, and all that is heard of a refused one."""

    job_id: int
    route: inference_pb2.Route
    error: RelayError | None = None


@dataclass(slots=True)
class OutputBatch:
    """What is new, in the order in which to process it. A node's message makes one batch of tokens."""

    accepted_job_ids: list[int] = field(default_factory=list)
    prompts: list[PromptResult] = field(default_factory=list)
    # Each token of a choice comes once and in order, whatever happens to the nodes.
    tokens: list[Token] = field(default_factory=list)
    ends: list[JobEnd] = field(default_factory=list)


class JobRunner(Protocol):
    """The dispatcher, as a front end sees it."""

    def connect(self, deliver: Callable[[OutputBatch], None]) -> None:
        """`deliver` is called on the event loop, possibly during `send`. It must neither block nor raise."""

    def send(self, messages: Sequence[FrontendMessage]) -> None: ...

    # Requests are validated against these two facts about the cluster. Reading them changes nothing.

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and one choice may have together."""

    async def prefix(self, prefix_id: int) -> node_pb2.Prefix:
        """A preloaded prefix. Raises UNKNOWN_PREFIX."""


def outcome_of(error: RelayError) -> str:
    return "cancelled" if error.reason is Reason.REQUEST_CANCELLED else error.reason.name.lower()


def internal_error(error: Exception) -> RelayError:
    """Logs a fault of kvrelay's own, and returns the error that ends the request which met it."""
    log.error("a request failed unexpectedly", exc_info=error)
    return RelayError(
        Reason.INTERNAL_ERROR, f"the coordinator failed with {type(error).__name__}. Its log has the cause."
    )
