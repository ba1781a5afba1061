"""A strict stand-in for the part of TensorRT-LLM 1.2 that kvrelay calls. It computes with transformers.

It has the library's names, defaults and traps, and refuses what the library would refuse or would silently
get wrong. What it does not model, it refuses too. Each module names the source files that it follows.
"""

from tensorrt_llm.llmapi import LLM, DisaggregatedParams, SamplingParams

__all__ = ["LLM", "DisaggregatedParams", "SamplingParams"]
__version__ = "1.2.1"
