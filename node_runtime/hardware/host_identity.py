"""Identifies this machine, so that two processes can tell whether they share it."""

from __future__ import annotations

import functools
import socket
from pathlib import Path


@functools.cache
def this_host() -> str:
    try:
        # Containers on one machine have different names but one boot id.
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()
