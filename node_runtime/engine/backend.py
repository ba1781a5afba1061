"""What joining, heartbeats and the common calls need of a back end. All of it runs on the event loop."""

from __future__ import annotations

import asyncio
from typing import Protocol

from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.engine.sessions import Request, Session


class Backend(Protocol):
    """Runs whole requests for their sessions, and puts the tokens in each session's outbox."""

    epoch: int
    draining: bool

    @property
    def sessions(self) -> list[Session]: ...

    @property
    def manual_sessions(self) -> dict[int, Session]: ...

    def attach(self, session_id: int, node_epoch: int, manual: node_pb2.ManualClient | None) -> Session: ...

    def detach(self, session: Session) -> None: ...

    def session(self, session_id: int) -> Session: ...

    def find(self, ticket: node_pb2.Ticket) -> Request | None: ...

    def end(self, request: Request, failure: RelayError | None = None) -> None: ...

    def expire_reservations(self, elapsed: float, limit: float) -> None: ...

    def load(self) -> node_pb2.NodeLoad: ...

    def tick(self) -> None:
        """Sends a heartbeat."""


class PeerLinks(Protocol):
    """A back end's ways to other nodes' KV."""

    async def link(self, session: Session, address: str, peer_epoch: int) -> node_pb2.LinkReply: ...

    def unlink(self, session: Session, peer_epoch: int) -> None: ...

    def unlink_all(self, session: Session) -> None: ...


class Watchdog(Protocol):
    # Gets a result when the back end cannot be trusted to go on.
    failure: asyncio.Future[BaseException]

    def check_progress(self, elapsed: float, limit: float) -> None:
        """Call on a timer. Sets `failure` if work has shown no progress for `limit` seconds."""
