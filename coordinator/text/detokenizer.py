"""Turns tokens into text as they come."""

from __future__ import annotations

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back the bytes of an unfinished character. Each token costs the same, however long the text."""

    __slots__ = ("_token_bytes", "_unfinished")

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        self._unfinished = b""

    def add(self, token_id: int) -> str:
        data = self._unfinished + self._token_bytes[token_id]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD if the text ends inside a character."""
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")
