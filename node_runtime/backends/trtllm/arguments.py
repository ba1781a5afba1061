"""Turns kvrelay's settings and sampling options into TensorRT-LLM's arguments."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

from kvrelay_common.settings.speculation import SpeculativeConfig
from kvrelay_proto.errors import StartupError
from node_runtime.backends.trtllm.model import TrtllmModel
from node_runtime.scheduler.sequence import Sequence
from node_runtime.settings import EngineSettings, HostSettings

_DEFAULT_SEQS, _DEFAULT_STEP_TOKENS = 256, 8192
# Used without --max-model-len. Buffers for a whole context of 128k tokens could outweigh the pool.
_DEFAULT_HAND_OFF_TOKENS = 8192
_TRANSFER_BUFFERS = 2  # one to send and one to receive, whatever the role
# The pool's share of the memory that the weights and those buffers leave. The rest is for activations.
_POOL_SHARE = 0.85


@dataclass(frozen=True, slots=True)
class Limits:
    block_size: int
    max_model_len: int
    max_prompt_len: int
    max_num_seqs: int
    step_tokens: int
    # Over NIXL, a prompt's whole KV must fit the transfer buffer. The library takes only whole blocks here.
    hand_off_tokens: int
    # After this the library cancels a transfer, and frees a prefill that nobody has asked for.
    transfer_seconds: float


def refuse_native_flags(settings: EngineSettings) -> None:
    speculative = SpeculativeConfig.read(settings.speculative_config)
    if not speculative.is_default and speculative.method != "none":
        raise StartupError("--speculative-config is not supported by --backend trtllm. Leave it out.")
    if settings.quantization or settings.kv_cache_dtype != "auto":
        flag = "--quantization" if settings.quantization else "--kv-cache-dtype"
        raise StartupError(
            f"{flag} fp8 is not supported by --backend trtllm, which quantises as its checkpoint or engine "
            "says. Leave it out, or use --backend native."
        )


def resolve_limits(model: TrtllmModel, settings: EngineSettings, host: HostSettings) -> Limits:
    build = model.build
    if build and host.role == "prompt":
        # The transfer time-out is enforced by the library's PyTorch executor, which engines do not use.
        raise StartupError("a built engine runs on decode nodes only. Use --prompt-nodes 0.")
    if (settings.max_model_len or 0) > model.max_positions:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} is more than the {'engine' if build else 'model'}'s "
            f"{model.max_positions} positions. Lower it."
        )
    block_size = build.block_size if build else settings.block_size
    pool_tokens = settings.pool_tokens or model.max_positions
    longest = prompt = settings.max_model_len or min(model.max_positions, pool_tokens)
    seqs = settings.max_num_seqs or _DEFAULT_SEQS
    step_tokens = max(settings.max_num_batched_tokens or _DEFAULT_STEP_TOKENS, block_size)
    if build:
        seqs = min(seqs, build.max_batch_size)
        step_tokens = min(step_tokens, build.max_num_tokens or step_tokens)
        prompt = longest if build.can_chunk else min(longest, build.max_input_len, step_tokens)
    # A transfer may begin until the lease ends, and must then have time to finish.
    transfer_seconds = host.lease_seconds + max(host.lease_seconds / 2, 1.0)
    hand_off = 0 if build else settings.max_model_len or min(longest, _DEFAULT_HAND_OFF_TOKENS)
    hand_off += -hand_off % block_size
    return Limits(
        block_size, longest, prompt, min(seqs, step_tokens), step_tokens, hand_off, transfer_seconds
    )


def llm_arguments(
    api: Any, model: TrtllmModel, limits: Limits, settings: EngineSettings, role: str
) -> dict[str, Any]:
    """`api` is tensorrt_llm.llmapi."""
    pool: dict[str, Any] = {
        "enable_block_reuse": model.reuses_blocks,
        "free_gpu_memory_fraction": min(settings.gpu_memory_utilization, 0.99),
    }
    if settings.pool_tokens:
        pool["max_tokens"] = settings.pool_tokens
    if settings.memory_budget_bytes:
        # Not max_gpu_total_bytes, which the library obeys only if a model's layers differ in their windows.
        fitting = _pool_tokens(model, limits, settings.memory_budget_bytes)
        pool["max_tokens"] = min(pool.get("max_tokens", fitting), fitting)
    arguments: dict[str, Any] = {
        "model": str(model.path),
        "skip_tokenizer_init": True,
        "max_batch_size": limits.max_num_seqs,
        "max_num_tokens": limits.step_tokens,
    }
    if model.build:
        return arguments | {
            "kv_cache_config": api.KvCacheConfig(**pool),
            "enable_chunked_prefill": model.build.can_chunk,
        }
    if settings.enforce_eager or role == "prompt":
        arguments["cuda_graph_config"] = None
    return arguments | {
        "load_format": settings.load_format,
        "max_seq_len": limits.max_model_len,
        "kv_cache_config": api.KvCacheConfig(**pool, tokens_per_block=limits.block_size),
        "enable_chunked_prefill": True,
        "cache_transceiver_config": api.CacheTransceiverConfig(
            backend="NIXL",
            max_tokens_in_buffer=limits.hand_off_tokens,
            kv_transfer_timeout_ms=round(limits.transfer_seconds * 1000),
        ),
        "disable_overlap_scheduler": role == "prompt",
        # The default sampler uses one generator for all requests, and ignores a request's seed.
        "sampler_type": "TRTLLMSampler",
        "enable_iter_perf_stats": True,
    }


def _pool_tokens(model: TrtllmModel, limits: Limits, budget: int) -> int:
    buffers = _TRANSFER_BUFFERS * limits.hand_off_tokens * model.token_bytes
    spare = int((budget - model.weight_bytes - buffers) * _POOL_SHARE)
    blocks = spare // (model.token_bytes * limits.block_size)
    if blocks < 1:
        raise StartupError(
            f"too little memory: the weights take {model.weight_bytes / 2**30:.1f} GiB and the transfer "
            f"buffers {buffers / 2**30:.1f} GiB, and this node may use {budget / 2**30:.1f} GiB. "
            "Run fewer nodes on a GPU, or lower --max-model-len."
        )
    return blocks * limits.block_size


def sampling_arguments(sequence: Sequence, up_to: int, repeated: int = 0) -> dict[str, Any]:
    """For a run that takes the choice up to `up_to` tokens, and begins by repeating `repeated` of them."""
    spec = sequence.sampling
    assert spec is not None
    stops, banned = sorted(sequence.stop_token_ids), sorted(spec.logit_bias)
    if stops and sequence.generated < spec.min_tokens:
        # The library's own min_tokens suppresses only end_id, so this run bans the stops and ends early.
        stops, banned, up_to = [], [*banned, *stops], min(up_to, spec.min_tokens)
    arguments: dict[str, Any] = {
        "max_tokens": up_to - sequence.generated + repeated,
        "stop_token_ids": stops or None,
        "bad_token_ids": banned or None,
        "repetition_penalty": spec.repetition_penalty,
    }
    if not spec.temperature:
        return arguments | {"top_k": 1}
    return arguments | {
        "temperature": spec.temperature,
        "top_k": spec.top_k or None,
        "top_p": spec.top_p,  # even 1: with neither this nor top_k, the sampler is greedy
        "min_p": spec.min_p or None,
        "seed": _run_seed(spec.seed, sequence.choice, sequence.generated),
    }


def _run_seed(seed: int, choice: int, position: int) -> int:
    """Each run restarts its generator, so with one seed two runs would get the same random numbers."""
    digest = hashlib.sha256(f"{seed} {choice} {position}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
