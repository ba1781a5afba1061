"""A device without tensors for every kind of cache group, which checks each block that a row reads.

A page's cell names its group and the prefix that ends at its token. Each cell of a state names its part and
the prefix that the state covers. So a stale, freed, overwritten or over-advanced block fails an assertion.
"""

import dataclasses
import math
import random
from array import array
from collections import Counter, defaultdict, deque

from decode_node.policy import DecodePolicy
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.kv_cache.groups import CacheGroup
from node_runtime.kv_cache.lease import Lease
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.kv_cache.sequence_kv import ON_DISK, ON_HOST
from node_runtime.scheduler.output import ModelRunnerOutput, Speculation
from node_runtime.scheduler.quota import QuotaScheduler
from node_runtime.scheduler.sequence import Purpose, Sequence
from node_runtime.scheduler.speculation import Speculator

VOCAB, B = 1000, 16
FULL, STATE = CacheGroup(), CacheGroup(state_blocks=3)
KINDS = {
    "full": (FULL,),
    "windows": (FULL, CacheGroup(window=24), CacheGroup(window=64)),
    "windows only": (CacheGroup(window=40),),
    "states": (FULL, STATE),
    "states only": (STATE,),
    "everything": (FULL, FULL, CacheGroup(window=32), STATE),
}


def words(count, seed=0):
    return random.Random(f"{count} {seed}").choices(range(VOCAB), k=count)


def prefixes(tokens, known=(0,)):
    """Entry n stands for the first n tokens."""
    hashes = list(known)
    for token in tokens:
        hashes.append(hash((hashes[-1], token)))
    return hashes


def answer(prompt, choice, max_tokens, stops=()):
    output, prefix = [], prefixes(prompt)[-1]
    while len(output) < max_tokens and not (output and output[-1] in stops):
        output.append(hash((prefix, -1 - choice)) % VOCAB)
        prefix = hash((prefix, output[-1]))
    return output


def request(prompt, max_tokens, n=1, purpose=Purpose.GENERATE, begun=(), first_choice=0, stops=()):
    spec = SamplingSpec(stop_token_ids=stops)
    first, *others = [
        Sequence(purpose, array("I", [*prompt, *begun]), len(prompt), b"root", 0, spec, max_tokens, choice)
        for choice in range(first_choice, first_choice + n)
    ]
    first.siblings, first.slots_wanted = others, n
    return first


def unsampled(purpose, tokens, slots=1):
    return Sequence(purpose, array("I", tokens), len(tokens), b"root", slots_wanted=slots)


