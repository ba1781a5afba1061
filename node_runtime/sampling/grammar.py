"""Masks for structured output, from llguidance. A node that cannot make them still serves all else."""

from __future__ import annotations

import functools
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
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._tokenizer: LLTokenizer | None = None
        # llguidance holds the GIL while it indexes a vocabulary, for up to a second. Left to the first
        # request with a grammar, that would stop every stream on the node.
        try:
            import llguidance

            vocabulary = (folder / "tokenizer.json").read_text("utf-8-sig")
            self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=next(iter(end_token_ids), None))
        except (ImportError, OSError, ValueError) as error:
            self._unavailable = f"structured output needs llguidance and the model's tokenizer.json: {error}"

    def matcher(self, grammar: str) -> LLMatcher:
        """A new matcher at the grammar's start."""
        return self._compiled(grammar).deep_copy()

    def tokenizer(self) -> LLTokenizer:
        if self._tokenizer is None:
            raise RelayError(Reason.BAD_REQUEST, self._unavailable, "grammar")
        return self._tokenizer

    def _compile(self, grammar: str) -> LLMatcher:
        tokenizer = self.tokenizer()
        from llguidance import LLMatcher

        matcher = LLMatcher(tokenizer, grammar, log_level=0)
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
