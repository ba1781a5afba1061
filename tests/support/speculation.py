"""Runs a model runner under the real scheduler, with drafts that are right up to a random place."""

import random
from array import array
from collections import deque

from decode_node.policy import DecodePolicy
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.platforms.cpu.device import CpuDevice
from node_runtime.platforms.cuda.shapes import padded_sizes
from node_runtime.scheduler.draft_lengths import Offer
from node_runtime.scheduler.scheduler import Scheduler
from node_runtime.scheduler.sequence import Purpose, Sequence
from node_runtime.scheduler.speculation import Speculator
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.runner_driver import poison_pool, random_prompt

LOOKUP = {"method": "ngram", "adaptive": False}
GREEDY = SamplingSpec(logprobs=2)
SEEDED = SamplingSpec(temperature=1.5, top_p=0.9, seed=3, logprobs=0)
# These want no scores and have no penalties, so their drafts are verified in a graph.
UNADORNED = SamplingSpec(), SamplingSpec(temperature=1.2, top_k=30, seed=5)
PENALISED = SamplingSpec(
    temperature=0.7, seed=4, frequency_penalty=0.8, repetition_penalty=1.3, allowed_token_ids=range(3, 15)
)
PENALISED.bad_words.add(token_ids=[4, 5])
PENALISED.bad_words.add(token_ids=[6, 7, 8])


class OverlappingCpu(CpuDevice):
    """It takes a GPU's ways through the runner: two steps in flight, padded sizes and replays."""

    pipeline_depth = 2
    uses_graphs = True

    def padded_sizes(self, largest):
        return padded_sizes(largest)


def overlapping_runner(folder, **settings):
    engine = EngineSettings(**{"threads": 1, "kv_blocks": 128, **settings})
    poison_pool(runner := ModelRunner(folder, engine, device=OverlappingCpu(engine)))
    return runner


class Oracle(Speculator):
    """Knows each stream's answer. Some rows get no drafts, and most others a wrong one somewhere."""

    def __init__(self, answers, *arguments):
        super().__init__(*arguments)
        self._answers, self._random, self._right = answers, random.Random(0), {}

    def _offers(self, sequences):
        offers = {}
        for sequence in sequences:
            most = min(self.speculation.most_drafts, sequence.final_length - sequence.scheduled - 1)
            length = self._random.randint(most // 2, most) * (self._random.random() < 0.8)
            coming = sequence.pending_tokens and 1 + min(sequence.unverified, self._right.get(sequence, 0))
            drafts = self._answers[sequence.request][sequence.generated + coming :][:length]
            self._right[sequence] = len(drafts)
            if drafts and (not self.drafted_tokens or self._random.random() < 0.7):
                self._right[sequence] = self._random.randrange(len(drafts) // 3, len(drafts))
                drafts[self._right[sequence]] ^= 1
            if drafts and sequence.slot_loaded:
                offers[sequence] = Offer([1.0] * len(drafts), drafts)
        return offers


def run_streams(runner, requests, count, speculator=None, prepare=lambda scheduler: None):
    """Takes (prompt, sampling). Returns each one's tokens and log probabilities, and the speculator.

    `speculator` is called with what a Speculator takes, and `prepare` once the requests are queued.
    """
    kv_cache = KVCacheManager(runner.cache_groups, runner.num_blocks, runner.layout.block_size)
    scheduler = Scheduler(kv_cache, DecodePolicy(), runner.max_num_seqs, runner.max_num_batched_tokens, float)
    if speculator:
        scheduler.speculator = speculator(runner.speculation, kv_cache)
    for number, (prompt, spec) in enumerate(requests):
        tokens = array("I", prompt)
        scheduler.add(
            Sequence(Purpose.GENERATE, tokens, len(prompt), b"root", 0, spec, count, request=number)
        )
    prepare(scheduler)
    answers, scores, in_flight = [[] for _ in requests], [[] for _ in requests], deque()
    while True:
        while len(in_flight) < runner.pipeline_depth and (batch := scheduler.schedule()):
            in_flight.append((batch, runner.launch(batch.plan)))
        if not in_flight:
            return answers, scores, scheduler.speculator
        batch, pending = in_flight.popleft()
        for token in scheduler.update_from_output(batch, result := pending.result()).tokens:
            answers[token.sequence.request].append(token.token_id)
            if logprob := result.logprobs.get(token.sample_index):
                scores[token.sequence.request].append(logprob.logprob)


def mixed_requests(lengths, specs=(GREEDY, PENALISED, SEEDED)):
    return [(random_prompt(length, place), specs[place % len(specs)]) for place, length in enumerate(lengths)]


def assert_same_text(runner, plain, requests, count, speculator=None):
    """`plain` answers without drafts. The speculator, which it returns, is an Oracle by default."""
    expected, expected_scores, _ = run_streams(plain, requests, count)
    speculator = speculator or (lambda *arguments: Oracle(expected, *arguments))
    answers, scores, speculator = run_streams(runner, requests, count, speculator)
    assert answers == expected and all(len(each) == count for each in answers)
    for ours, theirs in zip(scores, expected_scores, strict=True):
        assert all(abs(one - other) < 2e-3 for one, other in zip(ours, theirs, strict=True))
    assert speculator.drafted_tokens
    return speculator
