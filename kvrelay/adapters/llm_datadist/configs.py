"""Roles, peers' addresses and options."""

from __future__ import annotations

import enum
import ipaddress
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from kvrelay.adapters.llm_datadist.arguments import INT32_MAX, check_type, integer, invalid
from kvrelay.adapters.llm_datadist.memory import Placement
from kvrelay_common.auth import TOKEN_VARIABLE, secret_from_environment
from kvrelay_common.credentials import PeerAccess
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import StartupError
from node_runtime.kv_transfer.transports import check_transport

log = logging.getLogger(__name__)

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
    "tls_dir": "kvrelay.TlsDir",
    "port_range": "kvrelay.PortRange",
}
# These are passed on as the original passes them, and `init` ignores them.
_UNUSED_OPTIONS = {
    "enable_cache_manager": "llm.EnableCacheManager",
    "enable_remote_cache_accessible": "llm.EnableRemoteCacheAccessible",
    "enable_switch_role": "llm.EnableSwitchRole",
    "buf_pool_cfg": "llm.BufPoolCfg",
    "cluster_info": "llm.ClusterInfo",
    "deploy_res_path": "llm.deployResPath",
    "global_resource_config": "llm.GlobalResourceConfig",
    "link_retry_count": "llm.LinkRetryCount",
    "link_total_time": "llm.LinkTotalTime",
    "local_comm_res": "llm.LocalCommRes",
    "mem_utilization": "llm.MemoryUtilization",
    "output_max_size": "llm.OutputMaxSize",
    "rdma_service_level": "llm.RdmaServiceLevel",
    "rdma_traffic_class": "llm.RdmaTrafficClass",
    "transfer_backend": "llm.TransferBackend",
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
    tls_dir: str = field(default="", kw_only=True)
    port_range: str = field(default="", kw_only=True)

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
    global_resource_config: str = ""

    def generate_options(self) -> dict[str, str]:
        options, defaults = dict(self.ge_options), LLMConfig()
        for attribute, option in (_OPTIONS | _UNUSED_OPTIONS).items():
            value = getattr(self, attribute)
            if value not in (None, "", getattr(defaults, attribute)):
                parts = (
                    value
                    if isinstance(value, list | tuple)
                    else [int(value) if isinstance(value, bool) else value]
                )
                options[option] = ";".join(map(str, parts))
        return options

    gen_options = generate_options

    @property
    def options(self) -> dict[str, str]:
        return self.generate_options()


LlmConfig = LLMConfig


@dataclass(frozen=True)
class Settings:
    listen: tuple[str, int] | None
    device: torch.device
    transport: str
    timeout: float
    pool_bytes: dict[Placement, int]
    ports: range
    access: PeerAccess


def parse_options(options: Mapping[str, str]) -> Settings:
    values = _by_attribute(options)
    device, transport = _device(values), values.get("transport", "auto")
    try:
        token = (
            values["cluster_token"] if "cluster_token" in values else secret_from_environment(TOKEN_VARIABLE)
        )
        check_transport(transport, device)
        access = PeerAccess(token, values.get("tls_dir") or os.environ.get("KVRELAY_TLS_DIR"))
        first_port, last_port = read_settings(port_range=values.get("port_range")).port_range or (0, 0)
    except StartupError as error:
        raise invalid(str(error)) from None
    if access.tls and transport == "nixl":
        raise invalid("the transport nixl has no TLS. Use tcp, or leave tls_dir out")
    pools = {Placement.DEVICE: "mem_pool_cfg", Placement.HOST: "host_mem_pool_cfg"}
    return Settings(
        listen=listen_address(options, bool(token)),
        device=device,
        transport=transport,
        timeout=_number("sync_kv_timeout", values.get("sync_kv_timeout", "1000"), low=1) / 1000,
        pool_bytes={
            place: _pool_bytes(name, values[name]) for place, name in pools.items() if name in values
        },
        ports=range(first_port, last_port + 1),
        access=access,
    )


def listen_address(options: Mapping[str, str], has_token: bool) -> tuple[str, int] | None:
    if not (text := _by_attribute(options).get("listen_ip_info")):
        return None
    host, colon, port = text.rpartition(":")
    if not colon:
        raise invalid(f'listen_ip_info must look like "127.0.0.1:26000", not {text!r}')
    host = _ip_address(host.strip("[]"))
    if not has_token and not ipaddress.ip_address(host).is_loopback:
        raise invalid(
            f"other machines could reach {host}, so listening there needs a cluster token. Give both "
            f"ends the same secret, in {TOKEN_VARIABLE} or LLMConfig.cluster_token"
        )
    return host, _number("the port in listen_ip_info", port, high=65535)


def _by_attribute(options: Mapping[str, str]) -> dict[str, str]:
    check_type("options", options, Mapping)
    given = {_CPP_SPELLINGS.get(name, name): str(value) for name, value in options.items()}
    if ignored := given.keys() - _OPTIONS.values():
        log.info("these options have no effect in kvrelay: %s", ", ".join(sorted(map(str, ignored))))
    # An empty token is kept, to be refused.
    return {
        attribute: given[option]
        for attribute, option in _OPTIONS.items()
        if given.get(option) or (attribute == "cluster_token" and option in given)
    }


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
