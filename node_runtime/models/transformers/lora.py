"""Gives the linear modules of a transformers model their adapters' terms, through forward hooks."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from kvrelay_common.tensor_names import usual_name
from node_runtime.models.base import AttentionLayer, ForwardContext
from node_runtime.models.lora_slots import AddLora, LoraSlots
from node_runtime.models.shard import MatrixPart
from node_runtime.models.transformers.model import TransformersModel

_TRIAL_TOKENS = 7


def add_lora_hooks(model: TransformersModel, slots: LoraSlots) -> list[MatrixPart]:
    """Returns the matrices that can take adapters."""
    parts = []
    for name, (module, shape) in _token_linears(model).items():
        parts.append(MatrixPart(f"{usual_name(name)}.weight", shape, range(shape[0]), range(shape[1])))
        if add_lora := slots.for_linear(parts[-1:]):
            module.register_forward_hook(functools.partial(_with_lora, add_lora))
    return parts


def _with_lora(add_lora: AddLora, module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    output = output.contiguous()
    add_lora(inputs[0].flatten(0, -2), output.flatten(0, -2))
    return output


def _token_linears(model: TransformersModel) -> dict[str, tuple[Any, tuple[int, int]]]:
    """The linear modules that a trial run calls with one row a token, each with its outputs and inputs."""
    from transformers.pytorch_utils import Conv1D  # a node of a fused model does not load transformers

    calls: dict[str, list[Any]] = {}
    dtype = model.embeddings.dtype

    def note(name: str, module: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        tensors = (*inputs, output)
        is_plain = len(tensors) == 2 and all(
            isinstance(each, Tensor) and each.dtype == dtype and each.shape[:-1].numel() == _TRIAL_TOKENS
            for each in tensors
        )
        calls.setdefault(name, []).append(is_plain and (module, (output.shape[-1], inputs[0].shape[-1])))

    def attend(layer: AttentionLayer, qkv: Tensor) -> Tensor:
        return qkv[:, : -2 * layer.kv_heads * layer.head_dim]

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear | Conv1D) and ".experts." not in name:
                hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
        positions = torch.arange(_TRIAL_TOKENS, device=model.embeddings.device)
        model.forward(torch.zeros_like(positions), ForwardContext(attend, positions))
    return {name: found[0] for name, found in calls.items() if all(found)}
