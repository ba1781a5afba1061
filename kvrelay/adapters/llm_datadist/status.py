"""The original's `status` module. The codes and the exception are shared with LLMEngine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode

__all__ = [
    "LLMException",
    "LLMStatusCode",
    "Status",
    "code_2_status",
    "first_failure",
    "handle_llm_status",
    "raise_if_false",
    "raise_if_true",
]


@dataclass(init=False)
class Status:
    status_code: LLMStatusCode

    def __init__(self, status: LLMStatusCode) -> None:
        self.status_code = status

    def is_ok(self) -> bool:
        return self.status_code == LLMStatusCode.LLM_SUCCESS


def code_2_status(status: int) -> LLMStatusCode:
    """A number that names no status is LLM_FAILED."""
    return next((code for code in LLMStatusCode if code == status), LLMStatusCode.LLM_FAILED)


def handle_llm_status(status: int, func_name: str, other_info: str) -> None:
    if status != LLMStatusCode.LLM_SUCCESS:
        raise LLMException(f"{func_name} failed: {other_info}", code_2_status(status))


def raise_if_true(
    pred: object,
    fmt: str,
    *args: object,
    status_code: LLMStatusCode = LLMStatusCode.LLM_PARAM_INVALID,
    **kwargs: object,
) -> None:
    if pred:
        raise LLMException(fmt.format(*args, **kwargs), status_code)


def raise_if_false(
    pred: object,
    fmt: str,
    *args: object,
    status_code: LLMStatusCode = LLMStatusCode.LLM_PARAM_INVALID,
    **kwargs: object,
) -> None:
    raise_if_true(not pred, fmt, *args, status_code=status_code, **kwargs)


def first_failure(statuses: Sequence[LLMStatusCode]) -> LLMStatusCode:
    success = LLMStatusCode.LLM_SUCCESS
    return next((status for status in statuses if status is not success), success)
