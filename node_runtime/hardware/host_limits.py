"""How much memory and how many cores this process may use, in a container too."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_DEVICES = Path("/dev")
_OWN_CGROUPS = Path("/proc/self/cgroup")

# The limit, the use, and the statistic for file cache that can be dropped: cgroup v2, then v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def available_host_memory() -> int:
    """Bytes that can still be allocated without swapping or passing a cgroup's limit."""
    available = psutil.virtual_memory().available
    for group in _enclosing_cgroups("memory"):
        for limit_file, use_file, droppable in _MEMORY_FILES:
            limit, use = _numbers(group / limit_file), _numbers(group / use_file)
            if limit and use:
                words = _words(group / "memory.stat")
                statistics = dict(zip(words[::2], words[1::2], strict=False))
                available = min(available, limit[0] - use[0] + int(statistics.get(droppable, 0)))
    return max(0, available)


def host_memory_limit() -> int:
    """All the bytes that this process and the others of its container may have."""
    files = (group / names[0] for group in _enclosing_cgroups("memory") for names in _MEMORY_FILES)
    return min([psutil.virtual_memory().total, *(limit for file in files for limit in _numbers(file))])


def accelerator_count() -> int:
    """The GPUs or NPUs that share that memory, even those that CUDA_VISIBLE_DEVICES hides. At least 1."""
    return max(1, sum(len(list(_DEVICES.glob(f"{name}[0-9]*"))) for name in ("nvidia", "davinci")))


def usable_cores() -> int:
    """Cores that this process can keep busy, given its affinity and any CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _enclosing_cgroups("cpu"):
        quota_and_period = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota_and_period) == 2:
            cores = min(cores, math.ceil(quota_and_period[0] / quota_and_period[1]))
    return max(1, cores)


def _enclosing_cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, any of which may set a limit."""
    for line in _words(_OWN_CGROUPS):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / group for group in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _numbers(path: Path) -> list[int]:
    """Leaves out "max" and -1, which mean that there is no limit."""
    return [int(word) for word in _words(path) if word.isdigit()]
