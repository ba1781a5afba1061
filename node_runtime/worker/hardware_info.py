"""What a node runs on, as far as it matters to step costs and routing."""

from __future__ import annotations

import hashlib
import os
import platform
from dataclasses import dataclass
from pathlib import Path

import torch

from kvrelay_common.parallel import ParallelLayout
from node_runtime.hardware import cuda_driver
from node_runtime.hardware.host_identity import this_host
from node_runtime.platforms.cuda.shapes import padded_sizes


@dataclass(frozen=True, slots=True)
class Hardware:
    name: str
    device_id: str  # the same for nodes on one card, or on the same cores
    device_share: float = 1.0
    padded_sizes: tuple[int, ...] = ()
    is_accelerator: bool = True


def describe_hardware(device_name: str, step_tokens: int, layout: ParallelLayout) -> Hardware:
    """Call on the thread that runs the steps, since torch counts threads for each."""
    kind, _, index = device_name.partition(":")
    several = f"{layout.tensor} x " if layout.tensor > 1 else ""
    if layout != ParallelLayout(layout.tensor):  # nodes with one name are taken to have the same costs
        several = f"{layout}: "
    if kind == "cuda":
        name = torch.cuda.get_device_name(int(index))
        uuid = cuda_driver.device_uuid(int(index)).hex()
        return Hardware(several + name, uuid, padded_sizes=tuple(padded_sizes(step_tokens)))
    if kind != "cpu":
        visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "")
        return Hardware(several + kind.upper(), _on_this_host(f"{device_name} of {visible}"))
    cores = sorted(
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    threads = torch.get_num_threads()
    return Hardware(
        f"{several}{_processor_name()}, {threads} {'thread' if threads == 1 else 'threads'}",
        _on_this_host(f"cores {cores}"),
        min(1.0, threads * min(layout.replica_ranks, layout.host_ranks) / len(cores)),
        is_accelerator=False,
    )


def _on_this_host(device: str) -> str:
    return hashlib.sha256(f"{this_host()} {device}".encode()).hexdigest()[:32]


def _processor_name() -> str:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.processor() or "CPU"
