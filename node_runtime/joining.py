"""Keeps a node in a coordinator's pools, across that coordinator's restarts."""

from __future__ import annotations

import asyncio
import contextlib
import logging

from kvrelay_proto.errors import Reason, RelayError, StartupError
from kvrelay_proto.rpc import open_channel, relay_errors
from kvrelay_proto.v1 import node_pb2_grpc
from node_runtime.node import Node

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_FAILURES_TO_WARN = 10
# Trying again cannot mend these, unless the node has been a member and so is set up rightly.
_SET_UP_FAULTS = (Reason.DUPLICATE_NODE, Reason.LINK_FAILED, Reason.BAD_REQUEST)


async def stay_joined(node: Node, coordinator: str, naming: asyncio.Lock) -> None:
    """Returns when the node drains. Raises StartupError if the coordinator refuses it.

    A node without an id holds `naming` until it has one, so that two coordinators do not give it two.
    """
    info, has_joined, failures = node.info, False, 0
    async with open_channel(coordinator) as channel:
        membership = node_pb2_grpc.MembershipStub(channel)
        while not node.engine.draining:
            try:
                with relay_errors():
                    async with contextlib.AsyncExitStack() as stack:
                        if not info.id:
                            await stack.enter_async_context(naming)
                        epoch, call = info.epoch, membership.Join(info)
                        if welcome := await call.read():
                            info.id, has_joined, failures = welcome.id, True, 0
                            log.info("joined %s as %s", coordinator, info.id)
                    await call.read()
            except RelayError as error:
                if error.reason is Reason.INCOMPATIBLE or (error.reason in _SET_UP_FAULTS and not has_joined):
                    raise StartupError(f"{coordinator} refused this node: {error}") from None
                if error.reason is Reason.STALE_EPOCH and epoch == info.epoch:
                    log.warning("%s had declared this node dead; it drops its work and rejoins", coordinator)
                    node.take_new_epoch()
                    continue
                failures += 1
                if failures == _FAILURES_TO_WARN:
                    log.warning("waiting for a coordinator at %s (--join takes its gRPC port)", coordinator)
            await asyncio.sleep(_RETRY_SECONDS)
