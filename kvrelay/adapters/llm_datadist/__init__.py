"""Ascend's LLM-DataDist: moves a program's own caches between processes. See docs/reference/datadist.md."""

from kvrelay.adapters.llm_datadist.configs import LLMClusterInfo, LLMConfig, LlmConfig, LLMRole
from kvrelay.adapters.llm_datadist.data_type import DataType
from kvrelay.adapters.llm_datadist.memory import CacheDesc, Placement
from kvrelay.adapters.llm_datadist.status import LLMException, LLMStatusCode, Status
from kvrelay.adapters.llm_datadist.v2.cache_manager import CacheManager
from kvrelay.adapters.llm_datadist.v2.llm_datadist import LLMDataDist
from kvrelay.adapters.llm_datadist.v2.llm_types import (
    BlocksCacheKey,
    Cache,
    CacheKey,
    CacheKeyByIdAndIndex,
    CacheTask,
    KvCache,
    LayerSynchronizer,
    MemInfo,
    Memtype,
    RegisterMemStatus,
    TransferConfig,
    TransferWithCacheKeyConfig,
)

__all__ = [
    "BlocksCacheKey",
    "Cache",
    "CacheDesc",
    "CacheKey",
    "CacheKeyByIdAndIndex",
    "CacheManager",
    "CacheTask",
    "DataType",
    "KvCache",
    "LLMClusterInfo",
    "LLMConfig",
    "LLMDataDist",
    "LLMException",
    "LLMRole",
    "LLMStatusCode",
    "LayerSynchronizer",
    "LlmConfig",
    "MemInfo",
    "Memtype",
    "Placement",
    "RegisterMemStatus",
    "Status",
    "TransferConfig",
    "TransferWithCacheKeyConfig",
]
