"""Masks for structured output, from llguidance, which is imported when the first grammar arrives."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kvrelay_proto.errors import Reason, RelayError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 256


class GrammarCompiler:
    """Any thread may use it. One that finds its grammar cached never waits for one that compiles."""

    def __init__(self, folder: Path, end_token_ids: Sequence[int]) -> None:
        self._path = folder / "tokenizer.json"
        self._end_token = end_token_ids[0] if end_token_ids else None
        self._loading = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def matcher(self, grammar: str) -> LLMatcher:
        """A new matcher at the grammar's start."""
        return self._compiled(grammar).deep_copy()

    def tokenizer(self) -> LLTokenizer:
        from llguidance import LLTokenizer

        with self._loading:
            if self._tokenizer is None:
                try:
                    self._tokenizer = LLTokenizer(
                        self._path.read_text("utf-8-sig"), eos_token=self._end_token
                    )
                except (OSError, ValueError) as error:
                    message = (
                        f"structured output needs the model's tokenizer.json, which failed to load: {error}"
                    )
                    raise RelayError(Reason.BAD_REQUEST, message, "grammar") from None
            return self._tokenizer

    def _compile(self, grammar: str) -> LLMatcher:
        from llguidance import LLMatcher

        matcher = LLMatcher(self.tokenizer(), grammar, log_level=0)
        # Some faults show only in the first mask, which is also the slowest to compute.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RelayError(Reason.BAD_REQUEST, f"the grammar is invalid: {matcher.get_error()}", "grammar")
        return matcher


class GrammarCursor:
    """One answer's place in its grammar. After any failure it allows no token."""

    def __init__(
        self, compiler: GrammarCompiler, grammar: str, generated: Sequence[int], stop_token_ids: Sequence[int]
    ) -> None:
        self._stop_token_ids = stop_token_ids
        self._awaited: Callable[[], int] | None = None
        self._matcher: LLMatcher | None = None
        try:
            self._matcher = compiler.matcher(grammar)
        except RelayError:
            return
        self._end_token = compiler.tokenizer().eos_token
        self._consume(list(generated))

    def expect(self, token: Callable[[], int]) -> None:
        """`token` waits for the draw that has just been launched."""
        self._awaited = token

    def fill_mask(self, mask: np.ndarray, may_stop: bool) -> None:
        """Sets the bits of the tokens that may come next, in a mask of zero bytes."""
        if self._awaited is not None:
            self._consume([self._awaited()])
            self._awaited = None
        if self._matcher is None:
            return
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)[: len(mask)]
        if self._matcher.is_error():
            return
        mask[: len(allowed)] = allowed
        if self._matcher.is_accepting():
            # The request, not the tokenizer, says which tokens end the text.
            _set_bits(mask, [self._end_token], False)
            _set_bits(mask, self._stop_token_ids, True)
        if not may_stop:
            without_stops = mask.copy()
            _set_bits(without_stops, self._stop_token_ids, False)
            if without_stops.any():
                mask[:] = without_stops

    def _consume(self, tokens: list[int]) -> None:
        if (
            tokens
            and self._matcher is not None
            and (min(tokens) < 0 or not self._matcher.consume_tokens(tokens))
        ):
            self._matcher = None


def _set_bits(mask: np.ndarray, tokens: Sequence[int], value: bool) -> None:
    for token in tokens:
        byte, bit = divmod(token, 8)
        if byte < len(mask):
            mask[byte] = int(mask[byte]) & ~(1 << bit) | value << bit
