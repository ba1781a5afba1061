"""After sampling_params.py, disaggregated_params.py, llmapi/llm_args.py and nanobind/executor/request.cpp."""

from dataclasses import dataclass


def require(condition, message):
    if not condition:
        raise ValueError(message)


class RequestError(RuntimeError):
    """One request has failed, and the library goes on."""


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    end_id: int | None = None
    pad_id: int | None = None
    max_tokens: int = 32
    bad_token_ids: list[int] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None
    min_p: float | None = None
    return_perf_metrics: bool = False
    detokenize: bool = True

    def __post_init__(self):
        require(self.max_tokens >= 1, "max_tokens must be at least 1")
        require(self.top_p is None or 0 < self.top_p <= 1, "top_p must be above 0 and at most 1")
        require(self.top_k is None or 0 <= self.top_k <= 1024, "top_k would be clamped to 1024")
        require(self.temperature is None or self.temperature > 0, "the sampler replaces a temperature of 0")
        require(self.repetition_penalty is None or self.repetition_penalty > 0, "the penalty must be above 0")
        require(self.seed is None or 0 <= self.seed < 2**64, "the seed has 64 bits")
        for ids in (self.bad_token_ids, self.stop_token_ids):
            require(ids is None or type(ids) is list, "token ids must be a list")


@dataclass(slots=True, kw_only=True)
class DisaggregatedParams:
    request_type: str | None = None
    first_gen_tokens: list[int] | None = None
    ctx_request_id: int | None = None
    opaque_state: bytes | None = None
    draft_tokens: list[int] | None = None

    def __post_init__(self):
        kinds = (None, "context_only", "generation_only", "context_and_generation")
        require(self.request_type in kinds, f"unknown request type {self.request_type}")


@dataclass(kw_only=True)
class KvCacheConfig:
    enable_block_reuse: bool = True
    max_tokens: int | None = None
    free_gpu_memory_fraction: float | None = 0.9
    tokens_per_block: int = 32

    def __post_init__(self):
        require(0 < self.free_gpu_memory_fraction < 1, "free_gpu_memory_fraction must be between 0 and 1")
        require(self.max_tokens is None or (type(self.max_tokens) is int and self.max_tokens > 0), "no size")


@dataclass(kw_only=True)
class CacheTransceiverConfig:
    backend: str | None = None
    max_tokens_in_buffer: int | None = None
    kv_transfer_timeout_ms: int | None = None  # None holds an unclaimed prefill for ever

    def __post_init__(self):
        require(self.backend in (None, "DEFAULT", "UCX", "NIXL", "MOONCAKE", "MPI"), "unknown backend")
        timeout = self.kv_transfer_timeout_ms
        require(timeout is None or (type(timeout) is int and timeout > 0), "not a positive integer")


@dataclass
class KvCacheRetentionConfig:
    @dataclass
    class TokenRangeRetentionConfig:
        token_start: int
        token_end: int | None
        priority: int

        def __post_init__(self):
            require(0 <= self.priority <= 100, "priorities are from 0 to 100")

    token_range_retention_configs: list
    decode_retention_priority: int = 35
    directory: str | None = None

    def __post_init__(self):
        if not isinstance(self.directory, str):
            raise TypeError("incompatible function arguments: directory is a std::string")
