"""The keys that a client presents to a coordinator, and the CA by which it knows one."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from kvrelay_proto.access import TOKEN_VARIABLE, checked_secret
from kvrelay_proto.credentials import Credentials, trust_in
from kvrelay_proto.tls import CA_FILE, first_name_in

FilePath = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class ClientAccess:
    api_key: str | None = field(default=None, repr=False)
    operations_key: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    # The coordinator's own certificate, for a program that started it and may know it by no listed name.
    pinned_certificate: str | None = None

    @classmethod
    def resolve(
        cls, api_key: str | None = None, admin_key: str | None = None, ssl_ca_certs: FilePath | None = None
    ) -> ClientAccess:
        """What is not given comes from the KVRELAY_* variables."""
        api_key = _secret(api_key, "the API key", "KVRELAY_API_KEY")
        admin_key = _secret(admin_key, "the admin key", "KVRELAY_ADMIN_KEY")
        folder = os.environ.get("KVRELAY_TLS_DIR")
        ca = ssl_ca_certs or os.environ.get("KVRELAY_SSL_CA_CERTS") or (folder and Path(folder, CA_FILE))
        return cls(
            api_key,
            admin_key or api_key or _secret(None, "the cluster token", TOKEN_VARIABLE),
            str(Path(ca).expanduser()) if ca else None,
        )

    def key_for_path(self, path: str) -> str | None:
        if path == "/health":
            return None
        is_inference = path.startswith(("/v1/", "/tokenize", "/detokenize"))
        return self.api_key if is_inference else self.operations_key

    def credentials(self, secure: bool) -> Credentials:
        pinned = self.pinned_certificate if secure else None
        return Credentials(
            self.operations_key,
            {"kvrelay.v1.Inference": self.api_key, "grpc.health.v1.Health": None},
            trust_in(pinned or self.ca_file) if secure else None,
            first_name_in(pinned) if pinned else None,
        )


def _secret(given: str | None, name: str, variable: str) -> str | None:
    value = os.environ.get(variable) or None if given is None else given
    return None if value is None else checked_secret(value, name)
