"""The bytes that each token adds to a text."""

from __future__ import annotations

import re

from tokenizers import Tokenizer

_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Small batches keep the memory that loading leaves behind small.
_BATCH = 4096


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable Latin-1 bytes as themselves, and the rest from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTE_OF_LETTER = _byte_level_alphabet()


def token_bytes(tokenizer: Tokenizer, vocab_size: int) -> list[bytes]:
    """By token id. Ids that only pad the model's vocabulary add nothing."""
    # Each token is decoded after another, because SentencePiece drops the space that starts a text.
    anchor = tokenizer.encode("a", add_special_tokens=False).ids[-1:]
    skipped = len(tokenizer.decode(anchor, skip_special_tokens=False))
    table = []
    for start in range(0, vocab_size, _BATCH):
        token_ids = range(start, min(start + _BATCH, vocab_size))
        texts = tokenizer.decode_batch([[*anchor, each] for each in token_ids], skip_special_tokens=False)
        for token_id, text in zip(token_ids, texts, strict=True):
            partial = _partial_character(tokenizer.id_to_token(token_id) or "") if "\ufffd" in text else None
            table.append(partial or text[skipped:].encode())
    return table


def _partial_character(token: str) -> bytes | None:
    if match := _BYTE_FALLBACK_TOKEN.fullmatch(token):
        return bytes.fromhex(match[1])
    if all(letter in _BYTE_OF_LETTER for letter in token):
        return bytes(_BYTE_OF_LETTER[letter] for letter in token)
    return None
