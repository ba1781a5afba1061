"""The base of every protocol's JSON bodies, which decides what becomes of a field that a body lacks.

Gateways add fields of their own, so an unknown field is ignored, and logged once. It is refused if it looks
like a misspelling, or is an option that another server or route would act on.
"""

from __future__ import annotations

import difflib
import functools
import logging
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from coordinator import limits
from coordinator.bad_input import bad_request, check_count, quoted

log = logging.getLogger(__name__)

T = TypeVar("T")


def whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(whole)]
Signed = Annotated[int, Field(ge=-(2**31), lt=2**31), BeforeValidator(whole)]
# Without fail_fast, a million wrong items would make a million errors.
Items = Annotated[list[T], Field(fail_fast=True)]
TokenIds = Items[Annotated[int, Field(ge=0, lt=2**31)]]

_NAME_CHARS = 80
# These describe the request or tune another server, and cannot change the output.
_HARMLESS = frozenset(
    """
    user metadata store service_tier safety_identifier session_id prediction prompt_cache_key
    prompt_cache_options prompt_cache_retention cache_prompt cache_control stream_interval
    guided_decoding_backend disable_fallback disable_any_whitespace models speed
    """.split()  # noqa: SIM905
)


def _options(names: str, *neutral: object) -> dict[str, tuple[object, ...]]:
    return dict.fromkeys(names.split(), neutral)


# The options of kvrelay's routes and of other servers, each with the values at which it asks for nothing.
# These change the prompt.
_PROMPT_OPTIONS = (
    _options("prompt messages input system instructions suffix chat_template lora_path", "", [])
    | _options("tools functions documents images image_data audio_data prompt_embeds input_ids", [])
    | _options("chat_template_kwargs mm_processor_kwargs media_io_kwargs multi_modal_data", {})
    | _options("continue_final_message", False)
    | _options("truncation_side", "left")
    | _options("enable_thinking thinking reasoning reasoning_effort", {})
    | _options("previous_response_id conversation lora_request prefix_id truncate_prompt_tokens")
)
# These change what is generated, or what the reply holds.
_OUTPUT_OPTIONS = (
    _options("max_tokens max_completion_tokens max_output_tokens max_new_tokens max_tokens_to_sample")
    | _options("max_length max_gen_len n_predict num_predict temperature temp seed random_seed do_sample")
    | _options("guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern")
    | _options("whitespace_pattern structural_tag json_schema regex ebnf grammar allowed_token_ids")
    | _options("audio web_search_options repetition_detection custom_logit_processor prompt_logprobs")
    | _options("n best_of num_beams num_return_sequences length_penalty repetition_penalty", 1)
    | _options("repeat_penalty top_p typical_p tfs tfs_z", 1)
    | _options("min_tokens min_new_tokens min_p top_a presence_penalty frequency_penalty top_logprobs", 0)
    | _options("no_repeat_ngram_size mirostat mirostat_mode dry_multiplier xtc_probability", 0)
    | _options("dynatemp_range penalty_alpha epsilon_cutoff eta_cutoff", 0)
    | _options("top_k top_n_sigma", 0, -1)
    | _options("thinking_token_budget thinking_budget", -1)
    | _options("use_beam_search early_stopping watermarking echo logprobs ignore_eos no_stop_trim", False)
    | _options("include_stop_str_in_output disable_additional_properties background", False)
    | _options("return_prompt_text return_token_offsets return_hidden_states return_token_ids", False)
    | _options("skip_special_tokens", True)
    | _options("spaces_between_special_tokens", True, False)  # none are ever added
    | _options("stop stop_sequences stop_strings stop_regex stop_token_ids", "", [])
    | _options("bad_words bad_words_ids banned_token_ids logits_processors logprob_token_ids", [])
    | _options("logit_bias vllm_xargs kv_transfer_params structured_outputs sampling_params", {})
    | _options("response_format", {"type": "text"})
    | _options("tool_choice function_call", "none", "auto")
    | _options("modalities", ["text"])
    | _options("verbosity", "medium")
    | _options("cache_salt", "")
)
# Names that mean the same. A refusal offers the one that the route has.
_SYNONYMS = [
    group.split()
    for group in (
        "max_tokens max_output_tokens max_completion_tokens max_new_tokens max_tokens_to_sample max_length "
        "max_gen_len n_predict num_predict",
        "min_tokens min_new_tokens",
        "n num_return_sequences",
        "temperature temp do_sample",
        "seed random_seed",
        "repetition_penalty repeat_penalty",
        "stop stop_sequences stop_strings",
        "bad_words bad_words_ids banned_token_ids",
        "tools functions",
        "tool_choice function_call",
        "messages input prompt input_ids",
        "reasoning_effort reasoning thinking enable_thinking thinking_token_budget thinking_budget",
        "structured_outputs response_format json_schema regex ebnf grammar",
    )
]

