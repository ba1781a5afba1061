"""Maps each failure to the original's status code."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterator, Sequence

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.api.errors import shown
from kvrelay_proto.errors import Reason, RelayError

UINT64_MAX = 2**64 - 1
INT32_MAX = 2**31 - 1

_STATUS_OF_REASON = {
    Reason.BAD_REQUEST: LLMStatusCode.LLM_PARAM_INVALID,
    Reason.WRONG_ROLE: LLMStatusCode.LLM_PARAM_INVALID,
    Reason.DUPLICATE_NODE: LLMStatusCode.LLM_PARAM_INVALID,
    Reason.TOO_LONG: LLMStatusCode.LLM_SEQ_LEN_OVER_LIMIT,
    Reason.UNKNOWN_PREFIX: LLMStatusCode.LLM_PREFIX_NOT_EXIST,
    Reason.PREFIX_EXISTS: LLMStatusCode.LLM_PREFIX_ALREADY_EXIST,
    Reason.DUPLICATE_REQUEST: LLMStatusCode.LLM_REPEAT_REQUEST,
    Reason.REQUEST_CANCELLED: LLMStatusCode.LLM_REQUEST_ALREADY_COMPLETED,
    Reason.TIMED_OUT: LLMStatusCode.LLM_WAIT_PROC_TIMEOUT,
    Reason.INCOMPATIBLE: LLMStatusCode.LLM_CACHE_INCOMPATIBLE,
    Reason.NOT_LINKED: LLMStatusCode.LLM_NOT_YET_LINK,
    Reason.KV_NOT_FOUND: LLMStatusCode.LLM_KV_CACHE_NOT_EXIST,
    Reason.NO_FREE_BLOCKS: LLMStatusCode.LLM_NO_FREE_BLOCK,
}


class NumericOverflow(LLMException):
    """The model's values overflowed. In a step, only the requests in `req_ids` have ended."""

    req_ids: Sequence[int] = ()


def from_node(error: RelayError) -> LLMException:
    if error.reason is Reason.NUMERIC_OVERFLOW:
        return NumericOverflow(error.message.replace("--dtype", "kvrelay.Dtype"))
    return LLMException(error.message, _STATUS_OF_REASON.get(error.reason, LLMStatusCode.LLM_FAILED))


def invalid(message: str) -> LLMException:
    return LLMException(message, LLMStatusCode.LLM_PARAM_INVALID)


def finalized() -> LLMException:
    return LLMException("the engine has been finalized. Make a new one.", LLMStatusCode.LLM_ENGINE_FINALIZED)


def already_completed(req_id: int) -> LLMException:
    return LLMException(
        f"request {req_id} has been completed. Use a new id.", LLMStatusCode.LLM_REQUEST_ALREADY_COMPLETED
    )


def repeated(req_id: int, state: str) -> LLMException:
    return LLMException(f"request {req_id} {state}", LLMStatusCode.LLM_REPEAT_REQUEST)


def timed_out(what: str, option: str) -> LLMException:
    return LLMException(f"{what} took too long. Raise {option}.", LLMStatusCode.LLM_WAIT_PROC_TIMEOUT)


@contextlib.contextmanager
def time_limit(what: str, option: str) -> Iterator[None]:
    """Rewords a time-out, so that it names the option that set the deadline."""
    try:
        yield
    except LLMException as error:
        if error.status_code is LLMStatusCode.LLM_WAIT_PROC_TIMEOUT:
            raise timed_out(what, option) from None
        raise


def integer(name: str, value: object, low: int = 0, high: int = UINT64_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise invalid(f"{name} is {shown(value)}. It must be an integer from {low} to {high}.")
    return int(value)
