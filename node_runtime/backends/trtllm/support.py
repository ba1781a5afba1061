"""What this back end declares that it cannot do, and the errors for asking."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NoReturn

from google.protobuf import descriptor

from kvrelay_proto.errors import Reason, RelayError
from node_runtime.step import SamplingSpec

# The library's sampler silently lowers a larger one.
_MAX_TOP_K = 1024

_ASKS_FOR: dict[str, Callable[[SamplingSpec], object]] = {
    "logprobs": lambda spec: spec.logprobs is not None,
    "prompt_logprobs": lambda spec: spec.prompt_logprobs is not None,
    "grammars": lambda spec: spec.grammar,
    "logit_bias": lambda spec: any(bias != -math.inf for _, bias in spec.logit_bias),
    # The library's two count the prompt's tokens as well, and kvrelay's only the answer's.
    "presence_penalty": lambda spec: spec.presence_penalty,
    "frequency_penalty": lambda spec: spec.frequency_penalty,
    f"top_k above {_MAX_TOP_K}": lambda spec: spec.top_k > _MAX_TOP_K,
    "return_logits": lambda spec: spec.return_logits,
}
MANUAL_CLIENTS = "manual clients"
PARTIAL_SPLITS = "partial splits"
MOVING_KV = "moving KV in a drain"
# Declared only by a node that runs such an engine.
PREFIXES = "prefixes on an engine without paged context attention"
_FEATURE_OF_CALL = {
    "SetRole": "role switches",
    "StepDecoder": MANUAL_CLIENTS,
    "FindPrompt": MANUAL_CLIENTS,
    "Open": "links with native nodes",
    "StartRecording": "profiling",
    "StopRecording": "profiling",
}
UNSUPPORTED = (*_ASKS_FOR, PARTIAL_SPLITS, MOVING_KV, *dict.fromkeys(_FEATURE_OF_CALL.values()))


def unsupported(feature: str, reason: Reason = Reason.BAD_REQUEST) -> RelayError:
    return RelayError(
        reason, f"the trtllm back end does not support {feature}. Do without, or use --backend native."
    )


def check_sampling(spec: SamplingSpec) -> None:
    if asked := [name for name, asks in _ASKS_FOR.items() if asks(spec)]:
        raise unsupported(" or ".join(asked))


class RefusedCalls:
    """Serves each call of a service that none of `implementers` has, with an error that says why."""

    def __init__(self, service: descriptor.ServiceDescriptor, *implementers: object) -> None:
        for method in service.methods:
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()
            if not any(hasattr(each, name) for each in implementers):
                setattr(self, name, _refusal(_FEATURE_OF_CALL.get(method.name, method.name)))


def _refusal(feature: str) -> Callable[..., Any]:
    async def refuse(*arguments: object) -> NoReturn:
        raise unsupported(feature)

    return refuse
