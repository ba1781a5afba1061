"""Roles, peers' addresses and options."""

from __future__ import annotations

import enum
import hashlib
import ipaddress
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from kvrelay.adapters.llm_datadist.arguments import INT32_MAX, check_type, integer, invalid
from kvrelay.adapters.llm_datadist.descriptions import Placement
from kvrelay_proto.errors import StartupError
from node_runtime.transports import check_transport

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "KVRELAY_CLUSTER_TOKEN"

# The option that each attribute of LLMConfig sets.
_OPTIONS = {
    "listen_ip_info": "llm.listenIpInfo",
    "device_id": "ge.exec.deviceId",
    "sync_kv_timeout": "llm.SyncKvCacheWaitTime",
    "mem_pool_cfg": "llm.MemPoolConfig",
    "host_mem_pool_cfg": "llm.HostMemPoolConfig",
    "device": "kvrelay.Device",
    "transport": "kvrelay.Transport",
    "cluster_token": "kvrelay.ClusterToken",
}
_CPP_SPELLINGS = {"llm.ListenIpInfo": _OPTIONS["listen_ip_info"], "llm.DeviceId": _OPTIONS["device_id"]}


class LLMRole(enum.Enum):
    """Only a label: any role can listen, link, pull and push."""

    PROMPT = 1
    DECODER = 2
    MIX = 3


@dataclass
class LLMClusterInfo:
    """A peer to link to. The first address of each list is the one used."""

    remote_cluster_id: int | None = None
    remote_role_type: LLMRole | int | None = None
    local_ip_info_list: list[tuple[str, int]] = field(default_factory=list)
    remote_ip_info_list: list[tuple[str, int]] = field(default_factory=list)

    def append_local_ip_info(self, ip: str | int, port: int) -> None:
        self.local_ip_info_list.append((_ip_address(ip), integer("port", port, 0, 65535)))

    def append_remote_ip_info(self, ip: str | int, port: int) -> None:
        self.remote_ip_info_list.append((_ip_address(ip), integer("port", port, 0, 65535)))


def _ip_address(ip: str | int) -> str:
    check_type("ip", ip, str, int)
    try:
        # As a number, Ascend keeps an address's first byte lowest.
        return str(ipaddress.ip_address(ip.to_bytes(4, "little") if isinstance(ip, int) else ip))
    except (ValueError, OverflowError):
        raise invalid(f"{ip!r} is not an IP address such as 127.0.0.1") from None


@dataclass(slots=True)
class LLMConfig:
    """Builds the options of `LLMDataDist.init`."""

    listen_ip_info: str = ""
    device_id: int | list[int] | None = None
    sync_kv_timeout: int | str | None = None
    mem_pool_cfg: str = ""
    host_mem_pool_cfg: str = ""
    ge_options: dict[str, str] = field(default_factory=dict)

    # kvrelay's own.
    device: str = ""
    transport: str = ""
    cluster_token: str = field(default="", repr=False)

    # These turn on what is always on here, or tune Ascend's hardware, so they have no effect.
    enable_cache_manager: bool = False
    enable_remote_cache_accessible: bool = False
    enable_switch_role: bool = False
    buf_pool_cfg: str = ""
    cluster_info: str = ""
    deploy_res_path: str = ""
    link_retry_count: int = 1
    link_total_time: int = 0
    local_comm_res: str = ""
    mem_utilization: float = 0.95
    output_max_size: int | None = None
    rdma_service_level: int | None = None
    rdma_traffic_class: int | None = None
    transfer_backend: str = ""

    def generate_options(self) -> dict[str, str]:
        options = dict(self.ge_options)
        for attribute, option in _OPTIONS.items():
            value = getattr(self, attribute)
            if value not in (None, ""):
                options[option] = ";".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        return options

    gen_options = generate_options


@dataclass(frozen=True)
class Settings:
    listen: tuple[str, int] | None
    device: torch.device
    transport: str
    timeout: float
    pool_bytes: dict[Placement, int]
    token: str = field(repr=False)

    @property
    def secret(self) -> bytes:
        return hashlib.sha256(b"llm-datadist:" + self.token.encode()).digest()


def parse_options(options: Mapping[str, str]) -> Settings:
    values = _by_attribute(options)
    device, transport = _device(values), values.get("transport", "auto")
    try:
        check_transport(transport, device)
    except StartupError as error:
        raise invalid(str(error)) from None
    pools = {Placement.DEVICE: "mem_pool_cfg", Placement.HOST: "host_mem_pool_cfg"}
    token = values.get("cluster_token") or os.environ.get(TOKEN_VARIABLE, "")
    return Settings(
        listen=listen_address(options, token),
        device=device,
        transport=transport,
        timeout=_number("sync_kv_timeout", values.get("sync_kv_timeout", "1000"), low=1) / 1000,
        pool_bytes={
            place: _pool_bytes(name, values[name]) for place, name in pools.items() if name in values
        },
        token=token,
    )


def listen_address(options: Mapping[str, str], token: str) -> tuple[str, int] | None:
    if not (text := _by_attribute(options).get("listen_ip_info")):
        return None
    host, colon, port = text.rpartition(":")
    if not colon:
        raise invalid(f'listen_ip_info must look like "127.0.0.1:26000", not {text!r}')
    host = _ip_address(host.strip("[]"))
    if not token and not ipaddress.ip_address(host).is_loopback:
        raise invalid(
            f"listening on {host} would let anyone who can reach it read and write the caches. Give both "
            f"ends the same secret, in {TOKEN_VARIABLE} or LLMConfig.cluster_token"
        )
    return host, _number("the port in listen_ip_info", port, high=65535)


def _by_attribute(options: Mapping[str, str]) -> dict[str, str]:
    check_type("options", options, Mapping)
    given = {_CPP_SPELLINGS.get(name, name): str(value) for name, value in options.items()}
    if ignored := given.keys() - _OPTIONS.values():
        log.info("these options have no effect in kvrelay: %s", ", ".join(sorted(map(str, ignored))))
    return {attribute: given[option] for attribute, option in _OPTIONS.items() if given.get(option)}


def _number(name: str, text: str, low: int = 0, high: int = INT32_MAX) -> int:
    return integer(name, int(text) if text.isdecimal() else text, low, high)


def _device(values: dict[str, str]) -> torch.device:
    if ";" in values.get("device_id", ""):
        raise invalid("device_id names several devices. Make one LLMDataDist for each")
    index = _number("device_id", values.get("device_id", "0"))
    name = values.get("device", "cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device("cpu")
    kind, colon, number = name.partition(":")
    if kind != "cuda":
        raise invalid(f"device must be cpu, cuda or cuda:N, not {name!r}")
    index = _number("the device's number", number) if colon else index
    if index >= (count := torch.cuda.device_count()):
        raise invalid(f"there is no cuda:{index}: this process sees {count} CUDA devices")
    return torch.device("cuda", index)


def _pool_bytes(name: str, text: str) -> int:
    try:
        return integer(f"memory_size in {name}", json.loads(text)["memory_size"], 1)
    except (ValueError, KeyError, TypeError):
        raise invalid(f'{name} must look like {{"memory_size": 1073741824}}, not {text!r}') from None
