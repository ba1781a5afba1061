"""Sampling parameters, which take the place of the postprocess graph."""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from kvrelay.adapters.llm_engine.errors import from_node, invalid
from kvrelay.api.errors import shown
from kvrelay.api.sampling_params import SamplingParams
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import node_pb2

_SUPPORTED = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "logit_bias", "bad_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# These have no effect, because the caller ends each request.
_IGNORED = ("max_tokens", "ignore_eos", "pad_id")
_RANDOM_SEED = -1
# Smaller values would overflow or round to 0 on a node.
_MIN_TEMPERATURE, _MIN_TOP_P = 1e-5, 1e-9


@dataclass(frozen=True, slots=True)
class Sampling:
    base: node_pb2.SamplingSpec
    needs_seed: bool = False

    def spec(self, return_logits: bool, default_seed: int) -> node_pb2.SamplingSpec:
        spec = node_pb2.SamplingSpec(return_logits=bool(return_logits))
        spec.MergeFrom(self.base)
        if self.needs_seed:
            spec.seed = default_seed
        return spec


GREEDY = Sampling(node_pb2.SamplingSpec(max_tokens=1))


def random_seed() -> int:
    return secrets.randbits(64)


def read_sampling(given: object) -> Sampling:
    if not isinstance(given, SamplingParams | Mapping):
        raise invalid(f"sampling is {shown(given)}. Give SamplingParams, in place of a postprocess graph.")
    try:
        params = SamplingParams(**{str(name): value for name, value in dict(given).items()})
    except RelayError as error:
        raise from_node(error) from None
    for name, field in SamplingParams.model_fields.items():
        if name not in _SUPPORTED + _IGNORED and getattr(params, name) != field.default:
            raise invalid(
                f"{name} has no meaning where the caller runs each step. Leave it out, and use the returned "
                "tokens or logits."
            )
    temperature = 0 if params.is_greedy else params.temperature or 1
    seed = None if params.seed == _RANDOM_SEED else params.seed
    spec = node_pb2.SamplingSpec(
        max_tokens=1,
        temperature=temperature if temperature >= _MIN_TEMPERATURE else 0,
        top_k=max(params.top_k or 0, 0),
        top_p=max(params.top_p or 1, _MIN_TOP_P),
        min_p=params.min_p,
        seed=(seed or 0) % 2**64,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logit_bias=(params.logit_bias or {}) | dict.fromkeys(params.bad_token_ids or (), -math.inf),
    )
    return Sampling(spec, needs_seed=seed is None and spec.temperature > 0)
