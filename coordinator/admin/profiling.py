"""Starts and stops profiles across the pools. The nodes hold the state, so any coordinator can stop one."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from coordinator.bad_input import bad_request, quoted
from coordinator.cluster.node_client import NodeClient
from coordinator.cluster.registry import NodeRegistry
from coordinator.frontend.http.errors import validation_error
from coordinator.frontend.http.openapi import optional_body, replies_with
from kvrelay_common.message_dicts import to_plain
from kvrelay_common.rpc import open_channel, relay_errors
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, profiling_pb2
from kvrelay_proto.v1.profiling_pb2_grpc import NodeProfilingStub

_ROLES_OF_POOL = {
    "": (common_pb2.ROLE_PROMPT, common_pb2.ROLE_DECODE),
    "prompt": (common_pb2.ROLE_PROMPT,),
    "decode": (common_pb2.ROLE_DECODE,),
}
_MAX_BODY_BYTES = 4096

_Call = Callable[[NodeProfilingStub], Awaitable[Any]]


class ProfilingService:
    def __init__(self, registry: NodeRegistry) -> None:
        self._registry = registry
        # Two starts at once could each win some nodes, and both give up.
        self._starting = asyncio.Lock()

    async def start_profile(
        self, request: profiling_pb2.StartProfileRequest
    ) -> profiling_pb2.StartProfileReply:
        # A caller that hangs up must not leave half a pool recording.
        return await asyncio.shield(self._start(self._clients(request.pool), request.options))

    async def stop_profile(self, request: profiling_pb2.StopProfileRequest) -> profiling_pb2.StopProfileReply:
        stop = profiling_pb2.StopRecordingRequest()
        clients = self._clients(request.pool)
        traces, errors = await asyncio.shield(_call_all(clients, lambda node: node.StopRecording(stop)))
        # A node that joined late, or whose pool was left out, has nothing to stop.
        failures = {node: error for node, error in errors.items() if error.reason is not Reason.BAD_REQUEST}
        if not traces:
            raise _as_one(failures or errors)
        for node, trace in traces.items():
            trace.node = node
        return profiling_pb2.StopProfileReply(
            traces=traces.values(), failures={node: error.message for node, error in failures.items()}
        )

    async def _start(
        self, clients: list[NodeClient], options: profiling_pb2.ProfileOptions
    ) -> profiling_pb2.StartProfileReply:
        async with self._starting:
            started, errors = await _call_all(clients, lambda node: node.StartRecording(options))
            if errors:
                discard = profiling_pb2.StopRecordingRequest(discard=True)
                await _call_all(
                    [each for each in clients if each.id in started], lambda node: node.StopRecording(discard)
                )
                raise _as_one(errors)
        return profiling_pb2.StartProfileReply(nodes=started)

    def _clients(self, pool: str) -> list[NodeClient]:
        if pool not in _ROLES_OF_POOL:
            raise bad_request(
                f"pool is {quoted(pool)}. Give prompt or decode, or leave it out for both.", "pool"
            )
        clients = [client for role in _ROLES_OF_POOL[pool] for client in self._registry.ready(role)]
        if not clients:
            raise RelayError(
                Reason.NOT_SERVING, f"no {f'{pool} ' if pool else ''}node is ready. See `kvrelay status`."
            )
        return clients


async def _call_all(clients: list[NodeClient], call: _Call) -> tuple[dict[str, Any], dict[str, RelayError]]:
    """The replies and the errors, each by node."""
    replies: dict[str, Any] = {}
    errors: dict[str, RelayError] = {}

    async def ask(client: NodeClient) -> None:
        try:
            async with open_channel(client.address, client.credentials) as channel:
                with relay_errors():
                    replies[client.id] = await call(NodeProfilingStub(channel))
        except RelayError as error:
            errors[client.id] = error

    # No deadline, as a long trace takes minutes. The node's loss cancels the call.
    if tasks := [client.spawn(ask(client)) for client in clients if not client.lost.is_set()]:
        await asyncio.wait(tasks)
    lost = RelayError(Reason.NOT_SERVING, "the node was lost. See `kvrelay status`.")
    ids = [client.id for client in clients]
    return (
        {node: replies[node] for node in ids if node in replies},
        {node: errors.get(node, lost) for node in ids if node not in replies},
    )


def _as_one(errors: dict[str, RelayError]) -> RelayError:
    first = next(iter(errors.values()))
    nodes = [node for node, error in errors.items() if error.message == first.message]
    named = ", ".join(nodes[:4]) + (f" and {len(nodes) - 4} more" if nodes[4:] else "")
    return RelayError(first.reason, f"{named}: {first.message}")


class StopBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    pool: Literal["", "prompt", "decode"] | None = None


class StartBody(StopBody):
    # A length makes pydantic refuse lone surrogates, which protobuf cannot carry.
    level: Annotated[str, Field(max_length=40)] | None = None
    phase: Annotated[str, Field(max_length=40)] | None = None
    with_stack: bool = False
    with_modules: bool = False
    record_shapes: bool = False
    profile_memory: bool = False


_Body = TypeVar("_Body", bound=StopBody)


async def _read(http: Request, kind: type[_Body]) -> _Body:
    """Options come from the query, from a JSON body of any content type, or from neither."""
    content = (await http.body()).strip() or b"{}"
    if len(content) > _MAX_BODY_BYTES:
        raise RelayError(Reason.TOO_LARGE, f"the body is over {_MAX_BODY_BYTES} bytes. Send only options.")
    try:
        in_body = kind.model_validate_json(content).model_dump(exclude_unset=True)
        return kind.model_validate({**http.query_params, **in_body})
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "extra_forbidden":
            raise bad_request(
                f"there is no option {quoted(str(problem['loc'][0]))}. Choose from "
                f"{', '.join(kind.model_fields)}. Traces always go to each node's --profiler-dir."
            ) from None
        raise validation_error([problem]) from None


def profiling_routes(profiling: ProfilingService) -> APIRouter:
    router = APIRouter()

    @router.post(
        "/start_profile",
        responses=replies_with(profiling_pb2.StartProfileReply),
        openapi_extra=optional_body(StartBody),
    )
    async def start_profile(http: Request) -> dict[str, Any]:
        body = await _read(http, StartBody)
        request = profiling_pb2.StartProfileRequest(pool=body.pool, options=body.model_dump(exclude={"pool"}))
        return to_plain(await profiling.start_profile(request))

    @router.post(
        "/stop_profile",
        responses=replies_with(profiling_pb2.StopProfileReply),
        openapi_extra=optional_body(StopBody),
    )
    async def stop_profile(http: Request) -> dict[str, Any]:
        body = await _read(http, StopBody)
        return to_plain(await profiling.stop_profile(profiling_pb2.StopProfileRequest(pool=body.pool)))

    return router
