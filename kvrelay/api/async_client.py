"""The gRPC client for asyncio."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kvrelay.api import profiles, requests
from kvrelay.api.async_connection import AsyncConnection, AsyncStream
from kvrelay.api.endpoint import DEFAULT_URL, read_access
from kvrelay.api.failover import Urls
from kvrelay.api.prompts import Prompt, split_chat
from kvrelay.api.results import RequestOutput, read_result
from kvrelay.api.sampling_params import SamplingParams
from kvrelay_common.client_access import FilePath
from kvrelay_common.message_dicts import to_plain
from kvrelay_proto.v1 import admin_pb2, inference_pb2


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
        self._connection = AsyncConnection(url, read_access(api_key, admin_key, ssl_ca_certs))
        self._call = self._connection.call
        self._call_once = self._connection.call_once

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
        return (await self._call_once(lambda to: to.admin.PreloadPrefix, request)).prefix_id

    async def release_prefix(self, prefix_id: int) -> None:
        await self._call_once(lambda to: to.admin.ReleasePrefix, requests.release_request(prefix_id))

    async def list_prefixes(self) -> list[dict[str, Any]]:
        listing = await self._call(lambda to: to.admin.ListPrefixes, admin_pb2.ListPrefixesRequest())
        return to_plain(listing)["prefixes"]

    async def start_profile(self, pool: str | None = None, **options: Any) -> list[str]:
        request = profiles.start_request(pool, options)
        return list((await self._call_once(lambda to: to.profiling.StartProfile, request)).nodes)

    async def stop_profile(self, pool: str | None = None) -> list[dict[str, Any]]:
        request = profiles.stop_request(pool)
        return profiles.read_traces(await self._call_once(lambda to: to.profiling.StopProfile, request))

    async def close(self) -> None:
        """Cancels this client's live requests."""
        await self._connection.close()

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
