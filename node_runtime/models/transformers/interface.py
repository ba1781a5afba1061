"""Routes a model's calls of transformers' attention interface to a function of ours."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor

# transformers builds no mask for a name that has no mask function, which is what a packed batch needs.
PAGED, PROBING = "kvrelay", "kvrelay_probe"

# Takes queries, keys and values of [1, head, token, feature], the mask and the layer's options.
# Returns [1, token, head, feature].
Attend = Callable[[Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]

# Not every model hands its keyword arguments down to attention.
_attend: ContextVar[Attend] = ContextVar("attend")


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    for name in (PAGED, PROBING):
        AttentionInterface.register(name, _attention)
    AttentionMaskInterface.register(PROBING, _mask_with_rule)


@contextlib.contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


@contextlib.contextmanager
def implementation(model: Any, name: str) -> Iterator[None]:
    before, model.config._attn_implementation = model.config._attn_implementation, name
    try:
        yield
    finally:
        model.config._attn_implementation = before


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return _attend.get()(query, key, value, attention_mask, options), None


def _mask_with_rule(**arguments: Any) -> Any:
    """An ordinary mask that remembers the function of positions from which it was made."""
    from transformers.masking_utils import eager_mask

    mask: Any = eager_mask(**arguments)
    if mask is not None:
        mask.rule = arguments["mask_function"]
    return mask
