"""Limits the rate of writes over all gRPC streams of a process."""

from __future__ import annotations

import asyncio
import time
from collections import deque

_TICK_SECONDS = 0.002
# A burst of writes that takes longer shows that the process is short of CPU.
_SLOW_BURST_SECONDS = 0.003


class WriteLimiter:
    """Lets streams write in turn, at no more than a given rate over all of them.

    A write costs far more than a token. If every token had its own, a busy process would fall behind
    in reading from the nodes, where nothing can be merged. Here the streams wait instead, and the
    tokens that arrive meanwhile share a write. Below the rate, nothing waits.
    """

    def __init__(self, writes_per_second: float, burst: int = 32) -> None:
        self._rate = writes_per_second
        self._burst = burst
        self._allowance = float(burst)
        self._refilled_at = time.monotonic()
        self._waiting: deque[asyncio.Future[None]] = deque()

    def admit(self, turn: asyncio.Future[None]) -> None:
        """Resolves `turn` when its stream may write."""
        if not self._waiting:
            self._refill()
            if self._allowance >= 1:
                self._allowance -= 1
                turn.set_result(None)
                return
            turn.get_loop().call_later(_TICK_SECONDS, self._tick)
        self._waiting.append(turn)

    def _refill(self) -> None:
        now = time.monotonic()
        self._allowance = min(self._burst, self._allowance + (now - self._refilled_at) * self._rate)
        self._refilled_at = now

    def _tick(self) -> None:
        self._refill()
        while self._waiting and self._allowance >= 1:
            turn = self._waiting.popleft()
            if not turn.done():
                self._allowance -= 1
                turn.set_result(None)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._rest)  # after the writes just let through

    def _rest(self) -> None:
        """Slow writes are followed by a pause, or the nodes' messages would queue up for seconds."""
        spent = time.monotonic() - self._refilled_at
        pause = max(0.0, _TICK_SECONDS - spent, spent - _SLOW_BURST_SECONDS)
        asyncio.get_running_loop().call_later(pause, self._tick)
