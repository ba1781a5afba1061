"""Reads token ids from lists, arrays and tensors, bare or wrapped in a list of inputs as in C++."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kvrelay.adapters.llm_engine.errors import integer, invalid
from kvrelay.adapters.llm_engine.types import LLMReq
from kvrelay.api.errors import shown

_MAX_TOKEN_ID = 2**32 - 1
_MAX_DEPTH = 3  # a list of inputs, a batch, a row
_ONLY_TOKENS = "Give token ids alone: the node works out masks and positions."


def prompt_rows(inputs: object, reqs: Sequence[LLMReq], batch_size: int) -> list[list[int]]:
    """Each request's tokens, without the padding on their right or the rows that fill the batch."""
    rows = _as_lists(inputs)
    if _depth(rows) == _MAX_DEPTH:
        if len(rows) != 1:
            raise invalid(f"there are {len(rows)} inputs. {_ONLY_TOKENS}")
        rows = rows[0]
    elif _depth(rows) == 1:
        rows = [rows]
    if not isinstance(rows, list) or not all(isinstance(row, list) for row in rows):
        raise invalid(f"inputs is {shown(inputs)}. Give a row of token ids for each request.")
    if len(rows) < len(reqs) or len(rows) not in (len(reqs), batch_size):
        raise invalid(f"inputs has {len(rows)} rows for {len(reqs)} requests. {_ONLY_TOKENS}")
    return [_unpadded(row, req) for row, req in zip(rows, reqs, strict=False)]


def step_inputs(inputs: object, count: int) -> list[Any]:
    """One unchecked value for each slot, since an idle slot's input may be anything."""
    values = _flattened(_as_lists(inputs))
    if len(values) != count:
        raise invalid(f"inputs has {len(values)} values, and a step takes {count}, one a row. {_ONLY_TOKENS}")
    return values


def token_id(value: object) -> int:
    if type(value) is int and 0 <= value <= _MAX_TOKEN_ID:
        return value
    return integer("a token id", value, 0, _MAX_TOKEN_ID)


def _unpadded(row: list[Any], req: LLMReq) -> list[int]:
    # Programs differ on which of the two is the padded length, so the shorter is the real one.
    length = min(filter(None, (req.prompt_length, req.sequence_len)), default=len(row))
    if length > len(row):
        raise invalid(
            f"the request's length is {length}, and its input has {len(row)} tokens. "
            "Set the length of the input alone, without any prefix."
        )
    return [token_id(value) for value in row[:length]]


def _as_lists(value: Any, depth: int = 0) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range) and depth < _MAX_DEPTH:
        return [each if type(each) is int else _as_lists(each, depth + 1) for each in value]
    return value


def _depth(value: Any) -> int:
    depth = 0
    while isinstance(value, list) and depth < _MAX_DEPTH:
        depth, value = depth + 1, value[0] if value else None
    return depth


def _flattened(value: Any) -> list[Any]:
    values = [value]
    for _ in range(_depth(value)):
        values = [each for part in values for each in (part if isinstance(part, list) else [part])]
    return values
