"""A step that has been launched."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from node_runtime.sampling.logprobs import PendingLogprobs
from node_runtime.sampling.sampler import DrawnTokens
from node_runtime.step import StepResult


@dataclass(slots=True)
class StepOutputs:
    """What the device is sending to the host, in slices."""

    tokens: DrawnTokens | None = None
    logprobs: list[tuple[list[int], PendingLogprobs]] = field(default_factory=list)  # with their draws
    logits: list[tuple[list[int], np.ndarray]] = field(default_factory=list)  # with their draws
    prompt_logprobs: dict[int, list[PendingLogprobs]] = field(default_factory=dict)  # by row


class PendingStep:
    def __init__(self, outputs: StepOutputs, wait: Callable[[], None]) -> None:
        self._outputs = outputs
        self._wait = wait
        self._result: StepResult | None = None

    def result(self) -> StepResult:
        """Waits for the device, without holding the GIL."""
        if self._result is None:
            self._wait()
            self._result = self._read()
        return self._result

    def _read(self) -> StepResult:
        outputs = self._outputs
        result = StepResult(outputs.tokens.all() if outputs.tokens else [])
        for draws, logprobs in outputs.logprobs:
            result.logprobs.update(zip(draws, logprobs.read(), strict=True))
        for draws, logits in outputs.logits:
            result.logits.update(zip(draws, (row.astype("<f4").tobytes() for row in logits), strict=True))
        for row, slices in outputs.prompt_logprobs.items():
            result.prompt_logprobs[row] = [logprob for each in slices for logprob in each.read()]
        return result
