"""The status codes of Ascend's LLMEngine and LLM-DataDist, under their original names and numbers."""

from __future__ import annotations

import enum

_BASE = 0x5010B000


class LLMStatusCode(enum.IntEnum):
    """Where Ascend's C++ headers and its Python package spell a name differently, both spellings work."""

    LLM_SUCCESS = 0
    LLM_FAILED = 0xFFFFFFFF
    LLM_WAIT_PROC_TIMEOUT = _BASE + 1
    LLM_KV_CACHE_NOT_EXIST = _BASE + 2
    LLM_REPEAT_REQUEST = _BASE + 3
    LLM_REQUEST_ALREADY_COMPLETED = _BASE + 4
    LLM_PARAM_INVALID = _BASE + 5
    LLM_ENGINE_FINALIZED = _BASE + 6
    LLM_NOT_YET_LINK = _BASE + 7
    LLM_ALREADY_LINK = _BASE + 8
    LLM_LINK_FAILED = _BASE + 9
    LLM_UNLINK_FAILED = _BASE + 10
    LLM_NOTIFY_PROMPT_UNLINK_FAILED = _BASE + 11
    LLM_CLUSTER_NUM_EXCEED_LIMIT = _BASE + 12
    LLM_PROCESSING_LINK = _BASE + 13
    LLM_DEVICE_OUT_OF_MEMORY = _BASE + 14
    LLM_PREFIX_ALREADY_EXIST = _BASE + 15
    LLM_PREFIX_NOT_EXIST = _BASE + 16
    LLM_SEQ_LEN_OVER_LIMIT = _BASE + 17
    LLM_NO_FREE_BLOCK = _BASE + 18
    LLM_BLOCKS_OUT_OF_MEMORY = _BASE + 19
    LLM_CACHE_INCOMPATIBLE = _BASE + 20
    LLM_CACHE_KEY_ALREADY_EXIST = _BASE + 21
    LLM_COPY_CACHE_FAILED = _BASE + 22
    LLM_CACHE_ID_ALREADY_EXIST = _BASE + 23
    LLM_EXIST_LINK = _BASE + 24
    LLM_FEATURE_NOT_ENABLED = _BASE + 25
    LLM_TIMEOUT = _BASE + 26
    LLM_LINK_BUSY = _BASE + 27
    LLM_OUT_OF_MEMORY = _BASE + 28
    # Errors of Ascend's runtime, and a placeholder. kvrelay never raises these three.
    LLM_DEVICE_MEM_ERROR = 507053
    LLM_SUSPECT_REMOTE_ERROR = 507057
    LLM_UNKNOWN_ERROR = -1

    SUCCESS = LLM_SUCCESS
    FAILED = LLM_FAILED
    LLM_WAIT_PROCESS_TIMEOUT = LLM_WAIT_PROC_TIMEOUT
    LLM_SEQ_LENOVERLIMIT = LLM_SEQ_LEN_OVER_LIMIT

    def __str__(self) -> str:
        return f"{self.name} ({self.value:#x})"


class LLMException(RuntimeError):
    """A call failed. The message names the cause and the fix."""

    def __init__(self, message: str = "", status_code: LLMStatusCode = LLMStatusCode.LLM_FAILED) -> None:
        super().__init__(message, status_code)
        self.message = message
        self.status_code = status_code

    def __str__(self) -> str:
        return f"{self.status_code!s}: {self.message}"
