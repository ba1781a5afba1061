"""The routes of OpenAI's API, and vLLM's /tokenize and /detokenize."""

from __future__ import annotations

import time
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from coordinator.bad_input import bad_request
from coordinator.frontend.http import reply_schemas
from coordinator.frontend.http.openai import translation
from coordinator.frontend.http.openai.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from coordinator.frontend.http.openai.logprobs import TokenNames
from coordinator.frontend.http.openai.replies import ChatWriter, CompletionWriter
from coordinator.frontend.http.openapi import JsonRoute
from coordinator.frontend.http.request import read_body
from coordinator.frontend.http.response import Responder
from coordinator.frontend.offload import offload
from coordinator.frontend.prompts import PromptSource
from kvrelay_proto.v1.inference_pb2 import ModelInfo


class OpenAIRoutes:
    def __init__(self, responder: Responder) -> None:
        self._responder = responder
        self._processor = responder.processor
        self._template = self._processor.tokenizer.chat_template
        self._started_at = int(time.time())

    def routes(self) -> list[Route]:
        return [
            JsonRoute(
                "/v1/chat/completions", self._chat, ChatBody, reply_schemas.ChatCompletion, streams=True
            ),
            JsonRoute(
                "/v1/completions", self._complete, CompletionBody, reply_schemas.Completion, streams=True
            ),
            JsonRoute("/v1/models", self._list_models, None, reply_schemas.ModelList),
            JsonRoute("/v1/models/{name:path}", self._get_model, None, reply_schemas.Model),
            JsonRoute("/tokenize", self._tokenize, TokenizeBody, reply_schemas.Tokens),
            JsonRoute("/detokenize", self._detokenize, DetokenizeBody, reply_schemas.Detokenized),
        ]

    async def _complete(self, http: Request) -> Response:
        """Continues one prompt or several."""
        body, translated = await read_body(http, CompletionBody, translation.completion_request)
        request, prompts = translated
        stream = await self._responder.start(http, body, request, prompts)
        return self._responder.respond(stream, CompletionWriter(self._processor, stream, body), body.stream)

    async def _chat(self, http: Request) -> Response:
        """Continues a conversation, in the format of OpenAI's chat completions."""
        body, request = await read_body(
            http, ChatBody, lambda body: translation.chat_request(body, self._template)
        )
        stream = await self._responder.start(http, body, request)
        return self._responder.respond(stream, ChatWriter(self._processor, stream, body), body.stream)

    async def _list_models(self, http: Request) -> Response:
        """Lists the names of the served model, and then its LoRA adapters."""
        info = self._processor.model_info()
        models = [
            self._model(name, info) for name in (*self._processor.model_names, *self._processor.adapters)
        ]
        return JSONResponse({"object": "list", "data": models})

    async def _get_model(self, http: Request) -> Response:
        """Describes the served model, or one of its LoRA adapters."""
        name = http.path_params["name"] or self._processor.model_name
        self._processor.check_model(name)
        return JSONResponse(self._model(name, self._processor.model_info()))

    def _model(self, name: str, info: ModelInfo) -> dict[str, Any]:
        model = {
            "id": name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "kvrelay",
            "root": info.source,
            "max_model_len": info.max_model_len,
        }
        if adapter := self._processor.adapters.get(name):
            model |= {"created": adapter.loaded_at, "root": adapter.path, "parent": info.name}
        return model

    async def _tokenize(self, http: Request) -> Response:
        """Turns text or a conversation into token ids."""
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
        """Turns token ids into text."""
        body, _ = await read_body(http, DetokenizeBody, lambda body: self._processor.check_model(body.model))
        text = await self._processor.detokenize(body.tokens, body.skip_special_tokens)
        return Response(to_json({"prompt": text}), media_type="application/json")
