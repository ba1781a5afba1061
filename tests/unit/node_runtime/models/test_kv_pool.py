"""Pages and states of every kind in one pool: what one layer writes, only that layer reads."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from kvrelay_common.cache_sizes import CacheSizes
from node_runtime.kv_cache.groups import plan_pool
from node_runtime.kv_cache.spec import IndexerSpec, LatentSpec, StateSpec
from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.models.kv_pool import KVPool, StepCache
from node_runtime.platforms.cpu.device import CpuDevice
from node_runtime.settings import EngineSettings
from node_runtime.worker.input_batch import InputBatch
from node_runtime.worker.warmup import whole_table_blocks, whole_tables

SLOTS, TOKENS, BLOCK_SIZE = 3, 40, 16


class Rig:
    """Two layers with pages and two with states, of random sizes, in scattered blocks of NaN."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.specs = [
            [LatentSpec(12, "bfloat16")],
            [rng.choice([IndexerSpec(5, "float32"), LatentSpec(12, "bfloat16")])],
            *(
                [StateSpec(dtype, (3, rng.randint(1, 200)), dtype) for dtype in ("float32", "bfloat16")]
                for _ in range(2)
            ),
        ]
        plan = plan_pool([(layer, spec) for layer, own in enumerate(self.specs) for spec in own], BLOCK_SIZE)
        sizes = CacheSizes(plan.groups, BLOCK_SIZE)
        blocks = SLOTS * whole_table_blocks(sizes, TOKENS)
        self.pool = KVPool(torch.full((blocks * plan.block_bytes,), 0xFF, dtype=torch.uint8), plan)
        self.device = CpuDevice(EngineSettings(threads=1))
        self.inputs = InputBatch(self.device, SLOTS, TOKENS, sizes, vocab_size=8)
        free = iter(rng.sample(range(blocks), blocks))
        self.tables = [whole_tables(sizes, slot, TOKENS, free) for slot in range(SLOTS)]
        self.inputs.write_blocks(list(itertools.chain(*self.tables)))
        torch.manual_seed(seed)
        self.values = [[self._random(spec) for spec in own] for own in self.specs]

    def _random(self, spec):
        shape = spec.shape if isinstance(spec, StateSpec) else (TOKENS, spec.dim)
        return torch.randn(SLOTS, *shape).to(getattr(torch, spec.dtype))

    def step(self, slots, start, count):
        batch = ForwardBatch(slots, [start] * len(slots), [count] * len(slots))
        return StepCache(self.pool, self.inputs.tables, batch, self.device.upload)

    def write_all(self):
        cache = self.step([2, 0, 1], 0, TOKENS)
        for index, values in enumerate(self.values):
            if index < 2:
                cache.write(SimpleNamespace(index=index), values[0][[2, 0, 1]].flatten(0, 1))
            else:
                cache.write_state(
                    SimpleNamespace(index=index), slice(None), [each[[2, 0, 1]] for each in values]
                )

    def read_all(self, slot):
        cache, layers = self.step([slot], TOKENS - 1, 1), [SimpleNamespace(index=index) for index in range(4)]
        states = [state[0] for layer in layers[2:] for state in cache.read_state(layer, slice(None))]
        return [*(cache.read(layer, 0) for layer in layers[:2]), *states]

    def written(self, slot):
        return [each[slot] for each in itertools.chain(*self.values)]

    def blocks(self, slot):
        return [block for write in self.tables[slot] for block in write.blocks]


@pytest.mark.parametrize("seed", range(6))
def test_each_layer_reads_what_it_wrote_through_copies_and_zeroing(seed, monkeypatch):
    rig = Rig(seed)
    assert (rig.inputs.tables.blocks.numpy() == rig.inputs.tables.host_blocks).all()
    rig.write_all()
    for slot in range(SLOTS):
        torch.testing.assert_close(rig.read_all(slot), rig.written(slot), atol=0, rtol=0)

    monkeypatch.setattr("node_runtime.platforms.base._COPY_BYTES", 2 * rig.pool.plan.block_bytes)
    rig.device.copy_blocks(rig.pool, list(zip(rig.blocks(0), rig.blocks(1), strict=True)))
    rig.device.zero_blocks(rig.pool, rig.blocks(0))
    assert not any(each.any() for each in rig.read_all(0))
    torch.testing.assert_close(rig.read_all(1), rig.written(0), atol=0, rtol=0)
    torch.testing.assert_close(rig.read_all(2), rig.written(2), atol=0, rtol=0)


def test_a_new_sequence_starts_from_a_zero_state_whatever_its_blocks_hold():
    rig = Rig(0)
    cache = StepCache(rig.pool, rig.inputs.tables, ForwardBatch([0, 1], [0, 7], [1, 1]), rig.device.upload)
    for new, resumed in cache.read_state(SimpleNamespace(index=2), slice(None)):
        assert not new.any() and resumed.isnan().all()
