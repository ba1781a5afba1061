"""The routes of OpenAI's Responses API."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from coordinator.frontend.http import reply_schemas
from coordinator.frontend.http.openapi import JsonRoute
from coordinator.frontend.http.request import read_body
from coordinator.frontend.http.response import Responder
from coordinator.frontend.http.responses.bodies import ResponsesBody
from coordinator.frontend.http.responses.replies import ResponseWriter, new_response, refusal_events
from coordinator.frontend.http.responses.translation import responses_request
from kvrelay_proto.errors import Reason, RelayError


def responses_routes(responder: Responder) -> list[Route]:
    processor = responder.processor

    async def create_response(http: Request) -> Response:
        """Continues a conversation, in the format of OpenAI's Responses API. Nothing is stored."""
        body, translated = await read_body(http, ResponsesBody, responses_request)
        request, catalog = translated
        try:
            stream = await responder.start(http, body, request)
        except RelayError as error:
            if not (body.stream and error.reason is Reason.TOO_LONG):
                raise
            # Codex recognises a full context only by this event, and not by a 400.
            events = refusal_events(new_response(body, processor.model_name), error)
            return Response(events, media_type="text/event-stream")
        writer = ResponseWriter(stream, body, catalog, processor.reply_name(stream))
        return responder.respond(stream, writer, body.stream)

    async def count_response_tokens(http: Request) -> Response:
        """Counts the tokens of the prompt that /v1/responses would run."""
        body, chat = await read_body(http, ResponsesBody, lambda body: responses_request(body)[0].chat)
        processor.check_model(body.model)
        count = len(await processor.tokenize(chat, None))
        return JSONResponse({"object": "response.input_tokens", "input_tokens": count})

    return [
        JsonRoute("/v1/responses", create_response, ResponsesBody, reply_schemas.Response, streams=True),
        JsonRoute(
            "/v1/responses/input_tokens", count_response_tokens, ResponsesBody, reply_schemas.TokenCount
        ),
    ]
