"""A cache's layout, and the tensors behind it: allocated here, or the caller's own."""

from __future__ import annotations

import ctypes
import enum
import itertools
import math
import mmap
import types
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_datadist.arguments import check_type, integer, integers, invalid
from kvrelay.adapters.llm_datadist.data_type import DataType
from node_runtime.hardware import cuda_driver
from node_runtime.hardware.host_limits import available_host_memory
from node_runtime.kv_transfer.transports import Region, allocate_region

CPU = torch.device("cpu")
_MS_ASYNC = 1

Addresses = Sequence[torch.Tensor | int]


class Placement(enum.Enum):
    HOST = 0
    DEVICE = 1


_DATA_TYPES = {
    data_type.torch_dtype: data_type for data_type in DataType if data_type is not DataType.DT_STRING
}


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
        if known is DataType.DT_STRING:
            raise invalid("a cache cannot hold DT_STRING, whose elements have no fixed size")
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


@dataclass(frozen=True, eq=False)
class Storage:
    """A cache's memory, which may outlive the caller's `Cache`."""

    cache_id: int
    desc: CacheDesc
    is_blocks: bool
    region: Region
    # On CUDA, the stream that was current when the cache was made. A pull waits for its queued writes.
    stream: torch.cuda.Stream | None = None


def allocate(desc: CacheDesc, device: torch.device) -> Region:
    nbytes = desc.num_tensors * desc.size
    device = CPU if desc.placement is Placement.HOST else device
    on_device = desc.placement is Placement.DEVICE
    status = LLMStatusCode.LLM_DEVICE_OUT_OF_MEMORY if on_device else LLMStatusCode.LLM_OUT_OF_MEMORY
    failure = LLMException(f"{device} has no room for {nbytes:,} bytes. Free a cache, or shrink it", status)
    # A host grants more than it has, and kills the process later.
    if nbytes > (available_host_memory() if device == CPU else torch.cuda.mem_get_info(device)[1]):
        raise failure
    try:
        return allocate_region(nbytes, device)
    except RuntimeError as error:
        raise failure from error


def typed_views(desc: CacheDesc, region: Region) -> list[torch.Tensor]:
    dtype = desc.data_type.torch_dtype
    return [tensor for part in region.parts for tensor in part.view(dtype).view(-1, *desc.shape)]


def wrap(desc: CacheDesc, addrs: Addresses, device: torch.device) -> Region:
    """The caller's tensors, or the memory at their addresses, without a copy."""
    check_type("addrs", addrs, list, tuple)
    if len(addrs) != desc.num_tensors:
        raise invalid(f"the description has {desc.num_tensors} tensors, but addrs has {len(addrs)}")
    device = CPU if desc.placement is Placement.HOST else device
    tensors = [
        _checked(desc, index, each) if isinstance(each, torch.Tensor) else _at_address(desc, each, device)
        for index, each in enumerate(addrs)
    ]
    try:
        region = Region.of(*tensors)
    except ValueError as error:
        raise invalid(str(error)) from None
    starts = sorted(region.part_addresses.tolist())
    if any(later - earlier < desc.size for earlier, later in itertools.pairwise(starts)):
        raise invalid(f"the tensors overlap, at {desc.size} bytes each. Check the addresses and the shape")
    region.synchronize()
    return region


def _checked(desc: CacheDesc, index: int, tensor: torch.Tensor) -> torch.Tensor:
    dtype = desc.data_type.torch_dtype
    if (list(tensor.shape), tensor.dtype) != (desc.shape, dtype):
        raise invalid(
            f"tensor {index} is {list(tensor.shape)} {tensor.dtype}, but is described as {desc.shape} {dtype}"
        )
    if desc.placement is Placement.HOST and tensor.device != CPU:
        raise invalid(f"tensor {index} is on {tensor.device}, but is described as Placement.HOST")
    return tensor


def _at_address(desc: CacheDesc, value: object, device: torch.device) -> torch.Tensor:
    address = integer("each of addrs that is not a tensor", value, 1, 2**62)
    if address % desc.data_type.torch_dtype.itemsize:
        raise invalid(f"address {address:#x} is not aligned for {desc.data_type.name}")
    if not _is_mapped(address, desc.size, device):
        raise invalid(
            f"there are no {desc.size} bytes of {device} memory at {address:#x}. Check the placement, or "
            "pass the tensors in place of their addresses"
        )
    if device == CPU:
        return torch.frombuffer((ctypes.c_ubyte * desc.size).from_address(address), dtype=torch.uint8)
    interface = {"shape": (desc.size,), "typestr": "|u1", "data": (address, False), "version": 2}
    tensor = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device=device)
    if tensor.data_ptr() != address:  # torch made a copy
        raise invalid(f"address {address:#x} is on another device than {device}. Check device_id")
    return tensor


def _is_mapped(address: int, nbytes: int, device: torch.device) -> bool:
    if address + nbytes > 2**63:
        return False
    if device == CPU:
        # msync does nothing to ordinary memory, but fails on a range with a hole in it.
        before = address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address - before), ctypes.c_size_t(before + nbytes)
        return ctypes.CDLL(None).msync(start, length, _MS_ASYNC) == 0
    try:
        for end in (address, address + nbytes - 1):
            cuda_driver.allocation_of(device.index, end)
    except cuda_driver.CudaDriverError:
        return False
    return True
