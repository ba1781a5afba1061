"""What this back end declares that it cannot do, and the errors for asking."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NoReturn

from google.protobuf import descriptor

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.features import unsupported_error

BACKEND = "trtllm"

_SAMPLING_OPTIONS = (
    "logprobs",
    "prompt_logprobs",
    "grammars",
    "logit_bias",
    # The library's two count the prompt's tokens as well, and kvrelay's only the answer's.
    "presence_penalty",
    "frequency_penalty",
    "top_k above 1024",  # its sampler would silently lower that
    "return_logits",
)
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
UNSUPPORTED = (*_SAMPLING_OPTIONS, PARTIAL_SPLITS, MOVING_KV, *dict.fromkeys(_FEATURE_OF_CALL.values()))


def unsupported(feature: str, reason: Reason = Reason.BAD_REQUEST) -> RelayError:
    return unsupported_error(BACKEND, feature, reason)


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
