"""Refuses settings whose optional library is missing, before any node starts. It imports none of them."""

from __future__ import annotations

import importlib.util
import sys
from dataclasses import dataclass

from kvrelay.settings import ClusterSettings
from kvrelay_proto.errors import StartupError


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
    "trtllm", "--backend trtllm", "tensorrt_llm", ("tensorrt_llm",), ", in an environment of its own"
)
NPU = Extra("npu", "--device npu", "torch_npu", ("torch_npu",), ", on a machine that has CANN")
OTEL = Extra(
    "otel",
    "--otlp-traces-endpoint",
    "OpenTelemetry's SDK and OTLP exporter",
    ("opentelemetry.sdk", "opentelemetry.exporter.otlp"),
)


def require(settings: ClusterSettings, nodes: bool = True) -> None:
    """Raises StartupError. With `nodes` false, no node runs here, so what only they need is not asked for."""
    # TensorRT-LLM moves KV by itself, with the NIXL that it brings.
    uses_nixl = settings.kv_transport == "nixl" and settings.backend == "native"
    if uses_nixl and settings.tls_dir:
        raise StartupError(
            "--kv-transport nixl cannot encrypt KV or check certificates, as --tls-dir asks. "
            "Use --kv-transport tcp, or leave --tls-dir out."
        )
    for extra, chosen in (
        (TRTLLM, nodes and settings.backend == "trtllm"),
        (NPU, nodes and settings.device == "npu"),
        (NIXL, nodes and uses_nixl),
        (OTEL, settings.otlp_traces_endpoint),
    ):
        if chosen:
            extra.require()


def _can_find(module: str) -> bool:
    if module in sys.modules:
        return sys.modules[module] is not None
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # its parent package is missing
        return False
