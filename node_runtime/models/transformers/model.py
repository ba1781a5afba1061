"""Wraps a transformers model as a Model. It sees a step as one sequence of packed tokens."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from node_runtime.models.base import ForwardContext
from node_runtime.models.shard import Shard
from node_runtime.models.transformers import interface
from node_runtime.models.transformers.probe import ProbeResult


class _NoMoreLayers(Exception):
    """Ends a warm-up early."""


class TransformersModel:
    rope_table = None
    may_wait_for_device = True

    def __init__(self, model: Any, probed: ProbeResult, dtype: torch.dtype) -> None:
        self.config = config = probed.config
        self.shard = Shard.of(config)
        self.embeddings: Tensor = model.get_input_embeddings().weight
        self.cache_layers = self.attention_layers = probed.layers
        self.layers_run = 0
        self.expert_use: Tensor | None = None
        self._model, self._body, self._body_output = model, probed.body, probed.body_output
        self._dtype = dtype
        self._early_ends: tuple[type[Exception], ...] = ()
        accepted = inspect.signature(self._body.forward).parameters
        self._position_names = ["position_ids", *({"cache_position"} & accepted.keys())]
        model.config._attn_implementation = interface.PAGED

    @torch.no_grad()
    def forward(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        layers = iter(self.attention_layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
            if (layer := next(layers, None)) is None:
                raise _NoMoreLayers
            qkv = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1)
            result = context.attention(layer, qkv.flatten(1).to(self._dtype).contiguous())
            self.layers_run += 1
            return result.reshape(1, len(qkv), -1, self.config.head_dim).to(value.dtype)

        positions = context.positions.long()
        places = {
            name: positions[None] if name == "position_ids" else positions for name in self._position_names
        }
        with interface.attending_with(attend), contextlib.suppress(*self._early_ends):
            return self._body(input_ids=token_ids.long()[None], use_cache=False, **places)[0][0]
        return self.embeddings.new_zeros(len(token_ids), self.config.hidden_size)

    @torch.no_grad()
    def head(self, hidden: Tensor, /) -> Tensor:
        """Runs the whole model around a body that only returns `hidden`, so its own caps and scales apply."""
        self._body.forward = lambda *_, **__: self._body_output(last_hidden_state=hidden[None])
        try:
            unread = hidden.new_empty(1, len(hidden), dtype=torch.int64)
            return self._model(input_ids=unread, use_cache=False, return_dict=True).logits[0].contiguous()
        finally:
            del self._body.forward

    def named_modules(self) -> Iterator[tuple[str, torch.nn.Module]]:
        yield from self._model.named_modules()

    def for_warm_up(self) -> TransformersModel:
        shortened = copy.copy(self)
        # Two, because the first layer of a model with experts is often dense.
        shortened.attention_layers, shortened._early_ends = self.attention_layers[:2], (_NoMoreLayers,)
        return shortened

    @torch.no_grad()
    def own_logits(self, token_ids: Sequence[int], positions: Sequence[int], jitter: bool = False) -> Tensor:
        """The logits under transformers' own attention. `jitter` moves the embeddings by about a rounding."""

        def move(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
            noise = torch.randn(embedded.shape, generator=torch.Generator().manual_seed(0))
            return (embedded * (1 + noise.to(embedded.device) * torch.finfo(self._dtype).eps)).to(embedded)

        ids, places = torch.tensor([token_ids, positions], device=self.embeddings.device)[:, None]
        hook = self._model.get_input_embeddings().register_forward_hook(move if jitter else lambda *_: None)
        with hook, interface.implementation(self._model, "eager"):
            # Without a mask, transformers takes a jump in the positions for the start of another sequence.
            inputs = {"input_ids": ids, "position_ids": places, "attention_mask": torch.ones_like(ids)}
            return self._model(**inputs, use_cache=False, return_dict=True).logits[0]
