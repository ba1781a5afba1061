"""Turns tokens into text as they come."""

from __future__ import annotations

import codecs
from collections.abc import Sequence

from coordinator.frontend.tokenizer import ModelText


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


class ChatDetokenizer:
    """Gives the text that transformers decodes from a reply's tokens alone, as they come.

    That differs from joining the tokens' bytes in three ways. The tokenizer drops the space that opens
    a text. A run of byte-fallback tokens that is not UTF-8 becomes one U+FFFD a byte, so a run waits
    for its end. Some tokenizers also remove spaces before punctuation.
    """

    def __init__(self, text: ModelText, skip_special_tokens: bool, stop_characters: frozenset[str]) -> None:
        self._text = text
        self._token_bytes = text.token_bytes(skip_special_tokens)
        self._stop_characters = stop_characters
        self._joined = Detokenizer(self._token_bytes)
        # The first tokens, until they have given some text.
        self._opening: list[int] | None = []
        self._run: list[int] = []
        self._run_is_valid = True
        self._unfinished = b""
        self._uncleaned = ""

    def add(self, token_id: int) -> str:
        if not self._token_bytes[token_id]:
            return ""
        if token_id in self._text.byte_fallback_ids:
            text = self._add_to_run(token_id)
        else:
            text = self._end_run() + self._add_piece(token_id)
        if not self._text.cleans_up_spaces:
            return text
        text = self._uncleaned + text
        # Each cleanup starts with a space, and only these characters can keep one undecided.
        cut = text.find(" ", len(text.rstrip(" 'nvr")))
        text, self._uncleaned = (text, "") if cut < 0 else (text[:cut], text[cut:])
        return self._text.clean_up(text)

    def flush(self) -> str:
        text, self._uncleaned = self._uncleaned + self._end_run() + self._joined.flush(), ""
        return self._text.clean_up(text)

    def _add_piece(self, token_id: int) -> str:
        text = self._joined.add(token_id)
        if self._opening is None:
            return text
        if text.encode() != self._token_bytes[token_id]:  # part of a character, so it is byte-level BPE
            self._opening = None
            return text
        return self._open([token_id])

    def _open(self, token_ids: list[int]) -> str:
        assert self._opening is not None
        self._opening += token_ids
        if text := self._text.decode(self._opening):
            self._opening = None
        return text

    def _add_to_run(self, token_id: int) -> str:
        if not self._run_is_valid:
            return "\ufffd"
        self._run.append(token_id)
        data = self._unfinished + self._token_bytes[token_id]
        try:
            character, used = codecs.utf_8_decode(data, "strict", False)
        except UnicodeDecodeError:
            self._unfinished = data
            text = self._end_run()
            self._run_is_valid = False
            return text
        self._unfinished = data[used:]
        # A stop string must end the answer at its own token, so its characters do not wait.
        return self._end_run() if character in self._stop_characters else ""

    def _end_run(self) -> str:
        self._run_is_valid = True
        if not self._run:
            return ""
        run, self._run = self._run, []
        is_broken, self._unfinished = bool(self._unfinished), b""
        if self._opening is not None:
            return self._open(run)
        return (
            "\ufffd" * len(run) if is_broken else b"".join(self._token_bytes[each] for each in run).decode()
        )
