"""A vocabulary that ranks divide. Each gives zeros for the others' tokens, so the sums are exact."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, embedding

SumOverRanks = Callable[[Tensor], object]


def embed_over_ranks(table: Tensor, own: range, sum_over_ranks: SumOverRanks, token_ids: Tensor) -> Tensor:
    rows = token_ids - own.start
    nearest = rows.clamp(0, len(own) - 1)
    states = embedding(table, nearest).masked_fill_((nearest != rows)[:, None], 0)
    sum_over_ranks(states)
    return states


def logits_over_ranks(
    head: Callable[[Tensor], Tensor], own: range, total: int, sum_over_ranks: SumOverRanks, hidden: Tensor
) -> Tensor:
    part = head(hidden)
    logits = part.new_zeros(len(part), total)
    logits[:, own.start : own.stop] = part
    sum_over_ranks(logits)
    return logits
