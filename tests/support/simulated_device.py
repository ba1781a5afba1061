"""A runner without tensors whose every token depends on every KV entry that it reads.

A position's "KV" is a hash of its cache group and the tokens up to it, so a wrong, stale or overwritten block
changes the text or fails an assertion.
"""

import time
from collections import defaultdict
from types import SimpleNamespace

from kvrelay_proto.layout import block_bytes
from kvrelay_proto.v1.node_pb2 import KvLayout, MemoryUse
from node_runtime.kv_cache.groups import CacheGroup, layout_plan
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.scheduler.output import ModelRunnerOutput

VOCAB = 50


def _chain(state, token):
    return hash((int(state), token))


def _sample(entries, choice):
    return hash((tuple(map(int, entries)), choice)) % VOCAB


def kv_of(tokens, group=0):
    entries, state = [], group
    for token in tokens:
        entries.append(state := _chain(state, token))
    return entries


def kv_cache_of(blocks, block_size, groups=1):
    """Holds as many tokens as `blocks` would in one group."""
    return KVCacheManager([CacheGroup()] * groups, blocks * groups, block_size)


def expected_answer(prompt, choice, max_tokens, stops=()):
    output = []
    while len(output) < max_tokens and not (output and output[-1] in stops):
        output.append(_sample(kv_of([*prompt, *output]), choice))
    return output


class SimulatedDevice:
    def __init__(self, blocks, block_size, pool=None):
        self.size = block_size
        self.pool = [[-1] * block_size for _ in range(blocks)] if pool is None else pool
        self.tokens, self.tables, self.choices = {}, {}, {}

    def read(self, blocks, length):
        return [self.pool[blocks[at // self.size]][at % self.size] for at in range(length)]

    def run(self, plan):
        assert plan.counts == sorted(plan.counts, key=lambda count: count > 1)
        assert len(set(plan.slots)) == len(plan.slots)
        for load in plan.loads:
            self.tokens[load.slot], self.tables[load.slot] = list(load.tokens), defaultdict(list)
            self.choices[load.slot] = load.choice
        for slot, index, blocks, group in plan.block_writes:
            self.tables[slot][group][index : index + len(blocks)] = blocks
        for source, target in plan.copies:
            self.pool[target] = list(self.pool[source])
        contexts = []
        for slot, start, count in zip(plan.slots, plan.starts, plan.counts, strict=True):
            for group, table in self.tables[slot].items():
                entries = self.read(table, start)
                for at in range(start, start + count):
                    entries.append(_chain(entries[-1] if entries else group, self.tokens[slot][at]))
                    self.pool[table[at // self.size]][at % self.size] = entries[-1]
                if group:
                    assert entries == kv_of(self.tokens[slot][: start + count], group)
                else:
                    contexts.append(entries)
        sampled = []
        for row, slot in zip(plan.sample_rows, plan.sample_slots, strict=True):
            sampled.append(_sample(contexts[row], self.choices[slot]))
            self.tokens[slot][len(contexts[row]) :] = sampled[-1:]
        return ModelRunnerOutput(sampled)


class SimulatedRunner:
    """The same for a real node: its pool is real memory, which the transports move."""

    device_name, pipeline_depth, layers_run, probe_token = "simulated", 2, 0, 0
    vocab_size, max_num_seqs, max_num_batched_tokens = VOCAB, 8, 32

    def __init__(self, blocks):
        # Imported here, so that the scheduler's tests need not wait for torch.
        import torch

        from node_runtime.kv_transfer.transports import allocate_region

        shape = {"layers": 1, "kv_heads": 1, "head_count": 1, "head_dim": 1, "width": 1}
        self.layout = KvLayout(version=1, dtype="float32", block_size=16, **shape)
        self.cache_groups = layout_plan(self.layout).groups
        self.num_blocks = self.array_blocks = blocks
        self.max_model_len = blocks * 16
        self.region = allocate_region(blocks * block_bytes(self.layout), torch.device("cpu"))
        self._device = SimulatedDevice(
            blocks, 16, self.region.bytes.view(torch.int64).view(blocks, 16).numpy()
        )

    def launch(self, plan):
        time.sleep(0.002)
        result = self._device.run(plan)
        return SimpleNamespace(result=lambda: result)

    def memory_use(self):
        return MemoryUse()
