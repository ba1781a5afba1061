"""The two ways in which the real NIXL reads on one machine. Both stay on `lo`, as any loopback host does."""

import ctypes
import functools
import importlib.util
import sys
from pathlib import Path

import pytest

NIXL_IF_INSTALLED = "nixl" if importlib.util.find_spec("nixl") else None
needs_nixl = pytest.mark.skipif(not NIXL_IF_INSTALLED, reason='needs NIXL: pip install ".[nixl]"')


def choose_path(path, monkeypatch):
    """A direct read is one-sided, like RDMA, by cross-memory attach. An emulated one asks over TCP."""
    if not NIXL_IF_INSTALLED:
        pytest.skip(needs_nixl.kwargs["reason"])
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    if path == "emulated":
        monkeypatch.setenv("UCX_TLS", "tcp,self,cuda_copy")
    elif _may_read_other_processes():
        monkeypatch.delenv("UCX_TLS", raising=False)
    else:
        pytest.skip("needs process_vm_readv, which this sandbox forbids")


@functools.cache
def _may_read_other_processes():
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    if sys.platform != "linux" or (yama.exists() and int(yama.read_text()) > 1):
        return False
    nothing = ctypes.c_ulong(0)
    return ctypes.CDLL(None).process_vm_readv(0, None, nothing, None, nothing, nothing) == 0
