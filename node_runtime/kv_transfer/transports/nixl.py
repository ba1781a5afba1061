"""NIXL over UCX: the reader fetches straight from the exporter's memory, by RDMA between hosts."""

import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from node_runtime.kv_transfer.transports import frames
from node_runtime.kv_transfer.transports.connection import Connection, dial
from node_runtime.kv_transfer.transports.errors import TransportError, TransportTimeout
from node_runtime.kv_transfer.transports.nixl_agent import Agent, Memory, devices_for
from node_runtime.kv_transfer.transports.reader import Reader
from node_runtime.kv_transfer.transports.spans import Spans, pack
from node_runtime.kv_transfer.transports.tcp import TcpEndpoint
from node_runtime.memory.region import Extent, Region, locate

log = logging.getLogger(__name__)

_SCRATCH_BYTES = 4096
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 50e-6, 1e-3
# A live peer finishes a request well within this, so closing a reader seldom retires the agent.
_GRACE_SECONDS = 1.0
# NIXL shows no progress within a request, so each must fit the time-out even on a slow network.
_MAX_REQUEST_BYTES = 128 << 20
_MAX_REQUEST_SPANS = 16384


class _Peer(NamedTuple):
    metadata: bytes
    memory: Memory


class _AgentRetired(Exception):
    """The read was not started. Ask for the region's agent again."""


