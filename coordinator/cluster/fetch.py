"""Brings a cached prefix from one node to another. Whatever goes wrong, it costs only time."""

from __future__ import annotations

import asyncio
import logging

from coordinator.cluster.links import link_once, relink
from coordinator.cluster.node_client import NodeClient
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from kvrelay_proto.v1.prefix_fetch_pb2 import FetchPrefixReply, FetchPrefixRequest, LendPrefixRequest
from kvrelay_proto.v1.prefix_fetch_pb2_grpc import PrefixFetchStub

log = logging.getLogger(__name__)

# The source holds its blocks while the reader waits for room, so that wait must end.
FETCH_SECONDS = 10.0


async def fetch_prefix(
    reader: NodeClient, source: NodeClient, prompt: node_pb2.Prompt, request_id: int, after_tokens: int = 0
) -> FetchPrefixReply | None:
    """Fetches what the source has of `prompt`, if that is over `after_tokens`. Give a new request id."""
    fetching = source.spawn(_fetch(reader, source, prompt, request_id, after_tokens))
    try:
        await asyncio.wait([fetching], timeout=FETCH_SECONDS)
    finally:
        fetching.cancel()
    return fetching.result() if fetching.done() and not fetching.cancelled() else None


async def _fetch(
    reader: NodeClient, source: NodeClient, prompt: node_pb2.Prompt, request_id: int, after_tokens: int
) -> FetchPrefixReply | None:
    if not await link_once(reader, source):
        return None
    key = request_id, 1
    lending = LendPrefixRequest(ticket=source.ticket(*key), after_tokens=after_tokens)
    lending.prompt.CopyFrom(prompt)
    fetching = FetchPrefixRequest(ticket=reader.ticket(*key), source=lending.ticket)
    fetching.prompt.CopyFrom(prompt)
    for client in (source, reader):
        client.reconciler.want(key, lambda: None)  # a lost call ends with the deadline
    try:
        lent = await source.ask("LendPrefix", lending, service=PrefixFetchStub)
        del fetching.prompt.token_ids[lent.tokens :]
        reply: FetchPrefixReply = await reader.ask("FetchPrefix", fetching, service=PrefixFetchStub)
    except BaseException as error:
        for client in (source, reader):
            client.reconciler.complete(key)
        if not isinstance(error, RelayError):
            raise
        log.debug("%s fetched no prefix from %s: %s", reader.id, source.id, error)
        if error.reason is Reason.NOT_LINKED:
            relink(reader, source)
        return None
    for client in (source, reader):
        client.reconciler.forget(key)
    if reply.pull.kv_bytes and (meter := reader.view.sources.get(source.info.epoch)):
        meter.observe(reply.pull.kv_bytes, reply.pull.transfer_ms / 1000)
    return reply
