"""NIXL over UCX: the reader fetches straight from the exporter's memory, by RDMA between hosts."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from node_runtime.kv_transfer.transports import frames
from node_runtime.kv_transfer.transports.connection import Connection, dial
from node_runtime.kv_transfer.transports.errors import TransportError, TransportTimeout
from node_runtime.kv_transfer.transports.nixl_agent import Agent, Memory
from node_runtime.kv_transfer.transports.nixl_target import Peer, Spoilt, Target, target_for
from node_runtime.kv_transfer.transports.reader import Reader
from node_runtime.kv_transfer.transports.region import Region, locate
from node_runtime.kv_transfer.transports.spans import Extent, Spans, pack
from node_runtime.kv_transfer.transports.tcp import TcpEndpoint
from node_runtime.kv_transfer.transports.ucx_devices import devices_for

log = logging.getLogger(__name__)

# NIXL shows no progress within a request, so each must fit the time-out even on a slow network.
_MAX_REQUEST_BYTES = 128 << 20
_MAX_REQUEST_SPANS = 16384


@dataclass(frozen=True)
class NixlEndpoint:
    metadata: bytes = field(repr=False)
    device_type: str
    device_index: int
    part_bytes: int
    addresses: list[int]
    # Of the same exporter's TCP transport, where a reader first makes sure that it is alive.
    port: int
    secret: bytes = field(repr=False)


class NixlExport:
    def __init__(self, region: Region, host: str, tcp: TcpEndpoint, ports: range = range(1)) -> None:
        if ports[0]:  # for the whole process, because its readers listen too
            os.environ.setdefault("UCX_TCP_PORT_RANGE", f"{ports[0]}-{ports[-1]}")
        net_devices = os.environ.get("UCX_NET_DEVICES") or devices_for(host)
        self._agent = Agent([region], net_devices)
        self._region = region
        self.endpoint = NixlEndpoint(
            self._agent.metadata(),
            *Memory.of(region.device),
            region.extent.part_bytes,
            region.part_addresses.tolist(),
            tcp.port,
            tcp.secret,
        )
        if net_devices != "lo":
            log.warning(
                "NIXL listens on these network devices: %s. It checks no token and encrypts nothing, so let "
                "only this cluster's machines reach them.",
                net_devices,
            )

    def close(self) -> None:
        self._agent.close()


class NixlReader(Reader):
    name = "nixl"

    def __init__(self, encoded: bytes, host: str, local: Region, timeout: float) -> None:
        endpoint = frames.decode(encoded, NixlEndpoint)
        if not endpoint.addresses or not endpoint.part_bytes or max(endpoint.addresses) >= 1 << 62:
            raise TransportError("the endpoint describes no memory")
        super().__init__(Extent(len(endpoint.addresses), endpoint.part_bytes), local)
        self._peer = Peer(endpoint.metadata, Memory(endpoint.device_type, endpoint.device_index))
        self._part_addresses = np.array(endpoint.addresses, dtype=np.int64)
        self._address, self._secret, self._timeout = (host, endpoint.port), endpoint.secret, timeout
        self._targets: weakref.WeakKeyDictionary[Region, Target] = weakref.WeakKeyDictionary()
        self._user = object()  # not self, which a target would then keep alive
        self._greeting: Connection | None = None
        self._net_devices = self._greet()
        self._in_doubt = False
        try:
            self._request(
                local, lambda target: target.scratch_span(endpoint.addresses[0], endpoint.part_bytes)
            )
        except TransportError as error:
            self._release()
            if isinstance(error, TransportTimeout):
                raise
            raise TransportError(
                f"{error}. UCX may have no direct path to the peer, such as RDMA. "
                "UCX_LOG_LEVEL=info says more"
            ) from None

    def _greet(self) -> str:
        """Fails on a dead or frozen peer without spoiling the agent. Returns the devices that lead to it."""
        with contextlib.closing(dial(self._address, self._timeout)) as connection:
            self._greeting = connection
            self._open_target()  # a close() during the dial found nothing to interrupt
            connection.greet(self._secret)
            return devices_for(connection.hosts()[0])

    def _copy(self, spans: Spans, target: Region) -> None:
        if self._in_doubt:
            self._greet()
        self._in_doubt = True
        spans = spans.joined(self.source, target.extent).split(_MAX_REQUEST_BYTES)
        sources = locate(spans.sources, self._part_addresses, self.source.part_bytes)
        addresses = Spans(sources, target.addresses(spans.targets), spans.lengths)
        for batch in pack(addresses.lengths, _MAX_REQUEST_BYTES, _MAX_REQUEST_SPANS):
            self._open_target()
            self._request(target, lambda _: addresses[batch])  # noqa: B023
        self._in_doubt = False

    def _request(self, region: Region, addresses_for: Callable[[Target], Spans]) -> None:
        while True:
            target = self._targets[region] = target_for(region, self._net_devices)
            with contextlib.suppress(Spoilt):
                target.read(
                    self._user, self._peer, addresses_for(target), self._timeout, lambda: self._closed
                )
                return

    def _interrupt(self) -> None:
        if connection := self._greeting:
            connection.interrupt()

    def _release(self) -> None:
        while self._targets:
            self._targets.popitem()[1].leave(self._user)
