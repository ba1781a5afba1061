"""The shapes that are timed, and the peers' timings at them. peer_timings.json has both, with the credit."""

from __future__ import annotations

import fnmatch
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

from kvrelay_proto.errors import Reason, RelayError

# A row of so many tokens is one prompt. A smaller one has as many decoding sequences.
PREFILL_TOKENS = 4096
PEERS_CARD = "H100 80GB HBM3"


@dataclass(frozen=True, slots=True)
class Case:
    kernel: str  # the module that prepares it
    format: str  # a QuantMethod's name, or "bf16"
    name: str
    shape: dict[str, int]
    # The peers' times by the number of tokens, and then by peer. There may be no peer.
    microseconds: dict[int, dict[str, float]]

    def row_name(self, tokens: int) -> str:
        return f"{self.kernel}/{self.format}/{self.name}/{tokens}"


class Workload(NamedTuple):
    launch: Callable[[], object]  # a CUDA graph must be able to capture it
    bytes: int  # the least that it reads and writes
    flops: int


# One copy of a case's weights. It takes the number of tokens, and makes inputs and caches of its own.
Instance = Callable[[int], Workload]


def select(patterns: Sequence[str]) -> list[tuple[Case, list[int]]]:
    """Each case that has rows which match, with their tokens. A pattern may leave out a name's last parts."""
    saved = json.loads(resources.files(__package__).joinpath("peer_timings.json").read_text())
    cases = [
        Case(
            **each | {"microseconds": {int(tokens): times for tokens, times in each["microseconds"].items()}}
        )
        for each in saved["cases"]
    ]
    names = [case.row_name(tokens) for case in cases for tokens in case.microseconds]
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        wanted = pattern.lower().rstrip("/")
        if not (matching := fnmatch.filter(names, wanted) + fnmatch.filter(names, f"{wanted}/*")):
            kernels = ", ".join(dict.fromkeys(case.kernel for case in cases))
            raise RelayError(
                Reason.BAD_REQUEST,
                f"--rows {pattern!r} matches no row. Rows are named like {names[0]}, and begin with one of "
                f"{kernels}. A * matches anything.",
            )
        chosen.update(matching)
    rows = (
        (case, [tokens for tokens in case.microseconds if case.row_name(tokens) in chosen]) for case in cases
    )
    return [(case, sizes) for case, sizes in rows if sizes]
