"""TCP: works between any two hosts and devices. The reader names spans, and the exporter sends them."""

import contextlib
import errno
import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from dataclasses import dataclass, field

import numpy as np

from kvrelay_common.tls import MEMBER_NAME, MutualTls
from node_runtime.hardware.host_limits import usable_cores
from node_runtime.kv_transfer.transports import frames
from node_runtime.kv_transfer.transports.connection import Connection, TlsConnection, Wrap, dial
from node_runtime.kv_transfer.transports.errors import TransportError
from node_runtime.kv_transfer.transports.listener import Listener
from node_runtime.kv_transfer.transports.reader import Reader
from node_runtime.kv_transfer.transports.spans import Spans, check_spans
from node_runtime.kv_transfer.transports.tcp_buffers import (
    cut_frames,
    max_frame_bytes,
    pooled_buffers,
    prepare_buffers,
)
from node_runtime.memory.region import Extent, Region

_WIRE_INTEGER = np.dtype("<i8")
_MAX_LANES = 8
# A smaller share is not worth waking another thread at each end.
_MIN_LANE_BYTES = 8 << 20
# Enough for the two ends to work on different frames for most of a read.
_FRAMES_PER_LANE = 4


@dataclass(frozen=True)
class TcpEndpoint:
    port: int
    secret: bytes = field(repr=False)
    parts: int
    part_bytes: int
    most_frame_bytes: int


