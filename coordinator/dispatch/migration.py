"""Migrates the streams of a draining node to other nodes."""

from __future__ import annotations

import asyncio

from coordinator.cluster.links import link_all_to
from coordinator.cluster.node_client import NodeClient
from coordinator.cluster.registry import NodeRegistry
from coordinator.dispatch.attempt import Attempt, AttemptState
from coordinator.routing.router import Router
from kvrelay_proto.v1.common_pb2 import ROLE_DECODE

# A stream pauses while it migrates, so few may migrate at once, or they would wait for each other.
_MOVES_AT_ONCE = 4
# Room on other nodes shows in their heartbeats, so it is looked for again at about that rate.
_CHECK_SECONDS = 0.1


async def migrate_requests(client: NodeClient, registry: NodeRegistry, router: Router) -> None:
    """Prefills and hand-offs run to their end. Streams run on here until another node has room."""
    linked: set[NodeClient] = set()
    while client.handlers:
        client.changed.clear()
        targets = registry.ready(ROLE_DECODE) if client.view.streams else []
        if fresh := set(targets) - linked:
            linked |= fresh
            await link_all_to(client, fresh)
            continue
        attempts = [each for each in client.handlers.values() if isinstance(each, Attempt)]
        free_turns = _MOVES_AT_ONCE - sum(attempt.state is AttemptState.MIGRATING for attempt in attempts)
        reachable = {each.view: each for each in targets if client.info.epoch in each.view.sources}
        for attempt in attempts:
            if free_turns <= 0 or not reachable:
                break
            if attempt.can_move and (
                placement := router.place_move(attempt.routing_request(), list(reachable))
            ):
                assert placement.decode
                attempt.move(reachable[placement.decode], placement.decode_work)
                free_turns -= 1
        timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, client.changed.set)
        await client.changed.wait()
        timer.cancel()
