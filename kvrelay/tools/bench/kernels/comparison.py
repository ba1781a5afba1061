"""Sums up the rows that a peer was timed on."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.bench.kernels.cases import PEERS_CARD, PREFILL_TOKENS

_UNIT = "times the best peer's time"


def summary(rows: Sequence[Figure], card: str) -> Iterator[Figure]:
    remark = "" if PEERS_CARD in card else f"but ours ran on {card} and theirs on {PEERS_CARD}"
    compared = [row for row in rows if "ratio" in row.details]
    for phase, is_prefill in (("decode", False), ("prefill", True)):
        if ratios := [
            row.details["ratio"]
            for row in compared
            if (row.details["tokens"] == PREFILL_TOKENS) == is_prefill
        ]:
            description = f"Geometric mean of {len(ratios)} {phase} {'rows' if ratios[1:] else 'row'}"
            yield Figure(
                f"kernels_{phase}", description, statistics.geometric_mean(ratios), _UNIT, remark=remark
            )
    if compared:
        worst = max(compared, key=lambda row: row.details["ratio"])
        yield Figure(
            "kernels_worst", f"Worst row, {worst.name}", worst.details["ratio"], _UNIT, remark=remark
        )
