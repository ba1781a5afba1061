"""Reads the library's count of its blocks on a timer, and notices when the library stalls."""

from __future__ import annotations

import asyncio
import logging
import time

from kvrelay_proto.errors import RelayError, StartupError
from node_runtime.backends.trtllm.library import Library

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_FIRST_COUNT_SECONDS = 60.0
_ONE_TOKEN = (0,)


class PoolMonitor:
    def __init__(self, library: Library, transfer_seconds: float) -> None:
        self.total = 0
        self.in_use = 0
        self.stalled_seconds = 0.0
        self._library = library
        self._transfer_seconds = transfer_seconds
        self._seen_progress = 0
        self._held_until = 0.0

    async def start(self) -> None:
        """The library tells the size of its pool only in the statistics of a step."""
        try:
            await self._library.touch(_ONE_TOKEN)
        except RelayError as error:
            raise StartupError(f"a first request failed: {error}") from None
        deadline = time.monotonic() + _FIRST_COUNT_SECONDS
        while not await self._read():
            if time.monotonic() > deadline:
                raise StartupError("TensorRT-LLM reports no paged KV cache, which kvrelay needs.")

    def note_run_ended(self) -> None:
        self._held_until = time.monotonic() + 2 * self._transfer_seconds

    async def follow(self) -> None:
        """An idle library runs no step, and only a step frees blocks that were sent or have timed out."""
        owed = False
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self._read()
                # Run one more step after the time is up, even if this iteration is late.
                owed, was_owed = time.monotonic() < self._held_until, owed
                if self.in_use and not self._library.live and (owed or was_owed):
                    await self._library.touch(_ONE_TOKEN)
            except Exception as error:  # if the library has stopped, its requests report that
                log.debug("cannot count the library's blocks: %s", error)

    def is_stalled(self, elapsed: float, limit: float) -> bool:
        """The limit is extended by the transfer time-out, for which a healthy request may have to wait."""
        library = self._library
        stalled = library.live and library.progress == self._seen_progress
        self._seen_progress = library.progress
        self.stalled_seconds = self.stalled_seconds + elapsed if stalled else 0.0
        return self.stalled_seconds >= limit + self._transfer_seconds

    async def _read(self) -> bool:
        if counts := await asyncio.to_thread(self._library.read_blocks):
            self.total, self.in_use = counts
            self._library.progress += 1
        return counts is not None
