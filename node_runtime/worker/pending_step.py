"""A step that has been launched, and the reading of its results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from node_runtime.scheduler.output import BAD_LOGITS, ModelRunnerOutput
from node_runtime.worker.sampling.logprobs import PendingLogprobs
from node_runtime.worker.sampling.sampler import SampledTokens


@dataclass(slots=True)
class StepOutputs:
    """What the device is sending to the host, in chunks."""

    sample_rows: list[int]
    tokens: SampledTokens | None = None
    # With drafts: their rows' samples, as in StepSamples.grid, and how many of each row's are accepted.
    verified: tuple[np.ndarray, np.ndarray] | None = None
    sent_drafts: SampledTokens | None = None
    # The sum of each token's final hidden state, and the first token of each row.
    hidden_sums: tuple[np.ndarray, np.ndarray] | None = None
    logprobs: list[tuple[list[int], PendingLogprobs]] = field(
        default_factory=list
    )  # with their sample indices
    logits: list[tuple[list[int], np.ndarray]] = field(default_factory=list)  # with their sample indices
    prompt_logprobs: dict[int, list[PendingLogprobs]] = field(default_factory=dict)  # by row
    was_held_up: bool = False


class PendingStep:
    def __init__(self, outputs: StepOutputs, wait: Callable[[], None]) -> None:
        self._outputs = outputs
        self._wait = wait
        self.on_result: Callable[[ModelRunnerOutput], None] = lambda result: None
        self._result: ModelRunnerOutput | None = None

    def result(self) -> ModelRunnerOutput:
        """Waits for the device, without holding the GIL."""
        if self._result is None:
            self._wait()
            self._result = self._read()
            self.on_result(self._result)
        return self._result

    def _read(self) -> ModelRunnerOutput:
        outputs = self._outputs
        result = ModelRunnerOutput(
            outputs.tokens.all() if outputs.tokens else [], was_held_up=outputs.was_held_up
        )
        for samples, logprobs in outputs.logprobs:
            result.logprobs.update(zip(samples, logprobs.read(), strict=True))
        for samples, logits in outputs.logits:
            result.logits.update(zip(samples, (row.astype("<f4").tobytes() for row in logits), strict=True))
        for row, chunks in outputs.prompt_logprobs.items():
            result.prompt_logprobs[row] = [logprob for each in chunks for logprob in each.read()]
        result.overflowed_rows.update(self._overflowed_rows(result))
        if outputs.verified:
            (grid, accepted), tokens = outputs.verified, result.tokens
            for (first, *after), count in zip(grid.tolist(), accepted.tolist(), strict=True):
                result.accepted[first] = [(sample, tokens[sample]) for sample in after[:count]]
            del tokens[grid[0, 1] :]  # the plan's own samples come first
        return result

    def _overflowed_rows(self, result: ModelRunnerOutput) -> Iterator[int]:
        outputs = self._outputs
        if BAD_LOGITS in result.tokens:
            samples = zip(outputs.sample_rows, result.tokens, strict=True)
            yield from (row for row, token in samples if token == BAD_LOGITS)
        if outputs.hidden_sums:
            sums, first_tokens = outputs.hidden_sums
            yield from np.flatnonzero(np.logical_or.reduceat(~np.isfinite(sums), first_tokens)).tolist()
        for row, scored in result.prompt_logprobs.items():
            if any(math.isnan(each.logprob) for each in scored):
                yield row
