"""Loads a model's tokenizer, chat template and sampling defaults from its folder."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coordinator.frontend.chat.chat_template import ChatTemplate
from coordinator.frontend.chat.reply_format import MARKERS
from coordinator.frontend.generation_config import GenerationDefaults, chosen_config
from coordinator.frontend.token_cache import CachingEncoder
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_common.tokenizer import byte_fallback_ids, load_tokenizer, token_bytes
from kvrelay_proto.errors import StartupError

log = logging.getLogger(__name__)

_GEMMA3_VOCAB_SIZE = 262208


class ModelTokenizer:
    """A model's tokenizer, chat template and sampling defaults. Any thread may use it."""

    def __init__(self, folder: Path, settings: ClusterSettings | None = None) -> None:
        settings = settings or ClusterSettings()
        config = _read_json(folder / "config.json")
        generation_file = folder / "generation_config.json"
        config = _with_text_settings(config)
        if generation_file.exists():
            generation = _read_json(generation_file)
        else:
            generation_file, generation = folder / "config.json", config
        generation = chosen_config(generation, settings)
        vocab_size = config.get("vocab_size")
        if not isinstance(vocab_size, int) or vocab_size < 1:
            raise StartupError(f"{folder / 'config.json'} gives no vocab_size. Is this a text model?")
        self.vocab_size = vocab_size

        tokenizer = load_tokenizer(folder)
        # transformers' wrapper changes the tokenizer's settings on each call, so threads cannot share it.
        self._tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        tokenizer.chat_template = settings.chat_template or tokenizer.chat_template

        template = f"{tokenizer.chat_template} {tokenizer.bos_token} {tokenizer.eos_token}"
        self.prompt_encoder = CachingEncoder(self._tokenizer, template)

        declared = generation.get("eos_token_id", config.get("eos_token_id"))
        ends = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
        self.eos_token_ids: tuple[int, ...] = tuple(
            dict.fromkeys(each for each in ends if isinstance(each, int) and 0 <= each < vocab_size)
        )
        end_tokens = [self._tokenizer.id_to_token(each) for each in self.eos_token_ids]
        self.chat_template = ChatTemplate(
            tokenizer,
            end_tokens,
            settings.tool_call_parser,
            settings.reasoning_parser,
            settings.default_chat_template_kwargs,
        )
        self.defaults = GenerationDefaults(generation, vocab_size, self.eos_token_ids, settings)
        if self.defaults.ignored:
            log.warning(
                "%s sets %s, which kvrelay does not apply. Output may differ from transformers' generate().",
                generation_file.name,
                ", ".join(sorted(self.defaults.ignored)),
            )
        # Set only if the tokenizer adds it: some name a token BOS that opens every turn of a chat.
        adds_bos = self.encode("a", add_special_tokens=True)[:1] == [tokenizer.bos_token_id]
        self.bos_token_id: int | None = tokenizer.bos_token_id if adds_bos else None

        self._all_bytes = token_bytes(self._tokenizer, vocab_size)
        self._plain_bytes = self._all_bytes.copy()
        # The text of each token that skip_special_tokens leaves out.
        self.special_tokens: dict[int, str] = {}
        # The added tokens that are part of how this model writes calls and reasoning.
        self.marker_ids: dict[str, int] = {}
        markers = self.chat_template.markers()
        for token_id, token in self._tokenizer.get_added_tokens_decoder().items():
            if token.content in markers and token.content.strip() and token_id < vocab_size:
                self.marker_ids[token.content] = token_id
            if token.special and token.content not in MARKERS and token_id < vocab_size:
                self._plain_bytes[token_id] = b""
                self.special_tokens[token_id] = token.content
        self._reply_bytes = self._plain_bytes.copy()
        for token_id in set(self.marker_ids.values()).difference(self.eos_token_ids):
            self._reply_bytes[token_id] = self._all_bytes[token_id]
        self.byte_fallback_ids = byte_fallback_ids(self._tokenizer)
        # Older releases of transformers clean up after BPE too, which corrupts code. Newer ones do not.
        self.cleans_up_spaces = bool(tokenizer.clean_up_tokenization_spaces) and (
            type(self._tokenizer.model).__name__ != "BPE"
        )

    def clean_up(self, text: str) -> str:
        """Applies clean_up_tokenization_spaces, if the tokenizer asks for it."""
        if self.cleans_up_spaces:
            for spaced in (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"):
                text = text.replace(spaced, spaced.strip())
        return text

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike encode, the batch calls release the GIL.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode_batch([list(token_ids)], skip_special_tokens=skip_special_tokens)[0]

    def token_bytes(self, skip_special_tokens: bool = False, keep_markers: bool = False) -> Sequence[bytes]:
        """What each token adds to a text. `keep_markers` is for a reply that will be parsed."""
        if not skip_special_tokens:
            return self._all_bytes
        return self._reply_bytes if keep_markers else self._plain_bytes

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def tokenizer_json(self) -> str:
        return self._tokenizer.to_str()


def _with_text_settings(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model nests its text decoder's settings, and may leave out those that are defaults."""
    nested = config.get("text_config")
    given = {key: value for key, value in config.items() if value is not None}
    if not isinstance(nested, dict):
        return given
    defaults = {"vocab_size": _GEMMA3_VOCAB_SIZE} if config.get("model_type") == "gemma3" else {}
    ends = {"eos_token_id": given["eos_token_id"]} if "eos_token_id" in given else {}
    return given | defaults | nested | ends


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return content
