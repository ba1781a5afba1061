"""After llmapi/llm.py, llmapi/llm_args.py and executor/base_worker.py."""

import copy
import json
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM

from tensorrt_llm._executor import Executor, Request
from tensorrt_llm._params import (
    CacheTransceiverConfig,
    DisaggregatedParams,
    KvCacheConfig,
    KvCacheRetentionConfig,
    RequestError,
    SamplingParams,
    require,
)
from tensorrt_llm._result import RequestOutput

__all__ = [
    "LLM",
    "CacheTransceiverConfig",
    "DisaggregatedParams",
    "KvCacheConfig",
    "KvCacheRetentionConfig",
    "RequestError",
    "SamplingParams",
]

COMMON_ARGUMENTS = {
    "load_format": "auto",
    "kv_cache_config": KvCacheConfig(),
    "enable_chunked_prefill": False,
    "cache_transceiver_config": None,
    "max_batch_size": 2048,
    "max_seq_len": None,
    "max_num_tokens": 8192,
}
TORCH_ARGUMENTS = {
    "cuda_graph_config": "the default",
    "disable_overlap_scheduler": False,
    "sampler_type": "auto",
    "enable_iter_perf_stats": False,
}
_loading = threading.Lock()  # transformers changes torch's defaults while it loads


class LLM:
    _ARGUMENTS = COMMON_ARGUMENTS | TORCH_ARGUMENTS

    def __init__(
        self,
        model,
        tokenizer=None,
        tokenizer_mode="auto",
        skip_tokenizer_init=False,
        trust_remote_code=False,
        tensor_parallel_size=1,
        dtype="auto",
        revision=None,
        tokenizer_revision=None,
        **kwargs,
    ):
        for name in kwargs:
            require(name in self._ARGUMENTS, f"LLM got invalid argument: {name}")
        require(skip_tokenizer_init and tensor_parallel_size == 1, "the stand-in does not model this")
        require(dtype == "auto", "the library would ignore dtype, and take config.json's")
        self.args = SimpleNamespace(**self._ARGUMENTS | kwargs)
        checkpoint = self._checkpoint(Path(model))
        with _loading:
            network = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).eval()
        self._executor = Executor(network, self.args)
        self._stopped = False

    def _checkpoint(self, folder):
        config = json.loads((folder / "config.json").read_text())
        require("build_config" not in config, "an engine needs tensorrt_llm._tensorrt_engine.LLM")
        require(self.args.sampler_type in ("auto", "TorchSampler", "TRTLLMSampler"), "unknown sampler")
        self.args.max_seq_len = self.args.max_seq_len or config["max_position_embeddings"]
        return folder

    def generate_async(
        self,
        inputs,
        sampling_params=None,
        lora_request=None,
        prompt_adapter_request=None,
        streaming=False,
        kv_cache_retention_config=None,
        disaggregated_params=None,
        _postproc_params=None,
        scheduling_params=None,
        cache_salt=None,
    ):
        if self._executor.fault:
            raise self._executor.fault
        if self._stopped:
            raise RuntimeError("LLM is shutting down")
        if type(inputs) is not list or not all(type(token) is int for token in inputs):
            raise TypeError("the inputs must be a list of int")
        require(sampling_params.end_id is not None, "without a tokenizer, end_id is required")
        require(cache_salt != "", "an empty salt would differ from none")
        kind = disaggregated_params and disaggregated_params.request_type
        if kind == "context_only":
            sampling_params.max_tokens = 1  # in the caller's own object
        if not self.args.enable_chunked_prefill and kind != "generation_only":
            require(len(inputs) <= self.args.max_num_tokens, "the prompt exceeds max_num_tokens")

        result, params = RequestOutput(sampling_params, disaggregated_params), copy.deepcopy(sampling_params)
        params.max_tokens = min(params.max_tokens, self.args.max_seq_len - len(inputs))  # silently
        if fault := self._refusal(kind, params, disaggregated_params):
            result._post(RequestError(fault))
            return result
        priority = None
        if kv_cache_retention_config:
            (whole,) = kv_cache_retention_config.token_range_retention_configs
            require((whole.token_start, whole.token_end) == (0, None), "the stand-in does not model ranges")
            priority = whole.priority
        request = Request(list(inputs), params, disaggregated_params, streaming, cache_salt, priority, result)
        self._executor.submit(request)
        return result

    def _refusal(self, kind, params, disaggregated):
        """What the worker process finds, and so reaches the caller only through the result."""
        if params.max_tokens < 1:
            return "the prompt fills max_seq_len"
        if kind and not self._executor.transceiver:
            return "the cache transceiver is disabled"
        if kind == "context_only" and not self.args.disable_overlap_scheduler:
            return "context_only needs the overlap scheduler to be off"
        if kind == "generation_only" and not (
            disaggregated.first_gen_tokens and disaggregated.ctx_request_id and disaggregated.opaque_state
        ):
            return "generation_only needs the context's first token, id and state"
        return None

    def get_stats(self, timeout=2):
        stats = self._executor.stats
        if not stats:
            time.sleep(timeout)
        return [stats.popleft() for _ in range(len(stats))]

    def shutdown(self):
        if not self._stopped:
            self._stopped = True
            self._executor.shutdown()
