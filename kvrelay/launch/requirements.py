"""Refuses an optional library that is missing or cannot do as asked, before any node starts or loads it."""

from __future__ import annotations

import importlib.util
import logging
import sys
from dataclasses import dataclass

from kvrelay_common.parallel import ParallelLayout
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import StartupError
from node_runtime.hardware import cuda_driver

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Extra:
    """One of the project's optional dependencies."""

    name: str
    flag: str
    library: str
    modules: tuple[str, ...]
    condition: str = ""

    @property
    def installed(self) -> bool:
        return all(map(_can_find, self.modules))

    @property
    def advice(self) -> str:
        return f"""In kvrelay's checkout{self.condition}, run: pip install ".[{self.name}]\""""

    def require(self) -> None:
        if not self.installed:
            raise StartupError(f"{self.flag} needs {self.library}. {self.advice}")


NIXL = Extra("nixl", "--kv-transport nixl", "NIXL", ("nixl",))
TRTLLM = Extra(
    "trtllm",
    "--backend trtllm",
    "tensorrt_llm",
    ("tensorrt_llm",),
    ", in an environment set up as docs/guides/tensorrt-llm.md shows",
)
NPU = Extra("npu", "--device npu", "torch_npu", ("torch_npu",), ", on a machine that has CANN")
RAY = Extra("ray", "--ray-address", "Ray", ("ray",))
PLOT = Extra("plot", "--plot", "Matplotlib", ("matplotlib",))
OTEL = Extra(
    "otel",
    "--otlp-traces-endpoint",
    "OpenTelemetry's SDK and OTLP exporter",
    ("opentelemetry.sdk", "opentelemetry.exporter.otlp"),
)


def require(settings: ClusterSettings, nodes: bool = True) -> None:
    """Raises StartupError. With `nodes` false, no node runs here, so what only they need is not asked for."""
    if settings.otlp_traces_endpoint:
        OTEL.require()
    _check_tiers(settings)
    _check_lora(settings)
    if settings.backend == "trtllm":  # it moves KV by itself, with the NIXL that it brings
        _require_trtllm(settings, nodes)
    elif settings.kv_transport == "nixl":
        _require_nixl(settings, nodes)
    if nodes and settings.device == "npu":
        NPU.require()


def _check_tiers(settings: ClusterSettings) -> None:
    if settings.disk_cache_gib and not settings.disk_cache_dir:
        raise StartupError("--disk-cache-gib bounds the folder of --disk-cache-dir. Give that too.")
    if settings.disk_cache_dir and not settings.enable_prefix_caching:
        raise StartupError(
            "--disk-cache-dir would store KV that no request may use, with --no-enable-prefix-caching. "
            "Leave one of them out."
        )
    layouts = map(settings.layout_of, ("prompt", "decode"))
    if settings.disk_cache_dir and any(each.replica_ranks > each.host_ranks for each in layouts):
        raise StartupError(
            "--disk-cache-dir needs each replica's ranks on one host. Leave it out, or lower --nnodes."
        )
    has_host = any(settings.for_pool(role).host_cache_gib for role in ("prompt", "decode"))
    if settings.backend == "trtllm" and (has_host or settings.disk_cache_dir):
        flag = "--host-cache-gib" if has_host else "--disk-cache-dir"
        raise StartupError(f"--backend trtllm has no cache tiers. Leave {flag} out, or use --backend native.")


def _check_lora(settings: ClusterSettings) -> None:
    if settings.lora_modules and not settings.enable_lora:
        raise StartupError("--lora-modules needs --enable-lora. Give that too.")
    if settings.enable_lora and settings.backend == "trtllm":
        raise StartupError(
            "--backend trtllm does not support LoRA. Leave --enable-lora out, or use --backend native."
        )


def _require_trtllm(settings: ClusterSettings, nodes: bool) -> None:
    if settings.device in ("cpu", "npu"):
        raise StartupError(
            "--backend trtllm runs on NVIDIA GPUs only. Leave --device out, or use --backend native."
        )
    if settings.kv_transport not in ("auto", "nixl"):
        raise StartupError("--backend trtllm moves KV with its own NIXL. Leave --kv-transport out.")
    for role in ("prompt", "decode"):
        if settings.layout_of(role) != ParallelLayout():
            raise StartupError(
                f"--backend trtllm runs a node on one GPU. Leave {settings.layout_flags(role)} out, "
                "or use --backend native."
            )
    _refuse_tls(settings, TRTLLM.flag, "--backend native")
    if nodes:
        TRTLLM.require()
        if not cuda_driver.device_count():
            raise StartupError(
                "--backend trtllm needs an NVIDIA GPU, and none is visible. Use --backend native."
            )
    _warn_of_open_ports(TRTLLM.flag, "--backend native")


def _require_nixl(settings: ClusterSettings, nodes: bool) -> None:
    if settings.device == "npu":
        raise StartupError("--kv-transport nixl cannot move an NPU's memory. Use --kv-transport tcp.")
    _refuse_tls(settings, NIXL.flag, "--kv-transport tcp")
    if nodes:
        NIXL.require()
    _warn_of_open_ports(NIXL.flag, "--kv-transport tcp")


def _refuse_tls(settings: ClusterSettings, flag: str, alternative: str) -> None:
    """NIXL has ports of its own, and neither TLS nor a secret."""
    if settings.tls_dir:
        raise StartupError(
            f"{flag} cannot encrypt KV or check certificates, as --tls-dir asks. "
            f"Use {alternative}, or leave --tls-dir out."
        )


def _warn_of_open_ports(flag: str, alternative: str) -> None:
    log.warning(
        "with %s, the cluster token does not guard KV: whoever can reach a node's NIXL ports, as other users "
        "of this machine can, may read and write its memory. If that matters, use %s.",
        flag,
        alternative,
    )


def _can_find(module: str) -> bool:
    if module in sys.modules:
        return sys.modules[module] is not None
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # its parent package is missing
        return False
