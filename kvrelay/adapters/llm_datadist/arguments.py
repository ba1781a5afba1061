"""Checks on what callers pass. Each failure is LLM_PARAM_INVALID."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode

UINT64_MAX = 2**64 - 1
INT32_MAX = 2**31 - 1


def invalid(message: str) -> LLMException:
    return LLMException(message, LLMStatusCode.LLM_PARAM_INVALID)


def integer(name: str, value: object, low: int = 0, high: int = UINT64_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise invalid(f"{name} must be an integer from {low} to {high}, not {value!r}")
    return int(value)


def integers(name: str, values: object, low: int = 0) -> list[int]:
    """None counts as empty, and arrays and tensors as lists."""
    if isinstance(values, np.ndarray | torch.Tensor):
        values = values.tolist()
    if values is None:
        return []
    if not isinstance(values, list | tuple | range):
        raise invalid(f"{name} must be a list of integers, not {type(values).__name__}")
    return [
        value if type(value) is int and low <= value <= UINT64_MAX else integer(f"each of {name}", value, low)
        for value in values
    ]


def check_type(name: str, value: object, *kinds: type) -> None:
    if not isinstance(value, kinds):
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise invalid(f"{name} must be a {expected}, not {type(value).__name__}")


def check_items(name: str, values: Sequence[Any], *kinds: type) -> None:
    check_type(name, values, list, tuple)
    for value in values:
        check_type(f"each of {name}", value, *kinds)


def tensors_of_layers(name: str, layers: range | None, tensors_per_layer: int) -> list[int]:
    """The indices of the tensors that hold `layers`. Empty, for None, means all of them."""
    tensors_per_layer = integer("tensor_num_per_layer", tensors_per_layer, 1, 255)
    if layers is None:
        return []
    check_type(name, layers, range)
    if layers.step != 1 or not 0 <= layers.start < layers.stop <= 2**16:
        raise invalid(f"{name} must be one or more layers in steps of 1, from 0 up, not {layers}")
    return list(range(layers.start * tensors_per_layer, layers.stop * tensors_per_layer))
