"""One cluster's end of LLM-DataDist."""

from __future__ import annotations

import atexit
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, NoReturn

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_datadist.arguments import INT32_MAX, check_items, check_type, integer, invalid
from kvrelay.adapters.llm_datadist.configs import (
    LLMClusterInfo,
    LLMRole,
    Settings,
    listen_address,
    parse_options,
)
from kvrelay.adapters.llm_datadist.memory import CacheDesc
from kvrelay.adapters.llm_datadist.status import first_failure
from kvrelay.adapters.llm_datadist.v2.cache_manager import CacheManager, finalized
from kvrelay.adapters.llm_datadist.v2.link_manager import LinkManager
from kvrelay.adapters.llm_datadist.v2.llm_types import Cache

log = logging.getLogger(__name__)

MAX_CLUSTERS = 16

Statuses = tuple[LLMStatusCode, list[LLMStatusCode]]


class _Running(NamedTuple):
    settings: Settings
    links: LinkManager
    cache_manager: CacheManager


class LLMDataDist:
    """Moves caches between linked clusters. It loads no model."""

    def __init__(self, role: LLMRole, cluster_id: int) -> None:
        check_type("role", role, LLMRole)
        self.role = role
        self.cluster_id = integer("cluster_id", cluster_id)
        self._state: _Running | None = None
        self._was_finalized = False

    def init(self, options: Mapping[str, str]) -> None:
        """Takes `LLMConfig.generate_options()`. Doing it again does nothing, unless after `finalize`."""
        if self._state:
            return
        settings = parse_options(options)
        links = LinkManager(self.cluster_id, settings)
        cache_manager = CacheManager(links, settings)
        links.listen(settings.listen)
        self._state = _Running(settings, links, cache_manager)
        atexit.register(self.finalize)

    def finalize(self) -> None:
        """Ends every link and releases every cache."""
        state, self._state = self._state, None
        if state:
            self._was_finalized = True
            atexit.unregister(self.finalize)
            state.links.close()

    @property
    def _running(self) -> _Running:
        if state := self._state:
            return state
        raise finalized() if self._was_finalized else LLMException("call init(options) first")

    @property
    def cache_manager(self) -> CacheManager:
        return self._running.cache_manager

    @property
    def kv_cache_manager(self) -> NoReturn:
        raise LLMException(
            "kv_cache_manager belongs to Ascend's separate llm_datadist_v1 package. Use cache_manager",
            LLMStatusCode.LLM_FEATURE_NOT_ENABLED,
        )

    @property
    def listen_address(self) -> tuple[str, int] | None:
        """Where peers link to. It gives the real port when `listen_ip_info` asked for port 0."""
        return self._running.links.address

    def link_clusters(self, clusters: Sequence[LLMClusterInfo], timeout: int = 3000) -> Statuses:
        """Links to all at once, each within `timeout` ms. Gives the first failure, and every status."""
        links, seconds = self._running.links, _seconds(timeout)

        def link(cluster_id: int, cluster: LLMClusterInfo) -> None:
            if not cluster.remote_ip_info_list:
                raise invalid(f"cluster {cluster_id} has no address. Call append_remote_ip_info")
            local_host = cluster.local_ip_info_list[0][0] if cluster.local_ip_info_list else None
            links.link(cluster_id, cluster.remote_ip_info_list[0], local_host, seconds)

        return _for_each(clusters, link)

    def unlink_clusters(
        self, clusters: Sequence[LLMClusterInfo], timeout: int = 3000, force: bool = False
    ) -> Statuses:
        """`force` waits neither for the peer nor for running transfers, which fail."""
        links, seconds = self._running.links, _seconds(timeout)
        return _for_each(clusters, lambda cluster_id, _: links.unlink(cluster_id, seconds, force))

    def check_link_status(self, remote_cluster_id: int) -> None:
        """Raises unless the cluster is linked and answers."""
        self._running.links.to(integer("remote_cluster_id", remote_cluster_id)).ping()

    def last_transport(self, remote_cluster_id: int) -> str | None:
        """What carried the latest transfer from that cluster to this one: cuda-ipc, shm or tcp."""
        return self._running.links.to(integer("remote_cluster_id", remote_cluster_id)).last_transport

    def switch_role(self, role: LLMRole, switch_options: Mapping[str, str] | None = None) -> None:
        """Caches are kept. The cluster listens afterwards only if `switch_options` has llm.listenIpInfo."""
        settings, links, _ = self._running
        check_type("role", role, LLMRole)
        address = listen_address(switch_options or {}, bool(settings.access.token))
        if linked := links.linked_clusters():
            raise LLMException(
                f"unlink clusters {linked} before switching role", LLMStatusCode.LLM_EXIST_LINK
            )
        links.listen(address)
        self.role = role

    def AllocateCache(self, cache_desc: CacheDesc) -> Cache:
        """The C++ call, which has no keys: peers name the cache by its id."""
        return self.cache_manager.allocate_cache(cache_desc)

    def DeallocateCache(self, cache_id: int) -> None:
        self._running.links.caches.release(integer("cache_id", cache_id), allocated=True)

    def link(self, *arguments: object, **named: object) -> NoReturn:
        raise LLMException(
            "links by rank table need HCCL. Use link_clusters and unlink_clusters",
            LLMStatusCode.LLM_FEATURE_NOT_ENABLED,
        )

    unlink = query_register_mem_status = link


def _seconds(timeout: int) -> float:
    return integer("timeout, in milliseconds,", timeout, 1, INT32_MAX) / 1000


def _for_each(clusters: Sequence[LLMClusterInfo], act: Callable[[int, LLMClusterInfo], None]) -> Statuses:
    check_items("clusters", clusters, LLMClusterInfo)
    if not clusters:
        raise invalid("clusters is empty")
    ids = [integer("remote_cluster_id", cluster.remote_cluster_id) for cluster in clusters]
    if len(clusters) > MAX_CLUSTERS:
        log.error("one call takes at most %d clusters, not %d", MAX_CLUSTERS, len(clusters))
        return LLMStatusCode.LLM_CLUSTER_NUM_EXCEED_LIMIT, [LLMStatusCode.LLM_CLUSTER_NUM_EXCEED_LIMIT] * len(
            ids
        )

    def status_of(cluster_id: int, cluster: LLMClusterInfo) -> LLMStatusCode:
        try:
            act(cluster_id, cluster)
        except LLMException as error:
            log.error("%s", error)  # a status alone cannot carry the cause
            return error.status_code
        return LLMStatusCode.LLM_SUCCESS

    with ThreadPoolExecutor(len(clusters)) as pool:
        statuses = list(pool.map(status_of, ids, clusters))
    return first_failure(statuses), statuses
