"""One NIXL agent on UCX, with the memory that it has registered. Every call to the library is here.

Its GPU memory and RDMA paths follow NIXL's source, and have not been run on such hardware.
"""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import os
import secrets
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from node_runtime.kv_transfer.transports.errors import TransportError
from node_runtime.kv_transfer.transports.spans import Spans
from node_runtime.memory.region import Region

# The longest that UCX's thread sleeps without an event. NIXL's Python wrapper fixes this at 0, which keeps
# a core busy for ever, so the bindings under it are used.
_IDLE_MICROSECONDS = 10_000
_environment_lock = threading.Lock()

_RDMA_DEVICES = Path("/sys/class/infiniband")


class Memory(NamedTuple):
    """The device that holds an address, numbered as in the process that owns it."""

    device_type: str
    device_index: int

    @classmethod
    def of(cls, device: torch.device) -> Memory:
        return cls(device.type, device.index or 0)


class Agent:
    """For one thread at a time. It keeps no region alive, so close or drop it before they are freed."""

    def __init__(self, regions: Sequence[Region], net_devices: str) -> None:
        self._nixl = nixl = _bindings()
        self._device = regions[0].device
        self._memory = Memory.of(self._device)
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.useListenThread, config.pthrDelay = True, False, _IDLE_MICROSECONDS
        with _nixl_errors("start UCX"), _environment_defaults(_ucx_settings(net_devices)):
            self._agent = nixl.nixlAgent(f"kvrelay-{secrets.token_hex(16)}", config)
            self._agent.createBackend("UCX", {})
        parts = [
            (address, region.extent.part_bytes, self._memory.device_index, "")
            for region in regions
            for address in region.part_addresses.tolist()
        ]
        with _nixl_errors(f"register {self._device} memory"):
            self._agent.registerMem(nixl.nixlRegDList(self._segment(self._memory), parts), [])

    def metadata(self) -> bytes:
        """The agent's addresses and memory keys, which are all that a reader needs."""
        with _nixl_errors("describe its memory"):
            return self._agent.getLocalMD()

    def add_peer(self, metadata: bytes) -> bytes:
        """Returns the peer's name."""
        with _nixl_errors("connect to the peer"):
            return self._agent.loadRemoteMD(metadata)

    def remove_peer(self, peer: bytes) -> None:
        with (
            contextlib.suppress(TransportError),
            _nixl_errors("forget the peer"),
        ):  # NIXL drops a dead peer itself
            self._agent.invalidateRemoteMD(peer)

    def prepare_read(self, peer: bytes, source: Memory, addresses: Spans) -> int:
        """Returns a request, to be posted and then released."""
        local = self._descriptors(self._memory, addresses.targets, addresses.lengths)
        remote = self._descriptors(source, addresses.sources, addresses.lengths)
        with _nixl_errors("prepare the read"):
            return self._agent.createXferReq(self._nixl.NIXL_READ, local, remote, peer, "", [])

    def post(self, request: int) -> None:
        with _nixl_errors("start the read"):
            self._agent.postXferReq(request, "")

    def is_done(self, request: int) -> bool:
        with _nixl_errors("finish the read"):
            return self._agent.getXferStatus(request) == self._nixl.NIXL_SUCCESS

    def release(self, request: int) -> None:
        """This does not stop an unfinished request, and neither does `remove_peer`. Only `close` does."""
        with contextlib.suppress(TransportError), _nixl_errors("release the read"):
            self._agent.releaseXferReq(request)

    def close(self) -> None:
        """Destroys UCX's worker, with its sockets and queue pairs. Nothing is written after this."""
        self._agent = None  # the only reference
        if self._device.type == "cuda":
            # Between the GPUs of one host, UCX copies on streams of its own, which it does not wait for.
            torch.cuda.synchronize(self._device)

    def _segment(self, memory: Memory) -> Any:
        return self._nixl.VRAM_SEG if memory.device_type == "cuda" else self._nixl.DRAM_SEG

    def _descriptors(self, memory: Memory, addresses: np.ndarray, lengths: np.ndarray) -> Any:
        rows = np.stack([addresses, lengths, np.full_like(lengths, memory.device_index)], axis=1)
        return self._nixl.nixlXferDList(self._segment(memory), rows.astype(np.uint64))


def _ucx_settings(net_devices: str) -> dict[str, str]:
    settings = {"UCX_NET_DEVICES": net_devices}
    # Without RDMA, UCX imitates a read over TCP. That is slower than our own TCP, and the exporter aborts if
    # a reader goes away with requests unanswered. So the link falls back, unless the user chose UCX's way.
    if "UCX_TLS" not in os.environ:
        settings["UCX_PROTO_EMULATION_ENABLE"] = "n"
    return settings


@functools.cache
def _bindings() -> Any:
    # UCX logs to stdout, and warns once for each span of a read that is given up.
    os.environ.setdefault("UCX_LOG_FILE", "stderr")
    os.environ.setdefault("UCX_LOG_LEVEL", "error")
    try:
        from nixl import _bindings
    except ImportError as error:
        raise TransportError(
            f"""NIXL cannot be imported ({error}). In kvrelay's checkout, run: pip install ".[nixl]\""""
        ) from None
    return _bindings


@contextlib.contextmanager
def _environment_defaults(settings: Mapping[str, str]) -> Iterator[None]:
    """UCX reads the environment as it starts. NIXL's own parameters cannot name several interfaces."""
    with _environment_lock:
        added = {name: value for name, value in settings.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]


@contextlib.contextmanager
def _nixl_errors(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's exceptions have no common base
        raise TransportError(f"NIXL could not {action} ({error})") from None


def devices_for(host: str) -> str:
    """A value for UCX_NET_DEVICES: the interface that has this address and, off loopback, the RDMA ports.

    Without it, UCX listens on every device, whatever --host is.
    """
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][4][0]
    except (OSError, ValueError) as error:
        raise TransportError(f"cannot resolve {host!r}: {error}") from None
    address = ipaddress.ip_address(str(found).partition("%")[0])
    if address.is_loopback:
        return "lo"
    if address.is_unspecified:
        return "all"
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == str(address) for each in addresses):
            return ",".join([interface, *rdma_ports()])
    raise TransportError(f"no network interface has the address {address}")


def rdma_ports() -> list[str]:
    """The active ports, named as UCX names them: mlx5_0:1."""
    ports = []
    for state in sorted(_RDMA_DEVICES.glob("*/ports/*/state")):
        with contextlib.suppress(OSError):
            if state.read_text().split()[-1:] == ["ACTIVE"]:
                ports.append(f"{state.parents[2].name}:{state.parent.name}")
    return ports
