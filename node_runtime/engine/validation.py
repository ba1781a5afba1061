"""Checks what callers send a node, and turns it into sequences. Nothing unchecked reaches the device."""

from __future__ import annotations

import copy
import math
from array import array
from collections.abc import Iterable

from kvrelay_proto.block_hash import TOKEN_TYPECODE, root_key
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.scheduler.sequence import Purpose, Sequence

# The sampler's tables have this many columns.
_MAX_LOGIT_BIASES = 1024
_MAX_ALTERNATIVES = 20
_MAX_BAD_WORD_TOKENS = 4096


class RequestValidator:
    def __init__(self, layout: node_pb2.KvLayout, vocab_size: int, max_num_seqs: int) -> None:
        self._layout = layout
        self._vocab_size = vocab_size
        self._max_num_seqs = max_num_seqs

    def sequence(self, purpose: Purpose, prompt: node_pb2.Prompt, choices: int = 1) -> Sequence:
        """A sequence that samples nothing, with slots for that many choices."""
        if not prompt.token_ids:
            raise _bad("the prompt is empty. Give at least one token.")
        self._check_choices(choices)
        tokens = self.tokens(prompt.token_ids)
        root = root_key(self._layout, prompt.cache_salt, prompt.adapter.digest)
        if not 0 <= prompt.team_weight < math.inf:
            raise _bad(f"team_weight is {prompt.team_weight}. It must be a positive number.")
        sequence = Sequence(purpose, tokens, len(tokens), root, prompt.priority, slots_wanted=choices)
        sequence.team, sequence.team_weight = prompt.team, prompt.team_weight or 1.0
        sequence.adapter = prompt.adapter.digest
        return sequence

    def first_choices(self, count: int) -> list[node_pb2.Continuation]:
        """Choices 0 and up, none of them begun."""
        self._check_choices(count)
        return [node_pb2.Continuation(choice=choice) for choice in range(count or 1)]

    def choices(
        self,
        purpose: Purpose,
        prompt: node_pb2.Prompt,
        sampling: node_pb2.SamplingSpec,
        continuations: Iterable[node_pb2.Continuation],
    ) -> list[Sequence]:
        """A sequence for each choice that has begun, and one, with siblings, for all that have not."""
        base, spec = self.sequence(purpose, prompt), self.sampling(sampling)
        generated = {each.choice: self.tokens(each.token_ids) for each in continuations}
        self._check_choices(len(generated))
        begun: list[Sequence] = []
        unbegun: list[Sequence] = []
        for choice, tokens in generated.items():
            if len(tokens) >= sampling.max_tokens:
                raise _bad(
                    f"max_tokens is {sampling.max_tokens}, and choice {choice} has {len(tokens)} tokens "
                    "already. Raise max_tokens, or leave the choice out."
                )
            (begun if tokens else unbegun).append(
                Sequence(
                    purpose,
                    base.tokens + tokens,
                    base.prompt_length,
                    base.root_key,
                    base.priority,
                    spec,
                    sampling.max_tokens,
                    choice,
                    team=base.team,
                    team_weight=base.team_weight,
                    adapter=base.adapter,
                )
            )
        if unbegun:
            unbegun[0].siblings, unbegun[0].slots_wanted = unbegun[1:], len(unbegun)
        return begun + unbegun[:1]

    def _check_choices(self, choices: int) -> None:
        if choices > self._max_num_seqs:
            raise _bad(
                f"{choices} choices do not fit a batch of {self._max_num_seqs}. "
                "Ask for fewer, or raise --max-num-seqs."
            )

    def tokens(self, token_ids: Iterable[int]) -> array[int]:
        tokens = array(TOKEN_TYPECODE, token_ids)
        if tokens and max(tokens) >= self._vocab_size:
            raise _bad(f"token id {max(tokens)} is outside the vocabulary of 0 to {self._vocab_size - 1}.")
        return tokens

    def sampling(self, spec: node_pb2.SamplingSpec) -> node_pb2.SamplingSpec:
        """A checked copy, in which options that have no effect have one value. Nobody may change it."""
        ranges = {
            "temperature": (0, 1e6),
            "top_p": (0, 1),
            "min_p": (0, 1),
            "repetition_penalty": (0, 1e6),
            "presence_penalty": (-1e6, 1e6),
            "frequency_penalty": (-1e6, 1e6),
            "logprobs": (0, _MAX_ALTERNATIVES),
            "prompt_logprobs": (0, _MAX_ALTERNATIVES),
        }
        for name, (low, high) in ranges.items():
            if not low <= getattr(spec, name) <= high:
                raise _bad(f"{name} is {getattr(spec, name)}. It must be from {low:g} to {high:g}.")
        biases = spec.logit_bias.values()
        if len(biases) > _MAX_LOGIT_BIASES or not all(bias < math.inf for bias in biases):
            raise _bad(
                f"logit_bias takes at most {_MAX_LOGIT_BIASES} numbers, each finite or minus infinity."
            )
        self.tokens(spec.logit_bias)
        self.tokens(spec.allowed_token_ids)
        lengths = [len(self.tokens(word.token_ids)) for word in spec.bad_words]
        if min(lengths, default=2) < 2 or sum(lengths) > _MAX_BAD_WORD_TOKENS:
            raise _bad(f"bad_words takes words of two tokens or more, and {_MAX_BAD_WORD_TOKENS} in all.")
        if spec.grammar and not spec.stop_token_ids:
            raise _bad("a grammar needs a token to end on. Give stop_token_ids.")
        self.tokens(spec.stop_token_ids)
        checked = copy.copy(spec)
        checked.top_k = min(spec.top_k, self._vocab_size)
        checked.top_p = spec.top_p or 1.0
        checked.repetition_penalty = spec.repetition_penalty or 1.0
        checked.min_tokens = min(spec.min_tokens, spec.max_tokens)
        return checked


def _bad(message: str) -> RelayError:
    return RelayError(Reason.BAD_REQUEST, message)
