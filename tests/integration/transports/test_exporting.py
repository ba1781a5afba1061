"""Regions, the choice of transport, and what is left afterwards."""

import contextlib
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import threading

import numpy as np
import psutil
import pytest
import torch

from kvrelay_proto.errors import StartupError
from node_runtime.kv_transfer.transports import (
    Exporter,
    Region,
    Spans,
    TransportError,
    allocate_region,
    check_transport,
    connect,
    local_copy,
    shm,
)
from node_runtime.memory.shared_memory import find_shared
from tests.integration.transports.exporting_process import HOST, NBYTES, ExportingProcess, contents

CPU = torch.device("cpu")


def copy_of(region, transport="auto"):
    """The transport that was used, and the bytes that it brought."""
    local = allocate_region(region.nbytes, CPU)
    with (
        contextlib.closing(Exporter(region, HOST, transport)) as exporter,
        contextlib.closing(connect(exporter.endpoints, HOST, local, transport, 30)) as reader,
    ):
        reader.read(np.arange(region.nbytes), np.arange(region.nbytes), 1)
    return reader.name, local.bytes


def test_a_region_is_the_callers_own_memory():
    tensor = torch.ones(3, 4, dtype=torch.bfloat16)
    Region.of(tensor[1:]).bytes.zero_()
    assert tensor.sum(dim=1).tolist() == [4, 0, 0]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([torch.ones(3, 4).T], "not contiguous"),
        ([torch.ones(0)], "not empty"),
        ([torch.ones(2), torch.ones(3)], "must match"),
        ([torch.ones(2, device="meta")], "not on meta"),
    ],
)
def test_unsuitable_tensors_are_refused(tensors, message):
    with pytest.raises(ValueError, match=message):
        Region.of(*tensors)


def test_private_memory_goes_over_tcp_with_a_warning_if_shm_was_asked_for(caplog):
    region = Region.of(torch.arange(50.0))
    assert copy_of(region)[0] == "tcp" and not caplog.text
    name, copied = copy_of(region, "shm")
    assert name == "tcp" and torch.equal(copied, region.bytes)
    assert "cannot offer shm" in caplog.text and "private" in caplog.text


def test_a_view_of_allocated_memory_is_still_shared():
    view = allocate_region(9000, CPU).bytes[5000:5100].fill_(9)
    name, copied = copy_of(Region.of(view))
    assert name == "shm" and torch.equal(copied, view)


def test_readers_are_given_a_descriptor_that_cannot_write():
    region = allocate_region(4096, CPU)
    with pytest.raises(PermissionError):
        mmap.mmap(find_shared(region.bytes).descriptor, 4096)


def test_shared_memory_works_without_linux_calls(monkeypatch):
    monkeypatch.setattr(shm, "_HAS_ABSTRACT_SOCKETS", False)
    monkeypatch.setattr(local_copy, "_vector_copier", lambda: None)
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    region = allocate_region(1000, CPU)
    region.bytes.random_()
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket
        monkeypatch.setattr(tempfile, "tempdir", folder)
        name, copied = copy_of(region)
        assert not os.listdir(folder)  # noqa: PTH208
    assert name == "shm" and torch.equal(copied, region.bytes)


def test_a_large_copy_is_divided_among_threads(monkeypatch):
    monkeypatch.setattr(local_copy, "_BYTES_PER_THREAD", 1 << 20)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    source, target = contents(), np.zeros(NBYTES, dtype=np.uint8)
    starts = np.array([0, 7, 5000, 9 << 20])
    lengths = np.diff(starts, append=NBYTES)
    local_copy.copy_on_host(Spans(starts + source.ctypes.data, starts + target.ctypes.data, lengths))
    assert np.array_equal(source, target)


@pytest.mark.parametrize(
    ("transport", "device", "message"),
    [
        ("cuda-ipc", "cpu", "cannot move cpu memory. Use one of: auto, shm, nixl, tcp"),
        ("shm", "cuda:0", "cannot move cuda memory. Use one of: auto, cuda-ipc, nixl, tcp"),
        ("pigeon", "cpu", "does not exist"),
    ],
)
def test_a_transport_that_cannot_apply_names_those_that_can(transport, device, message):
    with pytest.raises(StartupError, match=message):
        check_transport(transport, torch.device(device))


def test_an_exporter_checks_its_transport_and_listens_only_where_it_is_told():
    region = allocate_region(64, CPU)
    with pytest.raises(StartupError, match="cuda-ipc"):
        Exporter(region, HOST, "cuda-ipc")
    before = set(psutil.Process().net_connections("tcp"))
    with contextlib.closing(Exporter(region, HOST, "tcp")) as exporter:
        opened = set(psutil.Process().net_connections("tcp")) - before
        assert [each.laddr.ip for each in opened if each.status == psutil.CONN_LISTEN] == [HOST]
        assert list(exporter.endpoints) == ["tcp"]


def test_closing_leaves_no_thread_or_descriptor_and_ends_tcp_readers():
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    region = allocate_region(4096, CPU)
    exporter = Exporter(region, HOST, "auto")
    over_shm, over_tcp = (connect(exporter.endpoints, HOST, region, name, 30) for name in ("shm", "tcp"))
    exporter.close()
    exporter.close()
    with pytest.raises(TransportError):
        over_tcp.read(np.array([0]), np.array([1]), 64)
    over_shm.close()
    over_tcp.close()
    del region
    assert set(threading.enumerate()) <= threads
    assert psutil.Process().num_fds() <= descriptors


def test_too_small_a_dev_shm_gives_private_memory_and_tcp(capfd):
    mount = 'mount -t tmpfs -o size=13m tmpfs /dev/shm && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs the privilege to mount a tmpfs in a private namespace")
    local = allocate_region(NBYTES, CPU)
    with (
        ExportingProcess(ballast_bytes=NBYTES, wrapper=wrapper) as exporter,
        exporter.reader(local) as reader,
    ):
        reader.read(np.array([0]), np.array([0]), NBYTES)
    assert reader.name == "tcp" and np.array_equal(local.bytes.numpy(), contents())
    assert "enlarge /dev/shm" in capfd.readouterr().err


def test_imports_stay_light():
    program = (
        "import sys, node_runtime.hardware.cuda_driver as driver; driver.device_count();"
        "assert 'torch' not in sys.modules;"
        "import node_runtime.kv_transfer.transports; "
        "assert not {'node_runtime.kv_transfer.transports.cuda_copy_kernel', 'nixl'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
