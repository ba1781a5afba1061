"""The gRPC client for asyncio. Client runs the same coroutines for blocking callers."""

from __future__ import annotations

import asyncio
import contextlib
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import grpc

from kvrelay.api import requests
from kvrelay.api.connection import AsyncStream, Connection, Stubs
from kvrelay.api.errors import closed_error
from kvrelay.api.failover import DEFAULT_URL, Urls, read_access
from kvrelay.api.prompts import Prompt, split_chat
from kvrelay.api.results import RequestOutput
from kvrelay.api.sampling_params import SamplingParams
from kvrelay_common.client_access import FilePath
from kvrelay_common.credentials import Credentials
from kvrelay_common.message_dicts import to_plain
from kvrelay_common.rpc import open_channel
from kvrelay_proto.v1 import admin_pb2, inference_pb2, lora_pb2


class AsyncClient:
    """Client's calls as coroutines. It connects at the first. Cancelling a task cancels its request."""

    def __init__(
        self,
        url: Urls = DEFAULT_URL,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        ssl_ca_certs: FilePath | None = None,
    ) -> None:
        self._connection = Connection(url, read_access(api_key, admin_key, ssl_ca_certs), _AsyncioChannels())

    @classmethod
    def _over(cls, connection: Connection) -> AsyncClient:
        client = cls.__new__(cls)
        client._connection = connection
        return client

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> RequestOutput:
        request = requests.generate_request(prompt, sampling_params, options)
        return await self._connection.generate(request, timeout)

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncStream:
        return AsyncStream(
            self._connection, requests.generate_request(prompt, sampling_params, options), timeout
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
        return await self._connection.cancel(requests.cancel_request(request_id))

    async def tokenize(self, prompt: Prompt, *, add_special_tokens: bool | None = None) -> list[int]:
        request = requests.tokenize_request(prompt, add_special_tokens)
        return list((await self._connection.call(lambda to: to.inference.Tokenize, request)).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        request = requests.detokenize_request(token_ids, skip_special_tokens)
        return (await self._connection.call(lambda to: to.inference.Detokenize, request)).text

    async def model_info(self) -> dict[str, Any]:
        return to_plain(
            await self._connection.call(lambda to: to.inference.GetModel, inference_pb2.GetModelRequest())
        )

    async def status(self) -> dict[str, Any]:
        return to_plain(
            await self._connection.call(lambda to: to.admin.GetStatus, admin_pb2.GetStatusRequest())
        )

    async def preload_prefix(
        self, prefix: str | Sequence[int], *, prefix_id: int | None = None, cache_salt: str = ""
    ) -> int:
        request = requests.preload_request(prefix, prefix_id, cache_salt)
        return (await self._connection.call_once(lambda to: to.admin.PreloadPrefix, request)).prefix_id

    async def release_prefix(self, prefix_id: int) -> None:
        await self._connection.call_once(
            lambda to: to.admin.ReleasePrefix, requests.release_request(prefix_id)
        )

    async def list_prefixes(self) -> list[dict[str, Any]]:
        listing = await self._connection.call(
            lambda to: to.admin.ListPrefixes, admin_pb2.ListPrefixesRequest()
        )
        return to_plain(listing)["prefixes"]

    async def load_adapter(self, name: str, path: FilePath, *, replace: bool = False) -> dict[str, Any]:
        request = requests.load_adapter_request(name, path, replace)
        return to_plain(await self._connection.call_each(lambda to: to.lora.LoadAdapter, request))

    async def unload_adapter(self, name: str) -> None:
        await self._connection.call_each(
            lambda to: to.lora.UnloadAdapter, requests.unload_adapter_request(name)
        )

    async def list_adapters(self) -> list[dict[str, Any]]:
        listing = await self._connection.call(lambda to: to.lora.ListAdapters, lora_pb2.ListAdaptersRequest())
        return [each["adapter"] | {"nodes": each["nodes"]} for each in to_plain(listing)["adapters"]]

    async def start_profile(self, pool: str | None = None, **options: Any) -> list[str]:
        request = requests.start_profile_request(pool, options)
        return list((await self._connection.call_once(lambda to: to.profiling.StartProfile, request)).nodes)

    async def stop_profile(self, pool: str | None = None) -> list[dict[str, Any]]:
        request = requests.stop_profile_request(pool)
        reply = await self._connection.call_once(lambda to: to.profiling.StopProfile, request)
        # One node's failure is a warning, because raising would lose the paths of the other traces.
        for node, cause in reply.failures.items():
            warnings.warn(f"{node} wrote no trace: {cause}", RuntimeWarning, stacklevel=2)
        return [to_plain(trace) for trace in reply.traces]

    async def close(self) -> None:
        """Cancels this client's live requests."""
        await self._connection.channels.close()

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class _AsyncioChannels:
    def __init__(self) -> None:
        self.closed = False
        self._stubs: dict[str, Stubs] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def stubs(self, address: str, credentials: Credentials) -> Stubs:
        if self.closed:
            raise closed_error()
        # A channel belongs to one loop, and a program may call asyncio.run more than once.
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._stubs = loop, {}
        if address not in self._stubs:
            self._stubs[address] = Stubs(open_channel(address, credentials))
        return self._stubs[address]

    async def call(self, rpc: Any, request: object, timeout: float | None) -> Any:
        with self._while_open():
            return await rpc(request, timeout=timeout)

    def start_stream(self, rpc: Any, request: object, timeout: float | None, reader: object) -> Any:
        call = rpc(request, timeout=timeout)
        # grpc.aio keeps a call alive after a `break` has dropped its reader.
        weakref.finalize(reader, _cancel_soon, asyncio.get_running_loop(), call)
        return call

    async def read(self, call: Any) -> Any:
        with self._while_open():
            reply = await call.read()
        return None if reply is grpc.aio.EOF else reply  # type: ignore[attr-defined]

    async def sleep(self, seconds: float | None, until: Future[Any] | None = None) -> None:
        waited = asyncio.wrap_future(until) if until else asyncio.get_running_loop().create_future()
        with contextlib.suppress(Exception):  # the time is up, or `until` failed, which the caller will see
            await asyncio.wait_for(waited, seconds)

    async def close(self) -> None:
        self.closed = True
        for stubs in self._stubs.values():
            await stubs.channel.close()

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        """grpc.aio raises CancelledError in the calls of a channel that is closed."""
        try:
            yield
        except asyncio.CancelledError:
            if self.closed:
                raise closed_error() from None
            raise


def _cancel_soon(loop: asyncio.AbstractEventLoop, call: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(call.cancel)