class _SharedAgent:
    """The agent that all readers into one region share, so that the region is registered only once.

    NIXL cannot cancel a read: an abandoned one still writes when a frozen peer wakes. A failed read therefore
    retires the agent. It is closed once its other reads have ended, only then is the failure raised, and
    later reads get a new agent.
    """

    def __init__(self, region: Region, net_devices: str) -> None:
        with torch.inference_mode(False):
            self._scratch = Region.of(torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device=region.device))
        self._agent: Agent | None = Agent([region, self._scratch], net_devices)
        self._changed = threading.Condition()  # it guards the agent too
        self._names: dict[_Peer, bytes] = {}
        self._peers: dict[object, _Peer] = {}
        self._reads = 0
        self.is_retired = False

    def scratch_span(self, source: int, max_bytes: int) -> Spans:
        """A small read that touches nothing of the region, to try a connection with."""
        return Spans(
            np.array([source]), self._scratch.part_addresses, np.array([min(max_bytes, _SCRATCH_BYTES)])
        )

    def read(
        self, reader: object, peer: _Peer, addresses: Spans, timeout: float, closed: Callable[[], bool]
    ) -> None:
        """Makes one request. However it ends, nothing writes to its targets afterwards."""
        with self._changed:
            if self.is_retired or not (agent := self._agent):
                raise _AgentRetired
            self._peers[reader] = peer
            if peer not in self._names:
                self._names[peer] = agent.add_peer(peer.metadata)
            request = agent.prepare_read(self._names[peer], peer.memory, addresses)
            self._reads += 1
        finished = False
        try:
            with self._changed:
                agent.post(request)
            self._await(agent, request, timeout, closed)
            finished = True
        finally:
            with self._changed:
                agent.release(request)
                self._reads -= 1
                self.is_retired |= not finished
                self._close_if_retired()
                if not finished:
                    self._changed.wait_for(lambda: not self._agent)

    def remove_reader(self, reader: object) -> None:
        """Disconnects from the reader's peer, since a mapping could keep the peer's memory allocated."""
        with self._changed:
            peer = self._peers.pop(reader, None)
            if self._agent and peer in self._names and peer not in self._peers.values():
                self._agent.remove_peer(self._names.pop(peer))
            self.is_retired |= not self._peers
            self._close_if_retired()

    def _await(self, agent: Agent, request: int, timeout: float, closed: Callable[[], bool]) -> None:
        began = time.monotonic()
        while True:
            waited = time.monotonic() - began
            with self._changed:
                if agent.is_done(request):
                    return
            if waited > _GRACE_SECONDS and closed():
                raise TransportError("the nixl reader is closed")
            if waited > timeout:
                raise TransportTimeout(f"the peer was silent for {timeout:g} s")
            time.sleep(min(max(waited / 16, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))

    def _close_if_retired(self) -> None:
        if self.is_retired and not self._reads and (agent := self._agent):
            self._agent = None
            self._changed.notify_all()
            agent.close()


# By region and network devices. Only readers keep an agent alive, and only for as long as its region lives.
_agents: weakref.WeakKeyDictionary[Region, weakref.WeakValueDictionary[str, _SharedAgent]] = (
    weakref.WeakKeyDictionary()
)
_agents_lock = threading.Lock()


def _shared_agent_for(region: Region, net_devices: str) -> _SharedAgent:
    with _agents_lock:
        by_devices = _agents.setdefault(region, weakref.WeakValueDictionary())
        agent = by_devices.get(net_devices)
        if not agent or agent.is_retired:
            agent = by_devices[net_devices] = _SharedAgent(region, net_devices)
        return agent


@dataclass(frozen=True)
class NixlEndpoint:
    metadata: bytes = field(repr=False)
    device_type: str
    device_index: int
    part_bytes: int
    addresses: list[int]
    # The same exporter's TCP transport, where a reader first checks that the exporter is alive.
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
        self._peer = _Peer(endpoint.metadata, Memory(endpoint.device_type, endpoint.device_index))
        self._part_addresses = np.array(endpoint.addresses, dtype=np.int64)
        self._address, self._secret, self._timeout = (host, endpoint.port), endpoint.secret, timeout
        self._agents: weakref.WeakKeyDictionary[Region, _SharedAgent] = weakref.WeakKeyDictionary()
        self._reader_key = object()  # not self, which the agent would then keep alive
        self._checking: Connection | None = None
        self._net_devices = self._check_alive()
        self._last_read_failed = False
        try:
            self._request(local, lambda agent: agent.scratch_span(endpoint.addresses[0], endpoint.part_bytes))
        except TransportError as error:
            self._release()
            if isinstance(error, TransportTimeout):
                raise
            raise TransportError(
                f"{error}. UCX may have no direct path to the peer, such as RDMA. "
                "UCX_LOG_LEVEL=info says more"
            ) from None

    def _check_alive(self) -> str:
        """Fails on a dead or frozen peer without retiring the agent. Returns the devices that lead to it."""
        with contextlib.closing(dial(self._address, self._timeout)) as connection:
            self._checking = connection
            self._open_target()  # a close() during the dial found nothing to interrupt
            connection.handshake(self._secret)
            return devices_for(connection.hosts()[0])

    def _copy(self, spans: Spans, target: Region) -> None:
        if self._last_read_failed:
            self._check_alive()
        self._last_read_failed = True
        spans = spans.coalesced(self.source, target.extent).split(_MAX_REQUEST_BYTES)
        sources = locate(spans.sources, self._part_addresses, self.source.part_bytes)
        addresses = Spans(sources, target.addresses(spans.targets), spans.lengths)
        for batch in pack(addresses.lengths, _MAX_REQUEST_BYTES, _MAX_REQUEST_SPANS):
            self._open_target()
            self._request(target, lambda _: addresses[batch])  # noqa: B023
        self._last_read_failed = False

    def _request(self, region: Region, addresses_for: Callable[[_SharedAgent], Spans]) -> None:
        while True:
            agent = self._agents[region] = _shared_agent_for(region, self._net_devices)
            with contextlib.suppress(_AgentRetired):
                agent.read(
                    self._reader_key, self._peer, addresses_for(agent), self._timeout, lambda: self._closed
                )
                return

    def _interrupt(self) -> None:
        if connection := self._checking:
            connection.interrupt()

    def _release(self) -> None:
        while self._agents:
            self._agents.popitem()[1].remove_reader(self._reader_key)
