"""vLLM's offline interface over a kvrelay cluster. See docs/getting-started/from-vllm.md."""

from kvrelay.adapters.vllm.llm import LLM, TextPrompt, TokensPrompt
from kvrelay.adapters.vllm.outputs import CompletionOutput, Logprob, RequestOutput
from kvrelay.adapters.vllm.sampling_params import (
    GuidedDecodingParams,
    SamplingParams,
    StructuredOutputsParams,
)
from kvrelay.api.lora import LoRARequest

__all__ = [
    "LLM",
    "CompletionOutput",
    "GuidedDecodingParams",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