def parse_request(request: frames.Request, source: Extent) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and lengths that a reader asks for, once they are known to be safe to send."""
    count, excess = divmod(len(request.offsets), _WIRE_INTEGER.itemsize)
    if excess or len(request.lengths) != len(request.offsets) or not 0 < count <= frames.MAX_REQUEST_SPANS:
        raise TransportError(f"a request must hold 1 to {frames.MAX_REQUEST_SPANS} whole spans")
    offsets = np.frombuffer(request.offsets, _WIRE_INTEGER)
    lengths = np.frombuffer(request.lengths, _WIRE_INTEGER)
    check_spans(source, "source", offsets, lengths)
    if lengths.max() > frames.MAX_DATA_BYTES:
        raise TransportError(f"a span may not be longer than {frames.MAX_DATA_BYTES} bytes")
    return offsets, lengths


class TcpExport:
    def __init__(
        self, region: Region, host: str, tls: MutualTls | None = None, ports: range = range(1)
    ) -> None:
        self._region = region
        prepare_buffers(region.device)
        wrap: Wrap = functools.partial(TlsConnection, context=tls.accepting) if tls else Connection
        self._listener = self._listen(host, ports, wrap)
        self.endpoint = TcpEndpoint(
            self._listener.address[1], self._listener.secret, *region.extent, max_frame_bytes(region.device)
        )

    def _listen(self, host: str, ports: range, wrap: Wrap) -> Listener:
        for port in ports:
            try:
                return Listener((host, port), self._serve, wrap=wrap)
            except (OSError, ValueError) as error:
                if getattr(error, "errno", None) != errno.EADDRINUSE:
                    raise TransportError(
                        f"cannot listen on {host!r}: {error}. Give an address of this machine"
                    ) from None
        raise TransportError(f"no port from {ports[0]} to {ports[-1]} is free on {host}. Widen --port-range")

    def close(self) -> None:
        self._listener.close()

    def _serve(self, connection: Connection) -> None:
        connection.send(frames.Welcome())
        while connection.await_more():
            request = connection.receive(frames.Request, frames.MAX_REQUEST_BYTES)
            offsets, lengths = parse_request(request, self._region.extent)
            if not frames.MAX_DATA_BYTES <= request.frame_bytes <= max_frame_bytes(self._region.device):
                raise TransportError(f"it cannot send frames of {request.frame_bytes} bytes")
            with pooled_buffers(self._region.device) as buffers:
                buffers.send(connection, self._region, cut_frames(offsets, lengths, request.frame_bytes))


class TcpReader(Reader):
    """Splits a long read among several connections (lanes), since one core at either end limits each."""

    name = "tcp"

    def __init__(
        self, encoded: bytes, host: str, local: Region, timeout: float, tls: MutualTls | None = None
    ) -> None:
        endpoint = frames.decode(encoded, TcpEndpoint)
        if not endpoint.parts or not endpoint.part_bytes:
            raise TransportError("the endpoint describes no memory")
        super().__init__(Extent(endpoint.parts, endpoint.part_bytes), local)
        wrap = (
            functools.partial(TlsConnection, context=tls.dialling, server_name=MEMBER_NAME) if tls else None
        )
        open_connection = functools.partial(dial, (host, endpoint.port), timeout, wrap=wrap)
        prepare_buffers(local.device)
        max_bytes = min(endpoint.most_frame_bytes, max_frame_bytes(local.device))
        self._lanes = [_Lane(open_connection, endpoint.secret, max_bytes) for _ in range(max_lanes())]
        self._threads = ThreadPoolExecutor(len(self._lanes), thread_name_prefix="kv-receive")
        self._lanes[0].connect()  # the others wait for a read that needs them

    def _copy(self, spans: Spans, target: Region) -> None:
        spans = spans.coalesced(self.source, target.extent).split(frames.MAX_DATA_BYTES)
        shares = spans.shares(min(len(self._lanes), max(1, int(spans.lengths.sum()) // _MIN_LANE_BYTES)))
        for lane in self._lanes:
            lane.stopped = False
        self._open_target()  # a close() may have stopped them a moment ago
        if len(shares) == 1:
            self._lanes[0].read(spans, target)
            return
        reads: list[Future[None]] = []
        try:
            for lane, share in zip(self._lanes, shares, strict=False):
                reads.append(self._threads.submit(lane.read, share, target))
            for read in as_completed(reads):
                read.result()
        except BaseException:
            self._interrupt()
            wait(reads)  # until then they may write the target
            for lane in self._lanes:
                lane.disconnect()
            raise

    def _interrupt(self) -> None:
        for lane in self._lanes:
            lane.stop()

    def _release(self) -> None:
        self._threads.shutdown()
        for lane in self._lanes:
            lane.disconnect()
        self._lanes = []


def max_lanes() -> int:
    return max(1, min(_MAX_LANES, usable_cores() // 2))


class _Lane:
    """One connection. Any thread may call `stop`. The other methods are for one thread at a time."""

    def __init__(
        self, open_connection: Callable[[], Connection], secret: bytes, max_frame_bytes: int
    ) -> None:
        self.stopped = False
        self._open_connection = open_connection
        self._secret = secret
        self._max_frame_bytes = max_frame_bytes
        self._connection: Connection | None = None

    def connect(self) -> Connection:
        if self._connection is None:
            self._connection = self._open_connection()
            try:
                if self.stopped:  # during the dial, there was nothing to interrupt
                    raise TransportError("the tcp reader is closed")
                self._connection.handshake(self._secret)
            except BaseException:
                self.disconnect()
                raise
        return self._connection

    def read(self, spans: Spans, target: Region) -> None:
        connection, min_bytes = self.connect(), frames.MAX_DATA_BYTES
        wanted = -(-int(spans.lengths.sum()) // (_FRAMES_PER_LANE * min_bytes)) * min_bytes
        frame_bytes = max(min_bytes, min(wanted, self._max_frame_bytes))
        try:
            for batch in spans.batches(frames.MAX_REQUEST_SPANS):
                offsets, lengths = (
                    each.astype(_WIRE_INTEGER).tobytes() for each in (batch.sources, batch.lengths)
                )
                connection.send(frames.Request(offsets, lengths, frame_bytes))
                with pooled_buffers(target.device) as buffers:
                    buffers.receive(connection, target, cut_frames(batch.targets, batch.lengths, frame_bytes))
        except BaseException:
            self.disconnect()  # the rest of this reply must not be taken for the next
            raise

    def stop(self) -> None:
        self.stopped = True
        if connection := self._connection:
            connection.interrupt()

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with contextlib.suppress(OSError):
                connection.close()
