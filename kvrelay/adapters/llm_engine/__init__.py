"""Ascend's LLMEngine: a program schedules each step itself. See docs/reference/llm-engine.md."""

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_engine.engine import LLMEngine
from kvrelay.adapters.llm_engine.types import (
    IDLE_TOKEN,
    INVALID_ID,
    ClusterInfo,
    IpInfo,
    LLMEngineStatus,
    LLMModelStatus,
    LLMOutputs,
    LLMReq,
)

__all__ = [
    "IDLE_TOKEN",
    "INVALID_ID",
    "ClusterInfo",
    "IpInfo",
    "LLMEngine",
    "LLMEngineStatus",
    "LLMException",
    "LLMModelStatus",
    "LLMOutputs",
    "LLMReq",
    "LLMStatusCode",
]
