"""What a cache looks like, and the keys by which a peer finds it."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvrelay.adapters.llm_datadist.arguments import (
    INT32_MAX,
    UINT64_MAX,
    check_type,
    integer,
    integers,
    invalid,
)

NO_ID = UINT64_MAX


class Placement(enum.Enum):
    HOST = 0
    DEVICE = 1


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
    DT_BF16 = 27
    DT_FLOAT8_E5M2 = 35
    DT_FLOAT8_E4M3FN = 36

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, "bfloat16" if self is DataType.DT_BF16 else self.name[3:].lower())


_DATA_TYPES = {data_type.torch_dtype: data_type for data_type in DataType}


@dataclass(init=False)
class CacheDesc:
    """`num_tensors` tensors of one shape, K then V for each layer. A row is a batch entry or a block."""

    num_tensors: int
    shape: list[int]
    data_type: DataType
    placement: Placement
    batch_dim: int
    seq_len_dim_index: int
    kv_tensor_format: str | None

    def __init__(
        self,
        num_tensors: int,
        shape: Sequence[int],
        data_type: DataType | torch.dtype,
        placement: Placement = Placement.DEVICE,
        batch_dim_index: int = 0,
        seq_len_dim_index: int = -1,
        kv_tensor_format: str | None = None,
    ) -> None:
        self.num_tensors = integer("num_tensors", num_tensors, 1, 2**16)
        self.shape = integers("shape", shape, low=1)
        if not self.shape:
            raise invalid("shape needs at least one dimension: the batch, or the blocks")
        known = _DATA_TYPES.get(data_type) if isinstance(data_type, torch.dtype) else data_type
        if not isinstance(known, DataType):
            raise invalid(f"data_type must be a DataType or the torch dtype of one, not {data_type!r}")
        self.data_type = known
        check_type("placement", placement, Placement)
        self.placement = placement
        self.batch_dim = integer("batch_dim_index", batch_dim_index, 0, len(self.shape) - 1)
        if math.prod(self.shape[: self.batch_dim]) != 1:
            raise invalid(
                f"a batch entry or block must be contiguous, which dimension {self.batch_dim} of "
                f"{self.shape} is not. Describe each slice of the earlier dimensions as a tensor of its own"
            )
        self.seq_len_dim_index = integer("seq_len_dim_index", seq_len_dim_index, -1, len(self.shape) - 1)
        self.kv_tensor_format = kv_tensor_format

    def update_dim(self, dim_index: int, dim_value: int) -> None:
        """Caches that were made from this description keep the shape that they had."""
        index = integer("dim_index", dim_index, -len(self.shape), len(self.shape) - 1)
        self.shape[index] = integer("dim_value", dim_value, 1)

    def copy(self) -> CacheDesc:
        return CacheDesc(*vars(self).values())

    @property
    def batch_size(self) -> int:
        return self.shape[self.batch_dim]

    @property
    def size(self) -> int:
        """The bytes in one tensor."""
        return math.prod(self.shape) * self.data_type.torch_dtype.itemsize

    @property
    def row_shape(self) -> list[int]:
        return self.shape[self.batch_dim + 1 :]

    @property
    def row_bytes(self) -> int:
        return self.size // self.batch_size


@dataclass(init=False, unsafe_hash=True)
class BlocksCacheKey:
    """Names a model's whole pool of blocks. `cluster_id` says where it is, and is ignored locally."""

    cluster_id: int
    model_id: int

    def __init__(
        self, cluster_id: int | None = None, model_id: int = 0, *, prompt_cluster_id: int | None = None
    ) -> None:
        self.cluster_id = integer("cluster_id", prompt_cluster_id if cluster_id is None else cluster_id)
        self.model_id = integer("model_id", model_id)

    @property
    def prompt_cluster_id(self) -> int:
        return self.cluster_id


@dataclass(init=False, unsafe_hash=True)
class CacheKey:
    """Names the batch entry that holds a request or a prefix. With neither id, it marks an idle entry."""

    cluster_id: int
    req_id: int
    model_id: int
    prefix_id: int

    def __init__(
        self,
        cluster_id: int | None = None,
        req_id: int = NO_ID,
        model_id: int = 0,
        prefix_id: int = NO_ID,
        *,
        prompt_cluster_id: int | None = None,
    ) -> None:
        self.cluster_id = integer("cluster_id", prompt_cluster_id if cluster_id is None else cluster_id)
        self.req_id = integer("req_id", req_id)
        self.model_id = integer("model_id", model_id)
        self.prefix_id = integer("prefix_id", prefix_id)

    @property
    def prompt_cluster_id(self) -> int:
        return self.cluster_id


@dataclass(frozen=True)
class CacheKeyByIdAndIndex:
    """Names a batch entry by the `cache_id` that its owner was given."""

    cluster_id: int
    cache_id: int
    batch_index: int = 0

    def __post_init__(self) -> None:
        for name, high in (("cluster_id", UINT64_MAX), ("cache_id", UINT64_MAX), ("batch_index", INT32_MAX)):
            object.__setattr__(self, name, integer(name, getattr(self, name), 0, high))


AnyCacheKey = CacheKey | BlocksCacheKey | CacheKeyByIdAndIndex
