"""The real scheduler on a virtual clock, with steps that take what an H100's cost model says."""

import dataclasses
import itertools
import random
import statistics
from array import array
from collections import defaultdict, deque

import pytest

from decode_node.policy import DecodePolicy
from kvrelay_common.cost_model.token_budget import PATIENCE, TokenBudget
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.scheduler.output import ModelRunnerOutput
from node_runtime.scheduler.scheduler import Scheduler
from node_runtime.scheduler.sequence import Purpose, Sequence
from prompt_node.policy import PromptPolicy
from tests.support.h100_costs import H100_COSTS
from tests.support.simulated_device import kv_cache_of


class Node:
    def __init__(self, policy=None, itl=0.03, costs=H100_COSTS):
        self.now, self.costs = 0.0, costs
        kv_cache = kv_cache_of(8000, 64)
        self.scheduler = Scheduler(
            kv_cache, policy or DecodePolicy(), 256, 8192, lambda: self.now, TokenBudget(costs, itl)
        )
        self.in_flight, self.plans, self.times = deque(), [], defaultdict(list)
        self._numbers = itertools.count()

    def add(self, tokens, max_tokens=1, priority=0, purpose=Purpose.GENERATE):
        prompt = array("I", [next(self._numbers)]) * tokens
        sequence = Sequence(purpose, prompt, tokens, b"root", priority, SamplingSpec(), max_tokens)
        self.times[sequence].append(self.now)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        """Returns the sequences that have finished."""
        while len(self.in_flight) < 2 and (batch := self.scheduler.schedule()):
            self.in_flight.append(batch)
        batch = self.in_flight.popleft()
        self.plans.append(batch.plan)
        self.now += self.costs.step_seconds(*self.costs.load(batch.plan.starts, batch.plan.counts))
        tokens = self.scheduler.update_from_output(
            batch, ModelRunnerOutput([1] * len(batch.sampled_sequences))
        ).tokens
        for token in tokens:
            self.times[token.sequence].append(self.now)
        return [token.sequence for token in tokens if token.finish]

    def finish(self, sequence):
        while not sequence.ended:
            self.step()

    @property
    def gaps(self):
        return [b - a for times in self.times.values() for a, b in itertools.pairwise(times[1:])]

    @property
    def sizes(self):
        return [sum(plan.counts) for plan in self.plans]


def test_an_idle_node_takes_a_prompt_in_one_step():
    node = Node()
    node.finish(node.add(4096))
    assert node.sizes == [4096]


@pytest.mark.parametrize("itl", [0.015, 0.03, 0.1])
def test_no_gap_passes_the_target_whatever_prompts_share_the_steps(itl):
    node, rng = Node(itl=itl), random.Random(itl)
    for _ in range(300):
        if rng.random() < 0.15:
            node.add(rng.choice([5, 300, 2000, 20000]), rng.randrange(1, 60))
        if not node.scheduler.running:
            node.add(100, 300)
        node.step()
    assert 0.8 * itl < max(node.gaps) <= itl


def test_full_steps_have_sizes_that_suit_the_kernels():
    node = Node()
    for _ in range(7):
        node.add(30, 500)
    node.step()
    node.finish(node.add(20000))
    mixed = [size for size in node.sizes[1:] if size > 7][:-1]
    assert all(size % (128 if size > 512 else 32) == 0 for size in mixed)
    assert mixed[0] == 1024 and mixed[-1] <= 512  # attention grows along the prompt


def test_a_backlog_runs_in_the_cheapest_steps_unless_they_would_slow_it():
    costs = dataclasses.replace(H100_COSTS, curve_tokens=(1, 1024, 8192), curve_seconds=(0.006, 0.02, 0.18))

    def first_step(streams, context, tokens):
        node = Node(itl=0.1, costs=costs)
        last = [node.add(context, 500) for _ in range(streams)][-1]
        while last.generated < 3:
            node.step()
        node.plans.clear()
        node.finish(node.add(tokens))
        return next(size for size in node.sizes if size > streams)

    assert first_step(4, 30, tokens=1500) == 1504  # it fits in one step
    assert first_step(4, 30, tokens=6000) == 1024
    assert first_step(12, 32000, tokens=6000) > 2048  # each step reads much KV


def test_a_prompt_gets_on_even_if_the_target_cannot_be_met():
    node = Node(itl=0.001)
    stream = node.add(10, 1000)
    node.step()
    node.finish(node.add(2000))
    assert stream.generated < 15 and max(node.gaps) < 0.01


def test_closed_loop_users_fill_the_steps_evenly():
    node = Node()
    for _ in range(80):
        node.add(1024, 128)
    for step in range(900):
        if step == 512:
            began, node.plans, node.times = node.now, [], defaultdict(list)
        for _ in node.step():
            node.add(1024, 128)
    assert sum(len(plan.sample_rows) for plan in node.plans) / (node.now - began) > 3500
    assert max(node.gaps) <= 0.03 and statistics.quantiles(node.sizes, n=10)[0] >= 256


def test_a_prompt_node_lends_in_small_steps_unless_its_queue_is_deep():
    deep, full = ([6000] * 2, [4096, 2048]), ([8192] * 4, [8192, 8192, 8192, 2048])
    for lengths, first_sizes in (([8192], [2048] * 4), ([2200], [2200]), deep, full):
        node = Node(PromptPolicy())
        node.finish([node.add(length, purpose=Purpose.PREFILL) for length in lengths][-1])
        assert node.sizes[: len(first_sizes)] == first_sizes and node.sizes[-1] <= 2304


@pytest.mark.parametrize("policy", [PromptPolicy(), DecodePolicy()])
def test_a_short_prompt_passes_a_long_one_that_has_begun(policy):
    node = Node(policy)
    long = node.add(60000)
    node.step()
    node.finish(node.add(100))
    assert len(node.plans) == 3 and node.sizes[-1] == 2048 and not long.ended


def test_priority_comes_before_length():
    node = Node(PromptPolicy())
    short, urgent = node.add(100), node.add(8192, priority=-1)
    node.finish(short)
    assert urgent.ended


def test_a_flood_of_short_prompts_does_not_starve_a_long_one():
    node = Node(PromptPolicy())
    long, passed = node.add(8000), 0
    while not long.ended:
        while len(node.scheduler.waiting) < 20:
            node.add(500)
        passed += 500 * len(node.step())
    assert 8000 < passed <= PATIENCE * 8000
