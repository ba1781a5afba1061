"""The interface between a node's gRPC services and the engine that runs its requests.

A split request is `reserve`, `receive`, `merge` and `decode_merged` on a decode node, and `prefill` on a
prompt node. A request that is not split is `decode` alone. Every method runs on the event loop.
"""

from __future__ import annotations

import abc
import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Protocol

from google.protobuf.descriptor import ServiceDescriptor

from kvrelay_common.credentials import PeerAccess
from kvrelay_proto import layout
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, node_pb2
from node_runtime.engine.sessions import Request, Session, SessionManager
from node_runtime.scheduler.policy import SchedulingPolicy
from node_runtime.scheduler.sequence import State
from node_runtime.settings import HostSettings

if TYPE_CHECKING:
    from node_runtime.engine.core import Engine


class PeerLinks(Protocol):
    """A backend's connections to the nodes that it receives KV from."""

    async def link(self, session: Session, address: str, peer_epoch: int) -> node_pb2.LinkReply: ...

    def unlink(self, session: Session, peer_epoch: int) -> None: ...

    def unlink_all(self, session: Session) -> None: ...


class Backend(abc.ABC):
    """Runs whole requests, and puts their tokens in their session's event queue.

    The services have checked the node's role and the request's stage. The backend checks the rest.
    """

    # The backend fills in what it knows, such as the layout and the limits. The server adds the rest.
    info: node_pb2.NodeInfo
    engine: SessionManager
    links: PeerLinks
    # Gets a result when the backend has failed, and the node must exit.
    failure: asyncio.Future[BaseException]
    # The gRPC services that only this backend has, each with the object that serves it.
    services: Mapping[ServiceDescriptor, object]

    # A request's stages

    @abc.abstractmethod
    async def reserve(self, call: node_pb2.ReserveKvRequest) -> int:
        """Opens a request and waits until it has room for its KV. Returns the number of cached tokens."""

    @abc.abstractmethod
    def prefill(self, call: node_pb2.RunPromptRequest) -> None:
        """Opens a request and queues its prompt. With `call.lend`, the KV is kept for a decode node."""

    @abc.abstractmethod
    async def receive(self, request: Request, source: node_pb2.Ticket) -> node_pb2.PullKvReply:
        """Fills a reservation with a peer's KV, which makes it STAGED. After a failure it stays RESERVED."""

    @abc.abstractmethod
    def merge(self, request: Request) -> None:
        """Makes a STAGED request MERGED."""

    @abc.abstractmethod
    def decode_merged(self, request: Request, call: node_pb2.RunDecoderRequest) -> None:
        """Starts generating from a MERGED request's KV."""

    @abc.abstractmethod
    def decode(self, call: node_pb2.RunDecoderRequest, migrated: Mapping[int, Request]) -> None:
        """Opens a request and starts generating. `migrated` has the MERGED KV of some choices, by choice."""

    @abc.abstractmethod
    def abort(self, request: Request, choice: int | None = None) -> None:
        """Ends a request at any stage, or only one of its choices."""

    @abc.abstractmethod
    async def lend(self, call: node_pb2.LendKvRequest) -> node_pb2.LendKvReply:
        """Stops a running request, and keeps its KV for the node that it migrates to."""

    @abc.abstractmethod
    def staging_state(self, request: Request) -> State | None:
        """The state of the request's reservation. None if it had none, or has started generating."""

    @abc.abstractmethod
    def block_usage(self, request: Request) -> tuple[str, int]:
        """The request's state as operators see it, and the number of blocks that it holds."""

    # Prefixes

    @abc.abstractmethod
    async def preload_prefix(self, prefix: node_pb2.Prefix) -> int:
        """Returns the number of blocks pinned. The preload goes on if the caller stops waiting."""

    @abc.abstractmethod
    def release_prefix(self, session_id: int, prefix_id: int) -> None: ...

    # The node

    @abc.abstractmethod
    def attach(self, call: node_pb2.AttachRequest) -> Session: ...

    @abc.abstractmethod
    def set_role(self, role: common_pb2.Role, policy: SchedulingPolicy) -> None: ...

    @abc.abstractmethod
    def manual_engine(self) -> Engine:
        """The engine that manual clients drive. Raises RelayError if the backend has none."""

    @abc.abstractmethod
    def step_costs(self) -> node_pb2.GetStepCostsReply: ...

    def detailed_load(self) -> node_pb2.NodeLoad:
        """The load, with any figures that are too slow to read for every heartbeat."""
        return self.engine.load()

    @abc.abstractmethod
    def check_progress(self, elapsed: float, limit: float) -> None:
        """Called on a timer. Sets `failure` if work has made no progress for `limit` seconds."""


# Loads the model and starts a backend, in a role and with its policy. Leaving the context stops it.
StartBackend = Callable[
    [HostSettings, PeerAccess, common_pb2.Role, SchedulingPolicy], AbstractAsyncContextManager[Backend]
]


def check_peer(
    address: str, epoch: int, expected_epoch: int, own: node_pb2.KvLayout, theirs: node_pb2.KvLayout
) -> None:
    """Refuses a link to a peer that has restarted, or whose KV differs from this node's."""
    if epoch != expected_epoch:
        raise RelayError(Reason.STALE_EPOCH, f"{address} has restarted. Call Describe for its new epoch.")
    if difference := layout.mismatch(own, theirs):
        raise incompatible_error(address, difference)


def incompatible_error(address: str, difference: str) -> RelayError:
    return RelayError(Reason.INCOMPATIBLE, f"the KV at {address} cannot be used here: its {difference}.")


def unreachable_error(address: str, cause: str) -> RelayError:
    return RelayError(
        Reason.LINK_FAILED,
        f"cannot link to {address} ({cause}). Check its --advertise-host and the firewall.",
    )


def not_linked_error() -> RelayError:
    return RelayError(Reason.NOT_LINKED, "there is no link to that node. Call Link first.")


def other_prompt_error() -> RelayError:
    return RelayError(
        Reason.BAD_REQUEST,
        "the prompt does not start with the merged one. Give the same tokens and cache_salt.",
    )


def being_pulled_error(request_id: int) -> RelayError:
    return RelayError(Reason.DUPLICATE_REQUEST, f"request {request_id} is being pulled already.")
