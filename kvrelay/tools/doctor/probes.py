"""The child that tries each library, device and transport, with the code that a node would use."""

from __future__ import annotations

import os
import platform
from collections.abc import Collection
from importlib import metadata

from kvrelay.launch.child import Parent
from kvrelay.tools.doctor.findings import first_cause
from kvrelay_proto.errors import StartupError

_DEVICES = ("cpu", "cuda", "npu")
_PAGES, _PAGE_BYTES = 64, 16 << 10


def probe(name: str, working: Collection[str]) -> str:
    """Describes what works, or raises. `working` names the probes that have passed."""
    import torch

    if name == "torch":
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        return f"{torch.__version__}, built {build}"
    if name in _DEVICES:
        return _device(name)
    devices = [device for device in _DEVICES if device in working]
    if name == "native":
        import node_runtime.worker.model_runner  # noqa: F401

        return f"on {', '.join(devices)}"
    if name == "trtllm":
        from node_runtime.backends.trtllm.library import usable_release

        release = usable_release()
        if "cuda" not in devices:
            raise StartupError(f"TensorRT-LLM {release} loads, but needs a CUDA device.")
        return f"TensorRT-LLM {release} loads. To run it, add --verify --backend trtllm"
    return _collectives(devices) if name == "ranks" else _transport(name, devices)


def _collectives(devices: list[str]) -> str:
    from node_runtime.distributed.group import BACKENDS, require_backend

    for device in devices:
        require_backend(BACKENDS[device])
    found = " and ".join(f"{BACKENDS[device]} for {device}" for device in devices)
    return f"torch has {found}. To run it, add --verify --tensor-parallel-size 2"


def _device(kind: str) -> str:
    import torch

    from node_runtime.platforms.selection import open_device
    from node_runtime.settings import EngineSettings

    device = open_device(EngineSettings(device=kind if kind == "cpu" else f"{kind}:0", block_size=128))
    ones = torch.ones(16, 16, dtype=torch.float16, device=device.torch_device)
    if (ones @ ones).float().sum().item() != 16**3:
        raise StartupError("A matrix multiplication gave a wrong result. Check the driver.")
    if kind == "cpu":
        return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    driver = getattr(torch, kind)
    first = f"{driver.get_device_name(0)}, {device.total_memory() / 2**30:.0f} GiB"
    return f"{driver.device_count()} visible. The first is {first}"


def _transport(name: str, devices: list[str]) -> str:
    import torch

    from node_runtime.kv_transfer.transports import TransportError, check_transport

    worked, failures = [], []
    for device in devices:
        try:
            check_transport(name, torch.device(device))
        except StartupError:
            continue
        try:
            _try_read(name, device)
            worked.append(device)
        except TransportError as error:
            failures.append(f"On {device}: {str(error).rstrip('.')}.")
    if failures:
        raise StartupError(" ".join(failures + [f"It works on {device}." for device in worked]))
    if not worked:
        raise StartupError("It suits none of the devices that work here.")
    found = f"read {' and '.join(worked)} memory"
    if name != "nixl":
        return found
    from node_runtime.kv_transfer.transports.nixl_agent import rdma_ports

    ports = ", ".join(rdma_ports()) or "none, so links between hosts would fall back to tcp"
    return f"{found} with NIXL {metadata.version('nixl')}. Active RDMA ports: {ports}"


def _try_read(transport: str, kind: str) -> None:
    import numpy as np
    import torch

    from kvrelay.tools.doctor.page_source import holds_pages, page_source, reader_for
    from node_runtime.kv_transfer.transports import TransportError, allocate_region

    device = torch.device(kind if kind == "cpu" else f"{kind}:0")
    order = np.random.default_rng(0).permutation(_PAGES)
    # These reach another process's memory in other ways than their own, which a sandbox may forbid.
    own_process = transport in ("cuda-ipc", "nixl")
    with page_source(device, transport, _PAGES, _PAGE_BYTES, own_process) as source:
        local = allocate_region(_PAGES * _PAGE_BYTES, device)
        with reader_for(source, local, transport) as reader:
            reader.read(order, np.arange(_PAGES), _PAGE_BYTES)
    if not holds_pages(local, order):
        raise TransportError("the bytes that arrived are wrong")


def main() -> None:
    parent = Parent()
    parent.when_gone(lambda: os._exit(0))
    working = set(parent.orders["working"])
    for name in parent.orders["probes"]:
        try:
            parent.report(ok=True, detail=probe(name, working))
            working.add(name)
        except StartupError as error:
            parent.report(ok=False, detail=str(error))
        except Exception as error:
            parent.report(ok=False, detail=f"{first_cause(error)}.")


if __name__ == "__main__":
    main()
