"""The secrets that a gRPC caller sends, and the certificates that it trusts."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import grpc

from kvrelay_common import tls
from kvrelay_common.auth import TOKEN_VARIABLE, checked_secret, secret_from_environment, token_auth
from kvrelay_common.secret_store import find_secret, own_address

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
    # The name of a generated secret that replaces `secret` while the user's own process has the address.
    stored_secret: str | None = None

    def secret_at(self, address: str) -> str | None:
        return (self.stored_secret and find_secret(address, self.stored_secret)) or self.secret

    def channel(self, library: Any, address: str, options: tuple[tuple[str, Any], ...]) -> Any:
        """`library` is grpc or grpc.aio."""
        server_name = self.server_name
        if self.stored_secret and (own := own_address(address)) != address:
            address, server_name = own, server_name or "localhost"
        if self.tls:
            if server_name:
                options = (*options, ("grpc.ssl_target_name_override", server_name))
            channel = library.secure_channel(address, self.tls, options=options)
        else:
            channel = library.insecure_channel(address, options=options)
        has_secret = self.secret or self.stored_secret or any(self.secret_of_service.values())
        return _BearerChannel(channel, self, address) if has_secret else channel


def trust_in(ca_file: str | Path | None) -> grpc.ChannelCredentials:
    """None stands for the usual public CAs."""
    if not ca_file:
        return grpc.ssl_channel_credentials()
    tls.trusting(ca_file, "--ssl-ca-certs")
    return grpc.ssl_channel_credentials(Path(ca_file).read_bytes())


class PeerAccess:
    """How coordinators, nodes and manual clients authenticate one another.

    With no token, a caller sends the generated one of the user's own node or coordinator.
    """

    def __init__(
        self, token: str | None = None, tls_dir: str | Path | None = None, extra_tokens: Sequence[str] = ()
    ) -> None:
        """`extra_tokens` are accepted too, and never sent."""
        self.token = None if token is None else checked_secret(token, "the cluster token")
        self.auth = token_auth(self.token, extra_tokens)
        self.tls = tls.MutualTls(tls_dir) if tls_dir else None
        self.credentials = Credentials(self.token, stored_secret=None if self.token else "cluster_token")
        self.server_tls: grpc.ServerCredentials | None = None
        if self.tls:
            ca, identity = self.tls.ca_pem, self.tls.identity_pem
            self.credentials = replace(
                self.credentials, tls=grpc.ssl_channel_credentials(ca, *identity), server_name=tls.MEMBER_NAME
            )
            self.server_tls = grpc.ssl_server_credentials([identity], ca, require_client_auth=True)

    @classmethod
    def from_environment(cls) -> PeerAccess:
        return cls(secret_from_environment(TOKEN_VARIABLE), os.environ.get("KVRELAY_TLS_DIR"))


class _BearerChannel:
    """Adds the secret to each call. gRPC's call credentials need TLS, and its interceptors slow streams."""

    def __init__(self, channel: Any, credentials: Credentials, address: str) -> None:
        self._address = address
        self._channel = channel
        self._credentials = credentials

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._channel, name)
        return functools.partial(self._method, found) if name in _CALL_KINDS else found

    def _method(self, make: Callable[..., Any], path: str, *arguments: Any, **options: Any) -> Any:
        method = make(path, *arguments, **options)
        service, credentials = path.split("/")[1], self._credentials
        if service in credentials.secret_of_service:
            secret = credentials.secret_of_service[service]
            return _BearerCall(method, lambda: secret) if secret else method
        # It is looked up for each call: a channel outlives its server, and another program may take the port.
        return _BearerCall(method, functools.partial(credentials.secret_at, self._address))

    def __enter__(self) -> _BearerChannel:
        return self

    def __exit__(self, *exception: object) -> None:
        self._channel.close()

    async def __aenter__(self) -> _BearerChannel:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._channel.close()


class _BearerCall:
    def __init__(self, method: Any, secret: Callable[[], str | None]) -> None:
        self._method = method
        self._secret = secret

    def __call__(self, *arguments: Any, metadata: Any = None, **options: Any) -> Any:
        if secret := self._secret():
            metadata = (("authorization", f"Bearer {secret}"), *(metadata or ()))
        return self._method(*arguments, metadata=metadata, **options)

    def __getattr__(self, name: str) -> _BearerCall:
        """For `future` and `with_call`."""
        return _BearerCall(getattr(self._method, name), self._secret)
