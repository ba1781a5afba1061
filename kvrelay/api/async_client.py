"""The gRPC client for asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import grpc

from kvrelay.api import profiles, requests
from kvrelay.api.endpoint import DEFAULT_URL, Endpoint
from kvrelay.api.errors import call_errors, closed_error
from kvrelay.api.prompts import Prompt, split_chat
from kvrelay.api.results import Chunk, RequestOutput, read_chunk, read_result
from kvrelay.api.sampling_params import SamplingParams
from kvrelay_proto.plain import to_plain
from kvrelay_proto.rpc import open_channel
from kvrelay_proto.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc, profiling_pb2_grpc


class _Channel:
    """Belongs to the event loop on which it was made."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.loop = asyncio.get_running_loop()
        self.channel = open_channel(address)
        self.inference = inference_pb2_grpc.InferenceStub(self.channel)
        self.admin = admin_pb2_grpc.AdminStub(self.channel)
        self.profiling = profiling_pb2_grpc.ProfilingStub(self.channel)
        self.closed = False


class AsyncStream:
    """An answer's chunks as they come. It starts at the first read. Closing or dropping it cancels it."""

    def __init__(
        self,
        connect: Callable[[], Awaitable[_Channel]],
        request: inference_pb2.GenerateRequest,
        timeout: float | None,
    ) -> None:
        self.request_id = request.request_id
        self._connect = connect
        self._request = request
        self._timeout = timeout
        self._call: Any = None
        self._closed = False

    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> Chunk:
        channel = await self._connect()
        if self._closed:
            raise StopAsyncIteration
        if self._call is None:
            self._call = channel.inference.Generate(self._request, timeout=self._timeout)
            # grpc.aio keeps a call alive after a `break` has dropped its reader.
            weakref.finalize(self, _cancel_soon, channel.loop, self._call)
        try:
            with call_errors(channel.address):
                reply = await self._call.read()
        except asyncio.CancelledError:
            # grpc.aio raises this for a call that was cancelled, though the reading task was not.
            if self._closed:
                raise StopAsyncIteration from None
            if channel.closed:
                raise closed_error() from None
            raise
        if reply is grpc.aio.EOF:  # type: ignore[attr-defined]
            raise StopAsyncIteration
        return read_chunk(reply)

    async def aclose(self) -> None:
        self._closed = True
        if self._call is not None:
            self._call.cancel()

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def _cancel_soon(loop: asyncio.AbstractEventLoop, call: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(call.cancel)


class AsyncClient:
    """Client's calls as coroutines. It connects at the first. Cancelling a task cancels its request."""

    def __init__(self, url: str = DEFAULT_URL) -> None:
        self._endpoint = Endpoint(url)
        self._lookup: asyncio.Future[str] | None = None
        self._channel: _Channel | None = None
        self._closed = False

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> RequestOutput:
        request = requests.generate_request(prompt, sampling_params, options)
        return read_result(request, await self._call(lambda to: to.inference.GenerateUnary, request, timeout))

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncStream:
        return AsyncStream(
            self._connect, requests.generate_request(prompt, sampling_params, options), timeout
        )

    async def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        **options: Any,
    ) -> RequestOutput:
        chat, options = split_chat(messages, options)
        return await self.generate(chat, sampling_params, **options)

    async def cancel(self, request_id: str) -> bool:
        return (
            await self._call(lambda to: to.inference.Cancel, requests.cancel_request(request_id))
        ).cancelled

    async def tokenize(self, prompt: Prompt, *, add_special_tokens: bool | None = None) -> list[int]:
        request = requests.tokenize_request(prompt, add_special_tokens)
        return list((await self._call(lambda to: to.inference.Tokenize, request)).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        request = requests.detokenize_request(token_ids, skip_special_tokens)
        return (await self._call(lambda to: to.inference.Detokenize, request)).text

    async def model_info(self) -> dict[str, Any]:
        return to_plain(await self._call(lambda to: to.inference.GetModel, inference_pb2.GetModelRequest()))

    async def status(self) -> dict[str, Any]:
        return to_plain(await self._call(lambda to: to.admin.GetStatus, admin_pb2.GetStatusRequest()))

    async def preload_prefix(
        self, prefix: str | Sequence[int], *, prefix_id: int | None = None, cache_salt: str = ""
    ) -> int:
        request = requests.preload_request(prefix, prefix_id, cache_salt)
        return (await self._call(lambda to: to.admin.PreloadPrefix, request)).prefix_id

    async def release_prefix(self, prefix_id: int) -> None:
        await self._call(lambda to: to.admin.ReleasePrefix, requests.release_request(prefix_id))

    async def list_prefixes(self) -> list[dict[str, Any]]:
        listing = await self._call(lambda to: to.admin.ListPrefixes, admin_pb2.ListPrefixesRequest())
        return to_plain(listing)["prefixes"]

    async def start_profile(self, pool: str | None = None, **options: Any) -> list[str]:
        request = profiles.start_request(pool, options)
        return list((await self._call(lambda to: to.profiling.StartProfile, request)).nodes)

    async def stop_profile(self, pool: str | None = None) -> list[dict[str, Any]]:
        request = profiles.stop_request(pool)
        return profiles.read_traces(await self._call(lambda to: to.profiling.StopProfile, request))

    async def close(self) -> None:
        """Cancels this client's live requests."""
        self._closed = True
        if self._channel:
            self._channel.closed = True
            await self._channel.channel.close()

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(
        self, method: Callable[[_Channel], Any], request: object, timeout: float | None = None
    ) -> Any:
        channel = await self._connect()
        try:
            with call_errors(channel.address):
                return await method(channel)(request, timeout=timeout)
        except asyncio.CancelledError:
            if channel.closed:
                raise closed_error() from None
            raise

    async def _connect(self) -> _Channel:
        loop = asyncio.get_running_loop()
        # A program may call asyncio.run more than once with the same client.
        if not self._closed and (self._channel is None or self._channel.loop is not loop):
            # Calls that start together share one look-up. One that has ended may have failed.
            if self._lookup is None or self._lookup.done() or self._lookup.get_loop() is not loop:
                self._lookup = loop.run_in_executor(None, self._endpoint.grpc_address)
            address = await asyncio.shield(self._lookup)
            if not self._closed and (self._channel is None or self._channel.loop is not loop):
                self._channel = _Channel(address)
        if self._closed or self._channel is None:
            raise closed_error()
        return self._channel
