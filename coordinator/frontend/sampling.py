"""Checks a request's sampling options and settles their defaults."""

from __future__ import annotations

import math
import secrets
from collections.abc import Sequence
from typing import Any

from coordinator import limits
from coordinator.bad_input import bad_request, check_count, check_range
from coordinator.frontend.prompts import check_token_ids, too_long
from coordinator.frontend.tokenizer import ModelText
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import inference_pb2, node_pb2

# Dividing scores by less could overflow, and the draw is greedy in all but name.
_LEAST_TEMPERATURE = 1e-5
# Nodes compute in float32, where less could round to 0, which keeps every token.
_LEAST_TOP_P = 1e-9


def choice_count(sampling: inference_pb2.Sampling) -> int:
    count = sampling.n if sampling.HasField("n") else 1
    check_range("n", count, 1, limits.MAX_CHOICES)
    return count


def shared_spec(sampling: inference_pb2.Sampling, text: ModelText) -> node_pb2.SamplingSpec:
    """All that is the same for each prompt of a request."""

    def setting(name: str, neutral: float, lowest: float, highest: float) -> Any:
        value = (
            getattr(sampling, name) if sampling.HasField(name) else text.defaults.numbers.get(name, neutral)
        )
        check_range(name, value, lowest, highest)
        return value

    temperature = setting("temperature", 1, 0, 100)
    top_k = int(setting("top_k", 0, -1, 2**31 - 1))
    top_p = setting("top_p", 1, 0, 1)
    if top_p == 0:
        raise bad_request("top_p must be above 0. For the likeliest token, set temperature to 0.", "top_p")
    check_range("presence_penalty", sampling.presence_penalty, -2, 2)
    check_range("frequency_penalty", sampling.frequency_penalty, -2, 2)
    _check_stop_strings(sampling)
    spec = node_pb2.SamplingSpec(
        temperature=temperature if temperature >= _LEAST_TEMPERATURE else 0,
        top_k=top_k if 0 < top_k < text.vocab_size else 0,
        top_p=max(top_p, _LEAST_TOP_P),
        min_p=setting("min_p", 0, 0, 1),
        repetition_penalty=setting("repetition_penalty", 1, 0.01, 100),
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logit_bias=text.defaults.logit_bias | _biases(sampling, text.vocab_size),
        stop_token_ids=_stop_token_ids(sampling, text),
        min_tokens=sampling.min_tokens,
    )
    for name in ("logprobs", "prompt_logprobs"):
        if sampling.HasField(name):
            check_range(name, getattr(sampling, name), 0, limits.MAX_LOGPROB_ALTERNATIVES)
            setattr(spec, name, min(getattr(sampling, name), text.vocab_size))
    check_count("logit_bias", len(spec.logit_bias), limits.MAX_BIASED_TOKENS, "entries, with the model's own")
    banned = {token_id for token_id, bias in spec.logit_bias.items() if bias == -math.inf}
    if len(banned.union(spec.stop_token_ids if spec.min_tokens else ())) == text.vocab_size:
        raise bad_request("no token is left to choose. Ban fewer.", "banned_token_ids")
    return spec


def spec_for_prompt(
    shared: node_pb2.SamplingSpec,
    sampling: inference_pb2.Sampling,
    text: ModelText,
    prompt_tokens: int,
    max_model_len: int,
    largest_default: int,
) -> node_pb2.SamplingSpec:
    room = max_model_len - prompt_tokens
    if room < 1:
        raise too_long(prompt_tokens, max_model_len)
    if sampling.HasField("max_tokens"):
        field, needed = "max_tokens", sampling.max_tokens
        max_tokens = needed
        if max_tokens == 0 and not (sampling.echo or sampling.HasField("prompt_logprobs")):
            raise bad_request("max_tokens must be at least 1, unless echo or prompt_logprobs is set.", field)
    else:
        field, needed = "min_tokens", sampling.min_tokens
        default = text.defaults.max_tokens(prompt_tokens)
        max_tokens = max(needed, int(min(room, default, largest_default)))
    if needed > room:
        raise RelayError(
            Reason.TOO_LONG,
            f"This model's maximum context length is {max_model_len} tokens. The prompt's {prompt_tokens} "
            f"tokens and {field} of {needed} exceed it. Shorten the prompt, or lower {field} to {room}.",
            field,
        )
    if sampling.min_tokens > max_tokens:
        raise bad_request(
            f"min_tokens is {sampling.min_tokens}, above max_tokens of {max_tokens}.", "min_tokens"
        )
    spec = node_pb2.SamplingSpec()
    spec.CopyFrom(shared)
    spec.max_tokens = max(max_tokens, 1)  # a node always draws one, which a request for none is not shown
    spec.min_tokens = sampling.min_tokens or min(max_tokens, text.defaults.min_tokens(prompt_tokens))
    if spec.grammar and not spec.stop_token_ids:
        # ignore_eos: go on for as long as the grammar allows, which then needs a token to end on.
        spec.stop_token_ids.extend(text.eos_token_ids)
        spec.min_tokens = spec.max_tokens
    spec.seed = sampling.seed if sampling.HasField("seed") else secrets.randbits(64)
    return spec


