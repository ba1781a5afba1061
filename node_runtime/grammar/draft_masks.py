"""Gets the grammar masks that follow a step's drafts, which may be known only on the device thread."""

from __future__ import annotations

import asyncio
import threading

from node_runtime.grammar.worker_client import GrammarRow


class DraftMasks:
    """Those of one step. The device thread calls it once the forward pass is queued."""

    def __init__(self, wanted: dict[int, tuple[GrammarRow, int]], seconds: float) -> None:
        """`wanted` is as for StepMasks. Masks that take longer than `seconds` cost only their drafts."""
        self._wanted = wanted
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._drafts: dict[int, list[int]] = {}
        self._complete = threading.Event()

    def __call__(self, drafts: dict[int, list[int]]) -> dict[int, list[bytes]]:
        """By a row's first sample: the mask after each draft, as far as the grammar allows them."""
        self._loop.call_soon_threadsafe(self._ask, drafts)
        self._complete.wait(self._seconds)
        return {sample: self._masks(sample, tokens) or [] for sample, tokens in drafts.items()}

    def release_if_complete(self) -> None:
        if self._drafts and all(self._masks(*each) is not None for each in self._drafts.items()):
            self._complete.set()

    def _ask(self, drafts: dict[int, list[int]]) -> None:
        self._drafts, workers = drafts, set()
        for sample, tokens in drafts.items():
            if (row := self._wanted[sample][0]).worker:
                row.worker.preview(row, tokens)
                workers.add(row.worker)
        for worker in workers:
            worker.flush()

    def _masks(self, sample: int, tokens: list[int]) -> list[bytes] | None:
        row, position = self._wanted[sample]
        at, drafts, masks = row.preview
        return masks if (at, drafts) == (position, tokens) else None
