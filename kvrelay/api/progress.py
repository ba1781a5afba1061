"""The progress bar of a run of prompts."""

from __future__ import annotations

import contextlib
import shutil
import sys
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]


class PromptProgress(tqdm):
    def __init__(self, total: int | None, shown: bool = True) -> None:
        # A log keeps every refresh, where a terminal or a notebook overwrites the last.
        is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        super().__init__(
            total=total,
            desc="Generating",
            unit=" prompts",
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

    def making_way(self, on_stderr: bool) -> contextlib.AbstractContextManager[Any]:
        """Takes the bar off the screen while something else is written there."""
        return self.external_write_mode() if on_stderr or sys.stdout.isatty() else contextlib.nullcontext()
