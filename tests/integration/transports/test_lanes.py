"""A long TCP read, shared among several connections."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from node_runtime.kv_transfer.transports import (
    Exporter,
    Spans,
    TransportError,
    allocate_region,
    connect,
    frames,
    tcp,
)
from node_runtime.kv_transfer.transports.connection import Connection
from tests.integration.transports.exporting_process import HOST, NBYTES, altered, contents

PAGE = 64 << 10
PAGES = np.arange(NBYTES // PAGE)
LANES = 4


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def link(request, monkeypatch, device):
    exporter = request.getfixturevalue(f"{device}_exporter")
    monkeypatch.setattr(tcp, "max_lanes", lambda: LANES)
    monkeypatch.setattr(tcp, "_MIN_LANE_BYTES", 1 << 20)
    local = allocate_region(NBYTES, torch.device(device))
    with exporter.reader(local, "tcp") as reader:
        yield reader, local


def holds(local, order):
    return np.array_equal(local.bytes.cpu().numpy().reshape(-1, PAGE), contents().reshape(-1, PAGE)[order])


def test_shares_keep_every_span_in_order_and_are_even():
    rng = np.random.default_rng(0)
    for count, size in itertools.product(range(1, 9), (1, 2, 7, 100)):
        lengths = rng.integers(1, 50, size)
        shares = Spans(np.arange(size), np.arange(size), lengths).shares(count)
        assert len(shares) <= count and all(map(len, shares))
        assert np.concatenate([share.sources for share in shares]).tolist() == list(range(size))
        assert max(share.lengths.sum() for share in shares) <= lengths.sum() / count + lengths.max()


def test_connections_carry_their_shares_at_once_and_a_short_read_takes_one(link, monkeypatch):
    reader, local = link
    together, used, receive = threading.Barrier(LANES), set(), Connection.receive_data

    def wait_for_all(connection, buffers):
        if connection not in used:
            used.add(connection)
            together.wait(30)
        receive(connection, buffers)

    reader.read(PAGES[:4], PAGES[:4], PAGE)
    assert sum(lane._connection is not None for lane in reader._lanes) == 1
    monkeypatch.setattr(Connection, "receive_data", wait_for_all)
    for order in (PAGES, np.random.default_rng(0).permutation(PAGES)):
        reader.read(order, PAGES, PAGE)
        assert holds(local, order) and len(used) == LANES


def test_a_failure_is_raised_only_once_every_connection_has_stopped_writing(link, monkeypatch):
    reader, local = link
    turns, receive = itertools.count(), Connection.receive_data
    slow_began, go_on = threading.Event(), threading.Event()

    def one_slow_and_one_broken(connection, buffers):
        turn = next(turns)
        if turn == 0:
            slow_began.set()
            go_on.wait(30)
        elif turn == 1:
            slow_began.wait(30)
            raise TransportError("the first fault")
        receive(connection, buffers)

    monkeypatch.setattr(Connection, "receive_data", one_slow_and_one_broken)
    with ThreadPoolExecutor(1) as worker:
        reading = worker.submit(reader.read, PAGES[::-1], PAGES, PAGE)
        with contextlib.suppress(Exception):
            reading.exception(0.2)
        returned_early = reading.done()
        go_on.set()
        assert "the first fault" in str(reading.exception()) and not returned_early
    reader.read(PAGES, PAGES, PAGE)
    assert holds(local, PAGES)


def test_frames_grow_with_the_read_as_far_as_the_exporter_offers(monkeypatch, device):
    monkeypatch.setattr(tcp, "max_lanes", lambda: 1)
    monkeypatch.setattr(tcp, "max_frame_bytes", lambda device: 16 << 20)
    sizes, receive = [], Connection.receive_data
    monkeypatch.setattr(
        Connection,
        "receive_data",
        lambda self, into: (sizes.append(sum(map(len, into)) >> 20), receive(self, into)),
    )
    source, local = (allocate_region(72 << 20, torch.device(device)) for _ in range(2))
    source.bytes.view(torch.int32).copy_(torch.arange(source.nbytes // 4))
    source.synchronize()
    order = np.random.default_rng(0).permutation(source.nbytes // PAGE)

    def frames_of(endpoint, mebibytes):
        sizes.clear()
        pages = order[: (mebibytes << 20) // PAGE]
        local.bytes.zero_()
        local.synchronize()
        with contextlib.closing(connect({"tcp": endpoint}, HOST, local, "tcp", 30)) as reader:
            reader.read(pages, np.arange(len(pages)), PAGE)
        assert torch.equal(local.bytes.view(-1, PAGE)[: len(pages)], source.bytes.view(-1, PAGE)[pages])
        return sizes

    with contextlib.closing(Exporter(source, HOST, "tcp")) as exporter:
        offered = exporter.endpoints["tcp"]
        assert frames_of(offered, 72) == [16, 16, 16, 16, 8]
        assert frames_of(offered, 32) == [8, 8, 8, 8]
        assert frames_of(offered, 3) == [2, 1]
        assert frames_of(altered(offered, tcp.TcpEndpoint, most_frame_bytes=2 << 20), 8) == [2, 2, 2, 2]
        with contextlib.closing(connect({"tcp": offered}, HOST, local, "tcp", 30)) as reader:
            monkeypatch.setattr(tcp, "max_frame_bytes", lambda device: frames.MAX_DATA_BYTES)
            with pytest.raises(TransportError, match="cannot send frames"):
                reader.read(order, order, PAGE)
