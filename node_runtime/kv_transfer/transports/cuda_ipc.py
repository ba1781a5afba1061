"""CUDA IPC: the reader maps the exporter's device memory and gathers from it with one kernel."""

import logging
import os
import secrets
from dataclasses import dataclass, field

import numpy as np
import torch

from node_runtime.hardware import cuda_driver
from node_runtime.hardware.cuda_driver import CudaDriverError
from node_runtime.hardware.host_identity import this_host
from node_runtime.kv_transfer.transports import frames
from node_runtime.kv_transfer.transports.cuda_copy import KernelCopier
from node_runtime.kv_transfer.transports.errors import NotApplicable, TransportError
from node_runtime.kv_transfer.transports.reader import Reader, require_this_host
from node_runtime.kv_transfer.transports.spans import Spans
from node_runtime.memory.region import Extent, Region, locate

log = logging.getLogger(__name__)

_MAX_PIECES = 65536  # 4 GiB a launch
_BEACON_BYTES = 32
# Process ids repeat between containers.
_THIS_PROCESS = secrets.token_bytes(16)


@dataclass(frozen=True)
class CudaIpcEndpoint:
    host_id: str
    process: bytes
    device_uuid: bytes
    part_bytes: int
    # One for each allocation. A tensor usually lies inside a larger one of torch's.
    handles: list[bytes] = field(repr=False)
    # For each part of the region, and last for the beacon: which allocation holds it, and where.
    allocations: list[int]
    offsets: list[int]
    # Random bytes that the exporter keeps on the device. Reading them back proves that the mapping works.
    beacon: bytes


class CudaIpcExport:
    def __init__(self, region: Region) -> None:
        index = region.device.index
        beacon = os.urandom(_BEACON_BYTES)
        with torch.inference_mode(False):
            self._beacon = torch.tensor(list(beacon), dtype=torch.uint8, device=region.device)
        torch.cuda.current_stream(region.device).synchronize()
        self._region = region
        addresses = [*region.part_addresses.tolist(), self._beacon.data_ptr()]
        try:
            starts = [cuda_driver.allocation_of(index, address)[0] for address in addresses]
            distinct = list(dict.fromkeys(starts))
            handles = [cuda_driver.export_allocation(index, start) for start in distinct]
            device_uuid = cuda_driver.device_uuid(index)
        except CudaDriverError as error:
            raise TransportError(
                f"{error}. If PYTORCH_CUDA_ALLOC_CONF asks for expandable_segments or cudaMallocAsync, "
                "remove that: such memory has no IPC handle"
            ) from None
        self.endpoint = CudaIpcEndpoint(
            host_id=this_host(),
            process=_THIS_PROCESS,
            device_uuid=device_uuid,
            part_bytes=region.extent.part_bytes,
            handles=handles,
            allocations=[distinct.index(start) for start in starts],
            offsets=[address - start for address, start in zip(addresses, starts, strict=True)],
            beacon=beacon,
        )

    def close(self) -> None:
        # A handle cannot be revoked, but a reader that comes later now fails its probe.
        try:
            self._beacon.zero_()
            torch.cuda.current_stream(self._beacon.device).synchronize()
        except RuntimeError as error:
            log.warning("the device failed while an export was closed: %s", error)


class CudaIpcReader(Reader):
    name = "cuda-ipc"

    def __init__(self, encoded: bytes, host: str, local: Region, timeout: float) -> None:
        endpoint = frames.decode(encoded, CudaIpcEndpoint)
        require_this_host(endpoint.host_id)
        if endpoint.process == _THIS_PROCESS:
            raise NotApplicable("the exporter is in this process, and CUDA IPC works only between two")
        _check_endpoint(endpoint)
        super().__init__(Extent(len(endpoint.offsets) - 1, endpoint.part_bytes), local)
        self._index = local.device.index
        self._mapped: list[int] = []
        self._copier = KernelCopier(local.device, _MAX_PIECES)
        try:
            *parts, beacon = self._map(endpoint)
            self._part_addresses = np.array(parts, dtype=np.int64)
            self._probe(beacon, endpoint.beacon)
        except BaseException:
            self._release()
            raise

    def _map(self, endpoint: CudaIpcEndpoint) -> list[int]:
        try:
            self._check_peer_access(endpoint.device_uuid)
            for handle in endpoint.handles:
                self._mapped.append(cuda_driver.map_allocation(self._index, handle))
        except CudaDriverError as error:
            raise TransportError(str(error)) from None
        places = zip(endpoint.allocations, endpoint.offsets, strict=True)
        return [self._mapped[allocation] + offset for allocation, offset in places]

    def _check_peer_access(self, device_uuid: bytes) -> None:
        """A device that is hidden from this process may be reachable, which only mapping it can show."""
        for peer in range(cuda_driver.device_count()):
            is_the_source = peer != self._index and cuda_driver.device_uuid(peer) == device_uuid
            if is_the_source and not cuda_driver.can_access_peer(self._index, peer):
                raise TransportError(f"cuda:{self._index} has no peer access to cuda:{peer}")

    def _probe(self, address: int, expected: bytes) -> None:
        seen = torch.zeros(_BEACON_BYTES, dtype=torch.uint8, pin_memory=True)
        self._copier.copy(Spans(np.array([address]), np.array([seen.data_ptr()]), np.array([_BEACON_BYTES])))
        if seen.numpy().tobytes() != expected:
            raise TransportError("the mapped memory is not the exporter's, or the export has been closed")

    def _copy(self, spans: Spans, target: Region) -> None:
        # Spans are not coalesced, because the kernel would only split them again.
        sources = locate(spans.sources, self._part_addresses, self.source.part_bytes)
        self._copier.copy(Spans(sources, target.addresses(spans.targets), spans.lengths))

    def _release(self) -> None:
        del self._copier
        while self._mapped:
            try:
                cuda_driver.unmap_allocation(self._index, self._mapped.pop())
            except CudaDriverError as error:
                log.warning("an exporter's device memory may stay allocated: %s", error)


def _check_endpoint(endpoint: CudaIpcEndpoint) -> None:
    if (
        not endpoint.part_bytes
        or not 2 <= len(endpoint.offsets) == len(endpoint.allocations)
        or max(endpoint.allocations) >= len(endpoint.handles)
        or any(len(handle) != cuda_driver.IPC_HANDLE_BYTES for handle in endpoint.handles)
    ):
        raise TransportError("the endpoint describes no memory")
