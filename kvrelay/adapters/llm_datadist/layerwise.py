"""Sends each layer of a cache as soon as it has been computed."""

from __future__ import annotations

import abc
import dataclasses
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_datadist.arguments import (
    check_type,
    integer,
    integers,
    invalid,
    tensors_of_layers,
)
from kvrelay.adapters.llm_datadist.cache import Cache
from kvrelay.adapters.llm_datadist.descriptions import BlocksCacheKey, CacheKeyByIdAndIndex
from kvrelay.adapters.llm_datadist.links import Links
from kvrelay.adapters.llm_datadist.messages import BY_ADDRESS, Lookup, Selection
from kvrelay.adapters.llm_datadist.planning import End

log = logging.getLogger(__name__)

TENSORS_PER_LAYER = 2


class LayerSynchronizer(abc.ABC):
    @abc.abstractmethod
    def synchronize_layer(self, layer_index: int, timeout_in_millis: int | None) -> bool:
        """Blocks until the layer has been written, on the device too. False gives up the transfer."""


@dataclass
class TransferConfig:
    """A destination given by addresses in the peer's process: two for each layer that is sent."""

    dst_cluster_id: int
    dst_addrs: Sequence[int]
    src_layer_range: range | None = None
    src_batch_index: int = 0


@dataclass
class TransferWithCacheKeyConfig:
    """A destination given by its key."""

    cache_key: BlocksCacheKey | CacheKeyByIdAndIndex
    src_layer_range: range | None = None
    dst_layer_range: range | None = None
    src_batch_index: int = 0

    @property
    def dst_cluster_id(self) -> int:
        return self.cache_key.cluster_id


class Destination:
    """One config, checked as far as this end can, and how its transfer has gone."""

    def __init__(
        self,
        config: TransferConfig | TransferWithCacheKeyConfig,
        cache: Cache,
        source: End,
        selection: Selection,
        links: Links,
    ) -> None:
        self.status = LLMStatusCode.LLM_SUCCESS
        self._cache = cache
        self._row = integer("src_batch_index", config.src_batch_index)
        dataclasses.replace(source, row=self._row).row_offsets("source", selection.source_blocks)
        chosen = tensors_of_layers("src_layer_range", config.src_layer_range, TENSORS_PER_LAYER)
        sources = source.tensors("source", chosen)
        self.layers = range(sources[0] // TENSORS_PER_LAYER, sources[-1] // TENSORS_PER_LAYER + 1)
        if isinstance(config, TransferConfig):
            self._target = Lookup(BY_ADDRESS, addresses=integers("dst_addrs", config.dst_addrs))
            targets = list(range(len(self._target.addresses)))
        else:
            check_type("cache_key", config.cache_key, BlocksCacheKey, CacheKeyByIdAndIndex)
            self._target = Lookup.of(config.cache_key)
            targets = (
                tensors_of_layers("dst_layer_range", config.dst_layer_range, TENSORS_PER_LAYER) or sources
            )
        if len(targets) != len(sources):
            raise invalid(
                f"layers {self.layers} have {len(sources)} tensors, but {len(targets)} are to be filled"
            )
        self._selection = dataclasses.replace(selection, source_tensors=sources, target_tensors=targets)
        self._link = links.to(integer("dst_cluster_id", config.dst_cluster_id))

    def check(self) -> None:
        """Has the peer check every layer before the first is sent."""
        self._push(self._target, self._selection, only_check=True)

    def send(self, layer: int) -> None:
        first = (layer - self.layers.start) * TENSORS_PER_LAYER
        pair = slice(first, first + TENSORS_PER_LAYER)
        selection = dataclasses.replace(
            self._selection,
            source_tensors=self._selection.source_tensors[pair],
            target_tensors=self._selection.target_tensors[pair],
        )
        self._push(dataclasses.replace(self._target, addresses=self._target.addresses[pair]), selection)

    def _push(self, target: Lookup, selection: Selection, only_check: bool = False) -> None:
        try:
            self._link.push(self._cache, self._row, target, selection, only_check)
        except LLMException as error:
            log.error("the transfer to cluster %d failed: %s", self._link.cluster_id, error)
            self.status = error.status_code


class CacheTask:
    """A transfer that runs in the background. One destination's failure does not stop the others."""

    def __init__(self, destinations: Sequence[Destination], synchronizer: LayerSynchronizer) -> None:
        self._destinations = destinations
        self._thread = threading.Thread(target=self._run, args=(synchronizer,), name="datadist", daemon=True)
        self._thread.start()

    def get_results(self, timeout_in_millis: int | None = None) -> list[LLMStatusCode]:
        """A status for each config. LLM_TIMEOUT from a wait that ran out leaves the transfer running."""
        if timeout_in_millis is None:
            self._thread.join()
        else:
            self._thread.join(integer("timeout_in_millis", timeout_in_millis, 0, 2**32 - 1) / 1000)
        if self._thread.is_alive():
            return [LLMStatusCode.LLM_TIMEOUT] * len(self._destinations)
        return [destination.status for destination in self._destinations]

    def synchronize(self, timeout_in_millis: int | None = None) -> LLMStatusCode:
        return first_failure(self.get_results(timeout_in_millis))

    def _run(self, synchronizer: LayerSynchronizer) -> None:
        layer = 0
        try:
            for destination in self._destinations:
                destination.check()
            for layer in sorted({index for each in self._destinations for index in each.layers}):
                waiting = [each for each in self._unfinished(layer) if layer in each.layers]
                if waiting and not synchronizer.synchronize_layer(layer, None):
                    log.error("synchronize_layer gave up at layer %d", layer)
                    self._fail_from(layer, LLMStatusCode.LLM_PARAM_INVALID)
                    return
                for destination in waiting:
                    destination.send(layer)
        except BaseException:
            log.exception("the transfer failed at layer %d", layer)
            self._fail_from(layer, LLMStatusCode.LLM_FAILED)

    def _unfinished(self, layer: int) -> list[Destination]:
        succeeding = (each for each in self._destinations if each.status is LLMStatusCode.LLM_SUCCESS)
        return [each for each in succeeding if layer < each.layers.stop]

    def _fail_from(self, layer: int, status: LLMStatusCode) -> None:
        for destination in self._unfinished(layer):
            destination.status = status


def first_failure(statuses: Sequence[LLMStatusCode]) -> LLMStatusCode:
    success = LLMStatusCode.LLM_SUCCESS
    return next((status for status in statuses if status is not success), success)
