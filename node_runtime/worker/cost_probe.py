"""Times synthetic steps before a node serves, the most informative first. A larger model gets more time."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from kvrelay_common.cost_model.cache_shape import group_sizes, read_limits
from kvrelay_common.cost_model.model import CostModel
from kvrelay_proto.layout import LATENT_TENSOR, token_bytes
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.scheduler.output import SchedulerOutput, SlotLoad
from node_runtime.step_costs.fit import StepFit
from node_runtime.worker.hardware_info import Hardware
from node_runtime.worker.model_runner import ModelRunner
from node_runtime.worker.pending_step import PendingStep
from node_runtime.worker.warmup import whole_table_blocks, whole_table_tokens, whole_tables

_CURVE_TOKENS = (1, 16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024, 1152, 1280, 2048, 4096, 8192)
_HOST_CURVE_TOKENS = (1, 4, 16, 32, 64, 128, 256, 512, 2048, 8192)
# In a mixture of experts the first few tokens each read new experts, so its curve bends early.
_MOE_CURVE_TOKENS = (2, 4, 8)
_ACCELERATOR_SECONDS, _HOST_SECONDS = 2.0, 0.3
# A small model's steps are short, and it starts quickly. Probing must not undo that.
_SECONDS_A_WEIGHT_BYTE = 1e-9
_LEAST_SECONDS = 0.01
# A longer step hides the time that it takes to launch, so it need not run back to back.
_LONG_STEP_SECONDS = 0.06
_NOISE = 0.02
# The fit stays a little unsure, since other nodes may have been starting on the same device.
_UNCERTAINTY_KEPT = 0.02


def probe_costs(runner: ModelRunner, hardware: Hardware) -> StepFit:
    """Call on the thread that launches the runner's plans, before any block is in use."""
    weights = runner.memory_use().weights
    most = _ACCELERATOR_SECONDS if hardware.is_accelerator else _HOST_SECONDS
    deadline = time.perf_counter() + min(most, max(_LEAST_SECONDS, weights * _SECONDS_A_WEIGHT_BYTE))
    bench = _Bench(runner, hardware)
    first = bench.plan(tokens=1)
    seconds = bench.time(first, repeats=2 * runner.pipeline_depth - 1)
    fit = StepFit(_first_guess(runner, hardware, weights, seconds))
    load = fit.model().load(first.starts, first.counts)
    fit.take_probe(load, seconds, _NOISE)
    seen = {load}
    for plan in bench.plans():
        load = fit.model().load(plan.starts, plan.counts)
        expected = fit.model().step_seconds(*load)
        repeats = 3 if runner.pipeline_depth > 1 and expected < _LONG_STEP_SECONDS else 1
        is_late = time.perf_counter() + repeats * expected >= deadline
        repeats, skips = runner.most_in_replicas(repeats, is_late or load in seen)  # they step together
        if not skips:
            seen.add(load)
            fit.take_probe(load, bench.time(plan, repeats), _NOISE)
    fit.loosen(_UNCERTAINTY_KEPT)
    return fit


def _first_guess(runner: ModelRunner, hardware: Hardware, weights: int, seconds: float) -> CostModel:
    """From one token's step, which reads the weights and does little else."""
    layout, largest = runner.layout, max(2, runner.max_num_batched_tokens)
    points, ridge = (_CURVE_TOKENS, 250) if hardware.is_accelerator else (_HOST_CURVE_TOKENS, 20)
    share = runner.moe.top_k / runner.moe.num_experts if runner.moe else 0.0
    early = _MOE_CURVE_TOKENS if share else ()
    sizes = (*sorted({size for size in (*points, *early) if size < largest}), largest)
    paged_bytes = max(1, token_bytes(layout)) / layout.width
    state_bytes = sum(group.state_bytes for group in group_sizes(layout)) / layout.width
    byte_seconds = seconds / max(weights * (share or 1), 4096 * paged_bytes, 4 * state_bytes)
    # About four query heads share a key and a value, and many more share a latent vector.
    is_latent = any(tensor.name == LATENT_TENSOR for group in layout.groups for tensor in group.tensors)
    context_seconds = paged_bytes * byte_seconds
    return CostModel(
        sizes,
        tuple(seconds * math.hypot(1, size / ridge) for size in sizes),
        row_seconds=seconds / ridge / 5 + 2 * state_bytes * byte_seconds,  # a state is read and written
        context_seconds=context_seconds,
        pair_seconds=(24 if is_latent else 6) * context_seconds / ridge,
        padded_sizes=hardware.padded_sizes,
        # The weights that one token leaves unread, less those that a prompt's tokens read by themselves.
        expert_seconds=share and seconds * (1 / share - 1) / 4,
        expert_share=share,
        read_limits=read_limits(layout),
    )


