"""Finds the libraries, devices, backends and transports that work here, and why the others do not."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata

from kvrelay.launch import requirements
from kvrelay.launch.child import Child
from kvrelay.tools.doctor.findings import Finding
from kvrelay.tools.doctor.watched_child import WatchedChild
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto import RELEASE
from node_runtime.hardware.host_limits import available_host_memory, usable_cores

_PROBE_SECONDS = 120.0
_REQUIRED = ("transformers", "tokenizers", "safetensors", "numpy", "grpcio", "protobuf")
# In this order, because a transport is tried on the devices that have worked.
_PROBES = {
    "cpu": "devices",
    "cuda": "devices",
    "npu": "devices",
    "native": "back ends",
    "trtllm": "back ends",
    "ranks": "back ends",
    "cuda-ipc": "transports",
    "shm": "transports",
    "tcp": "transports",
    "nixl": "transports",
}
_EXTRAS = {"npu": requirements.NPU, "trtllm": requirements.TRTLLM, "nixl": requirements.NIXL}


def check_environment() -> Iterator[Finding]:
    yield Finding("machine", "kvrelay", True, RELEASE)
    yield Finding("machine", "python", True, f"{platform.python_version()} on {platform.platform()}")
    resources = f"{usable_cores()} cores, {available_host_memory() / 2**30:.1f} GiB of memory available"
    yield Finding("machine", "resources", True, resources)
    with contextlib.closing(_Prober(["torch", *filter(_is_installed, _PROBES)])) as prober:
        has_torch, detail = prober.next_result()
        yield Finding("libraries", "torch", has_torch, detail if has_torch else _why_no_torch(detail))
        yield from _libraries()
        for name, group in _PROBES.items():
            if not _is_installed(name):
                yield Finding(group, name, False, f"It needs {_EXTRAS[name].library}. {_EXTRAS[name].advice}")
            elif not has_torch:
                yield Finding(group, name, False, "It needs torch, which cannot be imported.")
            else:
                yield Finding(group, name, *prober.next_result())


def faults(findings: Sequence[Finding], settings: ClusterSettings) -> list[Finding]:
    """The failures that would keep a cluster with these settings from running as asked."""
    needed = {"torch", *_REQUIRED, "cpu", "tcp", settings.device, settings.backend, settings.kv_transport}
    if any(settings.layout_of(role).ranks > 1 for role in ("prompt", "decode")):
        needed.add("ranks")
    return [finding for finding in findings if not finding.ok and finding.name in needed]


def _is_installed(name: str) -> bool:
    return name not in _EXTRAS or _EXTRAS[name].installed


def _libraries() -> Iterator[Finding]:
    for name in _REQUIRED:
        yield _library(name, "In kvrelay's checkout, run: pip install .")
    yield _library("triton", "Only --device cuda needs it. Run: pip install triton")
    for name, extra in (("ray", requirements.RAY), ("opentelemetry-sdk", requirements.OTEL)):
        yield _library(name, f"Only {extra.flag} needs it. {extra.advice}")


def _library(name: str, advice: str) -> Finding:
    try:
        return Finding("libraries", name, True, metadata.version(name))
    except metadata.PackageNotFoundError:
        return Finding("libraries", name, False, f"It is not installed. {advice}")


def _why_no_torch(failure: str) -> str:
    with contextlib.closing(_Prober(["torch"], {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})) as prober:
        works_alone, _ = prober.next_result()
    if not works_alone:
        return f"{failure} Install it again: pip install --force-reinstall torch"
    if requirements.NPU.installed:
        return (
            f"{failure} torch loads torch_npu, which needs CANN and a CPU build of torch. Install CANN and "
            "source its set_env.sh, or run: pip uninstall torch-npu"
        )
    return f"{failure} A device's plug-in breaks it. Remove that, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0."


class _Prober:
    """Runs probes in turn in one child, since torch is slow to load. After a crash, another goes on."""

    def __init__(self, names: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        self._waiting = list(names)
        self._working: list[str] = []
        self._env = env
        self._child: WatchedChild | None = None

    def next_result(self) -> tuple[bool, str]:
        if not self._child:
            orders = {"probes": self._waiting, "working": self._working}
            self._child = WatchedChild(
                Child("kvrelay.tools.doctor.probes", orders, self._env), _PROBE_SECONDS
            )
        report, name = self._child.next_report(), self._waiting.pop(0)
        if "exited" in report:
            self.close()
            return False, f"The process that tried it failed: {report['exited']}."
        if report["ok"]:
            self._working.append(name)
        return report["ok"], report["detail"]

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None
