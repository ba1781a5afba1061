"""A whole cluster under the calling program, in processes of its own."""

from __future__ import annotations

import os
import threading
import weakref
from pathlib import Path

from kvrelay.launch.child import Child
from kvrelay.launch.process import Progress
from kvrelay.launch.secrets import with_made_secrets
from kvrelay_common.auth import hub_tokens
from kvrelay_common.client_access import ClientAccess
from kvrelay_common.settings.cluster import SECRET_SETTINGS, ClusterSettings, as_tuple
from kvrelay_common.tls import Identity
from kvrelay_proto.errors import StartupError

# An embedded cluster takes free ports, logs little and starts few processes, to leave its program be.
_DEFAULTS = {"port": 0, "grpc_port": 0, "api_server_count": 1, "log_level": "warning"}


class EmbeddedCluster:
    """Blocks until every node is ready. It stops when closed or collected, or when the program dies."""

    def __init__(
        self, settings: ClusterSettings, progress: Progress | None = None, nodes: bool = True
    ) -> None:
        given = _DEFAULTS | settings.model_dump(exclude_unset=True)
        ports = {"port": given["port"], "grpc_port": given["grpc_port"]}
        settings = with_made_secrets(settings.model_copy(update=ports))
        orders = {
            "settings": given | settings.model_dump(include=set(SECRET_SETTINGS)),
            "nodes": nodes,
            "hub_tokens": hub_tokens(),
        }
        child = Child("kvrelay.launch.cluster_process", orders)
        self.pid = child.pid
        self._stop = weakref.finalize(self, _stop_if_ours, child, os.getpid())
        reports = child.reports()
        try:
            while "url" not in (report := next(reports)):
                if "exited" in report:
                    raise StartupError(report["exited"])
                if progress and "progress" in report:
                    progress(report["who"], report["progress"])
        except BaseException:
            self.close()
            raise
        self.url: str = report["url"]
        self.grpc_address: str = report["grpc_address"]
        certificate = settings.ssl_certfile or (
            settings.tls_dir and str(Identity.in_folder(Path(settings.tls_dir), "server").certificate)
        )
        self.grpc_url = f"{'grpcs' if certificate else 'grpc'}://{self.grpc_address}"
        api_key = next(iter(as_tuple(settings.api_key)), None)
        self.access = ClientAccess(api_key, settings.admin_key, pinned_certificate=certificate)
        self.cluster_token = settings.cluster_token
        self.credentials = self.access.credentials(secure=bool(certificate))
        # The reports must still be read, or a full pipe would block the cluster.
        threading.Thread(target=lambda: all(reports), name="kvrelay-cluster", daemon=True).start()

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> EmbeddedCluster:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _stop_if_ours(child: Child, parent_pid: int) -> None:
    if os.getpid() == parent_pid:  # a fork of the program exits without taking the cluster along
        child.stop()
