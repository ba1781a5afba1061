"""Connects to a Ray cluster that runs already. kvrelay never starts one."""

from __future__ import annotations

import logging
import os
import socket
from typing import Any

from kvrelay.launch.requirements import RAY
from kvrelay_common.auth import is_loopback
from kvrelay_proto.errors import StartupError

_DIAL_SECONDS = 5.0
_START_ONE = "Start one with `ray start --head`, or change --ray-address."
# Ray would fold the nodes' like lines into one, and put a prefix before each JSON line.
_PLAIN_LOGS = {"RAY_DEDUP_LOGS": "0", "RAY_DISABLE_WORKER_LOG_PREFIX": "1"}


def connect(address: str, deployment: str, show_logs: bool) -> None:
    """Call it before setting signal handlers, because Ray sets its own."""
    RAY.require()
    # Ray takes "local" as an order to start a cluster, and would try a dead address for minutes.
    host = "" if address == "auto" else _reachable_host(address)
    for name, value in _PLAIN_LOGS.items():
        os.environ.setdefault(name, value)
    import ray

    from kvrelay.launch.ray_cluster.resources import namespace_of

    # Ray would look for this host's outward address even to reach a cluster on loopback.
    own_address: dict[str, Any] = {"_node_ip_address": host} if host and is_loopback(host) else {}
    try:
        ray.init(
            address,
            namespace=namespace_of(deployment),
            logging_level=logging.ERROR,
            log_to_driver=show_logs,
            **own_address,
        )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if cause.startswith("Could not find any running Ray"):  # it goes on to name flags of Ray's own
            raise StartupError(f"no Ray cluster runs on this host. {_START_ONE}") from None
        raise StartupError(f"cannot connect to Ray at {address}: {cause}") from None


def _reachable_host(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise StartupError(
            f"--ray-address is {address!r}. Run this on one of Ray's hosts, and give auto, "
            "or the head's HOST:PORT, as in 10.0.0.1:6379."
        )
    host = host.strip("[]")
    try:
        socket.create_connection((host, int(port)), _DIAL_SECONDS).close()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartupError(f"no Ray cluster answers at {address} ({cause}). {_START_ONE}") from None
    return host
