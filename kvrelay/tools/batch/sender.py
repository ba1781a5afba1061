"""Sends a batch's requests over HTTP, and waits out a full queue or a coordinator's restart."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Sequence

import aiohttp

from coordinator.limits import RETRY_AFTER_SECONDS
from kvrelay.tools.batch.files import BatchRequest, Json
from kvrelay_proto.errors import Reason, RelayError

# A run ends when no coordinator has served any of its requests for this long.
OUTAGE_SECONDS = 60.0
# A reply comes only when it is whole, which can take any time.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)
_UNAVAILABLE = (None, 502, 503)

OnResult = Callable[[BatchRequest, Json | None, Json | None], object]


class BatchSender:
    def __init__(self, session: aiohttp.ClientSession, roots: Sequence[str], on_result: OnResult) -> None:
        """`on_result` gets a request, the `response` of its result, and the `error`."""
        self._session = session
        self._roots = roots
        self._root = roots[0]
        self._on_result = on_result
        self._failing_since: float | None = None

    async def run(self, requests: Iterator[BatchRequest], concurrency: int) -> None:
        async def work() -> None:
            for request in requests:
                self._on_result(request, *await self._send(request))

        workers = [asyncio.create_task(work()) for _ in range(concurrency)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)

    async def _send(self, request: BatchRequest) -> tuple[Json | None, Json | None]:
        while True:
            root = self._root
            response, error = await self._post(root, request)
            status = response and response["status_code"]
            if status in (401, 403):
                raise RelayError(Reason.UNAUTHENTICATED, f"{root} refuses the key. Give it with --api-key.")
            # A request that the cluster gave up on may be what ended its nodes.
            if error and status in _UNAVAILABLE and error["code"] != Reason.GAVE_UP.name.lower():
                self._note_outage(root, error["message"])
            else:
                self._failing_since = None
                if status != 429:
                    return response, error
            await asyncio.sleep(RETRY_AFTER_SECONDS)

    async def _post(self, root: str, request: BatchRequest) -> tuple[Json | None, Json | None]:
        try:
            async with self._session.post(
                root + request.route, data=request.body.encode(), timeout=_TIMEOUT
            ) as reply:
                content = await reply.read()
        except (aiohttp.ClientError, asyncio.TimeoutError) as failure:
            return None, {"code": "connection_error", "message": str(failure) or type(failure).__name__}
        try:
            body = dict(json.loads(content))
        except (ValueError, TypeError):  # a proxy's page
            body = None
        response = {
            "status_code": reply.status,
            "request_id": reply.headers.get("x-request-id"),
            "body": body,
        }
        if reply.status == 200 and body:
            return response, None
        stated = (body or {}).get("error")
        details = stated if isinstance(stated, dict) else {}
        return response, {
            "code": str(details.get("code") or details.get("reason") or "http_error").lower(),
            "message": details.get("message") or f"HTTP {reply.status}, with a body that is not kvrelay's.",
        }

    def _note_outage(self, root: str, cause: str) -> None:
        if root == self._root:
            self._root = self._roots[(self._roots.index(root) + 1) % len(self._roots)]
        self._failing_since = self._failing_since or time.monotonic()
        if time.monotonic() - self._failing_since >= OUTAGE_SECONDS:
            raise RelayError(
                Reason.NOT_SERVING, f"the cluster has not served for {OUTAGE_SECONDS:g} s: {cause}"
            )
