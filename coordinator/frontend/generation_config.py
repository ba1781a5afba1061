"""The defaults that a model's generation_config.json gives to its requests."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from coordinator import limits
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import StartupError

# The lowest and highest value of each sampling option that a model may give a default for.
SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 100),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}
# Nodes compute in float32, where less could round to 0, which keeps every token.
LEAST_TOP_P = 1e-9
_NUMBERS = SAMPLING_RANGES | {
    "top_p": (LEAST_TOP_P, 1),
    "max_new_tokens": (1, math.inf),
    "max_length": (1, math.inf),
    "min_new_tokens": (0, math.inf),
    "min_length": (0, math.inf),
}
# Keys that change transformers' output and that no node implements, with the value at which each is off.
_UNSUPPORTED: dict[str, object] = {
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_decoder_ids": [],
    "forced_eos_token_id": None,
    "frequency_penalty": 0,
    "guidance_scale": 1,
    "max_time": None,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "presence_penalty": 0,
    "remove_invalid_values": False,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
_KEYS = {
    *_NUMBERS,
    *_UNSUPPORTED,
    *("do_sample", "eos_token_id", "stop_strings", "sequence_bias", "bad_words_ids", "suppress_tokens"),
}
# Older releases of transformers wrote this default into every config.json.
_UNSET_MAX_LENGTH = 20


def chosen_config(own: Mapping[str, Any], settings: ClusterSettings) -> dict[str, Any]:
    """The model's `own`, after --generation-config and its overrides. Its end of text outlasts both."""
    config = dict(own)
    if (chosen := settings.generation_config) != "auto":
        config = {key: own[key] for key in own.keys() & {"eos_token_id"}}
        config |= chosen if isinstance(chosen, dict) else {}
    if "temperature" in settings.override_generation_config:
        config.pop("do_sample", None)
    return config | settings.override_generation_config


class GenerationDefaults:
    """Sorts the keys into those that are honoured, and those in `ignored`, which would change the output."""

    def __init__(
        self,
        config: Mapping[str, Any],
        vocab_size: int,
        eos_token_ids: tuple[int, ...],
        settings: ClusterSettings,
    ) -> None:
        """`config` is what `chosen_config` returns."""
        given = {key: value for key, value in config.items() if value is not None}
        self.ignored = {key for key, off in _UNSUPPORTED.items() if given.get(key, off) != off}
        self.numbers: dict[str, float] = {}
        for key in _NUMBERS.keys() & given.keys():
            if _is_number(given[key]) and _NUMBERS[key][0] <= given[key] <= _NUMBERS[key][1]:
                self.numbers[key] = given[key]
            else:
                self.ignored.add(key)
        if not given.get("do_sample", True):
            self.numbers["temperature"] = 0
        if self.numbers.get("max_length") == _UNSET_MAX_LENGTH:
            del self.numbers["max_length"]
        self.stop_strings = self._read_stop_strings(given.get("stop_strings"))
        self.logit_bias = self._read_biases(given, vocab_size, eos_token_ids)
        if refused := [
            key for key in settings.override_generation_config if key in self.ignored or key not in _KEYS
        ]:
            raise StartupError(
                f"--override-generation-config cannot set {', '.join(refused)} like that. It takes values in "
                f"range for {', '.join(_NUMBERS)}. Send other options with each request."
            )
        # As in vLLM, a max_new_tokens that the operator chose bounds every request too.
        is_limit = (
            settings.generation_config != "auto" or "max_new_tokens" in settings.override_generation_config
        )
        self.most_tokens = int(
            min(self.numbers.get("max_new_tokens", math.inf) if is_limit else math.inf, 2**32)
        )

    def of_sampling(self) -> dict[str, float]:
        """Those that do not depend on the prompt, by the names of requests' options."""
        names = {name: name for name in SAMPLING_RANGES} | {"max_new_tokens": "max_tokens"}
        return {names[key]: value for key, value in self.numbers.items() if key in names}

    def max_tokens(self, prompt_tokens: int) -> float:
        # max_length counts the prompt too. One that the prompt fills is left over from a shorter context.
        left = self.numbers.get("max_length", math.inf) - prompt_tokens
        return self.numbers.get("max_new_tokens", left if left >= 1 else math.inf)

    def min_tokens(self, prompt_tokens: int) -> int:
        return int(
            self.numbers.get("min_new_tokens", max(0, self.numbers.get("min_length", 0) - prompt_tokens))
        )

    def _read_stop_strings(self, given: object) -> list[str]:
        strings = _listed(given)
        if len(strings) <= limits.MAX_STOP_STRINGS and all(
            isinstance(each, str) and 0 < len(each) <= limits.MAX_STOP_STRING_CHARS for each in strings
        ):
            return strings
        self.ignored.add("stop_strings")
        return []

    def _read_biases(
        self, given: Mapping[str, Any], vocab_size: int, eos_token_ids: tuple[int, ...]
    ) -> dict[int, float]:
        # transformers does not let bad_words_ids ban the end of text.
        ends = [[each] for each in eos_token_ids]
        words = [word for word in _listed(given.get("bad_words_ids")) if word not in ends]
        entries = {
            "sequence_bias": _listed(given.get("sequence_bias")),
            "bad_words_ids": [[word, -math.inf] for word in words],
            "suppress_tokens": [[[each], -math.inf] for each in _listed(given.get("suppress_tokens"))],
        }
        biases: dict[int, float] = {}
        for key, pairs in entries.items():
            for pair in pairs:
                match pair:
                    case [[int(token_id)], int(bias) | float(bias)] if bias < math.inf:
                        if 0 <= token_id < vocab_size:
                            biases[token_id] = bias
                    case [[_, _, *_], _]:
                        self.ignored.add(f"{key} of several tokens")
                    case _:
                        self.ignored.add(key)
        if len(biases) > limits.MAX_BIASED_TOKENS:
            self.ignored.add(f"more than {limits.MAX_BIASED_TOKENS} banned or biased tokens")
            return {}
        return biases


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _listed(value: object) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
