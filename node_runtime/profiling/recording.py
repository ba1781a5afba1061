"""One profile in progress.

torch holds the GIL while it stops a profiler and while it saves one, for seconds after a long run, which
would stop the node's heartbeats and lease renewals. So the device thread records in slices, and saves each
between two steps. Other threads are outside torch's profiler: their spans are timed here, on its clock.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler

from node_runtime.profiling.marks import UNRECORDED, Mark
from node_runtime.profiling.options import Options
from node_runtime.scheduler.batch import ScheduledBatch

log = logging.getLogger(__name__)

# Slices are sized so that saving one takes about this long.
_PAUSE_SECONDS = 0.3
_FIRST_SLICE_STEPS = 4
_MAX_SLICE_STEPS = 64
# A profile that nobody stops must fill neither the disk nor memory.
_MAX_SLICE_BYTES = 2 << 30
_MAX_OWN_EVENTS = 500_000
_LEVEL_OF_SPAN = {"schedule": 2, "deliver": 2}


@functools.cache
def set_up_profiler(device_name: str) -> None:
    """Call on the thread that imported torch. On any other, the first profile prints an error."""
    if device_name.startswith("npu"):
        return  # torch_npu has a profiler of its own
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # otherwise it logs the start and end of every slice
    if not device_name.startswith("cuda"):
        with profiler.profile(use_kineto=True):  # type: ignore[no-untyped-call]
            return
    # CUDA graphs do not survive CUPTI being taken down and set up again between slices.
    os.environ.setdefault("TEARDOWN_CUPTI", "0")
    os.environ.setdefault("DISABLE_CUPTI_LAZY_REINIT", "1")
    with torch.cuda.device(device_name), profiler.profile(use_kineto=True, use_device="cuda"):  # type: ignore[no-untyped-call]
        return


class Recording:
    """Any thread may call `span`. The other methods are for the device thread."""

    def __init__(self, options: Options, device_name: str, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        self.slices: list[Path] = []
        # In the trace's format, but in nanoseconds since 1970.
        self.own_events: list[dict[str, Any]] = []
        self.thread_names: dict[int, str] = {}
        self.truncated = False
        self.failure: str | None = None
        self._on_cuda = device_name.startswith("cuda")
        self._profiler: Any = None
        self._steps = 0
        self._steps_per_slice = _FIRST_SLICE_STEPS
        self._bytes = 0
        self._ended = False

    def begin(self) -> None:
        self.thread_names[threading.get_native_id()] = "device"
        self._open_slice()

    def cut(self) -> None:
        """Saves the current slice and starts the next."""
        if self._profiler:
            self._save_slice()
            self._open_slice()

    def end(self) -> None:
        self._save_slice()
        self._ended = True

    @contextlib.contextmanager
    def step(self, batch: ScheduledBatch) -> Iterator[None]:
        prefill_tokens, decode_tokens = _count_tokens(batch)
        phases = ["prefill"] * bool(prefill_tokens) + ["decode"] * bool(decode_tokens)
        if self.options.phase and self.options.phase not in phases:
            self._save_slice()
        else:
            # Saving before a step, not after it, keeps the previous step's tokens from waiting.
            if self._slice_is_full():
                self._save_slice()
            self._open_slice()
        if not self._profiler:
            yield
            return
        self._steps += 1
        if self.options.level >= 1:
            tokens = {"prefill": prefill_tokens, "decode": decode_tokens}
            self._add({"ph": "C", "name": "tokens in the step", "ts": time.time_ns(), "args": tokens})
        with profiler.record_function("+".join(phases)):
            yield

    def span(self, name: str, details: dict[str, int | str]) -> Mark:
        if self.options.level < _LEVEL_OF_SPAN.get(name, 0):
            return UNRECORDED
        return self._timed(name, details)

    @contextlib.contextmanager
    def _timed(self, name: str, details: dict[str, int | str]) -> Iterator[None]:
        began = time.time_ns()
        try:
            yield
        finally:
            span = {"name": name, "ts": began, "dur": time.time_ns() - began, "args": details}
            self._add({"ph": "X", "cat": "user_annotation", **span})

    def _add(self, event: dict[str, Any]) -> None:
        if self.truncated or len(self.own_events) >= _MAX_OWN_EVENTS:
            self.truncated = True
            return
        thread = threading.get_native_id()
        self.thread_names.setdefault(thread, threading.current_thread().name)
        self.own_events.append({**event, "tid": thread})

    def _slice_is_full(self) -> bool:
        return self._steps >= self._steps_per_slice

    def _is_too_large(self) -> bool:
        return self._bytes >= _MAX_SLICE_BYTES

    def _open_slice(self) -> None:
        if self._profiler or self._ended or self.truncated or self.failure:
            return
        with self._catching_errors():
            self._profiler, self._steps = self._start_profiler(), 0

    def _start_profiler(self) -> Any:
        options = self.options
        waits = self._on_cuda and options.level >= 2
        # torch.profiler.profile wraps this class, and spends seconds importing the compiler.
        opened = profiler.profile(  # type: ignore[no-untyped-call]
            use_kineto=True,
            use_device="cuda" if self._on_cuda else None,
            record_shapes=options.record_shapes,
            profile_memory=options.profile_memory,
            with_stack=options.with_stack or options.with_modules,
            experimental_config=torch.profiler._ExperimentalConfig(enable_cuda_sync_events=waits),
        )
        opened.__enter__()
        return opened

    def _save_slice(self) -> None:
        closing, self._profiler = self._profiler, None
        if not closing:
            return
        path, began = self.scratch / f"{len(self.slices)}.slice", time.monotonic()
        with self._catching_errors(), self._timed("profiler pause", {}):
            closing.__exit__(None, None, None)
            closing.export_chrome_trace(str(path))
            self._bytes += path.stat().st_size
            self.slices.append(path)
        self.truncated |= self._is_too_large()
        if self._steps:
            affordable = int(self._steps * _PAUSE_SECONDS / max(time.monotonic() - began, 1e-3))
            self._steps_per_slice = max(1, min(affordable, 2 * self._steps_per_slice, _MAX_SLICE_STEPS))

    @contextlib.contextmanager
    def _catching_errors(self) -> Iterator[None]:
        """Records an error instead of raising it, because an error on the device thread ends the node."""
        try:
            yield
        except Exception as error:
            log.exception("the profiler failed")
            self.failure = f"{type(error).__name__}: {error}"


def _count_tokens(batch: ScheduledBatch) -> tuple[int, int]:
    """Returns (prefill, decode). It reads nothing that the event loop changes while a step is in flight."""
    plan = batch.plan
    rows = zip(batch.rows, plan.starts, plan.counts, strict=True)
    decoding = sum(count == 1 and start >= sequence.prompt_length for sequence, start, count in rows)
    return sum(plan.counts) - decoding, decoding
