"""The blocking gRPC client: a facade over AsyncClient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kvrelay.api import requests
from kvrelay.api.async_client import AsyncClient
from kvrelay.api.blocking import BlockingConnection, Stream, run
from kvrelay.api.failover import DEFAULT_URL, Urls, read_access
from kvrelay.api.prompts import Prompt
from kvrelay.api.results import RequestOutput
from kvrelay.api.sampling_params import SamplingParams
from kvrelay_common.client_access import ClientAccess, FilePath


class Client:
    """Calls a running cluster. Threads may share one. A failed call raises RelayError.

    `url` may name several coordinators of the same pools. A call goes on at another when one fails.
    `options` are `request_id` and any field of SamplingParams. `timeout` is in seconds.
    The keys and the CA file default to KVRELAY_API_KEY, KVRELAY_ADMIN_KEY and KVRELAY_SSL_CA_CERTS.
    """

    def __init__(
        self,
        url: Urls = DEFAULT_URL,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        ssl_ca_certs: FilePath | None = None,
    ) -> None:
        self._connect(url, read_access(api_key, admin_key, ssl_ca_certs))

    @classmethod
    def _with_access(cls, url: Urls, access: ClientAccess) -> Client:
        client = cls.__new__(cls)
        client._connect(url, access)
        return client

    def _connect(self, url: Urls, access: ClientAccess) -> None:
        self._connection = BlockingConnection(url, access)
        self._core = AsyncClient._over(self._connection)

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> RequestOutput:
        return run(self._core.generate(prompt, sampling_params, timeout=timeout, **options))

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> Stream:
        return self._connection.stream(requests.generate_request(prompt, sampling_params, options), timeout)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        **options: Any,
    ) -> RequestOutput:
        """`options` may also be fields of Chat. To stream a conversation, give `stream` a Chat."""
        return run(self._core.chat(messages, sampling_params, **options))

    def cancel(self, request_id: str) -> bool:
        """Whether a request with this id was live. It may be another client's."""
        return run(self._core.cancel(request_id))

    def tokenize(self, prompt: Prompt, *, add_special_tokens: bool | None = None) -> list[int]:
        return run(self._core.tokenize(prompt, add_special_tokens=add_special_tokens))

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return run(self._core.detokenize(token_ids, skip_special_tokens=skip_special_tokens))

    def model_info(self) -> dict[str, Any]:
        return run(self._core.model_info())

    def status(self) -> dict[str, Any]:
        """The same as `kvrelay status --json`."""
        return run(self._core.status())

    def preload_prefix(
        self, prefix: str | Sequence[int], *, prefix_id: int | None = None, cache_salt: str = ""
    ) -> int:
        """Pins the prefix on every node, and returns its id."""
        return run(self._core.preload_prefix(prefix, prefix_id=prefix_id, cache_salt=cache_salt))

    def release_prefix(self, prefix_id: int) -> None:
        run(self._core.release_prefix(prefix_id))

    def list_prefixes(self) -> list[dict[str, Any]]:
        return run(self._core.list_prefixes())

    def load_adapter(self, name: str, path: FilePath, *, replace: bool = False) -> dict[str, Any]:
        """Serves the LoRA adapter in a folder of the coordinators', to requests whose `model` is `name`."""
        return run(self._core.load_adapter(name, path, replace=replace))

    def unload_adapter(self, name: str) -> None:
        """Requests that use it run to their end."""
        run(self._core.unload_adapter(name))

    def list_adapters(self) -> list[dict[str, Any]]:
        return run(self._core.list_adapters())

    def start_profile(self, pool: str | None = None, **options: Any) -> list[str]:
        """Starts recording on every node, or on the "prompt" or "decode" pool, and returns the nodes.

        `options` are level, phase, with_stack, with_modules, record_shapes and profile_memory.
        """
        return run(self._core.start_profile(pool, **options))

    def stop_profile(self, pool: str | None = None) -> list[dict[str, Any]]:
        """Waits until the traces are written, and gives each one's `node`, `path` and `phases`."""
        return run(self._core.stop_profile(pool))

    def close(self) -> None:
        """Cancels this client's live requests."""
        self._connection.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
