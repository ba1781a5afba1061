"""The Requests service, and the HTTP routes that mirror it."""

from __future__ import annotations

import asyncio
import itertools
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import JSONResponse

from coordinator.bad_input import bad_request, quoted
from coordinator.cluster.node_client import NodeClient
from coordinator.cluster.registry import NodeRegistry
from coordinator.frontend.http.openapi import replies_with
from coordinator.live_requests import LiveRequest, LiveRequests
from coordinator.observability.timeline import Timelines
from kvrelay_common.message_dicts import to_plain
from kvrelay_common.rpc import open_channel, relay_errors
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import inference_pb2, requests_pb2
from kvrelay_proto.v1.requests_pb2_grpc import NodeHoldersStub

_ASK_SECONDS = 5.0
_DESCRIBED_IN_TURN = 128
_REPLY_ID_PREFIXES = ("", "cmpl-", "chatcmpl-")


class RequestsService:
    def __init__(self, registry: NodeRegistry, timelines: Timelines, live: LiveRequests) -> None:
        self._registry = registry
        self._timelines = timelines
        self._live = live

    async def list_requests(self, call: requests_pb2.ListRequestsRequest) -> requests_pb2.ListRequestsReply:
        limit, live = call.limit or None, list(self._timelines.live)
        reply = requests_pb2.ListRequestsReply(
            live_count=len(live),
            recent=(each.describe() for each in itertools.islice(self._timelines.recent, limit)),
        )
        for place, timeline in enumerate(live[:limit], start=1):
            if timeline.ended_at is None:  # it may have ended while the loop had its turn
                reply.live.append(timeline.describe())
            if place % _DESCRIBED_IN_TURN == 0:
                await asyncio.sleep(0)
        return reply

    async def cancel_request(self, call: inference_pb2.CancelRequest) -> inference_pb2.CancelReply:
        if not call.request_id:
            raise bad_request("request_id is empty. `kvrelay requests` lists the ids.", "request_id")
        found = self._live_requests_named(call.request_id)
        if len(found) > 1:
            origins = {each.origin for each in found}
            handles = [each.handle for each in self._timelines.live if each.origin in origins]
            raise bad_request(
                f"{len(found)} live requests, of different API keys, have the id {quoted(call.request_id)}. "
                f"Give a handle instead, as `kvrelay requests --json` lists them: {', '.join(handles[:8])}.",
                "request_id",
            )
        return inference_pb2.CancelReply(
            cancelled=bool(found) and await found[0].cancel(found[0].origin.number)
        )

    def _live_requests_named(self, name: str) -> list[LiveRequest]:
        """A handle comes first, so that a client's choice of id cannot redirect an operator's cancel."""
        live = self._live.by_number.values()
        if self._timelines.is_handle(name):
            origin = next((each.origin for each in self._timelines.live if each.handle == name), None)
            return [each for each in live if each.origin == origin]
        for prefix in _REPLY_ID_PREFIXES:
            if found := [each for each in live if each.origin.request_id == name.removeprefix(prefix)]:
                return found
        return []

    async def list_holders(self, call: requests_pb2.ListHoldersRequest) -> requests_pb2.ListHoldersReply:
        clients = (
            [self._registry.client(call.node_id)] if call.node_id else [*self._registry.clients.values()]
        )
        clients.sort(key=lambda client: (client.role, len(client.id), client.id))
        return requests_pb2.ListHoldersReply(nodes=await asyncio.gather(*map(_block_usage, clients)))


async def _block_usage(client: NodeClient) -> requests_pb2.NodeHoldings:
    try:
        async with open_channel(client.address, client.credentials) as channel:
            with relay_errors():
                ask = NodeHoldersStub(channel).GetHolders
                usage = await ask(requests_pb2.GetHoldersRequest(), timeout=_ASK_SECONDS)
    except RelayError as error:
        usage = requests_pb2.NodeHoldings(error=error.message)
    usage.node_id = client.id
    return usage


def requests_routes(service: RequestsService) -> APIRouter:
    router = APIRouter()

    @router.get("/admin/requests", responses=replies_with(requests_pb2.ListRequestsReply))
    async def list_requests(limit: Annotated[int, Query(ge=0, lt=2**32)] = 0) -> JSONResponse:
        return await _as_json(await service.list_requests(requests_pb2.ListRequestsRequest(limit=limit)))

    # The id is in the query, since not every id survives in a path.
    @router.delete("/admin/requests", responses=replies_with(inference_pb2.CancelReply))
    async def cancel_request(request_id: str = "") -> dict[str, Any]:
        return to_plain(await service.cancel_request(inference_pb2.CancelRequest(request_id=request_id)))

    @router.get("/admin/holders", responses=replies_with(requests_pb2.ListHoldersReply))
    async def list_holders(node_id: str = "") -> JSONResponse:
        return await _as_json(await service.list_holders(requests_pb2.ListHoldersRequest(node_id=node_id)))

    return router


async def _as_json(reply: requests_pb2.ListRequestsReply | requests_pb2.ListHoldersReply) -> JSONResponse:
    """Serialises in a thread, because thousands of entries would pause every stream."""
    return await asyncio.to_thread(lambda: JSONResponse(to_plain(reply)))
