"""Runs any number of requests, a bounded number at a time, with their results in order and a progress bar."""

from __future__ import annotations

import contextlib
import queue
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from tqdm import tqdm  # type: ignore[import-untyped]

from kvrelay.api.blocking import BackgroundCall, BlockingConnection
from kvrelay.api.results import RequestOutput
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import inference_pb2

# Twice a GPU node's batch, and an eighth of the coordinator's queue.
DEFAULT_CONCURRENCY = 512
# Finished results wait behind a slow one. Holding this many for each running request keeps the cluster busy.
_HELD_FOR_EACH_RUNNING = 8

_Label = TypeVar("_Label")
# An error in place of a request keeps its place among the results.
Work = inference_pb2.GenerateRequest | RelayError
_Started = BackgroundCall[RequestOutput] | RelayError


class OrderedRun(Generic[_Label]):
    """`work` is read on another thread, so that a slow source does not hold finished results back.

    `on_finish` is called, on any thread, as each item ends. Leaving the `with` cancels the rest.
    """

    def __init__(
        self,
        connection: BlockingConnection,
        work: Iterable[tuple[_Label, Work]],
        concurrency: int = DEFAULT_CONCURRENCY,
        on_finish: Callable[[], object] = lambda: None,
    ) -> None:
        self._connection = connection
        self._on_finish = on_finish
        self._may_run = threading.Semaphore(concurrency)
        self._may_hold = threading.Semaphore(concurrency * _HELD_FOR_EACH_RUNNING)
        # After the items comes None, or what reading them raised.
        self._started: queue.SimpleQueue[tuple[_Label, _Started] | Exception | None]
        self._started = queue.SimpleQueue()
        self._starting = threading.Lock()
        self._closed = False
        self._feeder = threading.Thread(target=self._feed, args=(work,), name="kvrelay-feed", daemon=True)

    def __enter__(self) -> Iterator[tuple[_Label, RequestOutput | RelayError]]:
        self._feeder.start()
        return self._results()

    def __exit__(self, *exception: object) -> None:
        with self._starting:
            self._closed = True
        self._may_hold.release()
        self._may_run.release()
        while not self._started.empty():
            if isinstance(item := self._started.get(), tuple) and isinstance(item[1], BackgroundCall):
                item[1].cancel()

    def _results(self) -> Iterator[tuple[_Label, RequestOutput | RelayError]]:
        while (item := self._started.get()) is not None:
            if isinstance(item, Exception):
                raise item
            label, started = item
            result: RequestOutput | RelayError
            try:
                result = started.result() if isinstance(started, BackgroundCall) else started
            except RelayError as error:
                result = error
            finally:
                if isinstance(started, BackgroundCall):
                    started.cancel()  # Ctrl-C must not leave the cluster working
            self._may_hold.release()
            yield label, result

    def _feed(self, work: Iterable[tuple[_Label, Work]]) -> None:
        try:
            for label, request in work:
                self._may_hold.acquire()
                self._may_run.acquire()
                with self._starting:
                    if self._closed:
                        return
                    self._started.put((label, self._start(request)))
        except Exception as error:
            self._started.put(error)
        else:
            self._started.put(None)

    def _start(self, request: Work) -> _Started:
        if isinstance(request, RelayError):
            self._finish()
            return request
        running = self._connection.start(request)
        running.add_done_callback(self._finish)
        return running

    def _finish(self, call: Any = None) -> None:
        self._may_run.release()
        if not self._closed:
            self._on_finish()


class PromptProgress(tqdm):
    def __init__(self, total: int | None, shown: bool = True, done: int = 0, unit: str = "prompts") -> None:
        # A log keeps every refresh, where a terminal or a notebook overwrites the last.
        is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        super().__init__(
            total=total,
            desc="Generating",
            initial=done,
            unit=f" {unit}",
            disable=not shown,
            # tqdm hides the bar on a terminal that reports no size, as a container's may.
            ncols=min(100, (shutil.get_terminal_size().columns or 80) - 1),
            nrows=24,
            mininterval=0.1 if is_watched else 5,
            miniters=1,
        )

    def count_one(self) -> None:
        """Safe on any thread."""
        with self.get_lock():
            self.update()

    def hidden_for_output(self, on_stderr: bool) -> contextlib.AbstractContextManager[Any]:
        """Takes the bar off the screen while something else is written there."""
        return self.external_write_mode() if on_stderr or sys.stdout.isatty() else contextlib.nullcontext()
