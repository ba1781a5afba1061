"""LinkClusters and UnlinkClusters: every model or none, with a status for each cluster."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_engine.addresses import ClusterInfo, host_and_port
from kvrelay.adapters.llm_engine.attachment import ANSWER_SECONDS
from kvrelay.adapters.llm_engine.failures import INT32_MAX, integer, invalid
from kvrelay.adapters.llm_engine.peers import Peers
from kvrelay.api.errors import shown
from kvrelay_proto.rpc import join_address

log = logging.getLogger(__name__)

LinkResult = tuple[LLMStatusCode, list[LLMStatusCode]]

_MOST_CLUSTERS = 16
# These say more than that a link or an unlink failed.
_KEPT_STATUSES = (
    LLMStatusCode.LLM_PARAM_INVALID,
    LLMStatusCode.LLM_ALREADY_LINK,
    LLMStatusCode.LLM_PROCESSING_LINK,
    LLMStatusCode.LLM_CACHE_INCOMPATIBLE,
    LLMStatusCode.LLM_ENGINE_FINALIZED,
)


class Linker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._busy: set[int] = set()

    def link(self, models: list[Peers], clusters: Sequence[ClusterInfo], timeout: int) -> LinkResult:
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

    def unlink(self, models: list[Peers], clusters: Sequence[ClusterInfo], timeout: int) -> LinkResult:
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
        deadline = time.monotonic() + (milliseconds / 1000 if milliseconds > 0 else ANSWER_SECONDS)

        def status_of(cluster: ClusterInfo) -> LLMStatusCode:
            try:
                self._alone(action, cluster, deadline)
            except LLMException as error:
                status = error.status_code if error.status_code in _KEPT_STATUSES else failed
                log.warning("cluster %s: %s: %s", cluster.remote_cluster_id, status.name, error.message)
                return status
            return LLMStatusCode.LLM_SUCCESS

        # Side by side, so that one silent cluster does not use up the others' time.
        with ThreadPoolExecutor(len(clusters), thread_name_prefix="kvrelay-engine-link") as threads:
            statuses = list(threads.map(status_of, clusters))
        return next(filter(None, statuses), LLMStatusCode.LLM_SUCCESS), statuses

    def _alone(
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
    if len(clusters) > _MOST_CLUSTERS:
        raise LLMException(
            f"{len(clusters)} clusters were given. Give at most {_MOST_CLUSTERS} in one call.",
            LLMStatusCode.LLM_CLUSTER_NUM_EXCEED_LIMIT,
        )
    if len({integer("remote_cluster_id", each.remote_cluster_id) for each in clusters}) < len(clusters):
        raise invalid("a remote_cluster_id is given twice. Give each cluster once.")


def _addresses(cluster: ClusterInfo, count: int) -> list[str]:
    given = cluster.remote_ip_infos
    if not isinstance(given, list | tuple) or len(given) < count:
        raise invalid(f"remote_ip_infos is {shown(given)}. Give an IpInfo for each of the {count} models.")
    return [join_address(*host_and_port("a remote_ip_info", each)) for each in given[:count]]
