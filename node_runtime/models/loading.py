"""Builds a rank's decoder from a checkpoint, fusing projections as they are read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from node_runtime.models.checkpoint import EMBEDDINGS, HEAD, Checkpoint
from node_runtime.models.config import ModelConfig
from node_runtime.models.decoder import Decoder, ExpertLayer, Layer, LayerKernels, Linear
from node_runtime.models.expert_loading import read_experts
from node_runtime.models.fp8_loading import Fp8Loader, MatrixPart
from node_runtime.models.shard import Shard

_PROGRESS_PARTS = 4


def weight_bytes(config: ModelConfig, shard: Shard, dtype: torch.dtype, fp8: bool = False) -> int:
    """The size of a rank's matrices. Norms, biases and scales are too small to count."""
    heads = 2 * (len(shard.query_heads) + len(shard.kv_heads))
    rows = config.layers * heads * config.head_dim + config.dense_layers * 3 * len(shard.intermediate)
    if moe := config.moe:
        rows += len(moe.layers) * moe.num_experts * (3 * len(shard.expert_intermediate) + 1)
    vocabulary_rows = len(shard.vocabulary(config.vocab_size)) * (1 if config.tied_embeddings else 2)
    return (rows * (1 if fp8 else dtype.itemsize) + vocabulary_rows * dtype.itemsize) * config.hidden_size


@dataclass(frozen=True, slots=True)
class _Projection:
    """A matrix that ranks divide along one axis, which has `total` features."""

    name: str
    total: int
    part: slice

    @property
    def size(self) -> int:
        return self.part.stop - self.part.start


@dataclass(frozen=True, slots=True)
class DecoderLoader:
    config: ModelConfig
    shard: Shard
    checkpoint: Checkpoint
    kernels: LayerKernels
    dtype: torch.dtype
    device: torch.device
    fp8: Fp8Loader | None = None

    def load(self, positions: int, progress: Callable[[str], None]) -> Decoder:
        config = self.config
        layers = []
        expert_use = torch.zeros(2, dtype=torch.int64, device=self.device)
        for part in range(_PROGRESS_PARTS):
            progress(f"loading weights {part + 1}/{_PROGRESS_PARTS}")
            first, last = (config.layers * edge // _PROGRESS_PARTS for edge in (part, part + 1))
            layers += [self._layer(index, expert_use) for index in range(first, last)]

        embeddings = self._by_tokens(EMBEDDINGS)
        head = embeddings if config.tied_embeddings else self._by_tokens(HEAD)
        return Decoder(
            config=config,
            shard=self.shard,
            kernels=self.kernels,
            embeddings=embeddings,
            rope_table=config.rope.table(config.head_dim, positions).to(self.device),
            layers=layers,
            expert_use=expert_use if config.moe else None,
            final_norm=self._whole("model.norm.weight", config.hidden_size),
            head=self.kernels.pack_linear(head, None),
        )

    def _layer(self, index: int, expert_use: torch.Tensor) -> Layer | ExpertLayer:
        config, shard, prefix = self.config, self.shard, f"model.layers.{index}"

        def by_heads(name: str, total: int, heads: range) -> _Projection:
            part = slice(heads.start * config.head_dim, heads.stop * config.head_dim)
            return _Projection(f"{prefix}.self_attn.{name}_proj", total * config.head_dim, part)

        def by_features(name: str) -> _Projection:
            part = slice(shard.intermediate.start, shard.intermediate.stop)
            return _Projection(f"{prefix}.mlp.{name}_proj", config.intermediate_size, part)

        query, output = (by_heads(name, config.query_heads, shard.query_heads) for name in "qo")
        key, value = (by_heads(name, config.kv_heads, shard.kv_heads) for name in "kv")
        qk_norm = None
        if config.qk_norm:
            names = (f"{prefix}.self_attn.{name}_norm.weight" for name in "qk")
            qk_norm = torch.stack([self._whole(name, config.head_dim) for name in names])
        shared: dict[str, Any] = dict(  # noqa: C408
            index=index,
            window=config.windows[index],
            attention_norm=self._whole(f"{prefix}.input_layernorm.weight", config.hidden_size),
            qkv=self._divided_outputs([query, key, value], config.qkv_bias),
            qk_norm=qk_norm,
            attention_output=self._divided_inputs(output, config.output_bias),
            mlp_norm=self._whole(f"{prefix}.post_attention_layernorm.weight", config.hidden_size),
        )
        if (moe := config.moe) and index in moe.layers:
            weights = read_experts(
                self.checkpoint,
                prefix,
                moe,
                config.hidden_size,
                shard.expert_intermediate,
                self._empty,
                self.fp8,
            )
            return ExpertLayer(**shared, experts=self.kernels.pack_experts(moe, weights, expert_use))
        return Layer(
            **shared,
            gate_and_up=self._divided_outputs([by_features("gate"), by_features("up")], config.mlp_bias),
            down=self._divided_inputs(by_features("down"), config.mlp_bias),
        )

    def _divided_outputs(self, projections: list[_Projection], has_bias: bool) -> Linear:
        def stacked(kind: str, *inputs: int) -> torch.Tensor:
            sizes = [projection.size for projection in projections]
            fused = self._empty(sum(sizes), *inputs)
            for each, target in zip(projections, fused.split(sizes), strict=True):
                self.checkpoint.read_into(target, f"{each.name}.{kind}", (each.total, *inputs), (each.part,))
            return fused

        hidden, bias = self.config.hidden_size, stacked("bias") if has_bias else None
        parts = [
            MatrixPart(
                f"{each.name}.weight", (each.total, hidden), range(each.total)[each.part], range(hidden)
            )
            for each in projections
        ]
        if self.fp8 and self.fp8.covers(parts):
            return self.fp8.linear(parts, bias)
        return self.kernels.pack_linear(stacked("weight", hidden), bias)

    def _divided_inputs(self, projection: _Projection, has_bias: bool) -> Linear:
        hidden = self.config.hidden_size
        # The ranks' outputs are summed, so only one of them adds the bias.
        bias = self._whole(f"{projection.name}.bias", hidden) if has_bias and self.shard.rank == 0 else None
        name, shape = f"{projection.name}.weight", (hidden, projection.total)
        parts = [MatrixPart(name, shape, range(hidden), range(projection.total)[projection.part])]
        if self.fp8 and self.fp8.covers(parts):
            return self.fp8.linear(parts, bias)
        weight = self._empty(hidden, projection.size)
        self.checkpoint.read_into(weight, name, shape, (slice(None), projection.part))
        return self.kernels.pack_linear(weight, bias)

    def _by_tokens(self, name: str) -> torch.Tensor:
        total, hidden = self.config.vocab_size, self.config.hidden_size
        own = self.shard.vocabulary(total)
        tensor = self._empty(len(own), hidden)
        self.checkpoint.read_into(tensor, name, (total, hidden), (slice(own.start, own.stop),))
        return tensor

    def _whole(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self._empty(*shape)
        self.checkpoint.read_into(tensor, name, shape, (slice(None),))
        return tensor

    def _empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)
