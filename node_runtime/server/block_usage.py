"""The NodeHolders service: which requests hold this node's KV blocks."""

from __future__ import annotations

import time
from collections.abc import Callable

from kvrelay_proto.v1 import requests_pb2
from node_runtime.engine.backend import Backend
from node_runtime.engine.sessions import Request
from node_runtime.scheduler.sequence import State

HOLDERS_SERVICE = requests_pb2.DESCRIPTOR.services_by_name["NodeHolders"]


class Holders:
    """`holding` gives a request's state and its count of blocks."""

    def __init__(self, engine: Backend, holding: Callable[[Request], tuple[str, int]]) -> None:
        self._engine = engine
        self._holding = holding

    async def get_holders(self, call: requests_pb2.GetHoldersRequest) -> requests_pb2.NodeHoldings:
        holders = [
            self._describe(each) for session in self._engine.sessions for each in session.requests.values()
        ]
        holders.sort(key=lambda holder: -holder.blocks)
        return requests_pb2.NodeHoldings(blocks=self._engine.load().blocks, holders=holders)

    def _describe(self, request: Request) -> requests_pb2.Holder:
        state, blocks = self._holding(request)
        return requests_pb2.Holder(
            request_id=request.trace.label,
            cluster_id=request.session.cluster_id,
            state=state,
            blocks=blocks,
            age_ms=(time.monotonic() - request.trace.opened_at) * 1000,
        )


def native_holding(request: Request) -> tuple[str, int]:
    blocks = set(request.lease.blocks if request.lease else ())
    for sequence in request.sequences:
        blocks.update(sequence.blocks)
    return _state(request), len(blocks)


def _state(request: Request) -> str:
    states = {sequence.state for sequence in request.sequences} - {State.ENDED}
    if State.RUNNING in states:
        return "running"
    if states - {State.WAITING}:
        return "staging"
    return "waiting" if states else "lent"
