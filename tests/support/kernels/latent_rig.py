"""Runs one layer of latent attention through the Triton kernels and through plain torch in float32."""

import copy

import numpy as np
import torch

from node_runtime.kv_cache.groups import plan_pool
from node_runtime.models.forward_batch import ForwardBatch, SlotTables
from node_runtime.models.kv_pool import KVPool, StepCache
from node_runtime.models.latent_config import IndexerLayer, LatentLayer
from node_runtime.models.torch_latent_attention import TorchIndexer, TorchLatentAttention
from node_runtime.platforms.cuda.latent import PagedLatentAttention
from node_runtime.platforms.cuda.step_inputs import StepInputs, StepShape, count_tiles, describe
from tests.support.kernels.recurrence_rig import relative_error

_TILE_TOKENS = 128


class LatentRig:
    """Each side has a pool of its own, which is NaN but for the sequences' scattered blocks."""

    def __init__(self, config, dtype, slots, length, fp8=False, block_size=16):
        self.device = device = "cuda" if torch.cuda.is_available() else "cpu"
        self.config, self.dtype, self.heads = config, dtype, config.query_heads
        self._generator = torch.Generator(device).manual_seed(0)
        self.layer = layer = LatentLayer(config)
        layer.kv_norm = 1 + self._normal(config.kv_rank) / 10
        up = self._normal(self.heads, config.nope_dim + config.value_dim, config.kv_rank)
        layer.kv_up = (up / config.kv_rank**0.5).to(dtype)
        layer.rope_table = config.rope.table(config.head_dim, length).to(device)
        if fp8:
            layer.kv_scales = torch.tensor([[2.0**-2], [2.0**-4]], device=device)
        self._exact_layer = copy.copy(layer)
        self._exact_layer.kv_up = layer.kv_up.float()
        layers = [layer]
        if config.indexer:
            self.indexer = indexer = IndexerLayer(config.indexer, index=1)
            indexer.key_norm, indexer.rope_table = self._normal(2, config.indexer.head_dim), layer.rope_table
            layers.append(indexer)

        total = slots * -(-length // block_size)
        blocks = np.random.default_rng(0).permutation(total).reshape(1, slots, -1).astype(np.int32)
        self.tables = SlotTables(torch.empty(slots, length + 1), self.upload(blocks), blocks)
        self.pools = []
        for name in (str(dtype).removeprefix("torch."), "float32"):
            plan = plan_pool([(each.index, *each.cache_specs(name)) for each in layers], block_size)
            memory = torch.full((total * plan.block_bytes,), 0xFF, dtype=torch.uint8, device=device)
            self.pools.append(KVPool(memory, plan))
        self.attention = PagedLatentAttention(
            config, self.heads, dtype, self.pools[0], self.tables, slots * length, self.upload
        )

    def step(self, batch, graphed, padding=0):
        """Returns the kernels' back ends, and random queries and latents."""
        tiles = count_tiles(batch, _TILE_TOKENS)
        shape = StepShape(batch.size + padding, batch.decode_rows + padding, tiles)
        words = describe(batch, shape, self.tables, self.pools[0].block_size, _TILE_TOKENS)
        inputs, config = StepInputs.view(self.upload(words), shape), self.config
        backends = self.attention.backends(inputs, self.attention.plan(batch, shape, graphed))
        queries = self._random(batch, shape, self.heads, config.nope_dim + config.head_dim)
        latents = self._random(batch, shape, 2, config.kv_rank + config.head_dim)[:, 0]
        return backends, queries, latents

    def indexer_inputs(self, batch, shape):
        heads, dim = self.config.indexer.heads, self.config.indexer.head_dim
        return [self._random(batch, shape, *sizes) for sizes in ((heads, dim), (dim,), (heads,))]

    def error(self, slots, starts, counts, graphed=True, padding=0):
        """Takes a step. Returns the worst token's error, after checking the cache and the choice."""
        batch = ForwardBatch(slots, starts, counts)
        backends, *tensors = self.step(batch, graphed, padding)
        cache, chosen, positions = StepCache(self.pools[1], self.tables, batch, self.upload), None, None
        if self.config.indexer:
            chosen, positions = self._choose(backends[TorchIndexer], cache, StepShape(len(tensors[0]), 0, 0))
        exact = TorchLatentAttention(cache)(self._exact_layer, *self._widened(batch, tensors), positions)
        ours = backends[TorchLatentAttention](self.layer, *tensors, chosen)
        rounding = 0.13 if self.layer.kv_scales is not None else 0.02
        for index in self.pools[0].entries:
            pages = [pool.pages(index).float() for pool in self.pools]
            torch.testing.assert_close(*pages, rtol=rounding, atol=0.05, equal_nan=True)
        return relative_error(ours[: batch.size], exact)

    def _choose(self, indexing, cache, shape):
        """Both sides then attend to our choice, which rounding may have changed among the last few."""
        batch, plain, top_k = cache.batch, TorchIndexer(cache), self.config.indexer.top_k
        tensors = self.indexer_inputs(batch, shape)
        plain.choose(self.indexer, *self._widened(batch, tensors))
        indexing.choose(self.indexer, *tensors)
        size, table = cache.block_size, self.tables.blocks[0].long()
        unused = torch.arange(top_k, device=self.device) > self.upload(batch.positions)[:, None]
        cache_slots = indexing.chosen[: batch.size].long().masked_fill(unused, 0)
        slots, indices = np.divmod(self.tables.host_blocks.argsort(axis=None), table.shape[1])
        owners = self.upload(slots)[cache_slots // size]
        assert ((owners == self.upload(batch.token_slots)[:, None]) | unused).all()
        positions = self.upload(indices)[cache_slots // size] * size + cache_slots % size
        assert ((positions.diff() > 0) | unused[:, 1:]).all()
        if (is_long := self.upload(batch.positions >= top_k)).any():
            marks = torch.zeros(int(is_long.sum()), table.shape[1] * size, device=self.device)
            shared = marks.scatter_(1, plain.chosen[is_long], 1).gather(1, positions[is_long]).mean(1)
            assert shared.min() >= (1 if self.dtype == torch.float32 else 0.9)
        return indexing.chosen, positions.masked_fill(unused, -1)

    def upload(self, array, into=None):
        tensor = torch.from_numpy(array)
        return tensor.to(self.device) if into is None else into.copy_(tensor)

    def _widened(self, batch, tensors):
        return [each[: batch.size].to(torch.float32, copy=True) for each in tensors]

    def _random(self, batch, shape, *sizes):
        tensor = self._normal(shape.tokens, *sizes).to(self.dtype)
        tensor[batch.size :] = torch.nan
        return tensor

    def _normal(self, *shape):
        return torch.randn(shape, generator=self._generator, device=self.device)
