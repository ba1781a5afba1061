"""The blocking gRPC client."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kvrelay.api import profiles, requests
from kvrelay.api.connection import Connection, Stream
from kvrelay.api.endpoint import DEFAULT_URL, read_access
from kvrelay.api.failover import Urls
from kvrelay.api.prompts import Prompt, split_chat
from kvrelay.api.results import RequestOutput
from kvrelay.api.sampling_params import SamplingParams
from kvrelay_common.client_access import FilePath
from kvrelay_common.message_dicts import to_plain
from kvrelay_proto.v1 import admin_pb2, inference_pb2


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
        self._use(Connection(url, read_access(api_key, admin_key, ssl_ca_certs)))

    @classmethod
    def _over(cls, connection: Connection) -> Client:
        client = cls.__new__(cls)
        client._use(connection)
        return client

    def _use(self, connection: Connection) -> None:
        self._connection = connection
        self._call = self._connection.call
        self._call_once = self._connection.call_once

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> RequestOutput:
        request = requests.generate_request(prompt, sampling_params, options)
        return self._connection.start(request, timeout).result()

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
        chat, options = split_chat(messages, options)
        return self.generate(chat, sampling_params, **options)

    def cancel(self, request_id: str) -> bool:
        """Whether a request with this id was live. It may be another client's."""
        return self._connection.cancel(requests.cancel_request(request_id))

    def tokenize(self, prompt: Prompt, *, add_special_tokens: bool | None = None) -> list[int]:
        request = requests.tokenize_request(prompt, add_special_tokens)
        return list(self._call(lambda to: to.inference.Tokenize, request).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        request = requests.detokenize_request(token_ids, skip_special_tokens)
        return self._call(lambda to: to.inference.Detokenize, request).text

    def model_info(self) -> dict[str, Any]:
        return to_plain(self._call(lambda to: to.inference.GetModel, inference_pb2.GetModelRequest()))

    def status(self) -> dict[str, Any]:
        """The same as `kvrelay status --json`."""
        return to_plain(self._call(lambda to: to.admin.GetStatus, admin_pb2.GetStatusRequest()))

    def preload_prefix(
        self, prefix: str | Sequence[int], *, prefix_id: int | None = None, cache_salt: str = ""
    ) -> int:
        """Pins the prefix on every node, and returns its id."""
        request = requests.preload_request(prefix, prefix_id, cache_salt)
        return self._call_once(lambda to: to.admin.PreloadPrefix, request).prefix_id

    def release_prefix(self, prefix_id: int) -> None:
        self._call_once(lambda to: to.admin.ReleasePrefix, requests.release_request(prefix_id))

    def list_prefixes(self) -> list[dict[str, Any]]:
        listing = self._call(lambda to: to.admin.ListPrefixes, admin_pb2.ListPrefixesRequest())
        return to_plain(listing)["prefixes"]

    def start_profile(self, pool: str | None = None, **options: Any) -> list[str]:
        """Starts recording on every node, or on the "prompt" or "decode" pool, and returns the nodes.

        `options` are level, phase, with_stack, with_modules, record_shapes and profile_memory.
        """
        request = profiles.start_request(pool, options)
        return list(self._call_once(lambda to: to.profiling.StartProfile, request).nodes)

    def stop_profile(self, pool: str | None = None) -> list[dict[str, Any]]:
        """Waits until the traces are written, and gives each one's `node`, `path` and `phases`."""
        request = profiles.stop_request(pool)
        return profiles.read_traces(self._call_once(lambda to: to.profiling.StopProfile, request))

    def close(self) -> None:
        """Cancels this client's live requests."""
        self._connection.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
