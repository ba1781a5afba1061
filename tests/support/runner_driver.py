"""A scheduler small enough to trust, for driving a model runner in tests."""

from __future__ import annotations

import functools
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from kvrelay_common.grammar_tokenizer import grammar_tokenizer
from node_runtime.scheduler.output import BlockWrite, Logprob, SamplingSpec, SchedulerOutput, SlotLoad
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.tiny_models import EOS_TOKEN_ID, tiny_model

WITH_LOGITS = SamplingSpec(return_logits=True)


def random_prompt(length: int, seed: int = 0, vocab_size: int = 512) -> list[int]:
    return random.Random(f"{length} {seed}").choices(range(3, vocab_size), k=length)


@dataclass
class Request:
    prompt: Sequence[int]
    count: int
    sampling: SamplingSpec = WITH_LOGITS
    choice: int = 0
    resumed: Sequence[int] = ()  # tokens that were generated elsewhere

    tokens: list[int] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)

    computed: int = 0
    launched: int = 0
    blocks: list[int] = field(default_factory=list)

    @property
    def known(self) -> int:
        return len(self.prompt) + len(self.resumed) + self.launched


def grammar_mask(grammar: str, generated: Sequence[int], vocab_size: int) -> bytes:
    """Straight from llguidance, for the tiny models' tokenizer."""
    from llguidance import LLMatcher

    matcher = LLMatcher(grammar_tokenizer(tiny_model(), EOS_TOKEN_ID), grammar)
    matcher.consume_tokens(list(generated))
    size = -(-vocab_size // 32) * 4
    return matcher.compute_bitmask()[:size].ljust(size, b"\0")


def poison_pool(runner: ModelRunner) -> None:
    """All ones is NaN in every dtype."""
    runner.region.bytes.fill_(0xFF)
    if runner.region.bytes.is_cuda:
        torch.cuda.synchronize()


def cpu_runner(folder, **settings):
    runner = ModelRunner(folder, EngineSettings(**{"threads": 1, "kv_blocks": 128, **settings}))
    poison_pool(runner)
    return runner


def generate(runner: ModelRunner, answers: list[Request], chunk: int | None = None) -> list[Request]:
    """Runs the answers together, in scattered blocks, launching as far ahead as the runner allows."""
    free_blocks = random.Random(0).sample(range(runner.num_blocks), runner.num_blocks)
    free_slots = list(range(runner.max_num_seqs))
    waiting, running, in_flight = deque(answers), {}, deque()
    while waiting or running or in_flight:
        if waiting or running:
            plan = SchedulerOutput()
            while waiting and free_slots:
                answer, slot = waiting.popleft(), free_slots.pop()
                running[slot] = answer
                tokens = [*answer.prompt, *answer.resumed]
                plan.loads.append(SlotLoad(slot, tokens, len(answer.prompt), answer.sampling, answer.choice))
            _add_rows(plan, runner, running, free_blocks, chunk or runner.max_num_batched_tokens)
            plan.masks = functools.partial(_masks, runner, [running[s] for s in plan.sample_slots], in_flight)
            in_flight.append((runner.launch(plan), plan, [running[slot] for slot in plan.slots]))
            for slot in [slot for slot, answer in running.items() if answer.launched == answer.count]:
                free_blocks += running.pop(slot).blocks
                free_slots.append(slot)
        if in_flight and (len(in_flight) == runner.pipeline_depth or not (waiting or running)):
            _collect(*in_flight.popleft())
    return answers


def _masks(runner, sampled_sequences, in_flight):
    """The runner asks with the forward pass queued, when the earlier steps' tokens can be waited for."""
    constrained = {
        sample_index: answer
        for sample_index, answer in enumerate(sampled_sequences)
        if answer.sampling.grammar
    }
    while constrained and in_flight:
        _collect(*in_flight.popleft())
    return {
        sample_index: grammar_mask(
            answer.sampling.grammar, [*answer.resumed, *answer.tokens], runner.vocab_size
        )
        for sample_index, answer in constrained.items()
    }


def _add_rows(plan, runner, running, free_blocks, chunk):
    budget, rows = runner.max_num_batched_tokens, []
    for slot, answer in running.items():
        if count := min(answer.known - answer.computed, chunk, budget):
            rows.append((count, slot, answer))
            budget -= count
    for row, (count, slot, answer) in enumerate(sorted(rows, key=lambda entry: entry[0] > 1)):
        plan.slots.append(slot)
        plan.starts.append(answer.computed)
        plan.counts.append(count)
        if answer.sampling.prompt_logprobs is not None and answer.computed < len(answer.prompt):
            plan.scored_rows.append(row)
        answer.computed += count
        held = len(answer.blocks)
        while len(answer.blocks) * runner.layout.block_size < answer.computed:
            answer.blocks.append(free_blocks.pop())
        if answer.blocks[held:]:
            plan.block_writes.append(BlockWrite(slot, held, answer.blocks[held:]))
        if answer.computed == answer.known:
            plan.sample_rows.append(row)
            plan.sample_slots.append(slot)
            answer.launched += 1


def _collect(pending, plan, answers):
    result = pending.result()
    for row, logprobs in result.prompt_logprobs.items():
        answers[row].prompt_logprobs += logprobs
    for sample_index, row in enumerate(plan.sample_rows):
        answers[row].tokens.append(result.tokens[sample_index])
        if sample_index in result.logits:
            answers[row].logits.append(
                torch.from_numpy(np.frombuffer(result.logits[sample_index], "<f4").copy())
            )
        if sample_index in result.logprobs:
            answers[row].logprobs.append(result.logprobs[sample_index])
