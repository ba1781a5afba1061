"""The keys that a client presents to a coordinator, and the CA by which it knows one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvrelay_common.auth import TOKEN_VARIABLE, secret_from_environment
from kvrelay_common.credentials import Credentials, trust_in
from kvrelay_common.settings.cluster import as_tuple, read_settings
from kvrelay_common.tls import CA_FILE, first_name_in

FilePath = str | os.PathLike[str]

# vLLM has these under /v1, but they are operations, and so need the admin key.
LORA_PATHS = LOAD_LORA_PATH, UNLOAD_LORA_PATH = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@dataclass(frozen=True, slots=True)
class ClientAccess:
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    # The coordinator's own certificate, for a program that started it and may know it by no listed name.
    pinned_certificate: str | None = None
    # A coordinator that was given no admin key takes its cluster token in place of one.
    cluster_token: str | None = field(default=None, repr=False)

    @classmethod
    def resolve(
        cls,
        api_key: str | Sequence[str] | None = None,
        admin_key: str | None = None,
        ssl_ca_certs: FilePath | None = None,
    ) -> ClientAccess:
        """What is not given comes from the KVRELAY_* variables. Of several API keys, the first is used."""
        if api_key is None:
            api_key = secret_from_environment("KVRELAY_API_KEY")
        if admin_key is None:
            admin_key = secret_from_environment("KVRELAY_ADMIN_KEY")
        keys = read_settings(api_key=api_key, admin_key=admin_key)
        folder = os.environ.get("KVRELAY_TLS_DIR")
        ca = ssl_ca_certs or os.environ.get("KVRELAY_SSL_CA_CERTS") or (folder and Path(folder, CA_FILE))
        return cls(
            next(iter(as_tuple(keys.api_key)), None),
            keys.admin_key,
            str(Path(ca).expanduser()) if ca else None,
            cluster_token=secret_from_environment(TOKEN_VARIABLE),
        )

    def operations_key(self, address: str) -> str | None:
        """`address` is the IP:PORT that the caller is connected to."""
        return self.credentials(secure=False).secret_at(address)

    def key_for(self, path: str, address: str) -> str | None:
        if path == "/health":
            return None
        is_inference = path.startswith(("/v1/", "/tokenize", "/detokenize")) and path not in LORA_PATHS
        return self.api_key if is_inference else self.operations_key(address)

    def credentials(self, secure: bool) -> Credentials:
        pinned = self.pinned_certificate if secure else None
        return Credentials(
            self.admin_key or self.cluster_token,
            {"kvrelay.v1.Inference": self.api_key, "grpc.health.v1.Health": None},
            trust_in(pinned or self.ca_file) if secure else None,
            first_name_in(pinned) if pinned else None,
            stored_secret=None if self.admin_key else "admin_key",
        )
