"""What only CUDA has. The reads themselves are in test_reads.py."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from node_runtime.hardware import cuda_driver
from node_runtime.kv_transfer.transports import Exporter, allocate_region, connect, frames
from node_runtime.kv_transfer.transports.cuda_ipc import CudaIpcEndpoint
from tests.integration.transports.exporting_process import HOST, NBYTES, ROOT, ExportingProcess, contents

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda:0")
FIRST = np.array([0])


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernel runs on the device itself here")
def test_the_kernel_copies_any_length_and_alignment_in_the_interpreter():
    command = [sys.executable, "-m", "tests.integration.transports.interpreted_copy"]
    assert subprocess.run(command, cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "1"}).returncode == 0


def test_hidden_devices_are_not_counted():
    command = [sys.executable, "-c", "from node_runtime.hardware.cuda_driver import *; print(device_count())"]
    assert subprocess.check_output(command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}) == b"0\n"


@needs_cuda
def test_the_driver_agrees_with_torch():
    free, total = cuda_driver.device_memory(0)
    assert cuda_driver.device_count() == torch.cuda.device_count()
    assert 0 < free < total == torch.cuda.mem_get_info(0)[1]
    assert cuda_driver.device_uuid(0).hex() == str(torch.cuda.get_device_properties(0).uuid).replace("-", "")


def test_reads_compile_nothing(cuda_exporter, monkeypatch):
    from triton import knobs

    compiled = []
    with cuda_exporter.reader(allocate_region(NBYTES, CUDA)) as reader:
        monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details))
        for count, page_bytes in [(1, 1), (16, 65536), (17, 33), (1, 1 << 20)]:
            reader.read(np.arange(count) + 1, np.arange(count), page_bytes)
    assert reader.name == "cuda-ipc" and not compiled


def test_a_mapping_of_the_wrong_memory_fails_the_probe(cuda_exporter, caplog):
    endpoints = dict(cuda_exporter.endpoints["whole"])
    fields = vars(frames.decode(endpoints["cuda-ipc"], CudaIpcEndpoint))
    endpoints["cuda-ipc"] = frames.encode(CudaIpcEndpoint(**{**fields, "beacon": bytes(32)}))
    with contextlib.closing(connect(endpoints, HOST, allocate_region(64, CUDA), "auto", 30)) as reader:
        assert reader.name == "tcp" and "not the exporter's" in caplog.text


@needs_cuda
def test_an_exporter_in_the_same_process_is_read_over_tcp():
    source, local = allocate_region(4096, CUDA), allocate_region(4096, CUDA)
    source.bytes.fill_(7)
    torch.cuda.synchronize()
    with (
        contextlib.closing(Exporter(source, HOST, "auto")) as exporter,
        contextlib.closing(connect(exporter.endpoints, HOST, local, "auto", 30)) as reader,
    ):
        reader.read(FIRST, FIRST, 4096)
    assert reader.name == "tcp" and torch.equal(local.bytes, source.bytes)


@needs_cuda
def test_expandable_segments_are_read_over_tcp(capfd):
    local = allocate_region(NBYTES, CUDA)
    env = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with ExportingProcess("cuda:0", env=env) as exporter, exporter.reader(local) as reader:
        reader.read(FIRST, FIRST, NBYTES)
    assert reader.name == "tcp" and np.array_equal(local.bytes.cpu().numpy(), contents())
    assert "expandable_segments" in capfd.readouterr().err


@needs_cuda
def test_closing_releases_a_dead_exporters_memory():
    local, ballast = allocate_region(NBYTES, CUDA), 4 << 30
    with ExportingProcess("cuda:0", ballast) as exporter, exporter.reader(local) as reader:
        exporter.kill()
        reader.read(FIRST, FIRST, NBYTES)
        assert reader.name == "cuda-ipc" and np.array_equal(local.bytes.cpu().numpy(), contents())
        held = cuda_driver.device_memory(0)[0]
    deadline = time.monotonic() + 20
    while cuda_driver.device_memory(0)[0] - held < 0.9 * ballast:
        assert time.monotonic() < deadline, "the memory is still allocated"
        time.sleep(0.1)
