"""A profile on an NPU, taken by torch_npu's profiler. It has not run on the hardware.

That profiler writes raw data to a folder as it goes, and each folder takes seconds to parse. So a slice
here ends only with the profile, or where a step of an unwanted phase comes between.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from torch_npu import profiler

from node_runtime.profiling.recording import Recording

_LEVELS = (profiler.ProfilerLevel.Level0, profiler.ProfilerLevel.Level1, profiler.ProfilerLevel.Level2)
_MAX_SLICES = 16


class NpuRecording(Recording):
    def cut(self) -> None:
        """Ends a profile that has grown too large."""
        self._bytes = 0
        for path in self.scratch.rglob("*"):
            with contextlib.suppress(OSError):  # CANN renames files as it fills them
                self._bytes += path.stat().st_size
        if self._is_too_large():
            self._save_slice()
            self.truncated = True

    def _slice_is_full(self) -> bool:
        return False

    def _open_slice(self) -> None:
        if not self._profiler and len(self.slices) >= _MAX_SLICES:
            self.truncated = True
        super()._open_slice()

    def _start_profiler(self) -> Any:
        options, metrics = self.options, profiler.AiCMetrics
        opened = profiler.profile(
            activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
            # Parsing here would fork the node, and hold up its steps.
            on_trace_ready=profiler.tensorboard_trace_handler(str(self._folder), analyse_flag=False),
            record_shapes=options.record_shapes,
            profile_memory=options.profile_memory,
            with_stack=options.with_stack or options.with_modules,
            experimental_config=profiler._ExperimentalConfig(
                profiler_level=_LEVELS[options.level],
                aic_metrics=metrics.PipeUtilization if options.level else metrics.AiCoreNone,
            ),
        )
        opened.start()
        # torch_npu prints its errors and raises none.
        if not any(self._folder.glob("*_ascend_pt")):
            raise RuntimeError("torch_npu's profiler did not start. The node's output says why")
        return opened

    def _save_slice(self) -> None:
        closing, self._profiler = self._profiler, None
        if closing:
            with self._catching_errors(), self._timed("profiler pause", {}):
                closing.stop()
                self.slices.append(next(self._folder.glob("*_ascend_pt")))

    @property
    def _folder(self) -> Path:
        """The folder of the slice that is being recorded."""
        return self.scratch / str(len(self.slices))
