"""Loads a model's tokenizer, and gives the bytes that each token adds to a text."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers

from kvrelay_common.kimi_tokenizer import is_kimi, kimi_tokenizer
from kvrelay_common.model_files import tokenizer_files
from kvrelay_proto.errors import StartupError

_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_GENERIC_CLASSES = ("PreTrainedTokenizer", "PreTrainedTokenizerFast", "TokenizersBackend")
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
    anchor = tokenizer.encode("a", add_special_tokens=False).ids[-1:] or [0]
    skipped = len(tokenizer.decode(anchor, skip_special_tokens=False))
    table = []
    for start in range(0, vocab_size, _BATCH):
        token_ids = range(start, min(start + _BATCH, vocab_size))
        texts = tokenizer.decode_batch([[*anchor, each] for each in token_ids], skip_special_tokens=False)
        for token_id, text in zip(token_ids, texts, strict=True):
            partial = _partial_character(tokenizer.id_to_token(token_id) or "") if "\ufffd" in text else None
            table.append(partial or text[skipped:].encode())
    return table


def byte_fallback_ids(tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens such as <0x0A>, with which SentencePiece spells a character that it lacks."""
    if "ByteFallback" not in str(tokenizer.decoder):
        return frozenset()
    token_ids = (tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256))
    return frozenset(each for each in token_ids if each is not None)


def _partial_character(token: str) -> bytes | None:
    if match := _BYTE_FALLBACK_TOKEN.fullmatch(token):
        return bytes.fromhex(match[1])
    if all(letter in _BYTE_OF_LETTER for letter in token):
        return bytes(_BYTE_OF_LETTER[letter] for letter in token)
    return None


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """transformers loads torch if it can find it, which costs a coordinator seconds and 200 MB."""
    if "torch" in sys.modules or "transformers" in sys.modules:
        yield
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]


@_without_torch()
def load_tokenizer(folder: Path) -> Any:
    fix = "The model needs a tokenizer.json, and its own code is never run."
    try:
        with _with_tokenizer_json(folder) as readable:
            tokenizer = _from_pretrained(readable)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"cannot load the tokenizer in {folder}: {cause} {fix}") from None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # With no files to read, transformers makes up a tokenizer that has only special tokens.
    if backend is None or backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise StartupError(f"{folder} has no usable tokenizer. {fix}")
    if re.search(r"\b(BPEDecoder|CTC)\(", str(backend.decoder)):
        raise StartupError(
            f"the tokenizer in {folder} decodes with {backend.decoder}, where a token's text depends on its "
            "neighbours. kvrelay streams byte-level BPE, SentencePiece and WordPiece tokenizers."
        )
    return tokenizer


@contextlib.contextmanager
def _with_tokenizer_json(folder: Path) -> Iterator[Path]:
    """The folder itself, or for Kimi a copy of its tokenizer's files with one that is built from them."""
    if (folder / "tokenizer.json").exists() or not is_kimi(
        settings := _read(folder / "tokenizer_config.json")
    ):
        yield folder
        return
    letters = {byte: letter for letter, byte in _BYTE_OF_LETTER.items()}
    with tempfile.TemporaryDirectory(prefix="kvrelay-tokenizer-") as scratch:
        kimi_tokenizer(folder, settings, letters).save(f"{scratch}/tokenizer.json")
        for path in tokenizer_files(folder):
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, Path(scratch, path.name))
        yield Path(scratch)


def _from_pretrained(folder: Path) -> Any:
    """tokenizer.json as written. AutoTokenizer would rebuild it by class, differently in each release."""
    # It is slow to import, so importing this module does not. Naming AutoTokenizer doubles that time.
    import transformers

    # AutoTokenizer would hand a tekken.json to mistral-common, if that happens to be installed.
    is_whole = (folder / "tokenizer.json").exists() or (folder / "tekken.json").exists()
    loader: Any = transformers.PreTrainedTokenizerFast if is_whole else transformers.AutoTokenizer
    tokenizer = loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if (folder / "tokenizer.json").exists():
        config, settings = _read(folder / "config.json"), _read(folder / "tokenizer_config.json")
        declared = settings.get("tokenizer_class") or config.get("tokenizer_class") or ""
        _set_prefix_space(tokenizer.backend_tokenizer, settings.get("add_prefix_space"), declared, folder)
        if declared not in _GENERIC_CLASSES:
            _name_default_tokens(tokenizer, settings, config)
    return tokenizer


def _set_prefix_space(backend: Tokenizer, stated: bool | None, declared: str, folder: Path) -> None:
    """Every release lets tokenizer_config.json overrule the file about the space before a text."""
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        if stated is None:  # transformers 4 has overwritten the file's value
            stated = _read(folder / "tokenizer.json")["pre_tokenizer"]["add_prefix_space"]
        backend.pre_tokenizer.add_prefix_space = stated
    elif stated is False and declared.startswith("Llama") and "ByteFallback" in str(backend.decoder):
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps)


def _name_default_tokens(tokenizer: Any, settings: dict[str, Any], config: dict[str, Any]) -> None:
    """Chat templates use these two, which a folder may leave to the defaults of its model's class."""
    for name in ("bos_token", "eos_token"):
        token_id = config.get(f"{name}_id")
        is_unnamed = name not in settings and getattr(tokenizer, name) is None
        if is_unnamed and isinstance(token_id, int) and token_id in tokenizer.added_tokens_decoder:
            setattr(tokenizer, name, tokenizer.added_tokens_decoder[token_id].content)


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}
