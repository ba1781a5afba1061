"""The routes of OpenAI's API, and vLLM's /tokenize and /detokenize."""

from __future__ import annotations

import asyncio
import secrets
import time
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from coordinator.bad_input import bad_request
from coordinator.frontend.http.middleware import PLAIN_REQUEST_ID
from coordinator.frontend.http.openai import translation
from coordinator.frontend.http.openai.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from coordinator.frontend.http.openai.logprobs import TokenNames
from coordinator.frontend.http.openai.replies import ChatWriter, CompletionWriter
from coordinator.frontend.http.request import read_body, until_disconnect
from coordinator.frontend.http.response import GenerationResponse
from coordinator.frontend.offload import offload
from coordinator.frontend.prompts import PromptSource
from coordinator.frontend.request_processor import RequestProcessor
from coordinator.frontend.write_limiter import WriteLimiter

# Leaves part of the core for reading from the nodes and for new requests.
_WRITES_PER_SECOND = 10_000


class OpenAIRoutes:
    """Plain Starlette routes, because FastAPI would parse a body of any size on the event loop."""

    def __init__(self, processor: RequestProcessor) -> None:
        self._processor = processor
        self._template = processor.tokenizer.chat_template
        self._write_limiter = WriteLimiter(_WRITES_PER_SECOND)
        self._encoding_lock = asyncio.Lock()
        self._started_at = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("/v1/chat/completions", until_disconnect(self._chat), methods=["POST"]),
            Route("/v1/completions", until_disconnect(self._complete), methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._get_model),
            Route("/tokenize", until_disconnect(self._tokenize), methods=["POST"]),
            Route("/detokenize", until_disconnect(self._detokenize), methods=["POST"]),
        ]

    async def _complete(self, http: Request) -> Response:
        body, translated = await read_body(http, CompletionBody, translation.completion_request)
        request, prompts = translated
        request.request_id = self._request_id(http, body)
        stream = await self._processor.start(request, prompts, body.timeout, body.stream)
        writer = CompletionWriter(self._processor, stream, body)
        return GenerationResponse(
            stream, writer, self._write_limiter if body.stream else None, self._encoding_lock
        )

    async def _chat(self, http: Request) -> Response:
        body, request = await read_body(
            http, ChatBody, lambda body: translation.chat_request(body, self._template)
        )
        request.request_id = self._request_id(http, body)
        stream = await self._processor.start(request, timeout=body.timeout, is_streamed=body.stream)
        writer = ChatWriter(self._processor, stream, body)
        return GenerationResponse(
            stream, writer, self._write_limiter if body.stream else None, self._encoding_lock
        )

    def _request_id(self, http: Request, body: GenerationBody) -> str:
        if body.request_id:
            if not PLAIN_REQUEST_ID.fullmatch(body.request_id):
                raise bad_request("request_id may have up to 128 letters, digits and _.:/=+@-.", "request_id")
            http.state.request_id = body.request_id
        elif self._processor.is_live(http.state.request_id):
            # Proxies give one X-Request-Id to a retry, or to all the calls of a trace.
            return f"{http.state.request_id}-{secrets.token_hex(8)}"
        return http.state.request_id

    async def _list_models(self, http: Request) -> Response:
        models = [self._model(name) for name in self._processor.model_names]
        return JSONResponse({"object": "list", "data": models})

    async def _get_model(self, http: Request) -> Response:
        name = http.path_params["name"] or self._processor.model_name
        self._processor.check_model(name)
        return JSONResponse(self._model(name))

    def _model(self, name: str) -> dict[str, Any]:
        info = self._processor.model_info()
        return {
            "id": name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "kvrelay",
            "root": info.source,
            "max_model_len": info.max_model_len,
        }

    async def _tokenize(self, http: Request) -> Response:
        body, source = await read_body(http, TokenizeBody, self._text_to_tokenize)
        self._processor.check_model(body.model)
        token_ids = await self._processor.tokenize(source, body.add_special_tokens)
        reply = {"count": len(token_ids), "max_model_len": self._processor.model_info().max_model_len}
        names = TokenNames(self._processor.tokenizer, as_ids=False)

        def encode() -> bytes:
            strings = [names(token_id) for token_id in token_ids] if body.return_token_strs else None
            return to_json({**reply, "tokens": token_ids, "token_strs": strings})

        return Response(await offload(len(token_ids), encode), media_type="application/json")

    def _text_to_tokenize(self, body: TokenizeBody) -> PromptSource:
        if (body.prompt is None) == (not body.messages):
            raise bad_request("give either prompt or messages.", "prompt")
        return translation.chat_message(body, self._template) if body.prompt is None else body.prompt

    async def _detokenize(self, http: Request) -> Response:
        body, _ = await read_body(http, DetokenizeBody, lambda body: self._processor.check_model(body.model))
        text = await self._processor.detokenize(body.tokens, body.skip_special_tokens)
        return Response(to_json({"prompt": text}), media_type="application/json")
