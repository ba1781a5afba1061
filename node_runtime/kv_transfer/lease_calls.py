"""The calls on which a link follows leases. Opening one costs as much as a pull, so they are used again."""

from __future__ import annotations

from typing import Any

from kvrelay_proto.v1 import node_pb2, node_pb2_grpc
from node_runtime.kv_transfer.lease_socket import open_call

_MAX_IDLE_CALLS = 32
# Any other transport is asked for in order to go by the network, or means that the peer is far.
_MAPPING_TRANSPORTS = ("cuda-ipc", "shm")


class LeaseCalls:
    """By the lender's Unix socket if its pool is mapped and the socket can be reached, or else by gRPC."""

    def __init__(self, stub: node_pb2_grpc.KvExportStub, place: node_pb2.LeaseSocket, transport: str) -> None:
        self._stub = stub
        self._place = place if transport in _MAPPING_TRANSPORTS else node_pb2.LeaseSocket()
        self._closed = False
        if trial := open_call(self._place):
            trial.cancel()  # the lender would not wait long for its first message
        self._idle: list[Any] = [] if trial else [stub.Read()]

    def take(self) -> Any:
        """A KvExport.Read call that follows no lease. Give it back after a confirmed read, or cancel it."""
        while self._idle:
            if not (call := self._idle.pop()).done():
                return call
            call.cancel()
        return open_call(self._place) or self._stub.Read()

    def give_back(self, call: Any) -> None:
        if len(self._idle) < _MAX_IDLE_CALLS and not self._closed:
            self._idle.append(call)
        else:
            call.cancel()

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().cancel()