class SymbolicDevice:
    def __init__(self, groups, blocks):
        self.groups = groups
        self.pool = [[None] * B for _ in range(blocks)]
        self._prefixes, self._tables, self._choices, self._rejected = {}, {}, {}, {}

    def run(self, plan):
        assert plan.counts == sorted(plan.counts, key=lambda count: count > 1) and all(plan.counts)
        assert len(set(plan.slots)) == len(plan.slots)
        assert not {source for source, _ in plan.copies} & {target for _, target in plan.copies}
        if plan.unverified:
            plan = dataclasses.replace(plan, starts=plan.starts[:])
        for row, most in plan.unverified.items():
            rejected = self._rejected.pop(plan.slots[row])
            assert rejected <= most
            plan.starts[row] -= rejected
        for load in plan.loads:
            self._prefixes[load.slot], self._choices[load.slot] = prefixes(load.tokens), load.choice
            self._tables[load.slot] = defaultdict(dict)
        for slot, index, blocks, group in plan.block_writes:
            assert all(block >= 0 for block in blocks)
            self._tables[slot][group].update(enumerate(blocks, index))
        for source, target in plan.copies:
            self.pool[target] = self.pool[source][:]
        for block in plan.zeroed_blocks:
            self.pool[block] = [None] * B
        right = {
            row: self._draft(plan.slots[row], plan.starts[row], each) for row, each in plan.drafts.items()
        }
        for row, (slot, start, count) in enumerate(zip(plan.slots, plan.starts, plan.counts, strict=True)):
            hashes, drafted = self._prefixes[slot], plan.drafts[row].length if row in right else 0
            for number, group in enumerate(self.groups):
                table = self._tables[slot][number]
                if group.state_blocks:
                    self._advance_state(number, table, hashes, start, start + count + right.get(row, 0))
                else:
                    self._attend(number, table, hashes, start, start + count + drafted)
        result = ModelRunnerOutput([])
        for sample, (row, slot) in enumerate(zip(plan.sample_rows, plan.sample_slots, strict=True)):
            end = plan.starts[row] + plan.counts[row]
            result.tokens.append(self._sample(slot, end))
            if row in right:
                self._rejected[slot] = plan.drafts[row].length - right[row]
                result.accepted[sample] = [
                    (sample, self._sample(slot, end + 1 + at)) for at in range(right[row])
                ]
        return result

    def _sample(self, slot, position, error=0):
        hashes = self._prefixes[slot]
        token = (hash((hashes[position], -1 - self._choices[slot])) + error) % VOCAB
        hashes[position:] = prefixes([token], hashes[position : position + 1])
        return token

    def _draft(self, slot, start, drafts):
        """Returns how many of them are right. The others are all wrong."""
        right = self._count_right(slot, start, drafts)
        for at in range(drafts.length):
            self._sample(slot, start + 1 + at, error=at >= right)
        return right

    def _count_right(self, slot, start, drafts):
        return min(drafts.length, self._prefixes[slot][start] % (2 * drafts.length))

    def _attend(self, number, table, hashes, start, end):
        window = self.groups[number].window
        first = max(0, start - window + 1) if window else 0
        for last in (*range(first - first % B + B - 1, start, B), *range(max(first, start - 1), start)):
            assert self.pool[table[last // B]][last % B] == (number, hashes[last + 1])
        for at in range(start, end):
            self.pool[table[at // B]][at % B] = number, hashes[at + 1]
        last_cell = self.pool[table[(end - 1) // B]][-1]
        assert last_cell is None or len(last_cell) == 2, "a state's bytes would be read as a page's"

    def _advance_state(self, number, table, hashes, start, end):
        for part in range(self.groups[number].state_blocks):
            assert not start or self.pool[table[part]] == [("state", part, hashes[start])] * B
            self.pool[table[part]] = [("state", part, hashes[end])] * B


class SymbolicNode:
    """With `eager`, a step runs as it is launched. Otherwise it runs at the last moment, as it finishes."""

    def __init__(self, groups, blocks, slots=8, step_tokens=512, depth=2, policy=None, eager=False):
        self.kv_cache = KVCacheManager(groups, blocks, B)
        self.pool = self.kv_cache.pool
        stages = max(1, depth - 1)  # only a pipeline has more than two steps in flight
        self.scheduler = QuotaScheduler(
            self.kv_cache, policy or DecodePolicy(), slots, step_tokens, float, stages=stages
        )
        self.device = SymbolicDevice(groups, blocks)
        self.depth, self.eager, self.in_flight = depth, eager, deque()
        self.streams, self.announced = defaultdict(list), defaultdict(set)
        self.tiers, self.copies, self.host = None, deque(), {}

    def with_tiers(self, host_blocks=0, disk=None):
        """`disk` is a dictionary that nodes may share. An entry that a test removes from it fails to load."""
        self.tiers, self.disk = self.kv_cache.add_tiers(host_blocks > 0, 0 if disk is None else 40), disk
        if host_blocks:
            self.tiers.host.grow(host_blocks)
        return self

    def with_drafts(self, most):
        step_tokens = self.scheduler._step_tokens
        speculation = Speculation("mtp", most, min(256, step_tokens), step_tokens, adaptive=False)
        self.scheduler.speculator = Speculator(speculation, self.kv_cache)
        return self

    def finish_copy(self):
        """The bytes move at the last moment, when a save's blocks are likeliest to have been reused."""
        copy, tiers, pool, failed = self.copies.popleft(), self.tiers, self.device.pool, set()
        if copy.tier == ON_HOST:
            for block, host_block in zip(copy.blocks, copy.host_blocks, strict=True):
                if copy.kv:
                    pool[block] = self.host[host_block][:]
                else:
                    self.host[host_block] = pool[block][:]
        else:
            parts = zip(copy.entries, tiers.parts(copy.entries, copy.blocks), strict=True)
            for number, (entry, (blocks,)) in enumerate(parts):
                if not copy.kv and tiers.unchanged(copy)[number]:
                    self.disk[entry] = [pool[block][:] for block in blocks]
                elif copy.kv and entry not in self.disk:
                    failed.add(entry)
                elif copy.kv:
                    for block, cells in zip(blocks, self.disk[entry], strict=True):
                        pool[block] = cells[:]
            tiers.update_disk((entry, True) for entry in self.disk)
        self.scheduler.finish_copy(copy, 1e-9, failed)

    def add(self, sequence):
        self.scheduler.add(sequence)
        return sequence

    def launch(self):
        while len(self.in_flight) < self.depth and (batch := self.scheduler.schedule()):
            self.in_flight.append((batch, self.device.run(batch.plan) if self.eager else None))
        self.scheduler.admit_staging()
        if self.tiers:
            self.copies += self.tiers.take_copies()

    def finish(self, spoil=lambda batch, result: None):
        batch, result = self.in_flight.popleft()
        spoil(batch, result := result or self.device.run(batch.plan))
        outcome = self.scheduler.update_from_output(batch, result)
        for token in outcome.tokens:
            self.streams[token.sequence].append(token.token_id)
        return outcome

    def run(self, until=lambda: False):
        while not until() and (self.launch() or self.in_flight or self.copies):
            if self.copies:
                self.finish_copy()
            else:
                self.finish()

    def ask(self, prompt, max_tokens=1):
        """Returns the answer, and how many of the prompt's tokens were computed."""
        before, sequence = self.scheduler.counters.prefill_tokens, self.add(request(prompt, max_tokens))
        self.run()
        assert self.streams[sequence] == answer(prompt, 0, max_tokens)
        return self.streams[sequence], self.scheduler.counters.prefill_tokens - before

    def pull(self, staging, source, lease):
        """Copies what a hand-off moves, and returns the number of blocks."""
        first = staging.computed // B
        offered = source.kv_cache.blocks_from(lease.tables, first)
        for theirs, ours in zip(offered, self.kv_cache.blocks_from(staging.kv.tables, first), strict=True):
            for from_block, to_block in zip(theirs, ours, strict=True):
                self.device.pool[to_block] = source.device.pool[from_block][:]
        return sum(map(len, offered))

    def audit(self, sequences, holdings=()):
        """Every reference is accounted for, every reserve is covered, and the cache's events are true."""
        held = Counter(block for sequence in sequences for block in sequence.kv.blocks)
        for blocks in (*holdings, *(batch.work.held for batch, _ in self.in_flight if batch.work)):
            held.update(blocks)
        assert held == {block: count for block, count in enumerate(self.pool._ref_counts) if count}
        assert self.pool.available + len(held) + len(self.pool.dirty) == self.pool.total
        assert (
            0 <= self.kv_cache.available == self.pool.available - sum(each.kv.reserved for each in sequences)
        )
        views = {"pool": (self.pool.take_changes(), self.pool.cached_keys)}
        if tiers := self.tiers:
            views |= {tier: (tiers.take_changes(tier), tiers.keys(tier)) for tier in (ON_HOST, ON_DISK)}
        if host := tiers and tiers.host:
            copied = {block for copy in self.copies for block in copy.host_blocks}
            assert tiers._copies or host.available + len(copied) == host.total
        for tier, (changes, keys) in views.items():
            for key, cached in changes.items():
                (self.announced[tier].add if cached else self.announced[tier].remove)(key)
            assert self.announced[tier] == set(keys)


def hand_off(source, target, prompt, max_tokens):
    """Returns the answer, and the blocks that moved."""
    staging = target.add(unsampled(Purpose.STAGE, prompt))
    target.launch()
    prefill, lease = (
        request(prompt, max_tokens, purpose=Purpose.PREFILL),
        Lease(source.kv_cache, math.inf, float),
    )
    prefill.watcher = lease.follow
    source.add(prefill)
    source.run()
    moved = target.pull(staging, source, lease)
    lease.end()
    target.scheduler.confirm(staging)
    stream = request(prompt, max_tokens, begun=source.streams[prefill])
    target.scheduler.start(staging, [stream])
    target.run()
    assert stream.tokens[len(prompt) :].tolist() == answer(prompt, 0, max_tokens)
    return answer(prompt, 0, max_tokens), moved
