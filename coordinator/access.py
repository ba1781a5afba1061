"""The secret that each of a coordinator's services needs, and the certificates that it presents."""

from __future__ import annotations

import ssl
from contextlib import AbstractContextManager
from pathlib import Path

import grpc

from coordinator.snapshots import Topic
from kvrelay_common.auth import BearerAuth, is_loopback, require_token_off_loopback
from kvrelay_common.auth import caller as caller
from kvrelay_common.auth import calling_team as calling_team
from kvrelay_common.credentials import PeerAccess
from kvrelay_common.secret_store import is_made, recorded
from kvrelay_common.settings.cluster import ClusterSettings, as_tuple
from kvrelay_common.settings.tenants import key_hash
from kvrelay_common.tls import Identity
from kvrelay_proto.errors import StartupError

# The settings that can be replaced while serving, and the snapshot in which front ends get them.
ACCESS_SETTINGS = ("api_key", "admin_key", "extra_admin_keys", "tenants")
ACCESS = Topic[ClusterSettings]("access")

_HOW_TO_SEND = "Send it as `Authorization: Bearer KEY`. kvrelay's clients take it as"
_API_KEY_FIX = f"{_HOW_TO_SEND} --api-key or KVRELAY_API_KEY."
_ADMIN_KEY_FIX = f"{_HOW_TO_SEND} --admin-key or KVRELAY_ADMIN_KEY. An API key does not open operations."
_MADE_KEY_FIX = " The cluster's owner gets the key from `kvrelay secrets admin-key`, on its machine."


class Access:
    """Raises StartupError for settings that are unsafe or cannot work."""

    def __init__(self, settings: ClusterSettings) -> None:
        host = settings.host
        require_token_off_loopback(host, settings.cluster_token)
        self.host = host
        self.is_local = is_loopback(host)
        self.peers = PeerAccess(
            settings.cluster_token, settings.tls_dir, as_tuple(settings.extra_cluster_tokens)
        )
        self.inference: BearerAuth | None = None
        self.operations: BearerAuth | None = None
        self.check(settings)
        self.replace(settings)
        self.identity = self._identity(settings)

    def check(self, settings: ClusterSettings) -> None:
        """Raises StartupError unless these may replace the settings."""
        teams = settings.tenants.teams.values() if settings.tenants else ()
        hashes = {*map(key_hash, as_tuple(settings.api_key)), *(key for team in teams for key in team.keys)}
        if any(key_hash(each) in hashes for each in (*_admin_keys(settings), *_cluster_tokens(settings))):
            raise StartupError(
                "an API key is also the admin key or the cluster token, so its holders could take over the "
                "cluster. Give each its own secret."
            )
        opens = self.inference and not settings.guards_inference
        if opens and not self.is_local and is_made(settings.cluster_token or ""):
            raise StartupError(
                f"with no API key and no team, everyone who reaches {self.host} could generate. Keep one."
            )

    def replace(self, settings: ClusterSettings) -> None:
        """A key is checked as a call begins, so calls that have begun go on."""
        self.settings = settings
        self.inference = self.operations = None
        if settings.guards_inference:
            teams = settings.tenants.teams if settings.tenants else {}
            by_digest = {digest: name for name, team in teams.items() for digest in team.digests}
            self.inference = BearerAuth(as_tuple(settings.api_key), "API key", _API_KEY_FIX, by_digest)
        admin_keys = _admin_keys(settings)
        if settings.admin_key and not is_made(settings.admin_key):
            self.operations = BearerAuth(admin_keys, "admin key", _ADMIN_KEY_FIX)
        elif admin_keys or self.inference or not self.is_local:
            # The token gives full trust anyway. With neither secret, every operation is refused.
            keys = [*admin_keys, *_cluster_tokens(settings)]
            self.operations = BearerAuth(keys, "admin key", _ADMIN_KEY_FIX + _MADE_KEY_FIX)

    def recorded_at(self, port: int) -> AbstractContextManager[None]:
        """While it is entered, the same user's commands find the secrets that were made for this port."""
        settings = self.settings
        return recorded(self.host, port, admin_key=settings.admin_key, cluster_token=settings.cluster_token)

    def auth_of_service(self, service: str) -> BearerAuth | None:
        """A service that is not named here counts as an operation."""
        named = {"kvrelay.v1.Inference": self.inference, "kvrelay.v1.Membership": self.peers.auth}
        return named.get(service, self.operations)

    def grpc_tls(self) -> grpc.ServerCredentials | None:
        """Clients get the first certificate. Nodes ask for MEMBER_NAME, and so get the second."""
        if not self.identity:
            return None
        for_nodes = [self.peers.tls.identity_pem] if self.peers.tls else []
        return grpc.ssl_server_credentials([self.identity.pem(), *for_nodes])

    def _identity(self, settings: ClusterSettings) -> Identity | None:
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


def _admin_keys(settings: ClusterSettings) -> tuple[str, ...]:
    return (*as_tuple(settings.admin_key), *as_tuple(settings.extra_admin_keys))


def _cluster_tokens(settings: ClusterSettings) -> tuple[str, ...]:
    return (*as_tuple(settings.cluster_token), *as_tuple(settings.extra_cluster_tokens))
