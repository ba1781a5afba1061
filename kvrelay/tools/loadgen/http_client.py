"""Streams completions from an OpenAI-compatible server, and times each chunk."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from kvrelay_common.client_access import ClientAccess
from kvrelay_common.tls import trusting
from kvrelay_proto.errors import Reason, RelayError

_CONNECT_SECONDS = 10
_SILENT_SECONDS = 600
_FAILURES = (aiohttp.ClientError, asyncio.TimeoutError, ValueError)


@dataclass(slots=True)
class Outcome:
    sent_at: float
    arrivals: list[float] = field(default_factory=list)  # one a chunk
    # As the server counts them. None where it does not say.
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    error: str | None = None
    finish_reason: str | None = None
    text: str | None = None  # collected only if it starts as a string


class HttpClient:
    def __init__(self, session: aiohttp.ClientSession, root: str, model: dict[str, Any]) -> None:
        self.model: str = model["id"]
        self.max_model_len: int | None = model.get("max_model_len")
        self._session = session
        self._url = f"{root}/v1/completions"

    def body(self, prompt: str | list[int], output_tokens: int, sampling: dict[str, Any]) -> bytes:
        """A member that `sampling` sets to None is left out."""
        members = {
            "model": self.model,
            "temperature": 0,
            "ignore_eos": True,
            "stream_options": {"include_usage": True},
            **sampling,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "stream": True,
        }
        sent = {name: value for name, value in members.items() if value is not None}
        return json.dumps(sent, separators=(",", ":")).encode()

    async def complete(self, body: bytes, outcome: Outcome | None = None) -> Outcome:
        """A failure is recorded, never raised. Give `outcome` to watch it fill."""
        outcome = outcome or Outcome(time.perf_counter())
        try:
            async with self._session.post(self._url, data=body) as response:
                if response.status == 200:
                    await _read_events(response.content, outcome)
                else:
                    outcome.error = await _refusal(response)
        except (*_FAILURES, LookupError, TypeError, AttributeError) as error:
            outcome.error = f"{type(error).__name__}: {error}"
        return outcome


async def _read_events(lines: aiohttp.StreamReader, outcome: Outcome) -> None:
    async for line in lines:
        name, _, content = line.partition(b":")
        if name != b"data" or content.strip() == b"[DONE]":
            continue
        now, event = time.perf_counter(), json.loads(content)
        if event.get("error"):
            outcome.error = _message(event)
            return
        for choice in event.get("choices") or ():
            outcome.finish_reason = outcome.finish_reason or choice.get("finish_reason")
            # A chunk that only ends the stream, or follows its end, brings no token.
            if choice.get("text") or not outcome.finish_reason or not outcome.arrivals:
                outcome.arrivals.append(now)
            if outcome.text is not None:
                outcome.text += choice.get("text") or ""
        if usage := event.get("usage"):
            outcome.prompt_tokens = usage.get("prompt_tokens")
            outcome.output_tokens = usage.get("completion_tokens")
            outcome.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    if not outcome.finish_reason:
        outcome.error = "the stream ended without a finish_reason."


async def _refusal(response: aiohttp.ClientResponse) -> str:
    text = await response.text(errors="replace")
    with contextlib.suppress(ValueError, AttributeError):
        text = _message(json.loads(text))
    return f"HTTP {response.status}: {' '.join(text.split())[:300]}"


def _message(body: dict[str, Any]) -> str:
    error = body.get("error") or body.get("detail") or body
    return str(error.get("message", error) if isinstance(error, dict) else error)


@contextlib.asynccontextmanager
async def connect_http(
    url: str, model: str | None, access: ClientAccess, keep_alive: bool = False
) -> AsyncIterator[HttpClient]:
    """Without `model`, the first that the server lists is used."""
    root = (url if "://" in url else f"http://{url}").strip().rstrip("/").removesuffix("/v1")
    headers = {"Content-Type": "application/json"}
    if access.api_key:
        headers["Authorization"] = f"Bearer {access.api_key}"
    trust = trusting(access.pinned_certificate or access.ca_file, "--ssl-ca-certs")
    trust.check_hostname = not access.pinned_certificate
    async with aiohttp.ClientSession(
        # By default a new connection each, or one that the server has just closed would count as its failure.
        connector=aiohttp.TCPConnector(limit=0, force_close=not keep_alive, ssl=trust),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS),
        headers=headers,
    ) as session:
        yield HttpClient(session, root, await _find_model(session, root, model))


async def _find_model(session: aiohttp.ClientSession, root: str, name: str | None) -> dict[str, Any]:
    url, timeout = f"{root}/v1/models", aiohttp.ClientTimeout(total=_CONNECT_SECONDS)
    try:
        async with session.get(url, timeout=timeout) as response:
            if response.status in (401, 403):
                raise RelayError(Reason.UNAUTHENTICATED, f"{root} refuses the key. Give it with --api-key.")
            listed = {}
            with contextlib.suppress(ValueError, LookupError, TypeError):
                listed = {each["id"]: each for each in (await response.json(content_type=None))["data"]}
    except _FAILURES as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise RelayError(Reason.NOT_SERVING, f"nothing answers at {url} ({cause}). Check --url.") from None
    if name is None and not listed:
        raise RelayError(Reason.BAD_REQUEST, f"{url} lists no model. Check --url, or give --model.")
    return listed.get(name, {"id": name}) if name else next(iter(listed.values()))
