"""What a caller presents, and whom it trusts."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from kvrelay_proto import tls
from kvrelay_proto.access import TOKEN_VARIABLE, checked_secret, token_lock

_CALL_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


@dataclass(frozen=True, slots=True)
class Credentials:
    """For one gRPC channel. The default is plain text with no secret."""

    secret: str | None = field(default=None, repr=False)
    # Services that are sent another secret, or none.
    secret_of_service: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    tls: grpc.ChannelCredentials | None = None
    # The name that the server's certificate must have, if not the one that is dialled.
    server_name: str | None = None

    def channel(self, library: Any, address: str, options: tuple[tuple[str, Any], ...]) -> Any:
        """`library` is grpc or grpc.aio."""
        if self.server_name:
            options = (*options, ("grpc.ssl_target_name_override", self.server_name))
        if self.tls:
            channel = library.secure_channel(address, self.tls, options=options)
        else:
            channel = library.insecure_channel(address, options=options)
        has_secret = self.secret or any(self.secret_of_service.values())
        return _PresentingChannel(channel, self) if has_secret else channel


def trust_in(ca_file: str | Path | None) -> grpc.ChannelCredentials:
    """None stands for the usual public CAs."""
    if not ca_file:
        return grpc.ssl_channel_credentials()
    tls.trusting(ca_file, "--ssl-ca-certs")
    return grpc.ssl_channel_credentials(Path(ca_file).read_bytes())


class PeerAccess:
    """How coordinators, nodes and manual clients know one another."""

    def __init__(self, token: str | None = None, tls_dir: str | Path | None = None) -> None:
        self.token = None if token is None else checked_secret(token, "the cluster token")
        self.lock = token_lock(self.token)
        self.tls = tls.MutualTls(tls_dir) if tls_dir else None
        self.credentials = Credentials(self.token)
        self.server_tls: grpc.ServerCredentials | None = None
        if self.tls:
            ca, identity = self.tls.ca_pem, self.tls.identity_pem
            self.credentials = Credentials(
                self.token, tls=grpc.ssl_channel_credentials(ca, *identity), server_name=tls.MEMBER_NAME
            )
            self.server_tls = grpc.ssl_server_credentials([identity], ca, require_client_auth=True)

    @classmethod
    def from_environment(cls) -> PeerAccess:
        return cls(os.environ.get(TOKEN_VARIABLE) or None, os.environ.get("KVRELAY_TLS_DIR"))


class _PresentingChannel:
    """gRPC's call credentials need TLS, and its interceptors slow every message of a stream."""

    def __init__(self, channel: Any, credentials: Credentials) -> None:
        self._channel = channel
        self._credentials = credentials

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._channel, name)
        return functools.partial(self._method, found) if name in _CALL_KINDS else found

    def _method(self, make: Callable[..., Any], path: str, *arguments: Any, **options: Any) -> Any:
        method = make(path, *arguments, **options)
        secret = self._credentials.secret_of_service.get(path.split("/")[1], self._credentials.secret)
        return _PresentingCall(method, ("authorization", f"Bearer {secret}")) if secret else method

    def __enter__(self) -> _PresentingChannel:
        return self

    def __exit__(self, *exception: object) -> None:
        self._channel.close()

    async def __aenter__(self) -> _PresentingChannel:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._channel.close()


class _PresentingCall:
    def __init__(self, method: Any, header: tuple[str, str]) -> None:
        self._method = method
        self._header = header

    def __call__(self, *arguments: Any, metadata: Any = None, **options: Any) -> Any:
        return self._method(*arguments, metadata=(self._header, *(metadata or ())), **options)

    def __getattr__(self, name: str) -> _PresentingCall:
        """For `future` and `with_call`."""
        return _PresentingCall(getattr(self._method, name), self._header)
