"""Reads a request's JSON body, and notices when its client leaves."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from coordinator.frontend.http.errors import validation_error
from coordinator.frontend.offload import offload
from coordinator.frontend.strict_json import parse_json

T = TypeVar("T")
B = TypeVar("B", bound=BaseModel)
Endpoint = Callable[[Request], Awaitable[Response]]


async def read_body(request: Request, shape: type[B], translate: Callable[[B], T]) -> tuple[B, T]:
    """The body and its translation, both made off the loop if the body is large."""
    data = await request.body()

    def read() -> tuple[B, T]:
        try:
            body = shape.model_validate(parse_json(data, "the request body"))
        except ValidationError as error:
            raise validation_error(error.errors(include_input=False)) from None
        return body, translate(body)

    # Parsing a byte is far quicker than tokenizing one.
    return await offload(len(data) // 8, read, len(data))


async def disconnection(receive: Receive) -> None:
    """Returns when the client has left. The request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


def until_disconnect(endpoint: Endpoint) -> Endpoint:
    """Cancels the endpoint, in whatever stage it is, if its client leaves. The server would let it run."""

    async def watched(http: Request) -> Response:
        await http.body()
        task = asyncio.current_task()
        assert task is not None

        async def watch() -> None:
            await disconnection(http.receive)
            task.cancel()

        watcher = asyncio.create_task(watch())
        try:
            return await endpoint(http)
        except asyncio.CancelledError:
            if watcher.done():
                raise ClientDisconnect from None
            raise
        finally:
            watcher.cancel()

    return watched
