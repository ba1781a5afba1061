"""Chooses the network devices that UCX may use. Left alone, it listens on every one, whatever --host is."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
from pathlib import Path

import psutil

from node_runtime.kv_transfer.transports.errors import TransportError

_RDMA_DEVICES = Path("/sys/class/infiniband")


def devices_for(host: str) -> str:
    """A value for UCX_NET_DEVICES: the interface that has this address and, off loopback, the RDMA ports."""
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
    """Those that are up, named as UCX does: mlx5_0:1."""
    ports = []
    for state in sorted(_RDMA_DEVICES.glob("*/ports/*/state")):
        with contextlib.suppress(OSError):
            if state.read_text().split()[-1:] == ["ACTIVE"]:
                ports.append(f"{state.parents[2].name}:{state.parent.name}")
    return ports
