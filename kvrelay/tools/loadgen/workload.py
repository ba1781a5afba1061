"""Which requests a load sends, when, and with what prompts."""

from __future__ import annotations

import dataclasses
import itertools
import random
import secrets
from dataclasses import dataclass

import numpy as np

from kvrelay.tools.traces import TraceRequest

# Many tokenizers keep their special tokens here.
_RESERVED_IDS = 256
# Each is one token, with its space, in the usual tokenizers.
_WORDS = np.array(
    """
    the of and to in is that for it as with was on be by at this have from or one had not but what all were
    when we there can an your which their said if do will each about how up out them then she many some so
    these would other into has more her two like him see time could no make than first been its who now
    people my made over did down only way find use may water long little very after called just where most
    know get through back much go good new write our me man too any day same right look think also around
    another came come work three must because does part even place well such here take why help put
    different away again off went old number
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True, slots=True)
class Workload:
    requests: list[TraceRequest]
    # If set, this many are kept in flight, and their arrival times are ignored.
    concurrency: int | None = None

    @classmethod
    def of_fixed_lengths(cls, count: int, prompt: int, output: int, prefix: int, prefixes: int) -> Workload:
        """Arrivals are Poisson, and the same in every run. `prefix` tokens of each prompt are shared."""
        rng = random.Random(0)
        arrivals = itertools.accumulate((rng.expovariate(1) for _ in range(count - 1)), initial=0.0)
        return cls(
            [
                TraceRequest(arrival, prompt, output, (rng.randrange(prefixes),) if prefix else (), prefix)
                for arrival in arrivals
            ]
        )

    @property
    def seconds(self) -> float:
        return self.requests[-1].arrival - self.requests[0].arrival

    @property
    def rate(self) -> float | None:
        """Requests a second. None if they all come at once."""
        return (len(self.requests) - 1) / self.seconds if self.seconds else None

    @property
    def shares_prefixes(self) -> bool:
        return any(request.piece_ids for request in self.requests)

    def sped_up(self, factor: float) -> Workload:
        start = self.requests[0].arrival
        return dataclasses.replace(
            self,
            requests=[
                dataclasses.replace(each, arrival=(each.arrival - start) / factor) for each in self.requests
            ],
        )

    def at_rate(self, rate: float) -> Workload:
        """Keeps the bursts and lulls."""
        return self.sped_up(rate / self.rate) if self.rate else self

    def within(self, max_tokens: int | None) -> Workload:
        fitting = [
            each
            for each in self.requests
            if max_tokens is None or each.prompt_tokens + each.output_tokens <= max_tokens
        ]
        return dataclasses.replace(self, requests=fitting)


class Prompts:
    """Makes random prompts that have nothing in common but the pieces that their requests share.

    No two instances make the same prompt, so a server that has been measured before has nothing cached.
    """

    def __init__(self, vocab_size: int) -> None:
        self._ids = range(min(_RESERVED_IDS, vocab_size // 2), vocab_size)
        self._salt = secrets.randbits(64)
        self._random = np.random.default_rng(self._salt)

    def token_ids(self, request: TraceRequest) -> list[int]:
        return self._sample(request, self._ids).tolist()

    def text(self, request: TraceRequest) -> str:
        return " ".join(_WORDS[self._sample(request, range(len(_WORDS)))])

    def _sample(self, request: TraceRequest, values: range) -> np.ndarray:
        pieces = [
            np.random.default_rng([self._salt, 1, piece]).integers(
                values.start, values.stop, request.piece_tokens
            )
            for piece in request.piece_ids
        ]
        own = max(0, request.prompt_tokens - request.piece_tokens * len(pieces))
        pieces.append(self._random.integers(values.start, values.stop, own))
        return np.concatenate(pieces)[: request.prompt_tokens]
