"""llguidance's view of a model's tokenizer, which the coordinator and the nodes must share."""

from __future__ import annotations

import json
import re
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import AddedToken, Tokenizer

from kvrelay_common.tokenizer import load_tokenizer, token_bytes
from kvrelay_proto.errors import Reason, RelayError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_OLDEST_RELEASE = (1, 3)


def grammar_tokenizer(
    source: Path | str, end_token: int | None, slices: list[str] | None = None
) -> LLTokenizer:
    """`source` is a model's folder, or a loaded tokenizer as JSON. Its errors are safe to show to clients."""
    _check_release()
    from llguidance import LLTokenizer, TokenizerWrapper

    try:
        serialised = tokenizer_json(source) if isinstance(source, Path) else source
        try:
            return LLTokenizer(serialised, eos_token=end_token, slices=slices)
        except ValueError:
            # By itself, llguidance reads only byte-level and byte-fallback decoders.
            table = _TokenTable(Tokenizer.from_str(serialised), end_token)
            return LLTokenizer(TokenizerWrapper(table), eos_token=end_token, slices=slices)
    except Exception as error:  # tokenizers raises plain Exception
        # The cause may hold a path on the server, so it is only chained.
        message = "structured output is unavailable, because the model's tokenizer cannot be read."
        raise RelayError(Reason.BAD_REQUEST, message, "grammar") from error


def _check_release() -> None:
    try:
        release = metadata.version("llguidance")
    except metadata.PackageNotFoundError:
        release = "none"
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_RELEASE:
        raise RelayError(
            Reason.BAD_REQUEST,
            f"structured output needs llguidance 1.3 or later, not {release}. Run: pip install --upgrade "
            "llguidance. TensorRT-LLM pins an older one, so use --backend native in another environment.",
            "grammar",
        )


def tokenizer_json(folder: Path) -> str:
    if not (folder / "tokenizer.json").is_file():
        return load_tokenizer(folder).backend_tokenizer.to_str()
    # Reading the file spares a node the seconds that transformers' tokenizers take to import.
    serialised = (folder / "tokenizer.json").read_text("utf-8-sig")
    config = folder / "tokenizer_config.json"
    added = json.loads(config.read_bytes()).get("added_tokens_decoder") if config.is_file() else None
    if not added:
        return serialised
    known = {token["id"]: token["special"] for token in json.loads(serialised).get("added_tokens", [])}
    if all(known.get(int(token_id)) == token.get("special", False) for token_id, token in added.items()):
        return serialised
    tokenizer = Tokenizer.from_str(serialised)
    for token_id in sorted(added, key=int):
        tokenizer.add_tokens([AddedToken(**added[token_id])])
    return tokenizer.to_str()


class _TokenTable:
    """What llguidance's TokenizerWrapper asks for."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_token: int | None) -> None:
        self.eos_token_id = end_token or 0
        self.tokens = token_bytes(tokenizer, max(tokenizer.get_vocab().values()) + 1)
        added = tokenizer.get_added_tokens_decoder()
        self.special_token_ids = [token_id for token_id, token in added.items() if token.special]
        special = set(self.special_token_ids)
        self._ids = {text: each for each, text in enumerate(self.tokens) if text and each not in special}
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        """Longest match first: the tokenizer itself may add a space or normalise, which changes the bytes."""
        token_ids: list[int] = []
        while text:
            prefixes = (text[:length] for length in range(min(len(text), self._longest), 0, -1))
            prefix = next((each for each in prefixes if each in self._ids), None)
            if prefix is None:
                break
            token_ids.append(self._ids[prefix])
            text = text[len(prefix) :]
        return token_ids
