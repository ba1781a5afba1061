"""Hashes every byte of a model's weights while they load, and caches the digests of large files.

Each tensor has its own digest, so the way in which a checkpoint is sharded does not count. The hash is
XXH3-128, which keeps up with the page cache. It guards against mix-ups, not against forged weights.
"""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from kvrelay_proto.errors import StartupError

_CACHE_VERSION = 1  # raise it when a digest's value or an entry's form changes
_CHUNK_BYTES = 16 << 20
_THREADS = 8
_SMALLEST_CACHED_BYTES = 16 << 20
_LARGEST_HEADER_BYTES = 100_000_000  # safetensors' own limit
# File times are coarse, so a file that changed this recently could change again and keep its times.
_SETTLE_NS = 2 * 10**9
# Reproducible images give every file one time near 1970, which tells nothing about its contents.
_EARLIEST_REAL_NS = 10**18


class _Stamp(NamedTuple):
    """What changes when a file is replaced or rewritten. No program can set the ctime back."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, descriptor: int) -> _Stamp:
        status = os.fstat(descriptor)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class _Tensor(NamedTuple):
    kind: str  # its dtype and shape
    start: int
    stop: int


class WeightDigests:
    """Make it before the files are opened for loading, and call `finish` once they have been loaded.

    Hashing runs in the background from the start of a `with` block. A file that is not safetensors, such
    as a built engine, counts as one tensor with the file's name.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._pool = ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1), "hash-weights")
        buffers = threading.local()
        self._files = [_File(path, self._pool, buffers) for path in paths]
        self._files_with: dict[str, list[_File]] = {}
        for file in self._files:
            for name in file.tensors:
                self._files_with.setdefault(name, []).append(file)

    def __enter__(self) -> WeightDigests:
        self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def of(self, name: str) -> str:
        """Waits for one tensor's digest."""
        first, *others = self._files_with[name]
        for other in others:
            if other.digest(name) != first.digest(name):
                raise StartupError(
                    f"{first.path} and {other.path.name} hold different values for {name}. "
                    "Save the model again, to an empty folder."
                )
        return first.digest(name)

    def finish(self) -> dict[str, str]:
        """Each tensor's digest, provided that no file has changed since this object was made."""
        self._start()
        digests = {name: self.of(name) for name in self._files_with}
        for file in self._files:
            file.finish()
        return digests

    def _start(self) -> None:
        # By name, so that the embeddings and the head, which a loader compares first, are ready first.
        for name in sorted(self._files_with):
            for file in self._files_with[name]:
                file.start(name)


def fingerprint(settings: Mapping[str, Any], digests: Mapping[str, str]) -> str:
    """A model's identity, from what decides its arithmetic and from its tensors' digests."""
    return xxhash.xxh3_128_hexdigest(json.dumps([settings, digests], sort_keys=True).encode())


class _File:
    def __init__(self, path: Path, pool: ThreadPoolExecutor, buffers: threading.local) -> None:
        self.path, self._pool, self._buffers = path, pool, buffers
        try:
            with path.open("rb") as file:
                self._stamp = _Stamp.of(file.fileno())
                self.tensors = {path.name: _Tensor("", 0, self._stamp.size)}
                if path.suffix == ".safetensors":
                    length = int.from_bytes(file.read(8), "little")
                    if length > min(self._stamp.size, _LARGEST_HEADER_BYTES):
                        raise ValueError("it is not a safetensors file")
                    self.tensors = _tensors(json.loads(file.read(length)), 8 + length)
            if any(not 0 <= each.start <= each.stop <= self._stamp.size for each in self.tensors.values()):
                raise ValueError("it is shorter than its header says")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise StartupError(f"{path} cannot be read ({error}). Download it again.") from None
        self._is_settled = self._has_settled()
        self._chunks: dict[str, list[Future[bytes]]] = {}
        self._cached = self._read_cache()

    def start(self, name: str) -> None:
        if name not in self._cached and name not in self._chunks:
            _, start, stop = self.tensors[name]
            self._chunks[name] = [
                self._pool.submit(self._hash, offset, min(_CHUNK_BYTES, stop - offset))
                for offset in range(start, stop, _CHUNK_BYTES)
            ]

    def digest(self, name: str) -> str:
        if name in self._cached:
            return self._cached[name]
        self.start(name)
        chunks = b"".join(chunk.result() for chunk in self._chunks[name])
        return xxhash.xxh3_128_hexdigest(self.tensors[name].kind.encode() + chunks)

    def finish(self) -> None:
        digests = self._digests()
        if not self._is_settled:
            self._is_settled, self._chunks = self._has_settled(), {}
            if self._digests() != digests:
                raise self._changed()
        self._hash(0, 0)  # checks the stamp
        if self._is_settled and not self._cached:
            self._write_cache(digests)

    def _digests(self) -> dict[str, str]:
        for name in self.tensors:
            self.start(name)
        return {name: self.digest(name) for name in self.tensors}

    def _hash(self, offset: int, size: int) -> bytes:
        if len(getattr(self._buffers, "bytes", b"")) <= size:
            self._buffers.bytes = bytearray(size + 1)
        chunk = memoryview(self._buffers.bytes)[:size]
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                if file.readinto(chunk) != size or _Stamp.of(file.fileno()) != self._stamp:
                    raise self._changed()
        except OSError as error:
            raise StartupError(f"{self.path} cannot be read ({error}). Download it again.") from None
        return xxhash.xxh3_128_digest(chunk)

    def _changed(self) -> StartupError:
        return StartupError(
            f"{self.path} changed while it was loading. Start the node again once it has been written."
        )

    def _has_settled(self) -> bool:
        return time.time_ns() - self._stamp.ctime_ns > _SETTLE_NS

    def _cache_entry(self) -> Path | None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
        is_worthwhile = self._stamp.size >= _SMALLEST_CACHED_BYTES and home.is_absolute()
        if not is_worthwhile or self._stamp.ctime_ns < _EARLIEST_REAL_NS:
            return None
        key = xxhash.xxh3_128_hexdigest(os.fsencode(self.path.resolve()))
        return home / "kvrelay" / "weight-digests" / f"{key}-v{_CACHE_VERSION}.json"

    def _read_cache(self) -> dict[str, str]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if self._is_settled and (entry := self._cache_entry()):
                saved = json.loads(entry.read_bytes())
                if tuple(saved["stamp"]) == self._stamp:
                    return {name: saved["digests"][name] for name in self.tensors}
        return {}

    def _write_cache(self, digests: dict[str, str]) -> None:
        """Other nodes see the entry whole or not at all. Without a writable cache, each start hashes."""
        if entry := self._cache_entry():
            with contextlib.suppress(OSError):
                entry.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
                    draft = Path(scratch) / entry.name
                    draft.write_text(json.dumps({"stamp": self._stamp, "digests": digests}))
                    draft.replace(entry)


def _tensors(header: dict[str, Any], data_start: int) -> dict[str, _Tensor]:
    return {
        name: _Tensor(f"{each['dtype']}{each['shape']}", *(data_start + end for end in each["data_offsets"]))
        for name, each in header.items()
        if name != "__metadata__"
    }
