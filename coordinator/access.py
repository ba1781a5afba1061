"""Which secret opens what on a coordinator, and the certificates that it shows."""

from __future__ import annotations

import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from kvrelay_proto.access import Lock, is_loopback, require_token_off_loopback
from kvrelay_proto.access import caller as caller
from kvrelay_proto.credentials import PeerAccess
from kvrelay_proto.errors import StartupError
from kvrelay_proto.tls import Identity


@dataclass(frozen=True, slots=True)
class AccessSettings:
    cluster_token: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    tls_dir: str | None = None
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None


class Access:
    """Raises StartupError for settings that are unsafe or cannot work."""

    def __init__(self, host: str, settings: AccessSettings) -> None:
        require_token_off_loopback(host, settings.cluster_token)
        self.host = host
        self.is_local = is_loopback(host)
        self.peers = PeerAccess(settings.cluster_token, settings.tls_dir)
        self.inference = _lock(settings.api_key, "API key", "api-key")
        self.operations = _lock(settings.admin_key, "admin key", "admin-key") or self.inference
        if not self.operations and not self.is_local:
            name = "cluster token, which guards operations when there is no admin key,"
            self.operations = _lock(settings.cluster_token, name, "admin-key")
        self.identity = self._identity(settings)

    @property
    def has_locks(self) -> bool:
        return bool(self.operations or self.peers.lock)

    def lock_of_service(self, service: str) -> Lock | None:
        """A service that is not named here counts as an operation."""
        named = {"kvrelay.v1.Inference": self.inference, "kvrelay.v1.Membership": self.peers.lock}
        return named.get(service, self.operations)

    def grpc_tls(self) -> grpc.ServerCredentials | None:
        """Clients get the first certificate. Nodes ask for the members' name, and so get the second."""
        if not self.identity:
            return None
        for_nodes = [self.peers.tls.identity_pem] if self.peers.tls else []
        return grpc.ssl_server_credentials([self.identity.pem(), *for_nodes])

    def _identity(self, settings: AccessSettings) -> Identity | None:
        if certificate := settings.ssl_certfile:
            identity = Identity(Path(certificate), Path(settings.ssl_keyfile or certificate))
            flags = "--ssl-certfile and --ssl-keyfile"
        elif settings.ssl_keyfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile, the certificate that goes with the key.")
        elif self.peers.tls:
            identity, flags = Identity.in_folder(self.peers.tls.folder, "server"), "--tls-dir"
        else:
            return None
        identity.load_into(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), flags)
        return identity


def _lock(secret: str | None, name: str, flag: str) -> Lock | None:
    variable = "KVRELAY_" + flag.upper().replace("-", "_")
    fix = f"Send it as `Authorization: Bearer KEY`. kvrelay's clients take it as --{flag} or {variable}."
    return Lock([secret], name, fix) if secret else None
