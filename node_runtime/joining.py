"""Keeps a node in a coordinator's pools, across that coordinator's restarts."""

from __future__ import annotations

import asyncio
import logging

from kvrelay_proto.errors import Reason, RelayError, StartupError
from kvrelay_proto.rpc import open_channel, relay_errors
from kvrelay_proto.v1 import node_pb2, node_pb2_grpc

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_FAILURES_TO_WARN = 10
# Trying again cannot mend these, unless the node has been a member and so is set up rightly.
_SET_UP_FAULTS = (Reason.DUPLICATE_NODE, Reason.LINK_FAILED, Reason.BAD_REQUEST)


async def stay_joined(info: node_pb2.NodeInfo, coordinator: str) -> None:
    """Runs until cancelled. Raises StartupError if the coordinator refuses the node."""
    has_joined, failures = False, 0
    async with open_channel(coordinator) as channel:
        membership = node_pb2_grpc.MembershipStub(channel)
        while True:
            try:
                with relay_errors():
                    async for welcome in membership.Join(info):
                        info.id, has_joined, failures = welcome.id, True, 0
                        log.info("joined %s as %s", coordinator, info.id)
            except RelayError as error:
                if error.reason is Reason.INCOMPATIBLE or (error.reason in _SET_UP_FAULTS and not has_joined):
                    raise StartupError(f"{coordinator} refused this node: {error}") from None
                failures += 1
                if failures == _FAILURES_TO_WARN:
                    log.warning("waiting for a coordinator at %s (--join takes its gRPC port)", coordinator)
            await asyncio.sleep(_RETRY_SECONDS)
