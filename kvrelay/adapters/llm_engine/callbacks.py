"""Runs the callbacks of asynchronous calls on threads that hold no lock, so that they may call the engine."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_engine.errors import invalid
from kvrelay.adapters.llm_engine.types import LLMOutputs, Sample, outputs_of
from kvrelay.api.errors import shown

log = logging.getLogger(__name__)

Callback = Callable[[LLMStatusCode, LLMOutputs | None], object]

_THREADS = 8
_EXPECTED_STATUSES = (LLMStatusCode.LLM_REQUEST_ALREADY_COMPLETED, LLMStatusCode.LLM_ENGINE_FINALIZED)


def check_callback(callback: object) -> None:
    if not callable(callback):
        raise invalid(f"callback is {shown(callback)}. Give a function of (status, outputs).")


class Callbacks:
    def __init__(self) -> None:
        # Never shut down, since finalizing also runs callbacks. The threads end when it is collected.
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="kvrelay-engine-callback")

    def follow(self, future: Future[Sample], callback: Callback) -> None:
        def schedule(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                self._threads.submit(_deliver, future, callback)

        future.add_done_callback(schedule)


def _deliver(future: Future[Sample], callback: Callback) -> None:
    try:
        status, outputs = LLMStatusCode.LLM_SUCCESS, outputs_of([future.result()])
    except LLMException as error:
        if error.status_code not in _EXPECTED_STATUSES:
            log.warning("an asynchronous call failed: %s", error)
        status, outputs = error.status_code, None
    try:
        callback(status, outputs)
    except Exception:
        log.exception("a callback raised")
