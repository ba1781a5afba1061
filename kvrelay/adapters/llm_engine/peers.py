"""One decoder model's links to the nodes of prompt clusters."""

from __future__ import annotations

import threading
import time
from collections import Counter
from dataclasses import dataclass

import grpc

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_engine.attachment import ANSWER_SECONDS, Attachment, seconds_until
from kvrelay.adapters.llm_engine.failures import from_node
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.rpc import open_blocking_channel
from kvrelay_proto.v1 import common_pb2, node_pb2, node_pb2_grpc

_REDIAL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class _Peer:
    channel: grpc.Channel
    stub: node_pb2_grpc.NodeStub
    epoch: int


class Peers:
    """Different clusters may be linked and unlinked at once, but each by one thread at a time."""

    def __init__(self, node: Attachment) -> None:
        self._node = node
        self._peers: dict[int, _Peer] = {}
        self._lock = threading.Lock()
        # Clusters that are attached to the same node share our node's one link to it.
        self._clusters_at: Counter[int] = Counter()

    def is_linked(self, cluster_id: int, deadline: float) -> bool:
        """A link to a cluster that has gone or restarted does not count."""
        if not (peer := self._peers.get(cluster_id)):
            return False
        try:
            info = peer.stub.Describe(node_pb2.DescribeRequest(), timeout=seconds_until(deadline))
        except grpc.RpcError as failure:
            return failure.code() is grpc.StatusCode.DEADLINE_EXCEEDED
        return info.epoch == peer.epoch and cluster_id in info.manual_cluster_ids

    def link(self, cluster_id: int, address: str, deadline: float, redial: bool) -> None:
        """After a failure, `unlink` clears up."""
        node, channel = self._node, open_blocking_channel(address, self._node.credentials)
        stub = node_pb2_grpc.NodeStub(channel)
        try:
            epoch = self._dial(stub, cluster_id, address, deadline, redial)
        except BaseException:
            channel.close()
            raise
        with self._lock:
            self._clusters_at[epoch] += 1
            self._peers[cluster_id] = _Peer(channel, stub, epoch)
        request = node_pb2.LinkRequest(owner=node.owner, peer_address=address, peer_epoch=epoch)
        node.call(node.stub.Link, request, seconds_until(deadline))

    def unlink(self, cluster_id: int, deadline: float | None = None) -> None:
        """Without a deadline it never raises. The cluster counts as unlinked in any case."""
        node = self._node
        with self._lock:
            if not (peer := self._peers.pop(cluster_id, None)):
                return
            peer.channel.close()
            self._clusters_at -= Counter([peer.epoch])
            if peer.epoch in self._clusters_at:
                return
            request = node_pb2.UnlinkRequest(owner=node.owner, peer_epoch=peer.epoch)
            if deadline is None:
                node.undo(node.stub.Unlink, request)
                return
            try:
                node.call(node.stub.Unlink, request, seconds_until(deadline))
            except LLMException as error:
                # The node drops its link to a dead peer by itself.
                if error.status_code is not LLMStatusCode.LLM_NOT_YET_LINK:
                    node.undo(node.stub.Unlink, request)
                    raise

    def find(self, cluster_id: int, req_id: int, timeout: float | None) -> node_pb2.LentPrompt:
        self._node.check()
        if not (peer := self._peers.get(cluster_id)):
            raise _not_linked(f"there is no link to the request's prompt cluster, {cluster_id}.")
        request = node_pb2.FindPromptRequest(cluster_id=cluster_id, request_id=req_id)
        try:
            return peer.stub.FindPrompt(request, timeout=timeout or ANSWER_SECONDS)
        except grpc.RpcError as failure:
            error = RelayError.from_rpc(failure)
            if error.reason not in (Reason.NOT_SERVING, Reason.REQUEST_CANCELLED):
                raise from_node(error) from None
        except ValueError:  # the channel has just been closed
            pass
        self._node.check()
        raise _not_linked(f"cluster {cluster_id} has gone, or was unlinked meanwhile.")

    def close(self) -> None:
        for peer in self._peers.copy().values():
            peer.channel.close()

    def _dial(
        self, stub: node_pb2_grpc.NodeStub, cluster_id: int, address: str, deadline: float, redial: bool
    ) -> int:
        while True:
            self._node.check()
            try:
                info = stub.Describe(node_pb2.DescribeRequest(), timeout=seconds_until(deadline))
            except grpc.RpcError as failure:
                if failure.code() is grpc.StatusCode.UNAUTHENTICATED:
                    raise from_node(RelayError.from_rpc(failure)) from None
                fault = f"no node answers at {address}. Start the prompt engine, or correct the address."
            else:
                if info.role != common_pb2.ROLE_PROMPT:
                    raise LLMException(f"the node at {address} is no prompt node. Correct the address.")
                if cluster_id in info.manual_cluster_ids:
                    return info.epoch
                there = list(info.manual_cluster_ids)
                fault = f"the clusters at {address} are {there}. Correct remote_cluster_id or the address."
            if not redial or seconds_until(deadline) < 2 * _REDIAL_SECONDS:
                raise LLMException(fault)
            time.sleep(_REDIAL_SECONDS)


def _not_linked(cause: str) -> LLMException:
    return LLMException(f"{cause} Call LinkClusters.", LLMStatusCode.LLM_NOT_YET_LINK)
