"""The few CUDA driver calls that torch does not expose. Importing this loads neither torch nor CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

IPC_HANDLE_BYTES = 64
_IPC_LAZY_ENABLE_PEER_ACCESS = 1
_REGISTER_PORTABLE_AND_MAPPED = 3
_READ_IN_STREAM_ORDER = 1
_PREFER_OVERLAP_WITH_COMPUTE = 1


class CudaDriverError(Exception):
    """The driver is missing or refused a call."""


class _IpcHandle(ctypes.Structure):
    # A structure, because the driver takes it by value.
    _fields_ = (("reserved", c_ubyte * IPC_HANDLE_BYTES),)


class _CopyAttributes(ctypes.Structure):
    _fields_ = (("source_order", c_int), ("location_hints", c_int * 4), ("flags", c_uint))


# The names without _v2 are still exported, but some of them take 32-bit pointers.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetUuid_v2": (c_void_p, c_int),
    "cuDeviceCanAccessPeer": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuMemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
    "cuMemGetAddressRange_v2": (POINTER(c_uint64), POINTER(c_size_t), c_uint64),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuIpcGetMemHandle": (POINTER(_IpcHandle), c_uint64),
    "cuIpcOpenMemHandle_v2": (POINTER(c_uint64), _IpcHandle, c_uint),
    "cuIpcCloseMemHandle": (c_uint64,),
}


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
        for name, arguments in _SIGNATURES.items():
            getattr(library, name).argtypes = arguments
    except (OSError, AttributeError) as error:
        raise CudaDriverError(f"no usable CUDA driver: {error}") from None
    _check(library, "cuInit", library.cuInit(0))
    return library


def _check(library: ctypes.CDLL, name: str, status: int) -> None:
    if status:
        text = c_char_p()
        library.cuGetErrorString(status, byref(text))
        raise CudaDriverError(f"{name} failed: {(text.value or b'unknown error').decode()} ({status})")


def _call(name: str, *arguments: object) -> None:
    library = _driver()
    _check(library, name, getattr(library, name)(*arguments))


def _device(index: int) -> int:
    device = c_int()
    _call("cuDeviceGet", byref(device), index)
    return device.value


@contextlib.contextmanager
def _primary_context(index: int) -> Iterator[None]:
    """Enters the context that torch uses. If nothing else holds it, it is destroyed afterwards."""
    device, context = _device(index), c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    try:
        _call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", byref(c_void_p()))
    finally:
        _call("cuDevicePrimaryCtxRelease_v2", device)


def device_count() -> int:
    """The devices that CUDA_VISIBLE_DEVICES leaves visible; 0 without a driver."""
    count = c_int()
    try:
        _call("cuDeviceGetCount", byref(count))
    except CudaDriverError:
        return 0
    return count.value


def device_memory(index: int) -> tuple[int, int]:
    """Free and total bytes. `free` is what is left beside one context, which this call does not keep."""
    free, total = c_size_t(), c_size_t()
    with _primary_context(index):
        _call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value, total.value


def device_uuid(index: int) -> bytes:
    """Names a device between processes, each of which may number the devices differently."""
    uuid = ctypes.create_string_buffer(16)
    _call("cuDeviceGetUuid_v2", uuid, _device(index))
    return uuid.raw


def can_access_peer(index: int, peer_index: int) -> bool:
    able = c_int()
    _call("cuDeviceCanAccessPeer", byref(able), _device(index), _device(peer_index))
    return bool(able.value)


def allocation_of(index: int, address: int) -> tuple[int, int]:
    """The start and size of the allocation that holds `address`."""
    start, size = c_uint64(), c_size_t()
    with _primary_context(index):
        _call("cuMemGetAddressRange_v2", byref(start), byref(size), address)
    return start.value, size.value


def pin_host_memory(index: int, address: int, size: int) -> None:
    """Unlike torch's allocator, it pins any size exactly, and memory that has been touched already."""
    with _primary_context(index):
        _call("cuMemHostRegister_v2", address, size, _REGISTER_PORTABLE_AND_MAPPED)


def unpin_host_memory(index: int, address: int) -> None:
    with _primary_context(index):
        _call("cuMemHostUnregister", address)


def export_allocation(index: int, start: int) -> bytes:
    handle = _IpcHandle()
    with _primary_context(index):
        _call("cuIpcGetMemHandle", byref(handle), start)
    return bytes(handle)


def map_allocation(index: int, handle: bytes) -> int:
    """Maps another process's allocation, which then outlives that process until it is unmapped.

    The mapping belongs to the primary context, so torch must already be using the device.
    """
    start = c_uint64()
    by_value = _IpcHandle.from_buffer_copy(handle)
    with _primary_context(index):
        _call("cuIpcOpenMemHandle_v2", byref(start), by_value, _IPC_LAZY_ENABLE_PEER_ACCESS)
    return start.value


def unmap_allocation(index: int, start: int) -> None:
    with _primary_context(index):
        _call("cuIpcCloseMemHandle", start)


class BatchCopies:
    """Queues many copies on a stream of torch's in one call, from any thread. It needs CUDA 12.8."""

    def __init__(self, index: int, stream: int) -> None:
        self._library = _driver()
        try:
            self._copy = self._library.cuMemcpyBatchAsync
        except AttributeError:
            raise CudaDriverError("the driver is older than CUDA 12.8") from None
        self._copy.argtypes = (*[c_void_p] * 3, c_size_t, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p)
        self._stream = stream
        self._attributes = _CopyAttributes(_READ_IN_STREAM_ORDER, flags=_PREFER_OVERLAP_WITH_COMPUTE)
        self._context = c_void_p()
        _call("cuDevicePrimaryCtxRetain", byref(self._context), _device(index))
        # Its calls keep the GIL, which takes longer to win back than they do to run.
        self._holding_gil = ctypes.PyDLL("libcuda.so.1")

    def enqueue(self, table: int, count: int) -> None:
        """`table` is the address of `count` targets, then as many sources, then lengths, all of 64 bits."""
        columns = (table + 8 * count * column for column in range(3))
        attributes, first_with_them, failed = byref(self._attributes), c_size_t(0), c_size_t()
        _check(self._library, "cuCtxPushCurrent_v2", self._holding_gil.cuCtxPushCurrent_v2(self._context))
        try:
            status = self._copy(
                *columns, count, attributes, byref(first_with_them), 1, byref(failed), self._stream
            )
        finally:
            self._holding_gil.cuCtxPopCurrent_v2(byref(c_void_p()))
        _check(self._library, "cuMemcpyBatchAsync", status)
