"""Recurrent mixers, which keep a state of a fixed size in place of keys and values.

The gated delta net and Mamba2 are both linear attention behind a short convolution, so they share one
description. Mamba's C, B and x are the queries, keys and values, and its groups are the key heads.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from node_runtime.kv_cache.spec import CacheLayer
from node_runtime.models.base import ForwardContext, FusingLinear
from node_runtime.models.hybrid_config import HybridConfig, RecurrentLayer
from node_runtime.models.layers.decoder_layer import ResidualBranch
from node_runtime.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.shard import Shard, VectorPart, features_of

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader

# As ColumnParallelLinear takes them: a matrix, its number of rows, and some of those rows.
_Projections = list[tuple[str, int, range]]


class _RecurrentMixer(ResidualBranch):
    """Each rank has some value heads, and the key heads that serve them."""

    # In which the checkpoint's convolution has the queries, keys and values.
    channel_order: str

    def __init__(self, config: HybridConfig, shard: Shard, name: str) -> None:
        assert config.recurrent
        self.name, sizes = name, config.recurrent
        self.layer = RecurrentLayer(
            config=sizes,
            key_heads=shard.part(sizes.key_heads),
            value_heads=shard.part(sizes.value_heads),
            norm_epsilon=config.norm_epsilon,
        )
        self._values = sizes.value_heads * sizes.value_dim
        self._own_values = features_of(self.layer.value_heads, sizes.value_dim)
        self._channels = 2 * sizes.key_heads * sizes.key_dim + self._values
        self._own_channels = self.layer.channels(self.channel_order)
        shape = (config.hidden_size, self._values)
        self.out_proj = RowParallelLinear(
            shard, f"{name}.out_proj", shape, self._own_values, bias=sizes.projection_bias
        )

    def cache_layers(self) -> list[CacheLayer]:
        return [self.layer]

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        layer, conv, channels = self.layer, f"{self.name}.conv1d", self._channels
        shape = (channels, 1, layer.config.conv_width)
        taps = loader.read_tensor(f"{conv}.weight", shape, *map(range, shape), exact=True)
        layer.conv_weight = taps.new_empty(layer.config.conv_width, sum(layer.qkv_sizes))
        for target, own in zip(layer.conv_weight.split(layer.qkv_sizes, 1), self._own_channels, strict=True):
            target.copy_(taps[own.start : own.stop, 0].t())
        if layer.config.conv_bias:
            parts = [VectorPart(f"{conv}.bias", channels, own) for own in self._own_channels]
            layer.conv_bias = loader.read_float32(parts)
        layer.decay_rate = self._of_each_head(loader, "A_log").exp_().neg_()
        layer.step_bias = self._of_each_head(loader, "dt_bias")

    def _of_each_head(self, loader: WeightLoader, name: str) -> Tensor:
        heads = self.layer.config.value_heads
        return loader.read_float32([VectorPart(f"{self.name}.{name}", heads, self.layer.value_heads)])


class GatedDeltaNet(_RecurrentMixer):
    channel_order = "qkv"

    def __init__(self, config: HybridConfig, shard: Shard, name: str, *, interleaved: bool) -> None:
        """With `interleaved`, two matrices have all the projections, one key head after another."""
        super().__init__(config, shard, name)
        qkvz, ba = self._interleaved_projections() if interleaved else self._separate_projections()
        self.in_proj_qkvz = ColumnParallelLinear(config.hidden_size, qkvz, bias=False)
        # An error in a decay grows with every token, so quantised checkpoints leave these few rows alone too.
        self.in_proj_ba = ColumnParallelLinear(config.hidden_size, ba, bias=False, quantize=False)

    def load(self, loader: WeightLoader) -> None:
        from node_runtime.models.torch_recurrence import TorchGatedDeltaRule  # it imports torch

        super().load(loader)
        # Unlike the model's other norms, this one multiplies by its weight alone.
        weight = VectorPart.whole(f"{self.name}.norm.weight", self.layer.config.value_dim)
        self.layer.norm_weight = loader.read_float32([weight])
        self._backend = TorchGatedDeltaRule

    def __call__(
        self, norm: RMSNorm, update: Tensor | None, residual: Tensor, context: ForwardContext
    ) -> Tensor | None:
        if isinstance(gemm := self.in_proj_qkvz.gemm, FusingLinear):
            states = residual.new_empty(residual.shape)
            qkvz = gemm.after_add_norm(update, residual, norm.weight, norm.epsilon, states)
        else:
            qkvz = gemm(states := norm(update, residual))
        ba, gates = self.in_proj_ba.gemm(states), len(self._own_values)
        output = context.backend(self._backend)(self.layer, qkvz[:, :-gates], ba, qkvz[:, -gates:])
        return self.out_proj(output, residual)

    def _separate_projections(self) -> tuple[_Projections, _Projections]:
        name, heads = f"{self.name}.in_proj", self.layer.config.value_heads
        qkv = [(f"{name}_qkv", self._channels, own) for own in self._own_channels]
        ba = [(f"{name}_{kind}", heads, self.layer.value_heads) for kind in "ba"]
        return [*qkv, (f"{name}_z", self._values, self._own_values)], ba

    def _interleaved_projections(self) -> tuple[_Projections, _Projections]:
        layer, sizes = self.layer, self.layer.config
        run = sizes.value_heads // sizes.key_heads

        def rows(name: str, *sections: tuple[bool, int]) -> _Projections:
            """A section is whether it has a part for each value head, and the size of a part."""
            stride = sum(size * (run if of_values else 1) for of_values, size in sections)
            found, first = [], 0
            for of_values, size in sections:
                for head in layer.value_heads if of_values else layer.key_heads:
                    key_head, place = divmod(head, run) if of_values else (head, 0)
                    start = key_head * stride + first + place * size
                    found.append(
                        (f"{self.name}.{name}", sizes.key_heads * stride, range(start, start + size))
                    )
                first += size * (run if of_values else 1)
            return found

        key, value, rate = (False, sizes.key_dim), (True, sizes.value_dim), (True, 1)
        return rows("in_proj_qkvz", key, key, value, value), rows("in_proj_ba", rate, rate)


class Mamba2(_RecurrentMixer):
    channel_order = "vkq"

    def __init__(self, config: HybridConfig, shard: Shard, name: str) -> None:
        super().__init__(config, shard, name)
        layer, sizes = self.layer, self.layer.config
        # The matrix has the gate, then the convolution's inputs, and then dt.
        qkv = [_shifted(own, self._values) for own in self._own_channels]
        first_rate = self._values + self._channels
        rows = [*qkv, self._own_values, _shifted(layer.value_heads, first_rate)]
        self.in_proj = ColumnParallelLinear(
            config.hidden_size,
            [(f"{name}.in_proj", first_rate + sizes.value_heads, own) for own in rows],
            bias=sizes.projection_bias,
        )
        self._split = [sum(layer.qkv_sizes), len(self._own_values), len(layer.value_heads)]
        self._shares_group = sizes.key_heads < shard.tp_size

    def load(self, loader: WeightLoader) -> None:
        from node_runtime.models.torch_recurrence import TorchMamba2  # it imports torch

        super().load(loader)
        weight = VectorPart(f"{self.name}.norm.weight", self._values, self._own_values)
        self.layer.norm_weight = loader.read_float32([weight])
        self.layer.skip = self._of_each_head(loader, "D")
        self.layer.all_reduce = loader.all_reduce if self._shares_group else None
        self._backend = TorchMamba2

    def __call__(
        self, norm: RMSNorm, update: Tensor | None, residual: Tensor, context: ForwardContext
    ) -> Tensor | None:
        qkv, gate, dt = self.in_proj.after_norm(norm, update, residual).split(self._split, 1)
        return self.out_proj(context.backend(self._backend)(self.layer, qkv, dt, gate), residual)


def _shifted(indices: range, offset: int) -> range:
    return range(indices.start + offset, indices.stop + offset)
