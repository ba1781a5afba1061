"""Serve language models from separate prefill and decode pools."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from kvrelay_proto import RELEASE

if TYPE_CHECKING:
    from kvrelay.api.async_client import AsyncClient
    from kvrelay.api.client import Client
    from kvrelay.api.errors import InvalidInputError
    from kvrelay.api.llm import LLM
    from kvrelay.api.llm_arguments import KvCacheConfig
    from kvrelay.api.lora import LoraConfig, LoRARequest
    from kvrelay.api.prompts import Chat
    from kvrelay.api.results import Chunk, CompletionOutput, Logprob, RequestOutput, Route, Usage
    from kvrelay.api.sampling_params import GuidedDecodingParams, SamplingParams
    from kvrelay_proto.errors import Reason, RelayError, StartupError

__version__ = RELEASE
__all__ = [
    "LLM",
    "AsyncClient",
    "Chat",
    "Chunk",
    "Client",
    "CompletionOutput",
    "GuidedDecodingParams",
    "InvalidInputError",
    "KvCacheConfig",
    "LoRARequest",
    "Logprob",
    "LoraConfig",
    "Reason",
    "RelayError",
    "RequestOutput",
    "Route",
    "SamplingParams",
    "StartupError",
    "Usage",
]

# Imported on first use: every node process imports this package, and needs none of them.
_EXPORTS = {
    "kvrelay.api.async_client": ("AsyncClient",),
    "kvrelay.api.client": ("Client",),
    "kvrelay.api.errors": ("InvalidInputError",),
    "kvrelay.api.llm": ("LLM",),
    "kvrelay.api.llm_arguments": ("KvCacheConfig",),
    "kvrelay.api.lora": ("LoraConfig", "LoRARequest"),
    "kvrelay.api.prompts": ("Chat",),
    "kvrelay.api.results": ("Chunk", "CompletionOutput", "Logprob", "RequestOutput", "Route", "Usage"),
    "kvrelay.api.sampling_params": ("GuidedDecodingParams", "SamplingParams"),
    "kvrelay_proto.errors": ("Reason", "RelayError", "StartupError"),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'kvrelay' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
