"""Sends each layer of a cache as soon as it has been computed."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence

from kvrelay.adapters.llm_datadist.arguments import check_type, integer, integers, invalid, tensors_of_layers
from kvrelay.adapters.llm_datadist.status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_datadist.v2.cache_table import lookup_of
from kvrelay.adapters.llm_datadist.v2.link_manager import LinkManager
from kvrelay.adapters.llm_datadist.v2.llm_types import (
    BlocksCacheKey,
    Cache,
    CacheKeyByIdAndIndex,
    LayerSynchronizer,
    TransferConfig,
    TransferWithCacheKeyConfig,
)
from kvrelay.adapters.llm_datadist.v2.planning import CacheView
from kvrelay_proto.v1.datadist_pb2 import CacheLookup, CacheSelection

log = logging.getLogger(__name__)

TENSORS_PER_LAYER = 2


class Destination:
    """The transfer for one config. The constructor checks whatever does not need the peer."""

    def __init__(
        self,
        config: TransferConfig | TransferWithCacheKeyConfig,
        cache: Cache,
        source: CacheView,
        selection: CacheSelection,
        links: LinkManager,
    ) -> None:
        self.status = LLMStatusCode.LLM_SUCCESS
        self._cache = cache
        self._row = integer("src_batch_index", config.src_batch_index)
        dataclasses.replace(source, row=self._row).row_offsets("source", selection.source_blocks)
        chosen = tensors_of_layers("src_layer_range", config.src_layer_range, TENSORS_PER_LAYER)
        sources = source.tensors("source", chosen)
        self.layers = range(sources[0] // TENSORS_PER_LAYER, sources[-1] // TENSORS_PER_LAYER + 1)
        if isinstance(config, TransferConfig):
            self._target = CacheLookup(
                by=CacheLookup.BY_ADDRESS, addresses=integers("dst_addrs", config.dst_addrs)
            )
            targets = list(range(len(self._target.addresses)))
        else:
            check_type("cache_key", config.cache_key, BlocksCacheKey, CacheKeyByIdAndIndex)
            self._target = lookup_of(config.cache_key)
            targets = (
                tensors_of_layers("dst_layer_range", config.dst_layer_range, TENSORS_PER_LAYER) or sources
            )
        if len(targets) != len(sources):
            raise invalid(
                f"layers {self.layers} have {len(sources)} tensors, but {len(targets)} are to be filled"
            )
        self._selection, self._sources, self._targets = selection, sources, targets
        self._link = links.to(integer("dst_cluster_id", config.dst_cluster_id))

    def check(self) -> None:
        """Has the peer check every layer before the first is sent."""
        self._push(slice(None), only_check=True)

    def send(self, layer: int) -> None:
        first = (layer - self.layers.start) * TENSORS_PER_LAYER
        self._push(slice(first, first + TENSORS_PER_LAYER))

    def _push(self, tensors: slice, only_check: bool = False) -> None:
        selection = CacheSelection(
            source_tensors=self._sources[tensors], target_tensors=self._targets[tensors]
        )
        selection.MergeFrom(self._selection)
        target = self._target
        if target.addresses:
            target = CacheLookup(by=target.by, addresses=target.addresses[tensors])
        try:
            self._link.push(self._cache, self._row, target, selection, only_check)
        except LLMException as error:
            log.error("the transfer to cluster %d failed: %s", self._link.cluster_id, error)
            self.status = error.status_code


def send_layers(destinations: Sequence[Destination], synchronizer: LayerSynchronizer) -> list[LLMStatusCode]:
    """One destination's failure does not stop the others."""
    layer, abandoned = 0, LLMStatusCode.LLM_SUCCESS

    def unfinished() -> list[Destination]:
        succeeding = (each for each in destinations if each.status is LLMStatusCode.LLM_SUCCESS)
        return [each for each in succeeding if layer < each.layers.stop]

    try:
        for destination in destinations:
            destination.check()
        for layer in sorted({index for each in destinations for index in each.layers}):
            waiting = [each for each in unfinished() if layer in each.layers]
            if waiting and not synchronizer.synchronize_layer(layer, None):
                log.error("synchronize_layer gave up at layer %d", layer)
                abandoned = LLMStatusCode.LLM_PARAM_INVALID
                break
            for destination in waiting:
                destination.send(layer)
    except BaseException:
        log.exception("the transfer failed at layer %d", layer)
        abandoned = LLMStatusCode.LLM_FAILED
    for destination in unfinished():
        destination.status = abandoned
    return [destination.status for destination in destinations]
