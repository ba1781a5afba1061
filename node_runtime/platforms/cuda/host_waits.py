"""Finds out whether code makes the host wait for the device, which a CUDA graph cannot capture."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch


def first_wait(run: Callable[[], object]) -> str | None:
    """The file and line of the first wait. A capture that fails instead would leave torch's state broken."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # The mode holds for the whole process, so "error" would break other threads.
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    waits = (each for each in caught if "called a synchronizing" in str(each.message))
    return next((f"{each.filename}:{each.lineno}" for each in waits), None)
