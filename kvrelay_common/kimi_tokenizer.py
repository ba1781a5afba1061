"""Builds Kimi's tokenizer from its tiktoken file, so that the folder's own code need not run."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

_RANKS_FILE = "tiktoken.model"
_DAMAGED = f"{_RANKS_FILE} is damaged or incomplete. Restore it from the model."

# The file has only the tokens. How a text is cut into words, and how many ids follow the file's, is in the
# model's code, so these hold for that tokenizer alone.
_RESERVED_TOKENS = 256
_UPPER, _LOWER = (
    rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORD_PATTERN = "|".join(
    (
        r"\p{Han}+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    )
)


def is_kimi(settings: Mapping[str, Any]) -> bool:
    """`settings` is the content of tokenizer_config.json."""
    return "tokenization_kimi." in str(settings.get("auto_map"))


def kimi_tokenizer(folder: Path, settings: Mapping[str, Any], letters: Mapping[int, str]) -> Tokenizer:
    """`letters` spells each byte as byte-level BPE does."""
    ranks = {token.decode("latin-1").translate(letters): rank for token, rank in _read_ranks(folder).items()}
    # tiktoken joins the pair whose result has the lowest rank, however that token was first made.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(WORD_PATTERN), behavior="isolated")
    as_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_letters])
    tokenizer.decoder = decoders.ByteLevel()
    named, added = settings.get("added_tokens_decoder") or {}, []
    # In a file that was cut short, these would silently get other ids.
    if any(int(token_id) not in range(len(ranks), len(ranks) + _RESERVED_TOKENS) for token_id in named):
        raise ValueError(_DAMAGED)
    for token_id in range(len(ranks), len(ranks) + _RESERVED_TOKENS):
        token = named.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
        added.append(AddedToken(token["content"], special=token.get("special", False), normalized=False))
    tokenizer.add_tokens(added)
    return tokenizer


def _read_ranks(folder: Path) -> dict[bytes, int]:
    lines = (folder / _RANKS_FILE).read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    try:
        pairs = [line.split() for line in lines if line.strip()]
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
    except ValueError:
        raise ValueError(_DAMAGED) from None
    if sorted(ranks.values()) != list(range(len(pairs))) or not all(
        bytes([each]) in ranks for each in range(256)
    ):
        raise ValueError(_DAMAGED)
    return ranks
