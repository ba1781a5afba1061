"""Log probabilities from the model's raw logits, before any sampling option changes them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from node_runtime.platforms.base import Device
from node_runtime.scheduler.output import Logprob


class PendingLogprobs:
    """The log probability of one token in each row of `logits`, and of that row's top alternatives."""

    def __init__(
        self, device: Device, logits: torch.Tensor, token_ids: torch.Tensor, alternatives: Sequence[int]
    ) -> None:
        logprobs = torch.log_softmax(logits, dim=-1, dtype=torch.float32)
        # NO_TOKEN and BAD_LOGITS are negative.
        own = logprobs.gather(1, token_ids.clamp(min=0).long()[:, None])
        top = logprobs.topk(min(max(alternatives), logprobs.shape[1]))
        self._alternatives = alternatives
        self._columns = [
            device.download(column) for column in (token_ids, own[:, 0], top.indices, top.values)
        ]

    def read(self) -> list[Logprob]:
        """Call it after the step has finished."""
        rows = zip(self._alternatives, *(column.tolist() for column in self._columns), strict=True)
        return [Logprob(token, own, ids[:count], values[:count]) for count, token, own, ids, values in rows]
