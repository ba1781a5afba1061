"""The sampling options that a backend may declare in NodeInfo.unsupported, and the error for using one."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1.node_pb2 import SamplingSpec

_ASKS_FOR: dict[str, Callable[[SamplingSpec], object]] = {
    "logprobs": lambda spec: spec.HasField("logprobs"),
    "prompt_logprobs": lambda spec: spec.HasField("prompt_logprobs"),
    "grammars": lambda spec: spec.grammar,
    "logit_bias": lambda spec: any(bias != -math.inf for bias in spec.logit_bias.values()),  # not a ban
    "allowed_token_ids": lambda spec: spec.allowed_token_ids,
    "bad_words of several tokens": lambda spec: spec.bad_words,
    "presence_penalty": lambda spec: spec.presence_penalty,
    "frequency_penalty": lambda spec: spec.frequency_penalty,
    "top_k above 1024": lambda spec: spec.temperature and spec.top_k > 1024,
    "return_logits": lambda spec: spec.return_logits,
}


def unsupported_error(backend: str, feature: str, reason: Reason = Reason.BAD_REQUEST) -> RelayError:
    return RelayError(
        reason, f"the {backend} back end does not support {feature}. Do without, or use --backend native."
    )


def check_sampling(spec: SamplingSpec, backend: str, unsupported: Collection[str]) -> None:
    if asked := [name for name in unsupported if name in _ASKS_FOR and _ASKS_FOR[name](spec)]:
        raise unsupported_error(backend, " or ".join(asked))
