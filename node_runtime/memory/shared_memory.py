"""POSIX shared memory that is unlinked at once, so that not even SIGKILL leaves any behind."""

from __future__ import annotations

import _posixshmem
import mmap
import os
import secrets
import threading
import weakref
from typing import NamedTuple

import torch


class FilePlace(NamedTuple):
    """Where some memory lies in a file that another process can map."""

    descriptor: int
    offset: int


class _Mapping(mmap.mmap):
    descriptor: int
    address: int


_mappings: weakref.WeakSet[_Mapping] = weakref.WeakSet()
_mappings_lock = threading.Lock()


def allocate_shared(nbytes: int) -> torch.Tensor:
    """Zeroed bytes that last as long as any view of them. Raises OSError if there is no room."""
    name = f"/kvrelay-{secrets.token_hex(10)}"  # macOS allows 31 characters
    writable = _posixshmem.shm_open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode=0o600)
    try:
        try:
            read_only = _posixshmem.shm_open(name, os.O_RDONLY, mode=0)
        finally:
            _posixshmem.shm_unlink(name)
        try:
            _reserve(writable, nbytes)
            mapping = _Mapping(writable, nbytes)
        except BaseException:
            os.close(read_only)
            raise
    finally:
        os.close(writable)
    weakref.finalize(mapping, os.close, read_only)
    tensor = torch.frombuffer(mapping, dtype=torch.uint8)
    mapping.descriptor, mapping.address = read_only, tensor.data_ptr()
    with _mappings_lock:
        _mappings.add(mapping)
    return tensor


def _reserve(descriptor: int, nbytes: int) -> None:
    os.ftruncate(descriptor, nbytes)
    # A tmpfs file is sparse: without this, a full /dev/shm shows itself as SIGBUS at some later write.
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, nbytes)


def find_shared(tensor: torch.Tensor) -> FilePlace | None:
    """The file behind a CPU tensor from `allocate_shared` or `Tensor.share_memory_`. The tensor owns it."""
    address = tensor.data_ptr()
    with _mappings_lock:
        for mapping in _mappings:
            if 0 <= address - mapping.address < len(mapping):
                return FilePlace(mapping.descriptor, address - mapping.address)
    if not tensor.is_shared():
        return None
    storage = tensor.untyped_storage()
    try:
        descriptor = storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError:  # torch's other strategy shares by name and keeps no descriptor
        return None
    return FilePlace(descriptor, address - storage.data_ptr()) if descriptor >= 0 else None
