"""Random work on a prompt node and a decode node, for every kind of cache, against a symbolic device."""

import math
import os
import random

import pytest

from kvrelay_common.cache_sizes import CacheSizes
from kvrelay_common.settings.speculation import MOST_DRAFTS
from node_runtime.kv_cache.lease import Lease
from node_runtime.scheduler.output import MASK_LATE
from node_runtime.scheduler.sequence import Purpose, State
from prompt_node.policy import PromptPolicy
from tests.support.symbolic_cache import KINDS, VOCAB, B, SymbolicNode, answer, request, unsampled

LONGEST, STOPS = 640, range(8)
SEEDS = int(os.environ.get("KVRELAY_TEST_SEEDS", "6"))


class Cluster:
    """Plays the engine's and the coordinator's parts."""

    def __init__(self, groups, rng, has_tiers, has_drafts):
        self.rng, self.disk = rng, {}
        self.least = least = CacheSizes(groups, B).blocks_for(LONGEST)

        def node(**options):
            blocks, step_tokens = least * rng.choice([1, 1, 2, 6]), rng.choice([48, 200, 1024])
            depth, eager = rng.choice([1, 2, 2, 3, 5]), rng.random() < 0.5
            return SymbolicNode(
                groups, blocks, rng.choice([3, 8]), step_tokens, depth, eager=eager, **options
            )

        self.prompt, self.decode = self.nodes = node(policy=PromptPolicy()), node()
        for each in self.nodes if has_tiers else ():
            host_blocks = rng.choice([0, 2, least // 2, 4 * least, 4 * least])
            each.with_tiers(host_blocks, self.disk if not host_blocks or rng.random() < 0.5 else None)
        for each in self.nodes:
            if has_drafts:
                each.with_drafts(rng.choice([3, MOST_DRAFTS]))
        self.sequences = {each: [] for each in self.nodes}
        self.leases = {each: [] for each in self.nodes}
        self.pins = {each: [] for each in self.nodes}
        self.texts = [self.words(LONGEST)]
        self.expected, self.cut_short, self.hand_offs, self.late = {}, set(), [], {}

    def words(self, count):
        return [self.rng.randrange(VOCAB) for _ in range(count)]

    def track(self, node, sequence):
        for each in (sequence, *sequence.siblings):
            self.sequences[node].append(each)
            if each.sampling:
                whole = answer(each.tokens[: each.prompt_length], each.choice, each.max_tokens, STOPS)
                self.expected[each] = node, whole[each.generated : each.sample_limit]
                self.texts.append([*each.tokens[: each.prompt_length], *whole])
        return sequence

    def add(self, node, sequence):
        return node.add(self.track(node, sequence))

    def lease_on(self, node):
        self.leases[node].append(lease := Lease(node.kv_cache, math.inf, float))
        return lease

    def new_prompt(self):
        rng, text = self.rng, self.rng.choice(self.texts)
        kept = rng.choice([len(text), len(text) - 3, rng.randrange(len(text) + 1), rng.randrange(30) * B])
        return (text[:kept] + self.words(rng.choice([0, 0, 5, 150])))[: LONGEST - 20] or [9]

    # What may happen

    def submit(self):
        rng, prompt = self.rng, self.new_prompt()
        n, max_tokens = rng.choice([1, 1, 3]), min(rng.choice([2, 20, 90]), LONGEST - len(prompt) + 1)
        if rng.random() < 0.5:
            self.add(self.decode, request(prompt, max_tokens, n, stops=STOPS))
            return
        head = rng.choice([None, None, len(prompt), len(prompt) - 1, rng.randrange(len(prompt)) // B * B])
        staging = self.add(self.decode, unsampled(Purpose.STAGE, prompt[: head or None], n))
        if head:
            prefill = unsampled(Purpose.PREFILL, prompt[:head])
            choices = [request(prompt, max_tokens, n, stops=STOPS)]
        else:
            prefill = request(prompt, max_tokens, n, Purpose.PREFILL, stops=STOPS)
            firsts = [answer(prompt, choice, 1) for choice in range(n)]
            choices = [
                request(prompt, max_tokens, begun=first, first_choice=choice, stops=STOPS)
                for choice, first in enumerate(firsts)
                if first[0] not in STOPS
            ]
        self.hand_offs.append([staging, self.prompt, prefill, None, choices])

    def advance_hand_offs(self):
        for hand_off in self.hand_offs[:]:
            staging, source, prefill, lease, choices = hand_off
            target = self.decode if source is self.prompt else self.prompt
            if staging.ended or (lease and lease.ended):
                target.scheduler.end(staging)
            elif staging.state is State.WAITING:
                continue
            elif not lease:
                hand_off[3] = self.lease_on(source)
                prefill.watcher = hand_off[3].follow
                self.add(source, prefill)
                continue
            elif not lease.complete or staging.loads:
                continue
            else:
                moved = target.pull(staging, source, lease)
                assert moved == target.kv_cache.sizes.blocks_held(len(staging.tokens), staging.computed // B)
                target.scheduler.confirm(staging)
                target.scheduler.start(staging, [self.track(target, each) for each in choices])
            self.hand_offs.remove(hand_off)
            if lease:
                lease.end()

    def migrate(self):
        """To the other node. A lease that waits for room there would keep the two waiting for each other."""
        source, target = self.decode, self.prompt
        while source.in_flight and source.kv_cache.states:
            self.finish(source)
        streams = [
            each for each in source.scheduler.running if each.computed and each.samples and not each.siblings
        ]
        streams = [each for each in streams if source.kv_cache.can_lend(each.kv, each.computed)]
        if not streams:
            return
        stream, lease = self.rng.choice(streams), self.lease_on(source)
        lease.offer(stream.kv, stream.computed, stream.computed)
        staging = self.add(target, unsampled(Purpose.STAGE, stream.tokens[: stream.computed]))
        prompt, begun = stream.tokens[: stream.prompt_length], stream.tokens[stream.prompt_length :]
        rest = request(prompt, stream.max_tokens, begun=begun, first_choice=stream.choice, stops=STOPS)
        self.cancel(source, stream)
        while stream.writers:  # as LendKv does before it replies
            self.finish(source)
        self.hand_offs.append([staging, source, None, lease, [rest]])
        target.launch()
        if staging.state is State.WAITING:
            target.scheduler.end(staging)

    def fetch(self):
        """As LendPrefix and FetchPrefix do, while both nodes go on. It gives up after some steps."""
        source, target = self.rng.sample(self.nodes, 2)
        prefix = unsampled(Purpose.PREFILL, self.new_prompt(), slots=0)
        if not (hit := source.kv_cache.find_hit(prefix, len(prefix.tokens))).tokens:
            return
        prefix.shorten_to(hit)
        prefix.watcher = (lease := self.lease_on(source)).follow
        if source.scheduler.admit_at_once(self.add(source, prefix)):
            staging = self.add(target, unsampled(Purpose.STAGE, prefix.tokens, slots=0))
            for _ in range(10):
                self.step()
                if lease.is_whole() and staging.state is State.RESERVED and not staging.loads:
                    target.pull(staging, source, lease)
                    target.scheduler.confirm(staging)
                    target.kv_cache.keep_fetched(staging)
                    break
            target.scheduler.end(staging)
        source.scheduler.end(prefix)
        lease.end()

    def pin(self):
        node, tokens = self.rng.choice(self.nodes), self.new_prompt()
        if self.pins[node]:
            node.kv_cache.unpin(self.pins[node].pop())
        elif node.pool.total > 2 * self.least:
            sequence = unsampled(Purpose.PREFILL, tokens[: len(tokens) // B * B])

            def watch(_):
                is_computed = sequence.state is State.RUNNING and sequence.computed == len(sequence.tokens)
                if is_computed and len(self.pins[node]) < 2:
                    self.pins[node].append(node.kv_cache.pin(sequence))
                    assert node.kv_cache.find_hit(sequence, sequence.computed).tokens == sequence.computed

            sequence.watcher = watch
            self.add(node, sequence)

    def cancel(self, node=None, victim=None):
        node = node or self.rng.choice(self.nodes)
        live = [
            *node.scheduler.running,
            *node.scheduler.waiting,
            *node.scheduler.staging,
            *node.scheduler.loading,
        ]
        if victim or live:
            victim = victim or self.rng.choice(sorted(live, key=self.sequences[node].index))
            self.cut_short.update((victim, *victim.siblings))
            node.scheduler.end(victim)

    def step(self):
        for node in self.nodes:
            for _ in range(self.rng.choice([0, 1, 1, 8])):
                node.launch()
                while node.copies and self.rng.random() < 0.6:
                    node.finish_copy()
                if node.in_flight:
                    self.finish(node, faults=True)

    def damage_disk(self):
        for entry in self.rng.sample(list(self.disk), min(3, len(self.disk))):
            del self.disk[entry]

    def finish(self, node, faults=False):
        def spoil(batch, result):
            for index, sequence in enumerate(batch.sampled_sequences):
                may_be_late = faults and sequence.generated and not sequence.prefill
                if sequence in self.late or (may_be_late and self.rng.random() < 0.01):
                    result.tokens[index], self.late[sequence], sequence.masked = MASK_LATE, None, -1
            if faults and batch.rows and self.rng.random() < 0.004:
                row = self.rng.randrange(len(batch.rows))
                if batch.rows[row] not in self.late:
                    result.overflowed_rows.add(row)

        for sequence in node.finish(spoil).overflowed:
            self.cancel(node, sequence)
        for sequence in [each for each in self.late if not each.writers]:
            sequence.masked = self.late.pop(sequence)

    def audit(self):
        for node in self.nodes:
            holdings = [lease.blocks for lease in self.leases[node]] + self.pins[node]
            node.audit([each for each in self.sequences[node] if each.kv.tables], holdings)

    def come_to_rest(self):
        for _ in range(20_000):
            waited = len(self.hand_offs), [each[3] for each in self.hand_offs]
            self.advance_hand_offs()
            busy = waited != (len(self.hand_offs), [each[3] for each in self.hand_offs])
            for node in self.nodes:
                queued = node.scheduler.waiting[:]
                node.launch()
                busy |= bool(node.in_flight or node.copies) or queued != node.scheduler.waiting
                if node.copies:
                    node.finish_copy()
                if node.in_flight:
                    self.finish(node)
            if not busy:
                return
        raise AssertionError("the nodes never came to rest")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_mix_of_work_reads_only_right_blocks_and_gives_them_all_back(seed, kind):
    rng = random.Random(f"{kind} {seed}")
    cluster = Cluster(KINDS[kind], rng, has_tiers=seed % 2, has_drafts=seed % 3)
    events = {
        cluster.submit: 2,
        cluster.advance_hand_offs: 4,
        cluster.step: 12,
        cluster.migrate: 0.6,
        cluster.fetch: 0.6,
        cluster.pin: 0.4,
        cluster.cancel: 0.4,
        cluster.damage_disk: 0.4,
    }
    for event in rng.choices(list(events), list(events.values()), k=160):
        event()
        cluster.audit()
    cluster.come_to_rest()
    cluster.audit()
    assert not cluster.hand_offs and cluster.expected
    for node in cluster.nodes:
        assert all(each.ended for each in cluster.sequences[node])
        assert node.pool.counts().in_use == 0
    for sequence, (node, tokens) in cluster.expected.items():
        got = node.streams[sequence]
        assert got == (tokens[: len(got)] if sequence in cluster.cut_short else tokens)
