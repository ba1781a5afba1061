"""Runs one recurrent layer through the Triton kernels and through plain torch, each on a pool of its own."""

import numpy as np
import torch

from node_runtime.kv_cache.groups import plan_pool
from node_runtime.kv_cache.spec import FullAttentionSpec
from node_runtime.models.forward_batch import ForwardBatch, SlotTables
from node_runtime.models.hybrid_config import RecurrentLayer
from node_runtime.models.kv_pool import KVPool, StepCache
from node_runtime.models.torch_recurrence import TorchGatedDeltaRule, TorchMamba2
from node_runtime.platforms.cuda.recurrent import PagedRecurrence
from node_runtime.platforms.cuda.step_inputs import StateRuns, StepShape, count_tiles, describe_runs


def relative_error(ours, exact):
    """That of the worst row. NaN fails every comparison."""
    ours, exact = ours.flatten(1).double(), exact.flatten(1).double()
    return float(((ours - exact).norm(dim=1) / exact.norm(dim=1)).max())


class RecurrenceRig:
    """The layer's state follows another's, in scattered blocks of a pool of NaN."""

    def __init__(self, config, delta, dtype, slots, page=(1, 8), planes=3, heads=None):
        """`page` is the KV heads and the head size of the attention layers. `heads` are this rank's."""
        self.device = device = "cuda" if torch.cuda.is_available() else "cpu"
        self.delta, self.dtype = delta, dtype
        self._generator = torch.Generator(device).manual_seed(0)
        key_heads, value_heads = heads or (range(config.key_heads), range(config.value_heads))
        self.layer = layer = RecurrentLayer(
            index=planes + 1, config=config, key_heads=key_heads, value_heads=value_heads, norm_epsilon=1e-6
        )
        channels, count = sum(layer.qkv_sizes), len(value_heads)
        layer.conv_weight = self._normal(config.conv_width, channels) / 2
        layer.conv_bias = self._normal(channels) / 4 if config.conv_bias else None
        # Some heads forget at once, and others remember thousands of tokens.
        layer.decay_rate = -torch.linspace(-7, 4, count, device=device).exp()
        layer.step_bias = self._normal(count) - 1
        layer.skip = None if delta else self._normal(count)
        layer.norm_weight = 1 + self._normal(config.value_dim * (1 if delta else count)) / 10

        name = str(dtype).removeprefix("torch.")
        caches = [(index, FullAttentionSpec(*page, name)) for index in range(planes)]
        caches += [(index, spec) for index in (planes, layer.index) for spec in layer.cache_specs(name)]
        plan = plan_pool(caches, 16)
        total = slots * plan.groups[-1].state_blocks
        blocks = np.random.default_rng(0).permutation(total).reshape(1, slots, -1).astype(np.int32)
        blocks = blocks.repeat(len(plan.groups), 0)
        self.tables = SlotTables(torch.empty(0), self._upload(blocks), blocks)
        self.pools = [
            KVPool(torch.full((total * plan.block_bytes,), 0xFF, dtype=torch.uint8, device=device), plan)
            for _ in range(2)
        ]
        self.recurrence = PagedRecurrence(config, dtype, self.pools[0], self.tables.blocks)

    def inputs(self, batch, padding=0, repeats=False):
        """The step's runs, and views of one projection. With `repeats`, all tokens have one key."""
        chunk, rows = self.recurrence.tiling.tokens, batch.decode_rows + padding
        shape = StepShape(batch.size + padding, rows, 0, rows, count_tiles(batch, chunk) + padding)
        words = np.zeros(shape.words, np.int32)
        describe_runs(batch, shape, words, chunk)
        sizes, heads = self.layer.qkv_sizes, len(self.layer.value_heads)
        widths = [sum(sizes), sizes[2], heads * (1 + self.delta)]
        projected = self._normal(shape.tokens, sum(widths)).to(self.dtype)
        qkv, gate, rates = projected.split(widths, 1)
        if repeats:
            qkv[1:, sizes[0] : 2 * sizes[0]] = qkv[0, sizes[0] : 2 * sizes[0]]
        projected[batch.size :] = torch.nan
        return StateRuns.view(self._upload(words), shape), qkv, rates, gate

    def errors(self, slots, starts, counts, **options):
        """Takes a step. Returns the error of the outputs, and that of the states."""
        batch, plain = ForwardBatch(slots, starts, counts), TorchGatedDeltaRule if self.delta else TorchMamba2
        runs, *tensors = self.inputs(batch, **options)
        caches = [StepCache(pool, self.tables, batch, self._upload) for pool in self.pools]
        ours = self.recurrence.backends(runs)[plain](self.layer, *tensors)
        exact = plain(caches[1])(self.layer, *tensors)

        batch.starts[:] = 1  # or a new sequence's state would be read as zero
        (history, state), (exact_history, exact_state) = (
            cache.read_state(self.layer, slice(None)) for cache in caches
        )
        assert torch.equal(history, exact_history)
        written = [pool.bytes.amin(2) < 0xFF for pool in self.pools]
        assert torch.equal(*written)
        return relative_error(ours[: batch.size], exact[: batch.size]), relative_error(state, exact_state)

    def _normal(self, *shape):
        return torch.randn(shape, generator=self._generator, device=self.device)

    def _upload(self, array):
        return torch.from_numpy(array).to(self.device)
