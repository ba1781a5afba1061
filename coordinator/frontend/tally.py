"""Counts what the front ends hold, so that a limit is the same however many of them there are."""

from __future__ import annotations

import enum
import mmap
import os
import tempfile
from collections.abc import MutableSequence
from typing import cast

_COUNT_BYTES = 8


class Held(enum.IntEnum):
    BODY_BYTES = 0
    REPLY_BYTES = enum.auto()
    TEXT_BYTES = enum.auto()
    HUGE_TEXT_BYTES = enum.auto()


class TallyTable:
    """Shared memory with a row for each API server. Only that server writes it, so nothing is locked.

    Servers that check a limit at the same instant can therefore pass it, by one request each.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._counts = cast(MutableSequence[int], memoryview(mmap.mmap(descriptor, 0)).cast("q"))

    @classmethod
    def create(cls, rows: int) -> TallyTable:
        with tempfile.TemporaryFile() as file:
            file.write(bytes(rows * len(Held) * _COUNT_BYTES))
            file.flush()
            return cls(os.dup(file.fileno()))

    def close(self) -> None:
        os.close(self.descriptor)

    def write(self, row: int, held: Held, count: int) -> None:
        self._counts[row * len(Held) + held] = count

    def total(self, held: Held) -> int:
        return sum(self._counts[held :: len(Held)])

    def clear(self, row: int) -> None:
        for held in Held:
            self.write(row, held, 0)


class Tally:
    """An API server has one of each kind."""

    # The table and this process's row, in an API server.
    shared: tuple[TallyTable, int] | None = None

    def __init__(self, held: Held) -> None:
        self._held = held
        self._own = 0

    @property
    def total(self) -> int:
        return self.shared[0].total(self._held) if self.shared else self._own

    def add(self, count: int) -> None:
        self._own += count
        if self.shared:
            table, row = self.shared
            table.write(row, self._held, self._own)
