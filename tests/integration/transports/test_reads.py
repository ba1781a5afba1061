"""Every transport against a real exporting process. The hardware tests repeat these with CUDA memory."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from node_runtime.kv_transfer.transports import Region, Spans, TransportError, allocate_region
from tests.integration.transports.exporting_process import NBYTES, contents
from tests.support.ucx import choose_path

ROUTES = [
    ("shm", "cpu", "cpu"),
    ("tcp", "cpu", "cpu"),
    ("nixl direct", "cpu", "cpu"),
    ("nixl emulated", "cpu", "cpu"),
]
SOURCE = contents()


class Route:
    def __init__(self, exporter, transport, device):
        self.exporter, self.transport, self.device = exporter, transport, device
        self.local = allocate_region(NBYTES, device)

    @contextlib.contextmanager
    def reader(self, region="whole"):
        with self.exporter.reader(self.local, self.transport, region) as reader:
            assert reader.name == self.transport
            yield reader

    def received(self):
        return self.local.bytes.cpu().numpy()


@pytest.fixture(params=ROUTES, ids="-".join)
def route(request, monkeypatch):
    return open_route(request, monkeypatch)


def open_route(request, monkeypatch):
    transport, source, target = request.param
    transport, _, ucx_path = transport.partition(" ")
    if ucx_path:
        choose_path(ucx_path, monkeypatch)
    return Route(request.getfixturevalue(f"{source}_exporter"), transport, torch.device(target))


def as_pages(array, page_bytes):
    return array[: len(array) // page_bytes * page_bytes].reshape(-1, page_bytes)


def page_map(rng, pages, count, run):
    """`count` distinct pages at most, in runs of `run` neighbours."""
    firsts = rng.permutation(pages // run)[: max(count // run, 1)] * run
    return (firsts[:, None] + np.arange(run)).ravel()


@pytest.mark.parametrize(
    ("page_bytes", "count", "run"),
    [
        (1, 500, 1),
        (37, 3000, 3),
        (48, 70_000, 1),  # more than one request, and more than one launch
        (24 << 10, 300, 1),
        (64 << 10, 150, 50),
        (100_003, 60, 2),
        (3 << 20, 3, 1),  # larger than a frame
    ],
)
def test_random_page_maps_arrive_and_touch_nothing_else(route, page_bytes, count, run):
    rng = np.random.default_rng(page_bytes)
    pages = min(NBYTES // page_bytes, 200_000)
    expected = np.zeros(NBYTES, dtype=np.uint8)
    with route.reader() as reader, ThreadPoolExecutor(1) as worker:
        for _ in range(2):
            sources, targets = page_map(rng, pages, count, run), page_map(rng, pages, count, run)
            worker.submit(reader.read, sources, targets, page_bytes).result()
            as_pages(expected, page_bytes)[targets] = as_pages(SOURCE, page_bytes)[sources]
            assert np.array_equal(route.received(), expected)


def test_neighbouring_pages_in_separate_tensors_are_not_coalesced(route):
    tensors = [allocate_region(NBYTES // 4 + 64, route.device).bytes[:-64] for _ in range(4)]
    pages = np.arange(NBYTES // 4096)
    with route.exporter.reader(Region.of(*tensors), route.transport, "parts") as reader:
        assert reader.name == route.transport
        reader.read(pages, pages, 4096)
    assert np.array_equal(torch.cat(tensors).cpu().numpy(), SOURCE)


def test_spans_of_any_length_go_into_another_region(route):
    other = allocate_region(4 << 20, route.device)
    rows = [(5, 0, 11), (16, 11, 70_000), (4096, 1 << 20, (2 << 20) + 9), (NBYTES - 1, (4 << 20) - 1, 1)]
    expected = np.zeros(other.nbytes, dtype=np.uint8)
    for source, target, length in rows:
        expected[target : target + length] = SOURCE[source : source + length]
    with route.reader() as reader:
        reader.read_spans(Spans(*np.array(rows).T), other)
    assert np.array_equal(other.bytes.cpu().numpy(), expected)
    assert not route.received().any()


def test_bad_reads_are_refused_before_a_byte_moves(route):
    pages = NBYTES // 4096
    with route.reader() as reader:
        for sources, targets, page_bytes, message in [
            ([0, pages], [0, 1], 4096, f"source page {pages} is out of range"),
            ([0, 1], [0, pages], 4096, f"target page {pages} is out of range"),
            ([0, -1], [0, 1], 4096, "source page -1"),
            ([0, 1 << 52], [0, 1], 4096, "out of range"),  # its offset would wrap round to 0
            ([0, 1], [0], 4096, "2 source pages cannot fill 1"),
            ([0.5], [0], 4096, "integers"),
            ([0], [0], 0, "positive"),
        ]:
            with pytest.raises(TransportError, match=message):
                reader.read(np.array(sources), np.array(targets), page_bytes)
        with pytest.raises(TransportError, match="out of range"):
            reader.read_spans(Spans(*np.array([(0, 0, 8), (NBYTES - 4, 8, 8)]).T), route.local)
        reader.read(np.array([]), np.array([]), 4096)
        assert not route.received().any()
        reader.read(np.array([1]), np.array([0]), 4096)
    assert np.array_equal(route.received()[:4096], SOURCE[4096:8192])


def test_closing_during_reads_stops_them_cleanly(route):
    pages = np.arange(NBYTES // 4096)

    def read_until_closed():
        while True:
            reader.read(pages[::-1], pages, 4096)

    with route.reader() as reader, ThreadPoolExecutor(1) as worker:
        reader.read(pages, pages, 4096)
        reading = worker.submit(read_until_closed)
        reader.close()
        assert isinstance(reading.exception(), TransportError)
        with pytest.raises(TransportError, match="closed"):
            reader.read(pages, pages, 4096)


def test_several_readers_share_one_exporter(route):
    def read_all(_):
        local = allocate_region(NBYTES, route.device)
        with route.exporter.reader(local, route.transport) as reader:
            assert reader.name == route.transport
            reader.read(np.arange(12), np.arange(12), 1 << 20)
        return np.array_equal(local.bytes.cpu().numpy(), SOURCE)

    with ThreadPoolExecutor(3) as workers:
        assert all(workers.map(read_all, range(3)))
