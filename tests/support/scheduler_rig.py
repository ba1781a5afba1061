"""The scheduler over a device without tensors."""

from array import array
from collections import defaultdict, deque

from decode_node.policy import DecodePolicy
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.scheduler.quota import QuotaScheduler
from node_runtime.scheduler.sequence import Purpose, Sequence
from tests.support.simulated_device import SimulatedDevice, kv_cache_of, kv_of

B = 4


def sequence_for(
    prompt, max_tokens, choice=0, begun=(), stops=frozenset(), purpose=Purpose.GENERATE, priority=0
):
    tokens, spec = array("I", [*prompt, *begun]), SamplingSpec(stop_token_ids=stops)
    return Sequence(purpose, tokens, len(prompt), b"root", priority, spec, max_tokens, choice)


def family(prompt, max_tokens, n, **options):
    first, *others = [sequence_for(prompt, max_tokens, choice, **options) for choice in range(n)]
    first.siblings, first.slots_wanted = others, n
    return first


def staging_for(prompt, n=1):
    return Sequence(Purpose.STAGE, array("I", prompt), len(prompt), b"root", slots_wanted=n)


class Rig:
    """Steps run when they finish, the latest moment that a real device could run them."""

    def __init__(self, blocks=32, slots=8, step_tokens=16, depth=1, policy=None, groups=1, stages=1):
        self.kv_cache = kv_cache_of(blocks, B, groups)
        self.pool = self.kv_cache.pool
        self.scheduler = QuotaScheduler(
            self.kv_cache, policy or DecodePolicy(), slots, step_tokens, lambda: 0.0, stages=stages
        )
        self.device = SimulatedDevice(self.pool.total, B)
        self.depth, self.in_flight, self.plans = depth, deque(), []
        self.streams = defaultdict(list)

    def add(self, sequence):
        self.scheduler.add(sequence)
        return sequence

    def launch(self):
        while len(self.in_flight) < self.depth and (batch := self.scheduler.schedule()):
            self.in_flight.append(batch)
            self.plans.append(batch.plan)

    def update_from_output(self):
        batch = self.in_flight.popleft()
        for token in self.scheduler.update_from_output(batch, self.device.run(batch.plan)).tokens:
            assert token.sequence.tokens[token.sequence.prompt_length + token.position] == token.token_id
            self.streams[token.sequence].append(token.token_id)

    def step(self):
        self.launch()
        if not self.in_flight:
            return False
        self.update_from_output()
        return True

    def run(self):
        for _ in range(5000):
            if not self.step():
                return
        raise AssertionError("the scheduler never came to rest")

    def fill(self, staging):
        """What a pull does."""
        for group, table in enumerate(staging.kv.tables):
            for at, entry in list(enumerate(kv_of(staging.tokens, group)))[staging.computed :]:
                self.device.pool[table[at // B]][at % B] = entry

    def assert_idle(self):
        scheduler = self.scheduler
        assert not (scheduler.waiting or scheduler.running or scheduler.staging)
        assert self.pool.counts().in_use == 0
