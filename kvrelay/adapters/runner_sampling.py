"""Reads the sampling arguments of TensorRT-LLM's model runners."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from kvrelay.api.errors import InvalidInputError, invalid, shown
from kvrelay.api.prompts import token_ids_of
from kvrelay.api.sampling_params import SamplingParams, asks_nothing


@dataclasses.dataclass
class SamplingConfig:
    """Defaults for a `generate` call, whose keywords override them. A tensor gives each prompt its own."""

    end_id: int | None
    pad_id: int | None
    max_new_tokens: int = 20
    num_beams: int = 1
    num_return_sequences: int | None = None
    output_sequence_lengths: bool = False
    return_dict: bool = False
    stop_words_list: Any = None
    bad_words_list: Any = None
    temperature: Any = 1.0
    top_k: Any = 1
    top_p: Any = 0.0
    min_p: Any = 0.0
    random_seed: Any = None
    length_penalty: Any = 1.0
    early_stopping: Any = 1
    repetition_penalty: Any = 1.0
    min_length: Any = 1
    presence_penalty: Any = 0.0
    frequency_penalty: Any = 0.0
    output_log_probs: bool = False
    output_cum_log_probs: bool = False

    def update(self, **values: Any) -> dict[str, Any]:
        """Sets the fields among `values`, and returns the others."""
        names = {field.name for field in dataclasses.fields(self)}
        vars(self).update({name: value for name, value in values.items() if name in names})
        return {name: value for name, value in values.items() if name not in names}


_OPTION_OF = {"max_new_tokens": "max_tokens", "random_seed": "seed", "num_return_sequences": "n"}
_FOR_EACH_PROMPT = (
    *("temperature", "top_k", "top_p", "min_p", "random_seed", "seed", "min_length", "min_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "model"),
)
# These shape the result, or matter only to beam search or to TensorRT's engine.
_NOT_FOR_THE_CLUSTER = (
    *("return_dict", "output_sequence_lengths", "output_log_probs", "output_cum_log_probs"),
    *("return_all_generated_tokens", "length_penalty", "early_stopping", "use_beam_hyps"),
    "fail_fast_on_attention_window_too_large",
)
# Not supported, with the values besides None at which they ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "beam_width": (1,),
    "sink_token_length": (0,),
    "output_generation_logits": (False,),
    **dict.fromkeys(("position_ids", "prompt_table", "prompt_tasks", "stopping_criteria"), ()),
    **dict.fromkeys(("encoder_input_ids", "encoder_input_features", "encoder_output_lengths"), ()),
    **dict.fromkeys(("encoder_max_input_length", "cross_attention_masks", "mrope_params"), ()),
    **dict.fromkeys(("medusa_choices", "eagle_choices", "max_attention_window_size"), ()),
    **dict.fromkeys(("logits_processor_names", "input_token_extra_ids", "language_adapter_uids"), ()),
}


@dataclasses.dataclass(frozen=True)
class PromptPlan:
    token_ids: list[int]
    params: SamplingParams
    # The sequences to return. Greedy ones are all alike, so only one of them is computed.
    sequences: int
    stop_words: list[list[int]]


def plan_prompts(prompts: list[list[int]], arguments: Mapping[str, Any]) -> list[PromptPlan]:
    for name, neutral in _NEUTRAL.items():
        if not asks_nothing(arguments.get(name), neutral):
            raise invalid(f"{name}={shown(arguments[name])} is not supported. Leave it out.", name)
    given = {
        name: value.item() if getattr(value, "ndim", None) == 0 else value
        for name, value in arguments.items()
        if value is not None and name not in _NEUTRAL and name not in _NOT_FOR_THE_CLUSTER
    }
    if arguments.get("output_log_probs") or arguments.get("output_cum_log_probs"):
        given["logprobs"] = 0
    count = len(prompts)
    stop_words = _words("stop_words_list", given.pop("stop_words_list", None), count)
    bad_words = _words("bad_words_list", given.pop("bad_words_list", None), count)
    varying = {name: _for_each(name, given.pop(name), count) for name in _FOR_EACH_PROMPT if name in given}
    return [
        _plan(
            prompt,
            given | {name: each[place] for name, each in varying.items()},
            stop_words[place],
            bad_words[place],
        )
        for place, prompt in enumerate(prompts)
    ]


def _plan(
    prompt: list[int], given: dict[str, Any], stop_words: list[list[int]], bad_words: list[list[int]]
) -> PromptPlan:
    options = {_OPTION_OF.get(name, name): value for name, value in given.items()}
    if any(len(word) > 1 for word in bad_words):
        raise invalid("bad_words_list may have only words of one token.", "bad_words_list")
    # 1 is the runners' default, and asks for nothing.
    least = options.pop("min_length", options.pop("min_tokens", 1))
    sequences = options.pop("n", 1)
    # Here 0 means unset, and with both unset the runners are greedy at any temperature.
    top_k, top_p = options.pop("top_k", 0), options.pop("top_p", 0)
    params = _checked_params(
        **options,
        top_k=top_k if top_k or top_p else 1,
        top_p=top_p or None,
        bad_token_ids=[word[0] for word in bad_words],
        stop_token_ids=[word[0] for word in stop_words if len(word) == 1],
    )
    if not isinstance(sequences, int) or sequences < 1:
        raise invalid(f"num_return_sequences is {shown(sequences)}. It must be at least 1.")
    if not isinstance(least, int) or params.max_tokens is None:
        raise invalid(f"min_length is {shown(least)}. It must be a whole number.")
    params = params.replace(min_tokens=min(least, params.max_tokens) if least > 1 else 0)
    if not params.is_greedy:
        # From torch's generator, so that torch.manual_seed repeats the run.
        seed = int(torch.randint(2**62, (), device="cpu")) if params.seed is None else params.seed
        params = params.replace(n=sequences, seed=seed)
    return PromptPlan(prompt, params, sequences, stop_words)


def _checked_params(**options: Any) -> SamplingParams:
    """Its errors use the runner's names."""
    if options.get("max_tokens") == 0:
        raise invalid("max_new_tokens is 0. It must be at least 1.", "max_new_tokens")
    try:
        return SamplingParams(**options)
    except InvalidInputError as error:
        for name, option in _OPTION_OF.items():
            if error.field == option:
                raise invalid(error.message.replace(option, name, 1), name) from None
        raise


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, count):
        raise invalid(f"{name} has {len(values)} items for {count} prompts. Give one, or one for each.", name)
    return values * (count // len(values))


def _words(name: str, words: Any, count: int) -> list[list[list[int]]]:
    """For each prompt, its words as token ids."""
    if words is None or (isinstance(words, list) and not words):
        return [[]] * count
    try:
        listed = map(_unpack_words, words.tolist()) if hasattr(words, "tolist") else words
        unpacked = [[token_ids_of(word) for word in each or () if len(word)] for each in listed]
    except (TypeError, ValueError):
        raise invalid(
            f"{name} must have, for each prompt, a list of words as lists of token ids.", name
        ) from None
    return _for_each(name, unpacked, count)


def _unpack_words(rows: list[list[int]]) -> list[list[int]]:
    """An array holds the words' tokens in one row, and where each word ends in another, padded with -1."""
    tokens, ends = rows
    return [tokens[start:end] for start, end in itertools.pairwise([0, *(end for end in ends if end > 0)])]
