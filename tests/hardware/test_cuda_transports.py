"""The transports on CUDA: the CPU's cases on each route that has a GPU, and what only CUDA has."""

import contextlib
import os
import time

import numpy as np
import pytest
import torch

from node_runtime.hardware import cuda_driver
from node_runtime.kv_transfer.transports import Exporter, allocate_region, connect, frames
from node_runtime.kv_transfer.transports.cuda_ipc import CudaIpcEndpoint
from tests.integration.transports.conftest import cpu_exporter  # noqa: F401
from tests.integration.transports.exporting_process import HOST, NBYTES, ExportingProcess, contents
from tests.integration.transports.test_lanes import (  # noqa: F401
    link,
    test_a_failure_is_raised_only_once_every_connection_has_stopped_writing,
    test_connections_carry_their_shares_at_once_and_a_short_read_takes_one,
    test_frames_grow_with_the_read_as_far_as_the_exporter_offers,
)
from tests.integration.transports.test_reads import (  # noqa: F401
    open_route,
    test_bad_reads_are_refused_before_a_byte_moves,
    test_closing_during_reads_stops_them_cleanly,
    test_neighbouring_pages_in_separate_tensors_are_not_coalesced,
    test_random_page_maps_arrive_and_touch_nothing_else,
    test_several_readers_share_one_exporter,
    test_spans_of_any_length_go_into_another_region,
)
from tests.support.ucx import NIXL_IF_INSTALLED

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda:0")
FIRST = np.array([0])
ROUTES = [
    ("cuda-ipc", "cuda", "cuda"),
    ("tcp", "cuda", "cuda"),
    ("tcp", "cpu", "cuda"),
    ("tcp", "cuda", "cpu"),
    ("nixl direct", "cuda", "cuda"),
    ("nixl emulated", "cuda", "cuda"),
    ("nixl emulated", "cpu", "cuda"),
    ("nixl emulated", "cuda", "cpu"),
]


@pytest.fixture(scope="module")
def cuda_exporter():
    with ExportingProcess("cuda:0", also=NIXL_IF_INSTALLED) as process:
        yield process


@pytest.fixture(params=ROUTES, ids="-".join)
def route(request, monkeypatch):
    return open_route(request, monkeypatch)


@pytest.fixture
def device():
    return "cuda"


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


def test_expandable_segments_are_read_over_tcp(capfd):
    local = allocate_region(NBYTES, CUDA)
    env = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with ExportingProcess("cuda:0", env=env) as exporter, exporter.reader(local) as reader:
        reader.read(FIRST, FIRST, NBYTES)
    assert reader.name == "tcp" and np.array_equal(local.bytes.cpu().numpy(), contents())
    assert "expandable_segments" in capfd.readouterr().err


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
