"""Streams completions from an OpenAI-compatible server, and times each chunk."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from kvrelay.tools.loadgen.driver import run_workload
from kvrelay.tools.loadgen.summary import Trial
from kvrelay.tools.loadgen.timing import BenchError, Timing
from kvrelay.tools.loadgen.workload import Prompts, Workload
from kvrelay.tools.traces import TraceRequest
from kvrelay_common.client_access import ClientAccess
from kvrelay_common.tls import trusting
from kvrelay_proto.errors import Reason, RelayError

_CONNECT_SECONDS = 10
_SILENT_SECONDS = 600
# Some servers count single tokens as cached, such as the one that opens every text.
_CHANCE_TOKENS = 16
_FAILURES = (aiohttp.ClientError, asyncio.TimeoutError, ValueError)


class WrongLength(BenchError):
    """An output did not have the number of tokens that was asked for."""


@dataclass(frozen=True, slots=True)
class BodyOptions:
    """How a request's lengths become its body."""

    vocab_size: int
    as_text: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)


class HttpClient:
    def __init__(self, session: aiohttp.ClientSession, root: str, model: dict[str, Any]) -> None:
        self.model: str = model["id"]
        self.max_model_len: int | None = model.get("max_model_len")
        self.on_finish: Callable[[], object] = lambda: None  # called after each request, to show progress
        self._session = session
        self._root = root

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

    async def send(self, body: bytes, timing: Timing | None = None, path: str = "/v1/completions") -> Timing:
        """A failure is recorded, never raised. Give `timing` to watch it fill."""
        timing = timing or Timing()
        try:
            async with self._session.post(self._root + path, data=body) as response:
                if response.status == 200:
                    await _read_events(response.content, timing)
                else:
                    timing.error = await _refusal(response)
        except (*_FAILURES, LookupError, TypeError, AttributeError) as error:
            timing.error = f"{type(error).__name__}: {error}"
        self.on_finish()
        return timing

    async def run(self, workload: Workload, options: BodyOptions) -> Trial:
        """Records failures, but raises BenchError if the server did other work than was asked of it."""
        prompts, shares_prefixes = Prompts(options.vocab_size), workload.shares_prefixes
        make_prompt = prompts.text if options.as_text else prompts.token_ids

        async def send(request: tuple[TraceRequest, bytes]) -> Timing:
            shape, body = request
            timing = await self.send(body)
            check_usage(shape, timing, shares_prefixes)
            return timing

        # Bodies are made one at a time, because those of a long trace would not fit in memory.
        requests = (
            (each, self.body(make_prompt(each), each.output_tokens, options.sampling))
            for each in workload.requests
        )
        return await run_workload(workload, requests, send)


def check_usage(request: TraceRequest, timing: Timing, shares_prefixes: bool = False) -> None:
    """Raises BenchError if the server did other work than was asked of it."""
    if timing.error:
        return
    if timing.output_tokens is None and timing.finish_reason == "length":
        timing.output_tokens = request.output_tokens
    if timing.output_tokens != request.output_tokens:
        had = "fewer" if timing.output_tokens is None else timing.output_tokens
        raise WrongLength(
            f"an output of {request.output_tokens} tokens had {had}. The server must "
            "honour ignore_eos, or be started with no end-of-text token."
        )
    if shares_prefixes:
        return
    if (timing.cached_tokens or 0) >= _CHANCE_TOKENS:
        raise BenchError(f"the server had {timing.cached_tokens} tokens of a new prompt cached.")
    if timing.prompt_tokens is not None and timing.prompt_tokens < request.prompt_tokens:
        raise BenchError(
            f"the server read {timing.prompt_tokens} tokens of a prompt of {request.prompt_tokens}. "
            "Raise its context length, or shorten the prompts."
        )


async def _read_events(content: aiohttp.StreamReader, timing: Timing) -> None:
    events = EventReader(timing)
    async for data in content.iter_any():
        events.feed(data, time.perf_counter())
        if timing.error:
            return
    events.end()


class EventReader:
    """Fills a timing from the bytes of a stream."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._unread = b""

    def feed(self, data: bytes, arrived_at: float) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]" and not self._timing.error:
                _record_event(arrived_at, json.loads(line[5:]), self._timing)

    def end(self) -> None:
        if not (self._timing.finish_reason or self._timing.error):
            self._timing.error = "the stream ended without a finish_reason."


def _record_event(now: float, event: dict[str, Any], timing: Timing) -> None:
    if event.get("error"):
        timing.error = _message(event)
        return
    for choice in event.get("choices") or ():
        is_chat = "delta" in choice
        text = (choice["delta"].get("content") if is_chat else choice.get("text")) or ""
        timing.finish_reason = timing.finish_reason or choice.get("finish_reason")
        if timing.output:
            timing.output.text += text
        if timing.output and (token_ids := choice.get("token_ids")) is not None:
            timing.output.token_ids += token_ids
            timing.arrivals += [now] * len(token_ids)
            timing.chunks += bool(token_ids)
        # A chunk that only opens a chat, ends the stream or follows its end brings no token.
        elif text or not (is_chat or (timing.finish_reason and timing.arrivals)):
            timing.arrivals.append(now)
    if usage := event.get("usage"):
        timing.prompt_tokens = usage.get("prompt_tokens")
        timing.output_tokens = usage.get("completion_tokens")
        timing.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")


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
    async with open_session(access, keep_alive) as session:
        yield HttpClient(session, root, await _find_model(session, root, model))


def open_session(access: ClientAccess, keep_alive: bool = False) -> aiohttp.ClientSession:
    """By default each request has a new connection, because reusing one that the server is closing fails."""
    headers = {"Content-Type": "application/json"}
    if access.api_key:
        headers["Authorization"] = f"Bearer {access.api_key}"
    trust = trusting(access.pinned_certificate or access.ca_file, "--ssl-ca-certs")
    trust.check_hostname = not access.pinned_certificate
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not keep_alive, ssl=trust),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS),
        headers=headers,
    )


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
