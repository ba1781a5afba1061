"""The Membership service: takes a node from its first call to being ready, and notices when it goes."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from coordinator.pools.linking import link_newcomer, unlink_departed
from coordinator.pools.member import Member
from coordinator.pools.prefixes import PrefixCatalog
from coordinator.pools.roster import Roster
from kvrelay_proto.epochs import new_epoch
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 10.0
_CHECK_SECONDS = 0.25


class Membership:
    def __init__(self, roster: Roster, prefixes: PrefixCatalog) -> None:
        self._roster = roster
        self._prefixes = prefixes
        self._epoch = new_epoch()

    async def join(
        self, info: node_pb2.NodeInfo, send: Callable[[node_pb2.Welcome], Awaitable[None]]
    ) -> None:
        try:
            member = self._roster.add(info, self._epoch)
        except RelayError as error:
            log.warning("refused the node at %r port %d: %s", info.host, info.port, error)
            raise
        try:
            member.spawn(member.listen())
            member.spawn(self._bring_in(member, send))
            await member.lost.wait()
        finally:
            self._roster.remove(member, "it closed the connection")
            unlink_departed(member, list(self._roster.members.values()))
            log.info("%r has left: %s", member.id, member.loss_reason)
        if not member.attached.is_set():
            raise RelayError(
                Reason.LINK_FAILED,
                f"it cannot be reached at {member.address} ({member.loss_reason}). "
                "Check its --host and --advertise-host.",
            )

    async def watch(self) -> None:
        """Takes out nodes whose heartbeats have stopped."""
        attentive_since = time.monotonic()
        while True:
            asleep_at = time.monotonic()
            await asyncio.sleep(_CHECK_SECONDS)
            now = time.monotonic()
            if now - asleep_at > _SILENCE_SECONDS / 2:
                attentive_since = now  # it was this process that stalled
            for member in list(self._roster.members.values()):
                if now - max(member.heard_at, attentive_since) > _SILENCE_SECONDS:
                    self._roster.remove(member, f"it sent nothing for {_SILENCE_SECONDS:g} s")
            self._roster.forget_the_long_dead()

    async def _bring_in(self, member: Member, send: Callable[[node_pb2.Welcome], Awaitable[None]]) -> None:
        await member.attached.wait()
        await send(node_pb2.Welcome(id=member.id))
        await link_newcomer(member, list(self._roster.members.values()))
        await self._prefixes.reconcile(member)
        self._roster.mark_ready(member)
        log.info("%r is ready at %s", member.id, member.address)
