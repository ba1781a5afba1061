"""Ascend's LLMEngine: a program schedules prompts, pulls and decode steps itself. See docs/llm-engine.md."""

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_engine.addresses import ClusterInfo, IpInfo
from kvrelay.adapters.llm_engine.engine import LLMEngine
from kvrelay.adapters.llm_engine.request import INVALID_ID, LLMReq
from kvrelay.adapters.llm_engine.results import IDLE_TOKEN, LLMEngineStatus, LLMModelStatus, LLMOutputs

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
