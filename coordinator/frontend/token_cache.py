"""Caches the token ids of a conversation's earlier turns, so that a further turn tokenizes only what is new.

A tokenizer splits a text at its added tokens, such as <|im_end|>, before it does anything else. The parts
between them get the same ids whatever surrounds them, so each part can be cached by its content.
"""

from __future__ import annotations

import hashlib
import itertools
import re
import threading
from collections.abc import Collection, Sequence

from cachetools import LRUCache
from tokenizers import Tokenizer

from kvrelay_proto.v1.node_pb2 import Prompt

# About ten million tokens.
_CACHE_BYTES = 32 * 2**20
_ENTRY_BYTES = 256
# Short turns are joined, because looking a segment up costs as much as tokenizing a few words.
_MIN_SEGMENT_CHARS = 1024
_SLICE_CHARS = 2**15
# More tokens than cutting a text in two can add to it.
_TOKENS_PER_CUT = 64


class CachingEncoder:
    """Gives exactly the tokenizer's ids. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        """It cuts at the added tokens that `template` holds. Searching for all of them would be slow."""
        self._tokenizer = tokenizer
        boundaries = _boundary_tokens(tokenizer, template)
        self._boundary = re.compile("|".join(map(re.escape, boundaries))) if boundaries else None
        sample = tokenizer.encode("a", add_special_tokens=True)
        own = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        if not own:  # there is no telling the tokens that go before a text from those that go after it
            self._boundary, own = None, [0]
        self._opening, self._closing = _packed(sample.ids[: own[0]]), _packed(sample.ids[own[-1] + 1 :])
        self._cache: LRUCache[bytes, bytes] = LRUCache(_CACHE_BYTES, _size)
        self._lock = threading.Lock()

    def encode(self, text: str, add_special_tokens: bool, limit: int, salt: str = "") -> Sequence[int] | None:
        """None if the text surely has more than `limit` tokens.

        Texts share entries only if their salts are equal, so that a hit's speed tells no other tenant's text.
        """
        segments = self._segments(text)
        if len(segments) == 1:
            return None if self._is_over(text, limit) else self._encode([text], add_special_tokens)[0]
        scope = hashlib.sha256(salt.encode()).digest()
        keys = [hashlib.sha256(scope + segment.encode()).digest() for segment in segments]
        with self._lock:
            found = {key: ids for key in keys if (ids := self._cache.get(key)) is not None}
        missing = {key: segment for key, segment in zip(keys, segments, strict=True) if key not in found}
        if self._is_over("".join(missing.values()), limit):
            return None
        for key, token_ids in zip(missing, self._encode(list(missing.values()), False), strict=True):
            found[key] = _packed(token_ids)
        with self._lock:
            # The cache raises an error for an entry that is larger than itself.
            self._cache.update((key, found[key]) for key in missing if _size(found[key]) <= _CACHE_BYTES)
        parts = [found[key] for key in keys]
        if add_special_tokens:
            parts = [self._opening, *parts, self._closing]
        return Prompt.FromString(b"".join(parts)).token_ids

    def _segments(self, text: str) -> list[str]:
        """A longer text with the same beginning has the same first segments."""
        cuts = [0]
        while self._boundary and (match := self._boundary.search(text, cuts[-1] + _MIN_SEGMENT_CHARS)):
            # The cut is before the token, because SentencePiece puts a space before a text's first word.
            cuts.append(match.start())
        return [text[start:end] for start, end in itertools.pairwise([*cuts, len(text)])]

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        # Unlike encode, the batch calls release the GIL.
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [each.ids for each in encodings]

    def _is_over(self, text: str, limit: int) -> bool:
        """Finds that a huge text is too long without spending the time and memory to encode all of it."""
        if len(text) <= max(limit, _SLICE_CHARS):
            return False
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            count += len(self._encode([text[start : start + _SLICE_CHARS]], False)[0]) - _TOKENS_PER_CUT
            if count > limit:
                return True
        return False


def _packed(token_ids: list[int]) -> bytes:
    """Joined messages parse as one, and parsing is many times quicker than passing each id through Python."""
    return Prompt(token_ids=token_ids).SerializeToString()


def _size(entry: bytes) -> int:
    return len(entry) + _ENTRY_BYTES


def _boundary_tokens(tokenizer: Tokenizer, template: str) -> list[str]:
    """The added tokens that are split off wherever their text occurs, and that change nothing before them."""
    added = tokenizer.get_added_tokens_decoder().values()
    normalizes = str(tokenizer.normalizer) not in ("None", "Sequence(normalizers=[])")
    # Such tokens are matched in the normalized text, but only between the others.
    rivals = [token.content for token in added if not (normalizes and token.normalized)]
    return [
        token.content
        for token in added
        if token.content in template
        and not (token.lstrip or token.single_word or (normalizes and token.normalized))
        and not (token.special and tokenizer.encode_special_tokens)
        # The token before it might swallow a space, or match only at the end of a word.
        and not re.match(r"[\s\w]", token.content)
        and not _overlaps(token.content, rivals)
    ]


def _overlaps(token: str, others: Collection[str]) -> bool:
    """Whether some text has a match of `token` that shares characters with another match."""
    heads = tuple(token[:length] for length in range(1, len(token)))
    tails = tuple(token[length:] for length in range(1, len(token)))
    return any(
        other.endswith(heads)
        or other.startswith(tails)
        or (other != token and (token in other or other in token))
        for other in others
    )
