"""Runs one batch of a model runner, and lays its tokens out as TensorRT-LLM's tensors."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import Any

import torch

from kvrelay.adapters.runner_sampling import PromptPlan
from kvrelay.api.llm import LLM
from kvrelay.api.results import CompletionOutput


class OutputIds(torch.Tensor):
    """A tensor that explains itself when it is mistaken for the dict. Operations give plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __getitem__(self, index: Any) -> torch.Tensor:
        if isinstance(index, str):
            raise TypeError(
                f"generate returned a tensor, which has no {index!r}. Pass return_dict=True to get a dict. "
                "Its output_ids is [batch, sequences, length], so decode output_ids[0][0]."
            )
        return super().__getitem__(index)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


class _Sequence:
    """One choice, ended where the runners end it: before the end token, or after a stop word."""

    def __init__(self, choice: CompletionOutput, plan: PromptPlan, end_ids: Sequence[int]) -> None:
        self.token_ids: list[int] = []
        self.log_probs: list[float] = []
        self.ended = False
        self._choice = choice
        self._plan = plan
        self._end_ids = end_ids

    def catch_up(self) -> None:
        choice, tokens = self._choice, self.token_ids
        while not self.ended and len(tokens) < choice.length:
            place = len(tokens)
            token_id = choice.token_ids[place]
            if token_id in self._end_ids and choice.finish_reason == "stop" and place == choice.length - 1:
                break
            tokens.append(token_id)
            if choice.logprobs:
                self.log_probs.append(choice.logprobs[place][token_id].logprob)
            self.ended = any(tokens[-len(word) :] == word for word in self._plan.stop_words)
        self.ended |= choice.finish_reason is not None


class Batch:
    def __init__(self, llm: LLM, plans: list[PromptPlan], end_ids: Sequence[int], padding: int) -> None:
        self._plans = plans
        self._padding = padding
        self._pending = [llm.generate_async(plan.token_ids, plan.params, streaming=True) for plan in plans]
        self._sequences = [
            [_Sequence(choice, plan, end_ids) for choice in pending.outputs]
            for pending, plan in zip(self._pending, plans, strict=True)
        ]

    def steps(self) -> Generator[None, None, None]:
        """Each step takes in what has come for every unfinished prompt. Leaving early cancels the rest."""
        live = list(zip(self._pending, self._sequences, strict=True))
        try:
            while live:
                for pending, sequences in live:
                    next(pending)
                    for sequence in sequences:
                        sequence.catch_up()
                    if all(sequence.ended for sequence in sequences):
                        pending.abort()  # the cluster does not know the stop words of several tokens
                live = [each for each in live if not all(sequence.ended for sequence in each[1])]
                yield
        finally:
            for pending in self._pending:
                pending.abort()

    def tensors(self, padded_length: int, asked: Mapping[str, Any]) -> Any:
        shape = (len(self._plans), self._plans[0].sequences)
        longest = max(len(sequence.log_probs) for each in self._sequences for sequence in each)
        output_ids = torch.full((*shape, padded_length), self._padding, dtype=torch.int32)
        lengths = torch.zeros(shape, dtype=torch.int32)
        log_probs = torch.zeros((*shape, longest), dtype=torch.float32)
        for row, (plan, sequences) in enumerate(zip(self._plans, self._sequences, strict=True)):
            for column in range(plan.sequences):
                sequence = sequences[column % len(sequences)]
                tokens = plan.token_ids + sequence.token_ids
                output_ids[row, column, : len(tokens)] = torch.tensor(tokens)
                lengths[row, column] = len(tokens)
                log_probs[row, column, : len(sequence.log_probs)] = torch.tensor(sequence.log_probs)
        if not asked.get("return_dict"):
            return output_ids.as_subclass(OutputIds)
        extras = {"sequence_lengths": lengths, "log_probs": log_probs, "cum_log_probs": log_probs.sum(-1)}
        return {"output_ids": output_ids} | {k: v for k, v in extras.items() if asked.get(f"output_{k}")}