class _Bench:
    """A prompt in slot 0 and streams in the others, each with blocks of its own."""

    def __init__(self, runner: ModelRunner, hardware: Hardware) -> None:
        self._runner = runner
        self._is_accelerator = hardware.is_accelerator
        sizes, step_tokens = runner.cache_sizes, runner.max_num_batched_tokens
        longest, rows, context = (16384, 256, 1024) if hardware.is_accelerator else (1024, 8, 256)
        least = whole_table_blocks(sizes, 1)
        half = max(least, -(-runner.num_blocks // 2))
        self._length = min(longest, runner.max_model_len, whole_table_tokens(sizes, half))
        left = runner.num_blocks - whole_table_blocks(sizes, self._length)
        self._rows = min(rows, runner.max_num_seqs - 1, step_tokens - 1, left // least)
        self._context = min(
            context, runner.max_model_len, whole_table_tokens(sizes, left // max(1, self._rows))
        )
        # Equal tokens would all go to the same experts.
        self._rng = np.random.default_rng(0)
        self._loaded = 0
        self._free = itertools.count()
        self._prompt_tables: list[Sequence[int]] = []

    def plans(self) -> Iterator[SchedulerOutput]:
        if self._is_accelerator:
            yield from (self.plan(tokens) for tokens in (128, 512, 2048))
            yield from (self.plan(0, rows) for rows in (128, 32, 256))
            yield self.plan(512, start=self._length)
            yield self.plan(0, 128, context=64)
            # Those that a busy decode node runs most are timed as it runs them.
            yield from (
                self.plan(max(1, tokens - 64), 64) for tokens in _CURVE_TOKENS if 256 <= tokens <= 1280
            )
            yield from (self.plan(tokens) for tokens in (8192, 4096, 1024, 256, 192, 64, 32, 16))
        else:
            yield self.plan(16)
            yield self.plan(0, 8)
            yield from (self.plan(tokens) for tokens in (64, 256, 4))
            yield self.plan(16, start=self._length)
            yield from (self.plan(tokens) for tokens in (128, 512, 32))

    def plan(self, tokens: int, rows: int = 0, start: int = 0, context: int | None = None) -> SchedulerOutput:
        """As near to what is asked as the node's limits allow."""
        rows = min(rows, self._rows)
        tokens = min(max(tokens, not rows), self._length, self._runner.max_num_batched_tokens - rows)
        slots, counts = list(range(1, rows + 1)), [1] * rows
        starts = [min(context or self._context, self._context) - 1] * rows
        if tokens:
            slots.append(0)
            starts.append(min(start, self._length - tokens))
            counts.append(tokens)
        samples = list(range(len(slots)))
        return SchedulerOutput(
            slots=slots, starts=starts, counts=counts, sample_rows=samples, sample_slots=slots
        )

    def time(self, plan: SchedulerOutput, repeats: int) -> float:
        """If it is repeated, the time is from one step's end to the next one's, as while serving."""
        self._load(max(plan.slots) + 1)
        if (stages := self._runner.parallel.pipeline) > 1:  # a step's cost is its time in one stage
            began = time.perf_counter()
            self._runner.launch(plan).result()
            return (time.perf_counter() - began) / stages
        in_flight: deque[PendingStep] = deque()
        marks = [time.perf_counter()]
        for number in range(repeats + self._runner.pipeline_depth - 1):
            if number < repeats:
                in_flight.append(self._runner.launch(plan))
            if number >= self._runner.pipeline_depth - 1:
                in_flight.popleft().result()
                marks.append(time.perf_counter())
        return (marks[-1] - marks[1]) / (repeats - 1) if repeats > 1 else marks[1] - marks[0]

    def _load(self, slots: int) -> None:
        plan, runner = SchedulerOutput(), self._runner
        for slot in range(self._loaded, slots):
            length = self._context if slot else self._length
            tokens = self._rng.integers(runner.vocab_size, size=length).tolist()
            plan.loads.append(SlotLoad(slot, tokens, length, SamplingSpec(), choice=0))
            writes = whole_tables(runner.cache_sizes, slot, length, self._free)
            if not slot:
                self._prompt_tables = [write.blocks for write in writes]
            elif not self._is_accelerator:
                # On a CPU the streams share pages, or the probe would mostly time page faults.
                for group, write in enumerate(writes[: runner.cache_sizes.paged_groups]):
                    shared = self._prompt_tables[group][: len(write.blocks) - 1]
                    writes[group] = write._replace(blocks=[*shared, *write.blocks[len(shared) :]])
            plan.block_writes += writes
            self._loaded = slot + 1
        if plan.loads:
            runner.launch(plan).result()
