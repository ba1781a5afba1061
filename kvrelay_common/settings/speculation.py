"""--speculative-config, with vLLM's keys."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

# A row's newest token and its drafts fill one tile of the recurrent kernels.
MOST_DRAFTS = 15
LOOKUPS = ("ngram", "suffix")
# These have weights of their own, in `model`.
DRAFTERS = ("draft_model", "eagle3", "dflash", "dspark")
METHODS = ("auto", "none", *LOOKUPS, "mtp", *DRAFTERS)
NO_SPECULATION = {"method": "none"}

# These tune vLLM's own proposers, and cannot change the text.
_WITHOUT_EFFECT = (
    "prompt_lookup_max",
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_max_spec_factor",
    "suffix_decoding_min_token_prob",
    "draft_tensor_parallel_size",
    "disable_by_batch_size",
    "disable_padded_drafter_batch",
    "enforce_eager",
    "max_model_len",
)


@dataclass(frozen=True, slots=True)
class SpeculativeConfig:
    # Without a model, auto is the checkpoint's MTP head or else ngram. With one, it is what that model is.
    method: str = "auto"
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int | None = None  # the most; None leaves it to the proposer
    prompt_lookup_min: int = 2
    adaptive: bool = True  # if not, every draft is verified, whatever it costs

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> SpeculativeConfig:
        """Raises ValueError, in the words of a setting's error."""
        values = {key: value for key, value in given.items() if value is not None}
        known = [field.name for field in fields(cls)]
        for key in values.keys() - {*known, *_WITHOUT_EFFECT}:
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            raise ValueError(f"It has no key {key!r}. The nearest is {nearest!r}")
        if values.get("model") in (*LOOKUPS, "[ngram]"):  # as older releases of vLLM spell it
            values.setdefault("method", values.pop("model").strip("[]"))
        method = str(values.get("method", "auto")).strip().lower()
        values["method"] = "mtp" if method.endswith("_mtp") else method
        config = cls(**{key: value for key, value in values.items() if key in known})
        config._check()
        return config

    def _check(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"Its method is {self.method!r}, and must be one of {', '.join(METHODS[1:])}")
        for key in ("model", "revision"):
            if (text := getattr(self, key)) is not None and not (isinstance(text, str) and text):
                raise ValueError(f"Its {key} must be a name")
        if self.method in DRAFTERS and not self.model:
            raise ValueError(f"The method {self.method} needs a model: a Hugging Face name or a folder")
        if self.method in LOOKUPS and self.model:
            raise ValueError(f"The method {self.method} takes no model. Leave one of the two out")
        for key in ("num_speculative_tokens", "prompt_lookup_min"):
            count = getattr(self, key)
            if count is not None and not (type(count) is int and count >= 1):
                raise ValueError(f"Its {key} is {count!r}, and must be a whole number of at least 1")
        if not isinstance(self.adaptive, bool):
            raise ValueError("Its adaptive must be true or false")

    @property
    def drafter(self) -> str | None:
        """The checkpoint to load beside the model's. vLLM's scripts name the model itself for mtp."""
        return self.model if self.method in ("auto", *DRAFTERS) else None

    @property
    def is_default(self) -> bool:
        return self.method == "auto" and not self.model
