"""Learns what a model asks of attention, by running it once on a few tokens."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from node_runtime.models.base import AttentionLayer
from node_runtime.models.config import ModelConfig
from node_runtime.models.transformers import interface
from node_runtime.models.transformers.architecture import TransformersArchitecture

_TOKENS = 5
_LARGEST_HEAD = 256
_HARMLESS_TENSORS = ("position_ids", "cache_position")


class ProbeResult(NamedTuple):
    config: ModelConfig
    layers: list[AttentionLayer]
    body: Any  # the module that turns tokens into final hidden states
    body_output: type


def probe(architecture: TransformersArchitecture, model: Any, device: torch.device) -> ProbeResult:
    from transformers import PreTrainedModel

    recorder = _Recorder(architecture, device)
    finished: list[tuple[Any, Any]] = []
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, PreTrainedModel) and module is not model:
                stack.enter_context(module.register_forward_hook(lambda m, _, out: finished.append((m, out))))
        stack.enter_context(interface.implementation(model, interface.PROBING))
        stack.enter_context(interface.attending_with(recorder.attend))
        ones = torch.ones(1, _TOKENS, dtype=torch.int64, device=device)
        logits = model(input_ids=ones, attention_mask=ones, use_cache=False, return_dict=True).logits

    if not recorder.layers:
        raise architecture.refusal("does not use transformers' attention interface")
    if len(recorder.sizes) > 1:
        raise architecture.refusal("has layers with unequal numbers or sizes of heads")
    if not finished or logits.shape != (1, _TOKENS, architecture.config.vocab_size):
        raise architecture.refusal("does not compute its logits from one hidden state a token")
    body, output = finished[-1]  # the outermost ends last
    ((query_heads, kv_heads, head_dim),) = recorder.sizes
    config = dataclasses.replace(
        architecture.config,
        hidden_size=output[0].shape[-1],
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=tuple(layer.window for layer in recorder.layers),
    )
    return ProbeResult(config, recorder.layers, body, type(output))


class _Recorder:
    def __init__(self, architecture: TransformersArchitecture, device: torch.device) -> None:
        self._refusal = architecture.refusal
        if device.type == "meta":  # a model without weights has no values, but its masks' rules need some
            device = torch.device("cpu")
        self._window = functools.cache(lambda rule: _window(rule, architecture.config.max_positions, device))
        self.layers: list[AttentionLayer] = []
        self.sizes: set[tuple[int, int, int]] = set()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in _HARMLESS_TENSORS:
                feature = "has attention sinks" if name == "s_aux" else "gives attention a further input"
                raise self._refusal(f"{feature} ({name})")
        _, query_heads, _, head_dim = query.shape
        if key.shape != value.shape or key.shape[-1] != head_dim:
            raise self._refusal("has keys and values of unequal sizes")
        if any((len(each), each.shape[2]) != (1, _TOKENS) for each in (query, key)):
            raise self._refusal("attends to more than its tokens")
        if head_dim % 2 or head_dim > _LARGEST_HEAD:
            raise self._refusal(f"has heads of {head_dim}, not of an even size up to {_LARGEST_HEAD}")
        # The mask decides what transformers computes. Some models' `sliding_window` option disagrees with it.
        if not hasattr(mask, "rule"):
            raise self._refusal("makes its own attention mask or bias, or has none")
        if (window := self._window(mask.rule)) is None:
            raise self._refusal("has attention that is neither causal nor a causal sliding window")
        self.sizes.add((query_heads, key.shape[1], head_dim))
        self.layers.append(
            AttentionLayer(
                index=len(self.layers),
                kv_heads=key.shape[1],
                head_dim=head_dim,
                window=window,
                rotates=False,
                scale=None if options.get("scaling") is None else float(options["scaling"]),
                softcap=float(options.get("softcap") or 0),
            )
        )
        return torch.zeros_like(query).transpose(1, 2).contiguous()


def _window(rule: Callable[..., Tensor], positions: int, device: torch.device) -> int | None:
    """How many positions a token sees under a mask's rule: 0 for all before it, None if it is no band."""
    keys = torch.arange(positions, device=device)

    def seen_from(query: int) -> Tensor:
        return rule(keys[0], keys[0], keys[query], keys)

    window = int(seen_from(positions - 1).sum())
    for query in {0, window - 1, window, positions // 2, positions - 2, positions - 1} - {-1, positions}:
        if not torch.equal(seen_from(query), (keys <= query) & (keys > query - window)):
            return None
    return 0 if window == positions else window
