"""The LLM that loads built engines. A stand-in's rank0.engine holds the path of a checkpoint."""

import dataclasses
import json
from pathlib import Path

from tensorrt_llm import llmapi
from tensorrt_llm._params import require


class LLM(llmapi.LLM):
    _ARGUMENTS = llmapi.COMMON_ARGUMENTS

    def _checkpoint(self, folder):
        config, args = json.loads((folder / "config.json").read_text()), self.args
        require(
            set(config) == {"version", "pretrained_config", "build_config"}, "not an engine's config.json"
        )
        build, plugins = config["build_config"], config["build_config"]["plugin_config"]
        for name in ("max_batch_size", "max_num_tokens"):
            require(getattr(args, name) <= build[name], f"{name} is more than the engine's")
        if not plugins["use_paged_context_fmha"]:
            uses_paging = args.enable_chunked_prefill or args.kv_cache_config.enable_block_reuse
            require(not uses_paging, "the engine was built without paged context attention")
        args.kv_cache_config = dataclasses.replace(
            args.kv_cache_config, tokens_per_block=plugins["tokens_per_block"]
        )
        args.max_seq_len, args.sampler_type = build["max_seq_len"], "TRTLLMSampler"
        args.enable_iter_perf_stats = True
        return Path((folder / "rank0.engine").read_text())
