"""A region that NIXL reads into. All its readers share one agent, so it is registered only once.

NIXL cannot cancel a read: one that was given up still lands when a frozen peer wakes. A failed read therefore
spoils the agent. It is closed as soon as the other reads on it have ended, only then is the failure raised,
and later reads get a new one.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from node_runtime.kv_transfer.transports.errors import TransportError, TransportTimeout
from node_runtime.kv_transfer.transports.nixl_agent import Agent, Memory
from node_runtime.kv_transfer.transports.region import Region
from node_runtime.kv_transfer.transports.spans import Spans

_SCRATCH_BYTES = 4096
_SHORTEST_NAP_SECONDS, _LONGEST_NAP_SECONDS = 50e-6, 1e-3
# A live peer finishes a request well within this, which spares the agent when a reader is closed.
_GRACE_SECONDS = 1.0


class Peer(NamedTuple):
    metadata: bytes
    memory: Memory


class Spoilt(Exception):
    """Nothing was started. Ask for the region's target again."""


class Target:
    def __init__(self, region: Region, net_devices: str) -> None:
        with torch.inference_mode(False):
            self._scratch = Region.of(torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device=region.device))
        self._agent: Agent | None = Agent([region, self._scratch], net_devices)
        self._changed = threading.Condition()  # it guards the agent too
        self._names: dict[Peer, bytes] = {}
        self._users: dict[object, Peer] = {}
        self._reads = 0
        self.spoilt = False

    def scratch_span(self, source: int, most_bytes: int) -> Spans:
        """A small read that touches nothing of the region, to try a connection with."""
        return Spans(
            np.array([source]), self._scratch.part_addresses, np.array([min(most_bytes, _SCRATCH_BYTES)])
        )

    def read(
        self, user: object, peer: Peer, addresses: Spans, timeout: float, closed: Callable[[], bool]
    ) -> None:
        """One request. However it ends, nothing is writing its targets any more."""
        with self._changed:
            if self.spoilt or not (agent := self._agent):
                raise Spoilt
            self._users[user] = peer
            if peer not in self._names:
                self._names[peer] = agent.meet(peer.metadata)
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
                self.spoilt |= not finished
                self._close_if_spoilt()
                if not finished:
                    self._changed.wait_for(lambda: not self._agent)

    def leave(self, user: object) -> None:
        """Lets go of the user's peer, whose memory a mapping may keep allocated."""
        with self._changed:
            peer = self._users.pop(user, None)
            if self._agent and peer in self._names and peer not in self._users.values():
                self._agent.forget(self._names.pop(peer))
            self.spoilt |= not self._users
            self._close_if_spoilt()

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
            time.sleep(min(max(waited / 16, _SHORTEST_NAP_SECONDS), _LONGEST_NAP_SECONDS))

    def _close_if_spoilt(self) -> None:
        if self.spoilt and not self._reads and (agent := self._agent):
            self._agent = None
            self._changed.notify_all()
            agent.close()


# Readers hold a target, and only for as long as its region lives.
_targets: weakref.WeakKeyDictionary[Region, weakref.WeakValueDictionary[str, Target]] = (
    weakref.WeakKeyDictionary()
)
_targets_lock = threading.Lock()


def target_for(region: Region, net_devices: str) -> Target:
    with _targets_lock:
        by_devices = _targets.setdefault(region, weakref.WeakValueDictionary())
        target = by_devices.get(net_devices)
        if not target or target.spoilt:
            target = by_devices[net_devices] = Target(region, net_devices)
        return target
