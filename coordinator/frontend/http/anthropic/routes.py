"""The routes of Anthropic's Messages API."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from coordinator.frontend.http import reply_schemas
from coordinator.frontend.http.anthropic import translation
from coordinator.frontend.http.anthropic.bodies import CountTokensBody, MessagesBody
from coordinator.frontend.http.anthropic.replies import MessageWriter
from coordinator.frontend.http.openapi import JsonRoute
from coordinator.frontend.http.request import read_body
from coordinator.frontend.http.response import Responder


def anthropic_routes(responder: Responder) -> list[Route]:
    processor = responder.processor

    async def create_message(http: Request) -> Response:
        """Continues a conversation, in Anthropic's format."""
        body, request = await read_body(http, MessagesBody, translation.messages_request)
        stream = await responder.start(http, body, request)
        return responder.respond(
            stream, MessageWriter(stream, body, processor.reply_name(stream)), body.stream
        )

    async def count_message_tokens(http: Request) -> Response:
        """Counts the tokens of the prompt that /v1/messages would run."""
        body, chat = await read_body(http, CountTokensBody, translation.chat_message)
        processor.check_model(body.model)
        return JSONResponse({"input_tokens": len(await processor.tokenize(chat, None))})

    return [
        JsonRoute("/v1/messages", create_message, MessagesBody, reply_schemas.AnthropicMessage, streams=True),
        JsonRoute(
            "/v1/messages/count_tokens", count_message_tokens, CountTokensBody, reply_schemas.TokenCount
        ),
    ]
