"""Keeps a node in a coordinator's pools, across that coordinator's restarts."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging

from kvrelay_common import tls
from kvrelay_common.credentials import Credentials, PeerAccess, trust_in
from kvrelay_common.rpc import open_channel, relay_errors
from kvrelay_proto.errors import Reason, RelayError, StartupError
from kvrelay_proto.v1 import node_pb2_grpc
from node_runtime.server.node import Node
from node_runtime.settings import HostSettings

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_FAILURES_TO_WARN = 10
# These mean a wrong set-up, unless the node has joined before. In that case it tries again.
_SET_UP_FAULTS = (Reason.DUPLICATE_NODE, Reason.LINK_FAILED, Reason.BAD_REQUEST)
_LASTING_FAULTS = (Reason.INCOMPATIBLE, Reason.UNAUTHENTICATED)
_TLS_FIX = "Give the node the coordinator's --tls-dir, or the CA of its --ssl-certfile as --ssl-ca-certs."


def join_target(coordinator: str, settings: HostSettings, peers: PeerAccess) -> tuple[str, Credentials]:
    """The address to connect to, and the credentials to use there."""
    address, credentials = _target(coordinator, settings, peers)
    if not settings.trusts_join_addresses:
        # The node waits for a coordinator that has gone, and another user may take that port meanwhile.
        credentials = dataclasses.replace(credentials, secret=None, stored_secret="cluster_token")
    return address, credentials


def _target(coordinator: str, settings: HostSettings, peers: PeerAccess) -> tuple[str, Credentials]:
    address = coordinator.removeprefix("grpcs://")
    if peers.tls:
        return address, peers.credentials
    if pinned := settings.ssl_certfile:
        return address, Credentials(peers.token, tls=trust_in(pinned), server_name=tls.first_name_in(pinned))
    if settings.ssl_ca_certs or address != coordinator:
        return address, Credentials(peers.token, tls=trust_in(settings.ssl_ca_certs))
    return address, peers.credentials


async def stay_joined(
    node: Node, coordinator: str, naming: asyncio.Lock, credentials: Credentials | None = None
) -> None:
    """Returns when the node drains. Raises StartupError if the coordinator refuses it.

    A node without an id holds `naming` while it joins, so that only one coordinator gives it an id.
    """
    info, has_joined, failures = node.info, False, 0
    may_be_renamed = not info.id
    credentials = credentials or Credentials()
    is_plain = not credentials.tls
    async with open_channel(coordinator, credentials) as channel:
        membership = node_pb2_grpc.MembershipStub(channel)
        while not node.engine.draining:
            presented = credentials.secret_at(coordinator)
            try:
                with relay_errors():
                    async with contextlib.AsyncExitStack() as stack:
                        if not info.id:
                            await stack.enter_async_context(naming)
                        epoch, name, call = info.epoch, info.id, membership.Join(info)
                        if welcome := await call.read():
                            info.id, has_joined, failures = welcome.id, True, 0
                            info.has_served = True
                            log.info("joined %s as %s", coordinator, info.id)
                    await call.read()
            except RelayError as error:
                if error.reason is Reason.UNAUTHENTICATED and credentials.secret_at(coordinator) != presented:
                    continue  # the coordinator recorded its token during the call
                # Another coordinator, or this one before it restarted, gave out the same id.
                if error.reason is Reason.DUPLICATE_NODE and may_be_renamed and name:
                    log.warning("%s refused the id %s, so the node asks it for another", coordinator, name)
                    info.id = ""
                    continue
                if error.reason in _LASTING_FAULTS or (error.reason in _SET_UP_FAULTS and not has_joined):
                    raise StartupError(f"{coordinator} refused this node: {error}") from None
                if error.reason is Reason.STALE_EPOCH and epoch == info.epoch:
                    log.warning("%s had declared this node dead; it drops its work and rejoins", coordinator)
                    node.take_new_epoch()
                    continue
                if not has_joined and tls.is_handshake_failure(error.message):
                    raise StartupError(f"TLS with {coordinator} failed ({error}). {_TLS_FIX}") from None
                failures += 1
                if (
                    is_plain
                    and not failures % _FAILURES_TO_WARN
                    and await asyncio.to_thread(tls.speaks_tls, coordinator)
                ):
                    raise StartupError(
                        f"{coordinator} speaks TLS, and this node does not. {_TLS_FIX}"
                    ) from None
                if failures == _FAILURES_TO_WARN:
                    log.warning("waiting for a coordinator at %s (--join takes its gRPC port)", coordinator)
            await asyncio.sleep(_RETRY_SECONDS)
