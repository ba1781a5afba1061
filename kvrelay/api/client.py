"""The blocking gRPC client."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import grpc

from kvrelay.api import profiles, requests
from kvrelay.api.endpoint import DEFAULT_URL, Endpoint
from kvrelay.api.errors import call_errors, closed_error
from kvrelay.api.prompts import Prompt, split_chat
from kvrelay.api.results import Chunk, RequestOutput, read_chunk, read_result
from kvrelay.api.sampling_params import SamplingParams
from kvrelay_proto.plain import to_plain
from kvrelay_proto.rpc import CHANNEL_OPTIONS
from kvrelay_proto.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc, profiling_pb2_grpc


class Connection:
    """The calls under Client, LLM and `kvrelay generate`. Every generation starts here."""

    def __init__(self, url: str) -> None:
        self.address = Endpoint(url).grpc_address()
        self._channel = grpc.insecure_channel(self.address, options=CHANNEL_OPTIONS)
        self.inference = inference_pb2_grpc.InferenceStub(self._channel)
        self.admin = admin_pb2_grpc.AdminStub(self._channel)
        self.profiling = profiling_pb2_grpc.ProfilingStub(self._channel)
        self.closed = False

    def call(self, method: Any, request: object, timeout: float | None = None) -> Any:
        try:
            with call_errors(self.address):
                return method(request, timeout=timeout)
        except ValueError:
            if self.closed:
                raise closed_error() from None
            raise

    def start(self, request: inference_pb2.GenerateRequest, timeout: float | None = None) -> Running:
        return Running(
            request, self.call(self.inference.GenerateUnary.future, request, timeout), self.address
        )

    def stream(self, request: inference_pb2.GenerateRequest, timeout: float | None = None) -> Stream:
        return Stream(request.request_id, self.call(self.inference.Generate, request, timeout), self.address)

    def close(self) -> None:
        self.closed = True
        self._channel.close()


class Running:
    """A request whose answer comes whole."""

    def __init__(self, request: inference_pb2.GenerateRequest, call: grpc.Future[Any], address: str) -> None:
        self.call = call
        self._request = request
        self._address = address

    def result(self) -> RequestOutput:
        try:
            with call_errors(self._address):
                return read_result(self._request, self.call.result())
        finally:
            self.call.cancel()  # Ctrl-C must not leave the cluster working


class Stream:
    """An answer's chunks as they come. Closing or dropping the stream cancels the request."""

    def __init__(self, request_id: str, call: Any, address: str) -> None:
        self.request_id = request_id
        self._call = call
        self._address = address
        self._closed = False

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Chunk:
        with call_errors(self._address):
            try:
                return read_chunk(next(self._call))
            except grpc.RpcError:
                if self._closed:
                    raise StopIteration from None
                raise

    def close(self) -> None:
        self._closed = True
        self._call.cancel()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client:
    """Calls a running cluster. Threads may share one. A failed call raises RelayError.

    `options` are `request_id` and any field of SamplingParams. `timeout` is in seconds.
    """

    def __init__(self, url: str = DEFAULT_URL) -> None:
        self._connection = Connection(url)
        self._call = self._connection.call
        self._inference, self._admin = self._connection.inference, self._connection.admin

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
        return self._call(self._inference.Cancel, requests.cancel_request(request_id)).cancelled

    def tokenize(self, prompt: Prompt, *, add_special_tokens: bool | None = None) -> list[int]:
        request = requests.tokenize_request(prompt, add_special_tokens)
        return list(self._call(self._inference.Tokenize, request).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        request = requests.detokenize_request(token_ids, skip_special_tokens)
        return self._call(self._inference.Detokenize, request).text

    def model_info(self) -> dict[str, Any]:
        return to_plain(self._call(self._inference.GetModel, inference_pb2.GetModelRequest()))

    def status(self) -> dict[str, Any]:
        """The same as `kvrelay status --json`."""
        return to_plain(self._call(self._admin.GetStatus, admin_pb2.GetStatusRequest()))

    def preload_prefix(
        self, prefix: str | Sequence[int], *, prefix_id: int | None = None, cache_salt: str = ""
    ) -> int:
        """Pins the prefix on every node, and returns its id."""
        request = requests.preload_request(prefix, prefix_id, cache_salt)
        return self._call(self._admin.PreloadPrefix, request).prefix_id

    def release_prefix(self, prefix_id: int) -> None:
        self._call(self._admin.ReleasePrefix, requests.release_request(prefix_id))

    def list_prefixes(self) -> list[dict[str, Any]]:
        return to_plain(self._call(self._admin.ListPrefixes, admin_pb2.ListPrefixesRequest()))["prefixes"]

    def start_profile(self, pool: str | None = None, **options: Any) -> list[str]:
        """Starts recording on every node, or on the "prompt" or "decode" pool, and returns the nodes.

        `options` are level, phase, with_stack, with_modules, record_shapes and profile_memory.
        """
        request = profiles.start_request(pool, options)
        return list(self._call(self._connection.profiling.StartProfile, request).nodes)

    def stop_profile(self, pool: str | None = None) -> list[dict[str, Any]]:
        """Waits until the traces are written, and gives each one's `node`, `path` and `phases`."""
        request = profiles.stop_request(pool)
        return profiles.read_traces(self._call(self._connection.profiling.StopProfile, request))

    def close(self) -> None:
        """Cancels this client's live requests."""
        self._connection.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
