"""Tells whether an exporter is on this machine, before a local transport is tried."""

from __future__ import annotations

import functools
import socket
from pathlib import Path

from node_runtime.kv_transfer.transports.errors import NotApplicable


@functools.cache
def this_host() -> str:
    try:
        # Containers on one machine have different names but one boot id.
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def require_this_host(host_id: str) -> None:
    if host_id != this_host():
        raise NotApplicable("the exporter is on another host")
