"""Describes the server's routes in an OpenAPI document."""

from __future__ import annotations

import inspect
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from google.protobuf.message import Message
from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema
from starlette.routing import Route

from coordinator.frontend.http.errors import ANTHROPIC_PREFIX
from coordinator.frontend.http.reply_schemas import AnthropicError, OpenAIError
from coordinator.frontend.http.request import Endpoint, until_disconnect
from kvrelay_common.message_dicts import plain_schema
from kvrelay_proto import RELEASE

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{model}"
_MODE: JsonSchemaMode = "validation"
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "The API key, or the admin key."},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class JsonRoute(Route):
    """A plain Starlette route, because FastAPI would parse a body of any size on the event loop.

    It is a POST if it has a body. The endpoint's name and docstring go into the document.
    """

    def __init__(
        self,
        path: str,
        endpoint: Endpoint,
        body: type[BaseModel] | None,
        reply: type[BaseModel],
        streams: bool = False,
    ) -> None:
        self.method = "POST" if body else "GET"
        self.body, self.reply, self.streams = body, reply, streams
        self.summary = inspect.getdoc(endpoint)
        watched = until_disconnect(endpoint) if body else endpoint
        super().__init__(path, watched, methods=[self.method], name=endpoint.__name__.lstrip("_"))


def replies_with(reply: type[Message]) -> dict[int | str, Json]:
    """The `responses` of a FastAPI route that gives `to_plain` of a message."""
    return {200: {"content": {"application/json": {"schema": plain_schema(reply.DESCRIPTOR)}}}}


def optional_body(body: type[BaseModel]) -> Json:
    """The `openapi_extra` of a FastAPI route that reads a flat body by itself."""
    return {"requestBody": {"content": {"application/json": {"schema": body.model_json_schema()}}}}


def openapi_document(app: FastAPI) -> Json:
    document = get_openapi(title=app.title, version=RELEASE, routes=app.routes)
    routes = [route for route in app.routes if isinstance(route, JsonRoute)]
    models: list[type[BaseModel]] = [OpenAIError, AnthropicError]
    models += [each for route in routes for each in (route.body, route.reply) if each]
    references, definitions = models_json_schema([(each, _MODE) for each in models], ref_template=_REFERENCE)

    def content(model: type[BaseModel]) -> Json:
        return {"application/json": {"schema": references[model, _MODE]}}

    paths: Json = {}
    for route in routes:
        reply = {"description": "The reply.", "content": content(route.reply)}
        operation: Json = {"operationId": route.name, "summary": route.summary, "responses": {"200": reply}}
        if route.streams:
            reply["description"] = "The reply, or its server-sent events if `stream` is true."
            reply["content"] = content(route.reply) | {"text/event-stream": {"schema": {"type": "string"}}}
        if route.body:
            operation["requestBody"] = {"required": True, "content": content(route.body)}
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ]
        paths[route.path_format] = {route.method.lower(): operation}
    document["paths"] = paths | document["paths"]

    # FastAPI describes its own 422, and this server answers in the error shapes of the protocols.
    for path, operations in document["paths"].items():
        error = content(AnthropicError if path.startswith(ANTHROPIC_PREFIX) else OpenAIError)
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error.", "content": error}
    schemas = document.get("components", {}).get("schemas", {}) | definitions["$defs"]
    for name in ("HTTPValidationError", "ValidationError"):
        schemas.pop(name, None)
    document["components"] = {"schemas": schemas, "securitySchemes": _KEYS}
    # The empty requirement is for a cluster that has no key.
    document["security"] = [{}, *({name: []} for name in _KEYS)]
    return document
