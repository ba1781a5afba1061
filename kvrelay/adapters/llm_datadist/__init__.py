"""Ascend's LLM-DataDist: moves a program's own caches between processes. See docs/datadist.md."""

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_datadist.cache import Cache
from kvrelay.adapters.llm_datadist.cache_manager import CacheManager
from kvrelay.adapters.llm_datadist.config import LLMClusterInfo, LLMConfig, LLMRole
from kvrelay.adapters.llm_datadist.datadist import LLMDataDist
from kvrelay.adapters.llm_datadist.descriptions import (
    BlocksCacheKey,
    CacheDesc,
    CacheKey,
    CacheKeyByIdAndIndex,
    DataType,
    Placement,
)
from kvrelay.adapters.llm_datadist.layerwise import (
    CacheTask,
    LayerSynchronizer,
    TransferConfig,
    TransferWithCacheKeyConfig,
)

LlmConfig = LLMConfig

__all__ = [
    "BlocksCacheKey",
    "Cache",
    "CacheDesc",
    "CacheKey",
    "CacheKeyByIdAndIndex",
    "CacheManager",
    "CacheTask",
    "DataType",
    "LLMClusterInfo",
    "LLMConfig",
    "LLMDataDist",
    "LLMException",
    "LLMRole",
    "LLMStatusCode",
    "LayerSynchronizer",
    "LlmConfig",
    "Placement",
    "TransferConfig",
    "TransferWithCacheKeyConfig",
]
