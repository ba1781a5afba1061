"""Where a cluster's nodes listen."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvrelay.adapters.llm_engine.failures import integer, invalid
from kvrelay.api.errors import shown


class IpInfo(NamedTuple):
    ip: str | int  # a name, an address, or Ascend's uint32
    port: int


@dataclass(slots=True)
class ClusterInfo:
    """A prompt cluster to link to. The nth of `remote_ip_infos` is the node of its nth model."""

    remote_cluster_id: int = 0
    remote_role_type: int = 0
    local_ip_infos: list[IpInfo] = field(default_factory=list)
    remote_ip_infos: list[IpInfo] = field(default_factory=list)

    def append_local_ip_info(self, ip: str | int, port: int) -> None:
        self.local_ip_infos.append(IpInfo(ip, port))

    def append_remote_ip_info(self, ip: str | int, port: int) -> None:
        self.remote_ip_infos.append(IpInfo(ip, port))


def host_and_port(name: str, given: Any) -> tuple[str, int]:
    """From an IpInfo, a pair, a mapping with "ip" and "port", or "HOST:PORT"."""
    pair = given
    if isinstance(given, Mapping):
        pair = given.get("ip"), given.get("port")
    elif isinstance(given, str) and (parts := re.fullmatch(r"\[?(.+?)\]?:([0-9]{1,5})", given)):
        pair = parts[1], int(parts[2])
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise invalid(f'{name} is {shown(given)}. Give an ip and a port, such as "127.0.0.1:26000".')
    ip, port = pair
    if not isinstance(ip, str):
        # As a number, Ascend keeps an address's first byte lowest.
        ip = str(ipaddress.ip_address(integer(f"the ip of {name}", ip, 0, 2**32 - 1).to_bytes(4, "little")))
    elif not re.fullmatch(r"[\w.:%-]+", ip, re.ASCII):
        raise invalid(f"the ip of {name} is {shown(ip)}. Give an address or a host name.")
    return ip, integer(f"the port of {name}", port, 0, 65535)
