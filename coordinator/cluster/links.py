"""Keeps every decode node linked to every prompt node, so that no hand-off waits for a link.

Any other link is opened by the first drain or fetch that needs it.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Iterable

from coordinator.cluster.node_client import NodeClient
from kvrelay_common.cost_model.link_meter import LinkMeter
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import common_pb2, node_pb2

log = logging.getLogger(__name__)

_LINK_SECONDS = 60.0
_RETRY_SECONDS = 5.0


async def link_newcomer(newcomer: NodeClient, clients: list[NodeClient]) -> None:
    """Returns when each of its links has been tried once. Those that failed are tried again later."""
    peers = [each for each in clients if each.attached.is_set() and each.role != newcomer.role]
    if newcomer.role == common_pb2.ROLE_DECODE:
        await asyncio.gather(*(_link(newcomer, source) for source in peers))
    else:
        await link_all_to(newcomer, peers)


async def link_all_to(source: NodeClient, readers: Iterable[NodeClient]) -> None:
    await asyncio.gather(*(_link(reader, source) for reader in readers))


async def link_once(reader: NodeClient, source: NodeClient) -> bool:
    """Whether there is a link, after one try if there has been none."""
    if source not in reader.links:
        await asyncio.wait([reader.spawn(_link(reader, source))])  # it goes on if the caller gives up
    return source.info.epoch in reader.view.sources


def relink(reader: NodeClient, source: NodeClient) -> None:
    """Reopens a link that a request has found broken. No other request is sent over it meanwhile."""
    if reader.view.sources.pop(source.info.epoch, None):
        reader.spawn(_link(reader, source))


def unlink_departed(departed: NodeClient, clients: list[NodeClient]) -> None:
    for reader in clients:
        if reader.links.pop(departed, None):
            reader.view.sources.pop(departed.info.epoch, None)
            reader.view.unreachable.discard(departed.info.epoch)
            reader.spawn(_unlink(reader, departed))


async def _link(reader: NodeClient, source: NodeClient) -> None:
    call = node_pb2.LinkRequest(owner=reader.owner, peer_address=source.address, peer_epoch=source.info.epoch)
    try:
        # A node goes on connecting when a call times out, and the next call waits for the same link.
        reply = await reader.call_until_answered("Link", call, _LINK_SECONDS)
    except RelayError as error:
        if not source.lost.is_set() and not reader.lost.is_set():
            if not reader.links.get(source, "").startswith("failed"):
                log.warning("%s cannot pull from %s: %s", reader.id, source.id, error)
            reader.links[source] = f"failed: {error}"
            reader.view.unreachable.add(source.info.epoch)
            reader.spawn(_link_later(reader, source))
        return
    if source.lost.is_set():
        await _unlink(reader, source)
    else:
        reader.links[source] = reply.transport
        reader.view.unreachable.discard(source.info.epoch)
        reader.view.sources.setdefault(source.info.epoch, LinkMeter.for_transport(reply.transport))


async def _link_later(reader: NodeClient, source: NodeClient) -> None:
    await asyncio.sleep(_RETRY_SECONDS)
    if not source.lost.is_set():
        await _link(reader, source)


async def _unlink(reader: NodeClient, source: NodeClient) -> None:
    # The reader may have seen the source go, and dropped the link by itself.
    with contextlib.suppress(RelayError):
        await reader.call_until_answered(
            "Unlink", node_pb2.UnlinkRequest(owner=reader.owner, peer_epoch=source.info.epoch)
        )
