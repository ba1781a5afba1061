"""Drafts without weights: a stream's last tokens are found in earlier text, and what followed is proposed.

Every prediction is compared with the token that then comes, whether or not it was verified as a draft. So a
stream's acceptance is known before a step spends anything on it.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict

import numpy as np

from kvrelay_proto.block_hash import TOKEN_TYPECODE

_LONGEST_SEARCHED = 12
# A match of n tokens goes on with a chance of about n / (n + this), which a stream's own record then scales.
_EVEN_ODDS_LENGTH = 3
_MOST_CHANCE = 0.97
_PRIOR_HITS = 2.0
_MEMORY = 0.97
_LONG_MATCH = 6
# A stream whose short matches fare so badly searches only every few tokens.
_POOR_SCALE, _POOR_SEARCH_TOKENS = 0.3, 3
# Earlier answers are kept for so many cache salts, up to so many tokens each.
_KEPT_SALTS, _KEPT_TOKENS = 64, 1 << 16
_SEPARATOR = 2**32 - 1


class AnswerHistory:
    """Recent answers by root key, so that text is shared only among requests that share cached blocks."""

    def __init__(self) -> None:
        self._texts: OrderedDict[bytes, array[int]] = OrderedDict()

    def add(self, root_key: bytes, tokens: array[int], prompt_length: int) -> None:
        """The prompt's last tokens are kept too, since they lead to the answer's first."""
        answer = tokens[max(0, prompt_length - _LONGEST_SEARCHED) :]
        answer.append(_SEPARATOR)
        # A new array, because streams may be following places in the old one.
        self._texts[root_key] = (self._texts.pop(root_key, array(TOKEN_TYPECODE)) + answer)[-_KEPT_TOKENS:]
        if len(self._texts) > _KEPT_SALTS:
            self._texts.popitem(last=False)

    def of(self, root_key: bytes) -> array[int] | None:
        return self._texts.get(root_key)


class _Record:
    """How a stream's recent predictions have fared, against what the lengths of their matches promised."""

    __slots__ = ("_expected", "_hits", "scale")

    def __init__(self) -> None:
        self._hits = self._expected = _PRIOR_HITS
        self.scale = 1.0

    def add(self, length: int, is_hit: bool) -> None:
        self._hits = self._hits * _MEMORY + is_hit
        self._expected = self._expected * _MEMORY + length / (length + _EVEN_ODDS_LENGTH)
        self.scale = self._hits / self._expected


class Lookup:
    """One stream's match. `tokens` is the sequence's own array, which grows."""

    __slots__ = ("_length", "_next", "_records", "_seen", "_tokens", "source")

    def __init__(self, tokens: array[int]) -> None:
        self.source: array[int] | None = None  # the text that it is following
        self._tokens = tokens
        self._seen = self._next = self._length = 0
        # For short matches and for long ones, so that a passage of prose does not discredit a later copy.
        self._records = _Record(), _Record()

    @property
    def chance(self) -> float:
        """That its next prediction is right."""
        return self._chance(self._length) if self.source else 0.0

    def follow(self) -> None:
        """Scores the match against the tokens that have come since, and drops it if one differs."""
        while self.source and self._seen < len(self._tokens):
            is_hit = self.source[self._next] == self._tokens[self._seen]
            self._records[self._length >= _LONG_MATCH].add(self._length, is_hit)
            self._seen, self._next, self._length = self._seen + 1, self._next + 1, self._length + 1
            if not is_hit:
                self.source = None

    def search(self, least: int, history: array[int] | None) -> None:
        if self._records[0].scale < _POOR_SCALE and len(self._tokens) < self._seen + _POOR_SEARCH_TOKENS:
            return
        suffix = self._tokens[-_LONGEST_SEARCHED:].tolist()
        self.source, self._seen, self._length = None, len(self._tokens), min(least, _LONGEST_SEARCHED) - 1
        for text in filter(None, (self._tokens, history)):
            place, length = _longest_match(text, suffix)
            if length > self._length:
                self.source, self._next, self._length = text, place, length

    def propose(self, most: int) -> tuple[list[int], list[float]]:
        """Drafts, and for each the chance that it is right if those before it are."""
        if not self.source:
            return [], []
        drafts = self.source[self._next : self._next + most].tolist()
        if self.source is self._tokens:  # a match that reaches the end repeats itself
            drafts = (drafts * most)[:most]
        elif _SEPARATOR in drafts:
            del drafts[drafts.index(_SEPARATOR) :]
        return drafts, list(map(self._chance, range(self._length, self._length + len(drafts))))

    def _chance(self, length: int) -> float:
        scale = self._records[length >= _LONG_MATCH].scale
        return min(scale * length / (length + _EVEN_ODDS_LENGTH), _MOST_CHANCE)


def _longest_match(text: array[int], suffix: list[int]) -> tuple[int, int]:
    """The place after the longest end of `suffix` in the text, and that end's length.

    Of equally long matches, it takes the latest of those with the most frequent next token.
    """
    tokens = np.frombuffer(text, np.uint32)
    places, length = np.flatnonzero(tokens[:-1] == suffix[-1]) + 1, 1
    if not len(places):
        return 0, 0
    while len(places) > 1 and length < len(suffix):
        longer = places[places > length]
        longer = longer[tokens[longer - length - 1] == suffix[-length - 1]]
        if not len(longer):
            break
        places, length = longer, length + 1
    if len(places) > 2:
        following, counts = np.unique(tokens[places], return_counts=True)
        places = places[tokens[places] == following[counts.argmax()]]
    place = int(places[-1])
    while length < min(place, len(suffix)) and text[place - length - 1] == suffix[-length - 1]:
        length += 1
    return place, length
