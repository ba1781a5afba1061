"""The element types of a cache, under Ascend's names and numbers."""

from __future__ import annotations

import enum

import torch


class DataType(enum.Enum):
    DT_FLOAT = 0
    DT_FLOAT16 = 1
    DT_INT8 = 2
    DT_INT32 = 3
    DT_UINT8 = 4
    DT_INT16 = 6
    DT_UINT16 = 7
    DT_UINT32 = 8
    DT_INT64 = 9
    DT_UINT64 = 10
    DT_DOUBLE = 11
    DT_BOOL = 12
    DT_STRING = 13  # no cache can hold it
    DT_BF16 = 27
    DT_FLOAT8_E5M2 = 35
    DT_FLOAT8_E4M3FN = 36

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, "bfloat16" if self is DataType.DT_BF16 else self.name[3:].lower())
