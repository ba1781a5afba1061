"""Bounds the memory that replies hold in the front end."""

from __future__ import annotations

from collections.abc import Sequence

from coordinator import limits
from coordinator.bad_input import bad_request
from coordinator.frontend.tally import Held, Tally
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import inference_pb2


class FrontendCapacity:
    """What the live requests of all front ends hold together."""

    def __init__(self) -> None:
        self.reply_bytes = Tally(Held.REPLY_BYTES)


class Reservation:
    """One request's part of the capacity. Taking more raises OVERLOADED if it is not there."""

    def __init__(self, capacity: FrontendCapacity) -> None:
        self._capacity = capacity
        self._reply_bytes = 0

    def take_reply_bytes(self, count: int) -> None:
        is_large = self._reply_bytes + count > limits.SMALL_REPLY_BYTES
        if is_large and self._capacity.reply_bytes.total + count > limits.MAX_HELD_REPLY_BYTES:
            raise RelayError(
                Reason.OVERLOADED,
                "the memory for large replies is in use. Try again later, or ask for fewer logprobs.",
            )
        self._reply_bytes += count
        self._capacity.reply_bytes.add(count)

    def release(self) -> None:
        self._capacity.reply_bytes.add(-self._reply_bytes)
        self._reply_bytes = 0


class ReplySize:
    """Estimates a reply before any of it is computed."""

    def __init__(
        self,
        request: inference_pb2.GenerateRequest,
        prompt_lengths: Sequence[int],
        choices: int,
        is_streamed: bool,
    ) -> None:
        sampling = request.sampling
        per_token = limits.REPLY_BYTES_PER_TOKEN
        per_prompt_token = per_token * (sampling.echo + request.return_prompt_token_ids)
        if sampling.HasField("prompt_logprobs"):
            per_prompt_token += limits.REPLY_BYTES_PER_LOGPROB * (1 + sampling.prompt_logprobs)
        if sampling.HasField("logprobs"):
            per_token += limits.REPLY_BYTES_PER_LOGPROB * (1 + sampling.logprobs)
        # Every choice repeats its prompt's part.
        self.prompt_bytes = per_prompt_token * sum(prompt_lengths) * choices
        # A stream's new tokens leave as they come, so it can be of any length.
        self._bytes_per_position = 0 if is_streamed else per_token * len(prompt_lengths) * choices

    @property
    def most_tokens(self) -> int:
        """The largest max_tokens with which the reply is within the limit."""
        if not self._bytes_per_position:
            return 2**31 - 1
        return (limits.MAX_REPLY_BYTES - self.prompt_bytes) // self._bytes_per_position

    def check(self, max_tokens: int) -> None:
        size = self.prompt_bytes + max_tokens * self._bytes_per_position
        if size <= limits.MAX_REPLY_BYTES:
            return
        cause = (
            f"the reply could take {-(-size // 2**20)} MiB, and the limit is {limits.MAX_REPLY_BYTES >> 20}."
        )
        if self.prompt_bytes + self._bytes_per_position <= limits.MAX_REPLY_BYTES:
            raise bad_request(f"{cause} Stream it, or lower max_tokens to {self.most_tokens}.", "max_tokens")
        raise bad_request(
            f"{cause} Each choice repeats its prompt's text, ids or logprobs. Send fewer prompts at a time, "
            "or lower n or logprobs.",
            "prompt",
        )
