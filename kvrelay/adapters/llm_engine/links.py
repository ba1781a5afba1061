"""A decoder's links to prompt clusters: LinkClusters and UnlinkClusters, and each model's connections."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_engine.errors import INT32_MAX, from_node, integer, invalid
from kvrelay.adapters.llm_engine.node_client import RPC_TIMEOUT_SECONDS, ManualSession, seconds_until
from kvrelay.adapters.llm_engine.types import ClusterInfo, host_and_port
from kvrelay.api.errors import shown
from kvrelay_common.rpc import join_address, open_blocking_channel
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, node_pb2, node_pb2_grpc

log = logging.getLogger(__name__)

LinkResult = tuple[LLMStatusCode, list[LLMStatusCode]]

_MAX_CLUSTERS = 16
# Any other failure is reported as LINK_FAILED or UNLINK_FAILED.
_SPECIFIC_STATUSES = (
    LLMStatusCode.LLM_PARAM_INVALID,
    LLMStatusCode.LLM_ALREADY_LINK,
    LLMStatusCode.LLM_PROCESSING_LINK,
    LLMStatusCode.LLM_CACHE_INCOMPATIBLE,
    LLMStatusCode.LLM_ENGINE_FINALIZED,
)
_REDIAL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class _Peer:
    channel: grpc.Channel
    stub: node_pb2_grpc.NodeStub
    epoch: int


class ModelLinks:
    """One model's links. Clusters may be linked and unlinked at once, each by one thread at a time."""

    def __init__(self, node: ManualSession) -> None:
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
        """After a failure, the caller must call `unlink`."""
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
                node.clean_up(node.stub.Unlink, request)
                return
            try:
                node.call(node.stub.Unlink, request, seconds_until(deadline))
            except LLMException as error:
                # The node drops its link to a dead peer by itself.
                if error.status_code is not LLMStatusCode.LLM_NOT_YET_LINK:
                    node.clean_up(node.stub.Unlink, request)
                    raise

    def find(self, cluster_id: int, req_id: int, timeout: float | None) -> node_pb2.LentPrompt:
        self._node.check()
        if not (peer := self._peers.get(cluster_id)):
            raise _not_linked(f"there is no link to the request's prompt cluster, {cluster_id}.")
        request = node_pb2.FindPromptRequest(cluster_id=cluster_id, request_id=req_id)
        try:
            return peer.stub.FindPrompt(request, timeout=timeout or RPC_TIMEOUT_SECONDS)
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
            secret = self._node.credentials.secret_at(address)
            try:
                info = stub.Describe(node_pb2.DescribeRequest(), timeout=seconds_until(deadline))
            except grpc.RpcError as failure:
                # The stored secret changes if the node started during this call.
                has_just_started = self._node.credentials.secret_at(address) != secret
                if failure.code() is grpc.StatusCode.UNAUTHENTICATED and not has_just_started:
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


class Linker:
    """Links or unlinks every model or none, and gives a status for each cluster."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._busy: set[int] = set()

    def link(self, models: list[ModelLinks], clusters: Sequence[ClusterInfo], timeout: int) -> LinkResult:
        def link_one(cluster: ClusterInfo, deadline: float) -> None:
            cluster_id, addresses = cluster.remote_cluster_id, _addresses(cluster, len(models))
            if all(peers.is_linked(cluster_id, deadline) for peers in models):
                raise LLMException("it is linked already.", LLMStatusCode.LLM_ALREADY_LINK)
            try:
                for peers, address in zip(models, addresses, strict=True):
                    peers.unlink(cluster_id)
                    peers.link(cluster_id, address, deadline, redial=timeout > 0)
            except BaseException:
                for peers in models:
                    peers.unlink(cluster_id)
                raise

        return self._each(link_one, clusters, timeout, LLMStatusCode.LLM_LINK_FAILED)

    def unlink(self, models: list[ModelLinks], clusters: Sequence[ClusterInfo], timeout: int) -> LinkResult:
        def unlink_one(cluster: ClusterInfo, deadline: float) -> None:
            try:
                for peers in models:
                    peers.unlink(cluster.remote_cluster_id, deadline)
            finally:
                for peers in models:
                    peers.unlink(cluster.remote_cluster_id)

        return self._each(unlink_one, clusters, timeout, LLMStatusCode.LLM_UNLINK_FAILED)

    def _each(
        self,
        action: Callable[[ClusterInfo, float], None],
        clusters: Sequence[ClusterInfo],
        timeout: int,
        failed: LLMStatusCode,
    ) -> LinkResult:
        _check_clusters(clusters)
        milliseconds = integer("timeout", timeout, -1, INT32_MAX)
        deadline = time.monotonic() + (milliseconds / 1000 if milliseconds > 0 else RPC_TIMEOUT_SECONDS)

        def status_of(cluster: ClusterInfo) -> LLMStatusCode:
            try:
                self._exclusively(action, cluster, deadline)
            except LLMException as error:
                status = error.status_code if error.status_code in _SPECIFIC_STATUSES else failed
                log.warning("cluster %s: %s: %s", cluster.remote_cluster_id, status.name, error.message)
                return status
            return LLMStatusCode.LLM_SUCCESS

        # In parallel, so that one silent cluster does not use up the others' time.
        with ThreadPoolExecutor(len(clusters), thread_name_prefix="kvrelay-engine-link") as threads:
            statuses = list(threads.map(status_of, clusters))
        return next(filter(None, statuses), LLMStatusCode.LLM_SUCCESS), statuses

    def _exclusively(
        self, action: Callable[[ClusterInfo, float], None], cluster: ClusterInfo, deadline: float
    ) -> None:
        cluster_id = cluster.remote_cluster_id
        with self._lock:
            if cluster_id in self._busy:
                raise LLMException(
                    "another call is linking or unlinking it. Wait for that.",
                    LLMStatusCode.LLM_PROCESSING_LINK,
                )
            self._busy.add(cluster_id)
        try:
            action(cluster, deadline)
        finally:
            self._busy.remove(cluster_id)


def _check_clusters(clusters: Sequence[ClusterInfo]) -> None:
    is_list = isinstance(clusters, list | tuple)
    if not is_list or not clusters or not all(isinstance(each, ClusterInfo) for each in clusters):
        raise invalid(f"clusters is {shown(clusters)}. Give a list of one or more ClusterInfo.")
    if len(clusters) > _MAX_CLUSTERS:
        raise LLMException(
            f"{len(clusters)} clusters were given. Give at most {_MAX_CLUSTERS} in one call.",
            LLMStatusCode.LLM_CLUSTER_NUM_EXCEED_LIMIT,
        )
    if len({integer("remote_cluster_id", each.remote_cluster_id) for each in clusters}) < len(clusters):
        raise invalid("a remote_cluster_id is given twice. Give each cluster once.")


def _addresses(cluster: ClusterInfo, count: int) -> list[str]:
    given = cluster.remote_ip_infos
    if not isinstance(given, list | tuple) or len(given) < count:
        raise invalid(f"remote_ip_infos is {shown(given)}. Give an IpInfo for each of the {count} models.")
    return [join_address(*host_and_port("a remote_ip_info", each)) for each in given[:count]]
