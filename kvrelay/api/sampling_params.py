"""A request's options, under TensorRT-LLM's names and with its defaults."""

from __future__ import annotations

import dataclasses
import difflib
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from coordinator import limits
from kvrelay.api.errors import invalid, shown

# Options that are not supported, with the values besides None at which they ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "use_beam_search": (False,),
    "beam_search_diversity_rate": (0,),
    "beam_width_array": (),
    "length_penalty": (0, 1),
    "early_stopping": (0, 1),
    "no_repeat_ngram_size": (0, 1 << 30),
    "prompt_ignore_length": (0,),
    "top_p_min": (),
    "top_p_reset_ids": (),
    "top_p_decay": (1,),
    "embedding_bias": (),
    "logits_processor": ([],),
    "apply_batched_logits_processor": (False,),
    "return_context_logits": (False,),
    "return_generation_logits": (False,),
    "return_encoder_output": (False,),
    "additional_model_outputs": ([],),
    "lookahead_config": (),
    "exclude_input_from_output": (True,),
    "spaces_between_special_tokens": (True,),
    # The text and the route are always given.
    "detokenize": (False, True),
    "return_perf_metrics": (False, True),
}
_INSTEAD = {
    "banned_token_ids": "bad_token_ids",
    "embedding_bias": "logit_bias",
    "exclude_input_from_output": "echo",
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "num_return_sequences": "n",
    "random_seed": "seed",
    "response_format": "guided_decoding",
    "return_context_logits": "prompt_logprobs",
    "return_generation_logits": "logprobs",
}


@dataclasses.dataclass(kw_only=True)
class GuidedDecodingParams:
    """Constrains the output to a grammar. Give one of these."""

    __pydantic_config__ = ConfigDict(extra="forbid", revalidate_instances="always")

    # A JSON schema: text, a dict or a pydantic model.
    json: Any = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    # Lark or GBNF.
    grammar: str | None = None


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Alternatives = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROB_ALTERNATIVES)]


class SamplingParams(BaseModel):
    """Decoding is greedy unless temperature, top_k, top_p or min_p asks for sampling.

    An option that is None has no effect: the model's generation_config.json does not fill it in.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    # None: until the end of text or of the context.
    max_tokens: _Count | None = 32
    min_tokens: _Count | None = None
    n: int = Field(default=1, ge=1, le=limits.MAX_CHOICES)
    best_of: int | None = None

    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    logit_bias: dict[_Count, Annotated[float, Field(ge=-100, le=100)]] | None = None
    bad_token_ids: list[_Count] | None = None
    # TensorRT-LLM's name for it, `bad`, is taken too.
    bad_words: Annotated[list[str] | str | None, BeforeValidator(_listed)] = None
    allowed_token_ids: list[_Count] | None = Field(default=None, min_length=1)
    guided_decoding: GuidedDecodingParams | None = None

    stop: Annotated[list[str] | str | None, BeforeValidator(_listed)] = None
    stop_token_ids: list[_Count] | None = None
    # Takes the place of the model's end of text. -1 means that there is none.
    end_id: int | None = Field(default=None, ge=-1, lt=2**31)
    # Nothing is padded, so this has no effect.
    pad_id: int | None = None
    ignore_eos: bool = False

    logprobs: _Alternatives | None = None
    prompt_logprobs: _Alternatives | None = None
    echo: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    # None: yes for text, no for a chat.
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1, lt=2**31)
    # Lower values are served first.
    priority: int = Field(default=0, ge=-(2**31), lt=2**31)
    cache_salt: str | None = None
    prefix_id: int | None = Field(default=None, ge=0, lt=2**64)
    # A LoRA adapter's name. None: the base model.
    model: str | None = None

    def __init__(self, /, **options: Any) -> None:
        known = type(self).model_fields
        if (bad := options.pop("bad", None)) is not None:
            options["bad_words"] = bad
        for name, value in options.items():
            if name not in known and not (name in _NEUTRAL and asks_nothing(value, _NEUTRAL[name])):
                nearest = _INSTEAD.get(name) or "".join(difflib.get_close_matches(name, known, 1, 0.8))
                fix = f"Use {nearest} instead, or leave it out." if nearest else "Leave it out."
                raise invalid(f"the option {shown(name)} is not supported. {fix}", name)
        given = {name: value for name, value in options.items() if name in known}
        try:
            # Null in a file means the default, as it does over HTTP.
            super().__init__(**{k: v for k, v in given.items() if v is not None or k == "max_tokens"})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            rule = problem["msg"].replace(
                "Input should", "It must" if problem["loc"] == (name,) else "Each must"
            )
            raise invalid(f"{name} is {shown(options[name])}. {rule}.", name) from None
        self._check_together()

    @property
    def is_greedy(self) -> bool:
        if self.temperature == 0 or self.top_k == 1 or self.top_p == 0:
            return True
        return self.temperature is None and self.top_k is None and self.top_p is None and not self.min_p

    def replace(self, /, **options: Any) -> SamplingParams:
        """A checked copy, with these options changed."""
        return SamplingParams(**{**dict(self), **options})

    def _check_together(self) -> None:
        if self.best_of not in (None, self.n):
            raise invalid("best_of is supported only when it equals n.", "best_of")
        if self.n > 1 and self.is_greedy:
            raise invalid(f"n is {self.n}, but greedy answers are all the same. Set a temperature.", "n")
        if self.max_tokens == 0 and not self.echo and self.prompt_logprobs is None:
            raise invalid(
                "max_tokens must be at least 1, unless echo or prompt_logprobs is set.", "max_tokens"
            )
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise invalid(
                f"min_tokens is {self.min_tokens}, above max_tokens of {self.max_tokens}.", "min_tokens"
            )
        if "" in (self.stop or ()):
            raise invalid("stop has an empty string, which would end every answer at once.", "stop")


def asks_nothing(value: object, neutral: tuple[object, ...]) -> bool:
    # The type is checked first, because comparing a tensor gives a tensor.
    return value is None or (isinstance(value, int | float | str | list) and value in neutral)