def apply_resume(request: inference_pb2.GenerateRequest, vocab_size: int) -> None:
    """Checks `resume`, and fills in the first coordinator's defaults, which could differ here."""
    resume, sampling = request.resume, request.sampling
    if not resume.max_tokens or not resume.prompt_tokens:
        raise bad_request("resume is incomplete. Copy it from the broken call's first reply.", "resume")
    if not sampling.HasField("seed"):
        sampling.seed = resume.seed
    if not sampling.HasField("max_tokens"):
        sampling.max_tokens = resume.max_tokens
    if request.truncate_prompt_tokens == -1:
        request.truncate_prompt_tokens = min(resume.prompt_tokens, limits.MAX_TOKENIZED_TOKENS)
    check_range("resume.cached_tokens", resume.cached_tokens, 0, resume.prompt_tokens)
    _check_received(resume.answers, choice_count(sampling), sampling.max_tokens, vocab_size)


def _check_received(
    answers: Sequence[inference_pb2.ReceivedAnswer], choices: int, max_tokens: int, vocab_size: int
) -> None:
    field = "resume.answers"
    check_count(field, len(answers), choices)
    check_count(
        field, sum(len(answer.token_ids) for answer in answers), limits.MAX_TOKENIZED_TOKENS, "tokens"
    )
    if not answers or len({answer.index for answer in answers}) < len(answers):
        raise bad_request(f"{field} must list each answer that has had a reply, once.", field)
    for answer in answers:
        check_range(f"{field}.index", answer.index, 0, choices - 1)
        check_count(f"{field}.token_ids", len(answer.token_ids), max_tokens, "tokens")
        check_token_ids(f"{field}.token_ids", answer.token_ids, vocab_size)
        if max_tokens and not answer.token_ids:
            raise bad_request(f"answer {answer.index} in {field} has no tokens. Leave it out.", field)
    if sum(answer.finished for answer in answers) == choices:
        raise bad_request(f"all of {field} are finished, so nothing is left to resume.", field)


def _check_stop_strings(sampling: inference_pb2.Sampling) -> None:
    check_count("stop", len(sampling.stop), limits.MAX_STOP_STRINGS, "strings")
    for string in sampling.stop:
        if not string:
            raise bad_request("stop has an empty string, which would end every answer at once.", "stop")
        check_count("stop", len(string), limits.MAX_STOP_STRING_CHARS, "characters in one string")


def _stop_token_ids(sampling: inference_pb2.Sampling, text: ModelText) -> list[int]:
    check_count("stop_token_ids", len(sampling.stop_token_ids), limits.MAX_STOP_TOKEN_IDS)
    check_token_ids("stop_token_ids", sampling.stop_token_ids, text.vocab_size)
    ends = () if sampling.ignore_eos else text.eos_token_ids
    return list(dict.fromkeys((*ends, *sampling.stop_token_ids)))


def _biases(sampling: inference_pb2.Sampling, vocab_size: int) -> dict[int, float]:
    banned = sampling.banned_token_ids
    check_count("logit_bias", len(sampling.logit_bias), limits.MAX_BIASED_TOKENS)
    check_count("banned_token_ids", len(banned), limits.MAX_BIASED_TOKENS - len(sampling.logit_bias))
    biases = dict(sampling.logit_bias)
    check_token_ids("logit_bias", list(biases), vocab_size)
    check_token_ids("banned_token_ids", banned, vocab_size)
    for bias in biases.values():
        check_range("logit_bias", bias, -100, 100)
    return biases | dict.fromkeys(banned, -math.inf)
