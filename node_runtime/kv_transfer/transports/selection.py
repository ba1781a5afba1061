"""Offers a region over the transports that suit it, and picks the fastest that works for each reader."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import torch

from kvrelay_common.tls import MutualTls
from kvrelay_proto.errors import StartupError
from node_runtime.kv_transfer.transports import frames
from node_runtime.kv_transfer.transports.cuda_ipc import CudaIpcExport, CudaIpcReader
from node_runtime.kv_transfer.transports.errors import NotApplicable, TransportError
from node_runtime.kv_transfer.transports.nixl import NixlExport, NixlReader
from node_runtime.kv_transfer.transports.reader import Reader
from node_runtime.kv_transfer.transports.shm import ShmExport, ShmReader
from node_runtime.kv_transfer.transports.tcp import TcpEndpoint, TcpExport, TcpReader
from node_runtime.memory.region import Region

log = logging.getLogger(__name__)


class _Export(Protocol):
    @property
    def endpoint(self) -> object:
        """A dataclass that `frames.encode` can take."""

    def close(self) -> None: ...


class _ExportArguments(NamedTuple):
    region: Region
    host: str
    tcp: TcpEndpoint
    ports: range


class _Transport(NamedTuple):
    device_types: tuple[str, ...]
    # None for TCP, which is always exported, and is the only one to take TLS.
    export: Callable[[_ExportArguments], _Export] | None
    connect: Callable[[bytes, str, Region, float], Reader]
    # Whether it opens ports that neither TLS nor a secret protects. It is then used only when asked for.
    unauthenticated: bool = False


# Fastest first.
_TRANSPORTS = {
    CudaIpcReader.name: _Transport(
        ("cuda",), lambda arguments: CudaIpcExport(arguments.region), CudaIpcReader
    ),
    ShmReader.name: _Transport(("cpu",), lambda arguments: ShmExport(arguments.region), ShmReader),
    NixlReader.name: _Transport(
        ("cpu", "cuda"), lambda arguments: NixlExport(*arguments), NixlReader, unauthenticated=True
    ),
    TcpReader.name: _Transport(("cpu", "cuda", "npu"), None, TcpReader),
}
_AUTO = "auto"
_FALLBACK = TcpReader.name
TRANSPORTS = (_AUTO, *_TRANSPORTS)


def _suited_to(device: torch.device) -> list[str]:
    return [name for name, transport in _TRANSPORTS.items() if device.type in transport.device_types]


def check_transport(transport: str, device: torch.device) -> None:
    """Raises StartupError unless memory on `device` can be exported over `transport`."""
    choices = [_AUTO, *_suited_to(device)]
    if transport not in choices:
        problem = f"cannot move {device.type} memory" if transport in _TRANSPORTS else "does not exist"
        raise StartupError(f"the KV transport {transport!r} {problem}. Use one of: {', '.join(choices)}.")


def _is_chosen(name: str, asked_for: str) -> bool:
    return asked_for == name or (asked_for == _AUTO and not _TRANSPORTS[name].unauthenticated)


def _log_fallback(message: str, name: str, error: TransportError, asked_for: str) -> None:
    expected = asked_for == _AUTO and isinstance(error, NotApplicable)
    log.log(logging.INFO if expected else logging.WARNING, message, name, error)


class Exporter:
    """Lets whoever is given `endpoints` read `region`, so they are as secret as the memory is."""

    def __init__(
        self,
        region: Region,
        host: str,
        transport: str = _AUTO,
        tls: MutualTls | None = None,
        ports: range = range(1),
    ) -> None:
        check_transport(transport, region.device)
        if tls and transport != _AUTO and _TRANSPORTS[transport].unauthenticated:
            raise StartupError(f"the KV transport {transport!r} has no TLS. Use tcp, or leave --tls-dir out.")
        try:
            tcp = TcpExport(region, host, tls, ports)
        except TransportError as error:
            raise StartupError(f"cannot export KV: {error}.") from None
        self._exports: dict[str, _Export] = {_FALLBACK: tcp}
        for name in _suited_to(region.device):
            if (export := _TRANSPORTS[name].export) and _is_chosen(name, transport):
                try:
                    self._exports[name] = export(_ExportArguments(region, host, tcp.endpoint, ports))
                except TransportError as error:
                    _log_fallback("cannot offer %s, so readers will use TCP: %s", name, error, transport)
        self.endpoints = {name: frames.encode(export.endpoint) for name, export in self._exports.items()}

    def close(self) -> None:
        """Ends TCP reads and admits no new reader. One that has mapped the memory keeps its mapping."""
        while self._exports:
            self._exports.popitem()[1].close()


def connect(
    endpoints: Mapping[str, bytes],
    host: str,
    local: Region,
    transport: str = _AUTO,
    timeout: float = 10.0,
    tls: MutualTls | None = None,
) -> Reader:
    """A reader from the exporter at `host` into `local`. `timeout` bounds each silence, now and in reads."""
    if transport not in TRANSPORTS:
        raise TransportError(f"there is no KV transport {transport!r}. Use one of: {', '.join(TRANSPORTS)}.")
    if not timeout > 0:
        raise TransportError(f"the time-out must be a positive number of seconds, not {timeout}")

    def attempt(name: str) -> Reader:
        if name not in endpoints:
            raise TransportError(f"the exporter does not offer {name}")
        if name not in _suited_to(local.device):
            raise NotApplicable(f"it cannot write to {local.device.type} memory")
        if name == _FALLBACK:
            return TcpReader(endpoints[name], host, local, timeout, tls)
        if tls and _TRANSPORTS[name].unauthenticated:  # the others never leave the host
            raise TransportError("it has no TLS")
        return _TRANSPORTS[name].connect(endpoints[name], host, local, timeout)

    for name in _TRANSPORTS:
        if name != _FALLBACK and _is_chosen(name, transport) and (name == transport or name in endpoints):
            try:
                return attempt(name)
            except TransportError as error:
                _log_fallback("cannot read over %s, so falling back: %s", name, error, transport)
    return attempt(_FALLBACK)
