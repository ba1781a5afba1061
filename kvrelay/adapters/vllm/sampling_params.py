"""A request's options, under vLLM's names and with its defaults."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from kvrelay.api import sampling_params as native
from kvrelay.api.errors import invalid, shown

# The coordinator lowers this to the room that the context has.
_NO_LIMIT = 2**31 - 1
_SAME_NAME = (
    *("n", "best_of", "presence_penalty", "frequency_penalty", "repetition_penalty", "temperature", "top_p"),
    *("top_k", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos", "min_tokens", "bad_words"),
    *("logprobs", "prompt_logprobs", "skip_special_tokens", "include_stop_str_in_output"),
    *("allowed_token_ids", "truncate_prompt_tokens"),
)
# Options that are not supported, with the values besides None at which they ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "prompt_logprob_token_ids": (),
    "flat_logprobs": (False,),
    "thinking_token_budget": (-1,),
    "repetition_detection": (),
    "watermarking": (False,),
}


@dataclasses.dataclass
class StructuredOutputsParams:
    """Constrains the output to a grammar. Give one of the first five."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    # Older releases chose the engine of the grammar here. It is always llguidance.
    backend: str | None = None
    # These three are not supported.
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None

    def __post_init__(self) -> None:
        for name in ("disable_additional_properties", "whitespace_pattern", "structural_tag"):
            if getattr(self, name):
                raise invalid(f"{name} is not supported. Leave it out.", name)
        kinds = (self.json, self.regex, self.choice, self.grammar, self.json_object or None)
        if sum(kind is not None for kind in kinds) != 1:
            raise invalid("give one of json, regex, choice, grammar and json_object.", "structured_outputs")


# Its name in older releases of vLLM.
GuidedDecodingParams = StructuredOutputsParams


@dataclasses.dataclass(kw_only=True)
class SamplingParams:
    """It samples at temperature 1 for 16 tokens, unless it is told otherwise."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    # None: until the end of text or of the context.
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    skip_reading_prefix_cache: bool | None = None

    # Those of older releases.
    best_of: int | None = None
    guided_decoding: StructuredOutputsParams | None = None
    truncate_prompt_tokens: int | None = None

    # These cannot change what `generate` returns.
    output_kind: object = None
    stream_interval: int | None = None
    skip_clone: bool = False
    spaces_between_special_tokens: bool = True  # none are ever added

    # These are not supported.
    logits_processors: object = None
    logprob_token_ids: object = None
    prompt_logprob_token_ids: object = None
    flat_logprobs: bool = False
    thinking_token_budget: int | None = None
    repetition_detection: object = None
    watermarking: bool | None = None
    extra_args: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        self.stop_token_ids = self.stop_token_ids or []
        self.bad_words = self.bad_words or []
        if self.seed == -1:
            self.seed = None
        self.to_native()

    @classmethod
    def from_optional(cls, **options: Any) -> SamplingParams:
        """None means the default, except for max_tokens."""
        return cls(**{k: v for k, v in options.items() if v is not None or k == "max_tokens"})

    def clone(self) -> SamplingParams:
        return copy.deepcopy(self)

    def to_native(self) -> native.SamplingParams:
        """Checks the options as they are now, since scripts change them after construction."""
        refused = [k for k, values in _NEUTRAL.items() if not native.asks_nothing(getattr(self, k), values)]
        if refused := refused + ["extra_args"] * bool(self.extra_args):
            raise invalid(f"kvrelay does not support {' or '.join(refused)}. Leave out each.", refused[0])
        if self.top_p == 0:
            raise invalid("top_p must be above 0. For the likeliest token, set temperature to 0.", "top_p")
        if self.max_tokens == 0:
            raise invalid("max_tokens must be at least 1.", "max_tokens")
        options = {name: getattr(self, name) for name in _SAME_NAME}
        if self.temperature is None:
            options["temperature"] = 1
        if self.top_k == 1 and self.n != 1:  # vLLM allows equal choices, and min_p keeps the same one token
            options |= {"top_k": 0, "min_p": 1}
        for name in ("logprobs", "prompt_logprobs"):
            if options[name] == 0:  # one alternative tells whether the token's rank is 1
                options[name] = 1
        return native.SamplingParams(
            **options,
            max_tokens=_NO_LIMIT if self.max_tokens is None else self.max_tokens,
            logit_bias=self._clamped_bias(),
            guided_decoding=self._guide(),
        )

    def _clamped_bias(self) -> dict[int, float] | None:
        try:
            return {int(token): min(100, max(bias, -100)) for token, bias in (self.logit_bias or {}).items()}
        except (AttributeError, TypeError, ValueError):
            raise invalid(
                f"logit_bias is {shown(self.logit_bias)}. It must map token ids to numbers.", "logit_bias"
            ) from None

    def _guide(self) -> native.GuidedDecodingParams | None:
        if (guide := self.structured_outputs or self.guided_decoding) is None:
            return None
        if not isinstance(guide, StructuredOutputsParams):
            raise invalid(
                f"structured_outputs is {shown(guide)}. It must be a StructuredOutputsParams.",
                "structured_outputs",
            )
        return native.GuidedDecodingParams(
            json=guide.json,
            json_object=bool(guide.json_object),
            regex=guide.regex,
            choice=guide.choice,
            grammar=guide.grammar,
        )
