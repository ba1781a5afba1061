"""Checks the sampling options of inference.proto, and turns them into the nodes' SamplingSpec."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from coordinator import limits
from coordinator.bad_input import bad_request, check_count, check_range
from coordinator.frontend.generation_config import LEAST_TOP_P, SAMPLING_RANGES
from coordinator.frontend.prompts import check_token_ids, too_long
from coordinator.frontend.tokenizer import ModelTokenizer
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import inference_pb2, node_pb2

# Dividing logits by less could overflow, so a lower temperature means greedy sampling.
_LEAST_TEMPERATURE = 1e-5


def choice_count(sampling: inference_pb2.Sampling) -> int:
    count = sampling.n if sampling.HasField("n") else 1
    check_range("n", count, 1, limits.MAX_CHOICES)
    return count


def shared_spec(sampling: inference_pb2.Sampling, tokenizer: ModelTokenizer) -> node_pb2.SamplingSpec:
    """The part of the spec that is the same for each prompt of a request."""

    def setting(name: str, neutral: float) -> Any:
        default = tokenizer.defaults.numbers.get(name, neutral)
        value = getattr(sampling, name) if sampling.HasField(name) else default
        check_range(name, value, *SAMPLING_RANGES[name])
        return value

    temperature = setting("temperature", 1)
    top_k = int(setting("top_k", 0))
    top_p = setting("top_p", 1)
    if top_p == 0:
        raise bad_request("top_p must be above 0. For the likeliest token, set temperature to 0.", "top_p")
    check_range("presence_penalty", sampling.presence_penalty, -2, 2)
    check_range("frequency_penalty", sampling.frequency_penalty, -2, 2)
    _check_stop_strings(sampling)
    biases = tokenizer.defaults.logit_bias | _biases(sampling, tokenizer.vocab_size)
    words = _bad_words(sampling, tokenizer)
    biases |= {word[0]: -math.inf for word in words if len(word) == 1}
    allowed = sampling.allowed_token_ids[:]
    check_count("allowed_token_ids", len(allowed), max(tokenizer.vocab_size, limits.MAX_BIASED_TOKENS))
    check_token_ids("allowed_token_ids", allowed, tokenizer.vocab_size)
    spec = node_pb2.SamplingSpec(
        temperature=temperature if temperature >= _LEAST_TEMPERATURE else 0,
        top_k=top_k if 0 < top_k < tokenizer.vocab_size else 0,
        top_p=max(top_p, LEAST_TOP_P),
        min_p=setting("min_p", 0),
        repetition_penalty=setting("repetition_penalty", 1),
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logit_bias=biases or None,
        allowed_token_ids=allowed,
        bad_words=[node_pb2.BadWord(token_ids=word) for word in words if len(word) > 1],
        stop_token_ids=_stop_token_ids(sampling, tokenizer),
        min_tokens=sampling.min_tokens,
    )
    for name in ("logprobs", "prompt_logprobs"):
        if sampling.HasField(name):
            check_range(name, getattr(sampling, name), 0, limits.MAX_LOGPROB_ALTERNATIVES)
            setattr(spec, name, min(getattr(sampling, name), tokenizer.vocab_size))
    check_count("logit_bias", len(biases), limits.MAX_BIASED_TOKENS, "entries, with all banned tokens")
    banned = {token_id for token_id, bias in biases.items() if bias == -math.inf}
    banned.update(spec.stop_token_ids if spec.min_tokens else ())
    if allowed and banned.issuperset(allowed):
        raise bad_request(
            "all of allowed_token_ids are banned, or held back by min_tokens. Allow more.",
            "allowed_token_ids",
        )
    if len(banned) == tokenizer.vocab_size:
        raise bad_request("no token is left to choose. Ban fewer.", "banned_token_ids")
    return spec


def spec_for_prompt(
    shared: node_pb2.SamplingSpec,
    request: inference_pb2.GenerateRequest,
    tokenizer: ModelTokenizer,
    prompt_tokens: int,
    max_model_len: int,
    largest_default: int,
) -> node_pb2.SamplingSpec:
    sampling, room = request.sampling, max_model_len - prompt_tokens
    if room < 1:
        raise too_long(prompt_tokens, max_model_len)
    if sampling.HasField("max_tokens"):
        field, needed = "max_tokens", min(sampling.max_tokens, tokenizer.defaults.most_tokens)
        if request.fit_max_tokens:
            needed = min(needed, room, max(1, largest_default))
        max_tokens = needed
        if max_tokens == 0 and not (sampling.echo or sampling.HasField("prompt_logprobs")):
            raise bad_request("max_tokens must be at least 1, unless echo or prompt_logprobs is set.", field)
    else:
        field, needed = "min_tokens", sampling.min_tokens
        default = tokenizer.defaults.max_tokens(prompt_tokens)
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
    spec.max_tokens = max(max_tokens, 1)  # a node always samples a token, which is hidden for 0
    spec.min_tokens = sampling.min_tokens or min(max_tokens, tokenizer.defaults.min_tokens(prompt_tokens))
    if spec.grammar and not spec.stop_token_ids:
        # ignore_eos: go on for as long as the grammar allows, which then needs a token to end on.
        spec.stop_token_ids.extend(tokenizer.eos_token_ids)
        spec.min_tokens = spec.max_tokens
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
    received: Sequence[inference_pb2.ReceivedAnswer], choices: int, max_tokens: int, vocab_size: int
) -> None:
    field = "resume.answers"
    check_count(field, len(received), choices)
    check_count(
        field, sum(len(choice.token_ids) for choice in received), limits.MAX_TOKENIZED_TOKENS, "tokens"
    )
    if not received or len({choice.index for choice in received}) < len(received):
        raise bad_request(f"{field} must list each choice that has had a reply, once.", field)
    for choice in received:
        check_range(f"{field}.index", choice.index, 0, choices - 1)
        check_count(f"{field}.token_ids", len(choice.token_ids), max_tokens, "tokens")
        check_token_ids(f"{field}.token_ids", choice.token_ids, vocab_size)
        if max_tokens and not choice.token_ids:
            raise bad_request(f"choice {choice.index} in {field} has no tokens. Leave it out.", field)
    if sum(choice.finished for choice in received) == choices:
        raise bad_request(f"all of {field} are finished, so nothing is left to resume.", field)


def _check_stop_strings(sampling: inference_pb2.Sampling) -> None:
    check_count("stop", len(sampling.stop), limits.MAX_STOP_STRINGS, "strings")
    for string in sampling.stop[:]:
        if not string:
            raise bad_request("stop has an empty string, which would end every choice at once.", "stop")
        check_count("stop", len(string), limits.MAX_STOP_STRING_CHARS, "characters in one string")


def _stop_token_ids(sampling: inference_pb2.Sampling, tokenizer: ModelTokenizer) -> list[int]:
    check_count("stop_token_ids", len(sampling.stop_token_ids), limits.MAX_STOP_TOKEN_IDS)
    given = sampling.stop_token_ids[:]
    check_token_ids("stop_token_ids", given, tokenizer.vocab_size)
    ends = () if sampling.ignore_eos else tokenizer.eos_token_ids
    return list(dict.fromkeys((*ends, *given)))


def _bad_words(sampling: inference_pb2.Sampling, tokenizer: ModelTokenizer) -> list[tuple[int, ...]]:
    """The tokens of each word, as it starts a text and as it follows a space."""
    field, texts = "bad_words", []
    check_count(field, len(sampling.bad_words), limits.MAX_BAD_WORDS, "words")
    for word in sampling.bad_words:
        if not word:
            raise bad_request("bad_words has an empty string. Remove it.", field)
        check_count(field, len(word), limits.MAX_BAD_WORD_CHARS, "characters in one word")
        texts += [bare, f" {bare}"] if (bare := word.lstrip()) else [word]
    encoded = dict.fromkeys(tuple(tokenizer.encode(text, add_special_tokens=False)) for text in texts)
    # A tokenizer may have tokens that the model lacks, and so never generates.
    words = [word for word in encoded if word and max(word) < tokenizer.vocab_size]
    check_count(
        field, sum(len(word) for word in words if len(word) > 1), limits.MAX_BAD_WORD_TOKENS, "tokens"
    )
    return words


def _biases(sampling: inference_pb2.Sampling, vocab_size: int) -> dict[int, float]:
    banned = sampling.banned_token_ids
    if not (banned or sampling.logit_bias):
        return {}
    check_count("logit_bias", len(sampling.logit_bias), limits.MAX_BIASED_TOKENS)
    check_count("banned_token_ids", len(banned), limits.MAX_BIASED_TOKENS - len(sampling.logit_bias))
    biases = dict(sampling.logit_bias)
    check_token_ids("logit_bias", list(biases), vocab_size)
    check_token_ids("banned_token_ids", banned, vocab_size)
    for bias in biases.values():
        check_range("logit_bias", bias, -100, 100)
    return biases | dict.fromkeys(banned, -math.inf)
