"""Exporters that die or freeze, and bytes that go wrong on the way."""

import contextlib
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from node_runtime.kv_transfer.transports import (
    TransportError,
    TransportTimeout,
    allocate_region,
    connect,
    frames,
)
from node_runtime.kv_transfer.transports.connection import dial
from node_runtime.kv_transfer.transports.shm import ShmEndpoint
from node_runtime.kv_transfer.transports.tcp import TcpEndpoint
from tests.integration.transports.exporting_process import (
    HOST,
    NBYTES,
    ExportingProcess,
    altered,
    contents,
    frozen,
)

PAGE = 1 << 20
PAGES = np.arange(NBYTES // PAGE)


@pytest.fixture
def local():
    return allocate_region(NBYTES, torch.device("cpu"))


class Relay:
    """Stands between a reader and the exporter, and damages the first connection at one byte of the reply."""

    def __init__(self, exporter, fault, position):
        endpoint = exporter.endpoints["whole"]["tcp"]
        self._upstream = (HOST, frames.decode(endpoint, TcpEndpoint).port)
        self._server = socket.create_server((HOST, 0))
        self.endpoints = {"tcp": altered(endpoint, TcpEndpoint, port=self._server.getsockname()[1])}
        self.reached = threading.Event()
        threading.Thread(target=self._run, args=(fault, position), daemon=True).start()

    def _run(self, fault, position):
        with self._server:
            for _ in range(1 if fault == "stall" else 2):
                with (
                    self._server.accept()[0] as reader,
                    socket.create_connection(self._upstream) as exporter,
                    contextlib.suppress(ConnectionError),
                ):
                    self._forward(reader, exporter, fault, position)
                position = -1

    def _forward(self, reader, exporter, fault, position):
        while True:
            ready = select.select([reader, exporter], [], [])[0][0]
            if not (data := bytearray(ready.recv(1 << 16))):
                return
            if ready is reader:
                exporter.sendall(data)
                continue
            if 0 <= position < len(data):
                self.reached.set()
                if fault == "stall":
                    reader.recv(1)
                if fault != "flip":
                    return
                data[position] ^= 1
            position -= len(data)
            reader.sendall(data)


WELCOME_BYTES = len(frames.build_frame(frames.Welcome()))


@pytest.mark.parametrize(
    ("fault", "position", "message"),
    [
        ("flip", WELCOME_BYTES, "does not speak"),
        ("flip", WELCOME_BYTES + frames.PREFIX_BYTES + 3, "message failed its checksum"),
        ("flip", 5 * PAGE, "data frame failed its checksum"),
        ("cut", 5 * PAGE, "the connection was"),
    ],
)
def test_a_damaged_reply_fails_its_read_and_the_next_reconnects(
    cpu_exporter, local, fault, position, message
):
    relay = Relay(cpu_exporter, fault, position)
    with contextlib.closing(connect(relay.endpoints, HOST, local, "tcp", 30)) as reader:
        with pytest.raises(TransportError, match=message):
            reader.read(PAGES[::-1], PAGES, PAGE)
        reader.read(PAGES, PAGES, PAGE)
    assert np.array_equal(local.bytes.numpy(), contents())


def test_close_interrupts_a_read_that_would_wait_for_ever(cpu_exporter, local):
    relay = Relay(cpu_exporter, "stall", 3 * PAGE)
    reader = connect(relay.endpoints, HOST, local, "tcp", timeout=3600)
    with ThreadPoolExecutor(1) as worker:
        reading = worker.submit(reader.read, PAGES, PAGES, PAGE)
        assert relay.reached.wait(30)
        reader.close()
        assert isinstance(reading.exception(), TransportError)


def test_a_frozen_exporter_times_out_and_its_late_reply_is_never_used(cpu_exporter, local):
    with cpu_exporter.reader(local, "tcp", timeout=1) as reader:
        with frozen(cpu_exporter):
            with pytest.raises(TransportTimeout, match="silent for 1 s"):
                reader.read(PAGES[::-1], PAGES, PAGE)
            with pytest.raises(TransportTimeout):
                cpu_exporter.reader(local, "auto", timeout=0.1)
        reader.read(PAGES, PAGES, PAGE)
    assert np.array_equal(local.bytes.numpy(), contents())


def test_a_killed_exporter_fails_tcp_leaves_mappings_readable_and_leaves_no_file(local):
    with (
        ExportingProcess() as exporter,
        exporter.reader(local, "tcp") as over_tcp,
        exporter.reader(local, "shm") as over_shm,
    ):
        exporter.kill()
        assert not list(Path("/dev/shm").glob("kvrelay-*"))
        for message in ("the connection was", "cannot reach"):
            with pytest.raises(TransportError, match=message):
                over_tcp.read(PAGES, PAGES, PAGE)
        with pytest.raises(TransportError, match="cannot reach"):
            exporter.reader(local)
        over_shm.read(PAGES, PAGES, PAGE)
    assert np.array_equal(local.bytes.numpy(), contents())


def test_a_wrong_secret_opens_neither_transport(cpu_exporter, local, caplog):
    real = cpu_exporter.endpoints["whole"]
    endpoints = {
        "shm": altered(real["shm"], ShmEndpoint, secret=bytes(32)),
        "tcp": altered(real["tcp"], TcpEndpoint, secret=b""),
    }
    with pytest.raises(TransportError, match="wrong secret"):
        connect(endpoints, HOST, local, "auto", 30)
    assert "cannot read over shm" in caplog.text and "wrong secret" in caplog.text


def test_a_request_in_place_of_the_secret_gets_no_data(cpu_exporter):
    port = frames.decode(cpu_exporter.endpoints["whole"]["tcp"], TcpEndpoint).port
    with contextlib.closing(dial((HOST, port), 30)) as connection:
        connection.send(frames.Request(np.int64(0).tobytes(), np.int64(8).tobytes(), frames.MAX_DATA_BYTES))
        with pytest.raises(TransportError, match="refused: expected Hello"):
            connection.receive(frames.Data)


def test_an_endpoint_that_overstates_the_region_reads_nothing_beyond_it(cpu_exporter, local, caplog):
    real = cpu_exporter.endpoints["whole"]
    endpoints = {
        "shm": altered(real["shm"], ShmEndpoint, part_bytes=2 * NBYTES),
        "tcp": altered(real["tcp"], TcpEndpoint, part_bytes=2 * NBYTES),
    }
    with (
        contextlib.closing(connect(endpoints, HOST, local, "auto", 30)) as reader,
        pytest.raises(TransportError, match=r"refused: .* out of range"),
    ):
        reader.read(np.array([0, len(PAGES)]), np.array([0, 1]), PAGE)
    assert "smaller than its endpoint says" in caplog.text
    assert not local.bytes.any()


def test_an_exporter_on_another_host_is_read_over_tcp(cpu_exporter, local):
    real = cpu_exporter.endpoints["whole"]
    endpoints = {**real, "shm": altered(real["shm"], ShmEndpoint, host_id="elsewhere"), "newer": b"?"}
    with contextlib.closing(connect(endpoints, HOST, local, "auto", 30)) as reader:
        assert reader.name == "tcp"
