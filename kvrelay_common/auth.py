"""Secrets, and the rules for who must present which."""

from __future__ import annotations

import hashlib
import ipaddress
import os
import socket
from collections.abc import Mapping, Sequence
from contextvars import ContextVar

from kvrelay_proto.errors import Reason, RelayError, StartupError

TOKEN_VARIABLE = "KVRELAY_CLUSTER_TOKEN"
HUB_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
SECRET_VARIABLES = (
    TOKEN_VARIABLE,
    "KVRELAY_EXTRA_CLUSTER_TOKENS",
    "KVRELAY_API_KEY",
    "KVRELAY_ADMIN_KEY",
    "KVRELAY_EXTRA_ADMIN_KEYS",
)
_MAX_SECRET_CHARS = 1024

# Has the callers that are in no other team.
DEFAULT_TEAM = "default"
_TEAM_CALLER = "team "

# Identifies the team, or else the key, of the current HTTP or gRPC call. It is "" if the call needed no key.
caller: ContextVar[str] = ContextVar("caller", default="")


def calling_team() -> str:
    name = caller.get()
    return name.removeprefix(_TEAM_CALLER) if name.startswith(_TEAM_CALLER) else DEFAULT_TEAM


def checked_secret(value: object, name: str) -> str:
    """A secret must fit in an HTTP header. The error never shows it."""
    secret = value.strip() if isinstance(value, str) else ""
    if isinstance(value, str) and not secret:
        raise StartupError(
            f"{name} is empty. Give it a secret (`openssl rand -hex 32` makes one), or leave it out."
        )
    if not (0 < len(secret) <= _MAX_SECRET_CHARS and secret.isascii() and secret.isprintable()):
        raise StartupError(
            f"{name} must be text of 1 to {_MAX_SECRET_CHARS} printable ASCII characters. "
            "Make one with `openssl rand -hex 32`."
        )
    return secret


def secret_from_environment(variable: str) -> str | None:
    """An empty one is an error: a script that failed to fetch its secret must not open the cluster."""
    return checked_secret(os.environ[variable], variable) if variable in os.environ else None


def hub_tokens() -> dict[str, str]:
    """For a child that downloads. It is sent them through its pipe."""
    return {name: os.environ[name] for name in HUB_TOKEN_VARIABLES if name in os.environ}


def child_environment() -> dict[str, str]:
    """This process's variables without its secrets. A child that needs one is sent it through a pipe."""
    secret = (*SECRET_VARIABLES, *HUB_TOKEN_VARIABLES)
    kept = {name: value for name, value in os.environ.items() if name not in secret}
    # Without a safe path, a coordinator.py in the user's folder would be imported in place of ours.
    return kept | {"PYTHONSAFEPATH": "1"}


class BearerAuth:
    """Accepts an `Authorization: Bearer` header that has any of its secrets."""

    def __init__(
        self, secrets: Sequence[str], name: str, fix: str, teams: Mapping[bytes, str] | None = None
    ) -> None:
        """`teams` gives further secrets by their SHA-256 digests, each with its team."""
        digests = (hashlib.sha256(secret.encode()).digest() for secret in secrets)
        # A key keeps its caller when others come and go.
        self._callers = {digest: f"{name} {digest[:8].hex()}" for digest in digests}
        self._callers |= {digest: _TEAM_CALLER + team for digest, team in (teams or {}).items()}
        self._name = name
        self._fix = fix

    def admit(self, authorization: bytes | None) -> str:
        """Returns a value for `caller`, or raises RelayError."""
        scheme, _, offered = (authorization or b"").partition(b" ")
        is_bearer = scheme.lower() == b"bearer"
        # The time that it takes to look up a digest says nothing about a secret.
        if is_bearer and (known := self._callers.get(hashlib.sha256(offered.strip()).digest())):
            return known
        fault = "wrong" if is_bearer else "missing"
        raise RelayError(Reason.UNAUTHENTICATED, f"the {self._name} is {fault}. {self._fix}")


def token_auth(token: str | None, extra_tokens: Sequence[str] = ()) -> BearerAuth | None:
    fix = f"Give every coordinator, node and manual client the same --cluster-token or {TOKEN_VARIABLE}."
    return BearerAuth([token, *extra_tokens], "cluster token", fix) if token else None


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach what listens on `host`."""
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot listen on {host}: {cause}. Change --host.") from None
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)


def require_token_off_loopback(host: str, token: str | None) -> None:
    if not token and not is_loopback(host):
        raise StartupError(
            f"other machines could reach {host}, so listening there needs a cluster token. Give every "
            f"coordinator and node the same secret in {TOKEN_VARIABLE} or --cluster-token "
            "(`openssl rand -hex 32` makes one), or listen on 127.0.0.1."
        )
