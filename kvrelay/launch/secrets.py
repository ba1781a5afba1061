"""Generates the secrets that a cluster needs and was not given."""

from __future__ import annotations

import secrets
from typing import TypeVar

from kvrelay_common.auth import TOKEN_VARIABLE, is_loopback
from kvrelay_common.secret_store import local_token, make_secret
from kvrelay_common.settings.cluster import ClusterSettings, ServeSettings
from kvrelay_proto.errors import StartupError

_Settings = TypeVar("_Settings", bound=ClusterSettings)


def check_reach(settings: ClusterSettings) -> None:
    if not (is_loopback(settings.host) or settings.guards_inference or settings.cluster_token):
        raise StartupError(
            f"other machines could reach {settings.host}, so listening there needs a cluster token or an API "
            "key. Give clients a key in KVRELAY_API_KEY or --api-key, or listen on 127.0.0.1. To serve "
            f"everyone who can reach the port, give only a token, in {TOKEN_VARIABLE} or --cluster-token."
        )


def with_made_secrets(settings: _Settings) -> _Settings:
    """Operations stay open only on loopback with no API key, where inference is open too."""
    check_reach(settings)
    is_local = is_loopback(settings.host)
    on_ray = isinstance(settings, ServeSettings) and settings.ray_address and settings.deployment
    # They are the same after a restart, so that browsers, Prometheus and nodes can keep what they have.
    cluster = f"deployment {on_ray}" if on_ray else f"port {settings.port or secrets.token_hex(8)}"
    made = {}
    if not settings.cluster_token:
        # A token that other machines or Ray's users see must not be valid for the user's other clusters.
        made["cluster_token"] = (
            local_token() if is_local and not on_ray else make_secret(f"cluster token of {cluster}")
        )
    if not settings.admin_key and (settings.guards_inference or not is_local):
        made["admin_key"] = make_secret(f"admin key of {cluster}")
    return settings.model_copy(update=made)
