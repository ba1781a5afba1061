"""What FP8 costs in quality: a text's perplexity and top tokens through the model runner, against bf16."""

from __future__ import annotations

import gc
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from kvrelay.launch.placement import device_name, engine_settings
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay_common.grammar_tokenizer import tokenizer_json
from kvrelay_common.model_overrides import model_folder
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_common.settings.speculation import NO_SPECULATION
from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.models.registry import FusedArchitecture, resolve_architecture
from node_runtime.scheduler.output import SchedulerOutput, SlotLoad
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from node_runtime.worker.warmup import whole_table_blocks, whole_tables

# The text is cut into passages of this many tokens, and each is scored without those before it.
_PASSAGE_TOKENS = 1024
# A figure's name, its words, and the quantisation and KV dtype that it has.
_VARIANTS = (
    ("fp8_weights", "FP8 weights and activations", "fp8", "auto"),
    ("fp8_kv", "FP8 KV", None, "fp8"),
    ("fp8_both", "both in FP8", "fp8", "fp8"),
)


class _Evaluation(NamedTuple):
    """For every token but each passage's first."""

    logprobs: np.ndarray
    top_tokens: np.ndarray

    @property
    def perplexity(self) -> float:
        return math.exp(-self.logprobs.mean())


def figures(
    settings: ClusterSettings, text: str, most_tokens: int, announce: Callable[[str], None]
) -> Iterator[Figure]:
    folder = model_folder(settings)
    architecture = resolve_architecture(folder)
    fused = architecture if isinstance(architecture, FusedArchitecture) else None
    length = min(_PASSAGE_TOKENS, architecture.config.max_positions)
    if settings.load_format == "dummy" or (fused and fused.saved_quantization):
        raise StartupError("the quality suite needs a model's real weights, in 16 or 32 bits. Give --model.")
    passages = read_passages(folder, text, most_tokens, length)
    engine = engine_settings(settings, device_name(settings))
    engine = engine.replace(
        dtype="bfloat16" if settings.dtype == "auto" else settings.dtype,
        max_model_len=length,
        max_num_seqs=1,
        max_num_batched_tokens=length,
        enforce_eager=True,
        speculative_config=NO_SPECULATION,
    )

    def score(words: str, quantization: str | None, kv_dtype: str) -> _Evaluation:
        announce(f"scoring the text with {words}")
        gc.collect()  # the runner before this one gives its memory back
        own = engine.replace(quantization=quantization, kv_cache_dtype=kv_dtype)
        return score_passages(folder, own, passages)

    plain = score(engine.dtype, None, "auto")
    count = len(plain.logprobs)
    yield Figure(
        "perplexity", f"Perplexity in {engine.dtype}", plain.perplexity, "", details={"tokens": count}
    )
    for name, words, quantization, kv_dtype in _VARIANTS:
        if quantization and not fused:  # transformers' own modules keep their weights as they are
            continue
        variant = score(words, quantization, kv_dtype)
        details = {
            "percent_higher": 100 * (variant.perplexity / plain.perplexity - 1),
            "standard_error_percent": float(
                100 * (variant.logprobs - plain.logprobs).std() / math.sqrt(count)
            ),
            "top_token_agrees_percent": float(100 * (variant.top_tokens == plain.top_tokens).mean()),
        }
        yield Figure(
            f"perplexity_{name}", f"Perplexity with {words}", variant.perplexity, "", details=details
        )


def read_passages(folder: Path, text: str, most_tokens: int, length: int) -> list[list[int]]:
    tokenizer = Tokenizer.from_str(tokenizer_json(folder))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # Some models, such as Llama 3, expect a special token at the start of every text.
    encoded = tokenizer.encode("\n".join(text.splitlines()).strip())
    pairs = list(zip(encoded.ids, encoded.sequence_ids, strict=True))
    start = [token for token, sequence in pairs[:1] if sequence is None]
    tokens = [token for token, sequence in pairs if sequence is not None][:most_tokens]
    step = length - len(start)
    passages = [start + tokens[first : first + step] for first in range(0, len(tokens), step)]
    if not (passages := [passage for passage in passages if len(passage) > 1]):
        raise StartupError("--corpus holds too little to score. Give a file with some pages of prose.")
    return passages


def score_passages(folder: Path, settings: EngineSettings, passages: list[list[int]]) -> _Evaluation:
    length = settings.max_num_batched_tokens or 0
    runner = ModelRunner(
        folder, settings, kv_blocks=lambda sizes: whole_table_blocks(sizes, length) + sizes.state_blocks
    )
    scored = []
    for passage in passages:
        plan = SchedulerOutput(
            loads=[SlotLoad(0, passage, len(passage), SamplingSpec(prompt_logprobs=1), 0)],
            block_writes=whole_tables(runner.cache_sizes, 0, len(passage), itertools.count()),
            slots=[0],
            starts=[0],
            counts=[len(passage)],
            scored_rows=[0],
        )
        scored += runner.launch(plan).result().prompt_logprobs[0]
    logprobs = np.array([each.logprob for each in scored])
    if not np.isfinite(logprobs).all():
        raise BenchError("the model's logits hold NaN or infinity.")
    return _Evaluation(logprobs, np.array([each.top_token_ids[0] for each in scored]))
