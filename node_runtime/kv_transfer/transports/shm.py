"""Shared memory: the exporter hands over a descriptor, and the reader copies from its own mapping."""

import contextlib
import mmap
import os
import secrets
import shutil
import sys
import tempfile
from dataclasses import dataclass, field

import numpy as np

from node_runtime.hardware.host_identity import this_host
from node_runtime.kv_transfer.transports import frames
from node_runtime.kv_transfer.transports.connection import Connection, dial
from node_runtime.kv_transfer.transports.errors import NotApplicable, TransportError
from node_runtime.kv_transfer.transports.listener import Listener
from node_runtime.kv_transfer.transports.local_copy import copy_on_host
from node_runtime.kv_transfer.transports.reader import Reader, require_this_host
from node_runtime.kv_transfer.transports.spans import Spans
from node_runtime.memory.region import Extent, Region, locate
from node_runtime.memory.shared_memory import find_shared

_HAS_ABSTRACT_SOCKETS = sys.platform == "linux"


@dataclass(frozen=True)
class ShmEndpoint:
    host_id: str
    path: str
    secret: bytes = field(repr=False)
    part_bytes: int
    # For each part of the region: which of the descriptors holds it, and where.
    files: list[int]
    offsets: list[int]


class ShmExport:
    def __init__(self, region: Region) -> None:
        places = [place for part in region.parts if (place := find_shared(part))]
        if len(places) < len(region.parts):
            raise NotApplicable("the memory is private to this process")
        self._descriptors = list(dict.fromkeys(place.descriptor for place in places))
        self._folder = None
        try:
            if _HAS_ABSTRACT_SOCKETS:
                path = f"\0kvrelay-{secrets.token_hex(16)}"
            else:
                self._folder = tempfile.mkdtemp(prefix="kvrelay-")
                path = f"{self._folder}/shm"
            self._listener = Listener(path, self._serve)
        except OSError as error:
            self._remove_folder()
            raise TransportError(f"cannot listen on a Unix socket: {error}") from None
        self.endpoint = ShmEndpoint(
            host_id=this_host(),
            path=path,
            secret=self._listener.secret,
            part_bytes=region.extent.part_bytes,
            files=[self._descriptors.index(place.descriptor) for place in places],
            offsets=[place.offset for place in places],
        )
        self._region = region  # it owns the descriptors

    def close(self) -> None:
        self._listener.close()
        self._remove_folder()

    def _serve(self, connection: Connection) -> None:
        connection.send(frames.Welcome())
        for descriptor in self._descriptors:
            connection.send_descriptor(descriptor)

    def _remove_folder(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


class ShmReader(Reader):
    name = "shm"

    def __init__(self, encoded: bytes, host: str, local: Region, timeout: float) -> None:
        endpoint = frames.decode(encoded, ShmEndpoint)
        require_this_host(endpoint.host_id)
        if not endpoint.files or len(endpoint.files) != len(endpoint.offsets) or not endpoint.part_bytes:
            raise TransportError("the endpoint describes no memory")
        super().__init__(Extent(len(endpoint.files), endpoint.part_bytes), local)
        self._mappings: list[mmap.mmap] = []
        try:
            with contextlib.closing(dial(endpoint.path, timeout)) as connection:
                connection.handshake(endpoint.secret)
                for _ in range(max(endpoint.files) + 1):
                    self._mappings.append(_map_read_only(connection.receive_descriptor()))
            places = zip(endpoint.files, endpoint.offsets, strict=True)
            self._part_addresses = np.array([self._address_of_part(*place) for place in places])
        except BaseException:
            self._release()
            raise

    def _address_of_part(self, file: int, offset: int) -> int:
        mapping = self._mappings[file]
        if offset + self.source.part_bytes > len(mapping):
            raise TransportError("the shared memory is smaller than its endpoint says")
        return np.frombuffer(mapping, dtype=np.uint8).ctypes.data + offset

    def _copy(self, spans: Spans, target: Region) -> None:
        spans = spans.coalesced(self.source, target.extent)
        sources = locate(spans.sources, self._part_addresses, self.source.part_bytes)
        copy_on_host(Spans(sources, target.addresses(spans.targets), spans.lengths))

    def _release(self) -> None:
        while self._mappings:
            self._mappings.pop().close()


def _map_read_only(descriptor: int) -> mmap.mmap:
    try:
        return mmap.mmap(descriptor, os.fstat(descriptor).st_size, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise TransportError(f"cannot map the shared memory: {error}") from None
    finally:
        os.close(descriptor)
