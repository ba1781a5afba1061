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
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.scheduler.output import BlockWrite, Logprob, SchedulerOutput, SlotLoad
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
    sampling: SamplingSpec = field(default_factory=lambda: WITH_LOGITS)
    choice: int = 0
    resumed: Sequence[int] = ()  # tokens that were generated elsewhere
    adapter_slot: int = -1

    tokens: list[int] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)

    computed: int = 0
    launched: int = 0
    tables: dict[int, list[int | None]] = field(default_factory=dict)  # by group; None was freed

    @property
    def blocks(self) -> list[int]:
        return [block for table in self.tables.values() for block in table if block is not None]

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


def generate(runner: ModelRunner, requests: list[Request], chunk: int | None = None) -> list[Request]:
    """Runs the requests together, in scattered blocks, launching as far ahead as the runner allows.

    The blocks behind a window are freed, and on the CPU they are filled with NaN.
    """
    free_blocks = random.Random(0).sample(range(runner.num_blocks), runner.num_blocks)
    free_slots = list(range(runner.max_num_seqs))
    waiting, running, in_flight = deque(requests), {}, deque()
    while waiting or running or in_flight:
        if waiting or running:
            plan = SchedulerOutput()
            while waiting and free_slots:
                request, slot = waiting.popleft(), free_slots.pop()
                running[slot] = request
                tokens = [*request.prompt, *request.resumed]
                plan.loads.append(
                    SlotLoad(
                        slot,
                        tokens,
                        len(request.prompt),
                        request.sampling,
                        request.choice,
                        request.adapter_slot,
                    )
                )
            _add_rows(plan, runner, running, free_blocks, chunk or runner.max_num_batched_tokens)
            plan.masks = functools.partial(_masks, runner, [running[s] for s in plan.sample_slots], in_flight)
            in_flight.append((runner.launch(plan), plan, [running[slot] for slot in plan.slots]))
            for slot in [slot for slot, request in running.items() if request.launched == request.count]:
                free_blocks += running.pop(slot).blocks
                free_slots.append(slot)
        if in_flight and (len(in_flight) == runner.pipeline_depth or not (waiting or running)):
            _collect(*in_flight.popleft())
    return requests


def _masks(runner, sampled_sequences, in_flight):
    """The runner asks with the forward pass queued, when the earlier steps' tokens can be waited for."""
    constrained = {
        sample_index: request
        for sample_index, request in enumerate(sampled_sequences)
        if request.sampling.grammar
    }
    while constrained and in_flight:
        _collect(*in_flight.popleft())
    return {
        sample_index: grammar_mask(
            request.sampling.grammar, [*request.resumed, *request.tokens], runner.vocab_size
        )
        for sample_index, request in constrained.items()
    }


def _add_rows(plan, runner, running, free_blocks, chunk):
    budget, rows = runner.max_num_batched_tokens, []
    for slot, request in running.items():
        if count := min(request.known - request.computed, chunk, budget):
            rows.append((count, slot, request))
            budget -= count
    for row, (count, slot, request) in enumerate(sorted(rows, key=lambda entry: entry[0] > 1)):
        plan.slots.append(slot)
        plan.starts.append(request.computed)
        plan.counts.append(count)
        if request.sampling.HasField("prompt_logprobs") and request.computed < len(request.prompt):
            plan.scored_rows.append(row)
        _update_tables(plan, runner, slot, request, count, free_blocks)
        request.computed += count
        if request.computed == request.known:
            plan.sample_rows.append(row)
            plan.sample_slots.append(slot)
            request.launched += 1


def _update_tables(plan, runner, slot, request, count, free_blocks):
    size = runner.layout.block_size
    for number, group in enumerate(runner.cache_groups):
        table = request.tables.setdefault(number, [])
        for index in range(group.first_live_block(request.computed + 1, size)):
            if (block := table[index]) is not None:
                table[index] = None
                free_blocks.append(block)
                if runner.device_name == "cpu":
                    runner.pool.bytes[:, block] = 0xFF
        missing = (group.state_blocks or -(-(request.computed + count) // size)) - len(table)
        if added := [free_blocks.pop() for _ in range(missing)]:
            plan.block_writes.append(BlockWrite(slot, len(table), added, number))
            table += added


def _collect(pending, plan, requests):
    result = pending.result()
    for row, logprobs in result.prompt_logprobs.items():
        requests[row].prompt_logprobs += logprobs
    for sample_index, row in enumerate(plan.sample_rows):
        requests[row].tokens.append(result.tokens[sample_index])
        if sample_index in result.logits:
            requests[row].logits.append(
                torch.from_numpy(np.frombuffer(result.logits[sample_index], "<f4").copy())
            )
        if sample_index in result.logprobs:
            requests[row].logprobs.append(result.logprobs[sample_index])
