"""The features that this backend declares as unsupported, and the errors for requests that use them."""

from __future__ import annotations

from typing import NoReturn

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.features import unsupported_error

BACKEND = "trtllm"

_SAMPLING_OPTIONS = (
    "logprobs",
    "prompt_logprobs",
    "grammars",
    "logit_bias",
    "allowed_token_ids",
    "bad_words of several tokens",
    # The library's two penalties count the prompt's tokens too, and kvrelay's only the generated ones.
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
ROLE_SWITCHES = "role switches"
_NATIVE_LINKS = "links with native nodes"
_PROFILING = "profiling"
UNSUPPORTED = (
    *_SAMPLING_OPTIONS,
    PARTIAL_SPLITS,
    MOVING_KV,
    ROLE_SWITCHES,
    MANUAL_CLIENTS,
    _NATIVE_LINKS,
    _PROFILING,
)


def unsupported(feature: str, reason: Reason = Reason.BAD_REQUEST) -> RelayError:
    return unsupported_error(BACKEND, feature, reason)


class RefusedCalls:
    """Serves the native backend's KvExport and NodeProfiling services, with errors that say why."""

    async def open(self, *arguments: object) -> NoReturn:
        raise unsupported(_NATIVE_LINKS)

    async def start_recording(self, *arguments: object) -> NoReturn:
        raise unsupported(_PROFILING)

    read = open
    stop_recording = start_recording