_logged: set[str] = set()


class Body(BaseModel):
    """Null means unset."""

    model_config = ConfigDict(strict=True)
    # Whether every unknown field is dropped in silence, as suits the parts of a history that is sent back.
    ignores_unknown: ClassVar[bool] = False
    # The protocol's own fields that need no action. They are neither refused nor logged.
    tolerated: ClassVar[frozenset[str]] = frozenset()
    # Its own options that are not supported, each with the values at which it asks for nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # False for a route that only counts tokens, whose answer no sampling option could change.
    generates: ClassVar[bool] = True

    @model_validator(mode="before")
    @classmethod
    def _settle_members(cls, members: Any) -> Any:
        if not isinstance(members, dict):
            return members
        known = cls.model_fields
        # A null max_tokens lifts the completion route's default, so it is kept.
        keeps_null = "max_tokens" if "max_tokens" in known else None
        given = {name: value for name, value in members.items() if value is not None or name == keeps_null}
        if not cls.ignores_unknown:
            unknown = [name for name in given if name not in known]
            check_count("the request body", len(unknown), limits.MAX_UNKNOWN_FIELDS, "unknown fields")
            for name in unknown:
                _check_unknown(cls, name[:_NAME_CHARS], given[name])
        return given


def _check_unknown(body: type[Body], name: str, value: object) -> None:
    if name in body.tolerated or (name in _HARMLESS and name not in body.unsupported):
        return
    neutral = body.unsupported.get(name, _PROMPT_OPTIONS.get(name, _OUTPUT_OPTIONS.get(name)))
    if neutral is None:
        if not (instead := _misspelt(body, name)):
            _log_once(name)
            return
    elif value in neutral or (name in _OUTPUT_OPTIONS and not body.generates):
        return
    else:
        synonyms = (each for group in _SYNONYMS if name in group for each in group)
        instead = next((each for each in synonyms if each in body.model_fields), "")
    fix = f"Use {instead} instead, or leave it out." if instead else "Leave it out."
    raise bad_request(f"the option {quoted(name)} is not supported here. {fix}", name)


@functools.lru_cache(maxsize=1024)
def _misspelt(body: type[Body], name: str) -> str:
    """The field that differs from `name` only by case, separators or a slip of the hand, if there is one."""
    fields = {_letters(each): each for each in body.model_fields}
    typed = _letters(name)
    if nearest := difflib.get_close_matches(typed, fields, 1, 0.86):
        return fields[nearest[0]]
    # In a short name, one wrong letter or two swapped ones are too large a share for difflib.
    for letters, field in fields.items():
        if len(letters) == len(typed) > 3:
            wrong = sum(mine != theirs for mine, theirs in zip(letters, typed, strict=True))
            if wrong == 1 or (wrong == 2 and sorted(letters) == sorted(typed)):
                return field
    return ""


def _letters(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.lower())


def _log_once(name: str) -> None:
    if name not in _logged and len(_logged) < limits.MAX_LOGGED_FIELDS:
        _logged.add(name)
        is_last = len(_logged) == limits.MAX_LOGGED_FIELDS
        log.warning(
            "requests have the unknown field %s, which is ignored.%s",
            quoted(name),
            " Further unknown fields are not logged." if is_last else "",
        )
