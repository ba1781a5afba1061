"""LLM's arguments, which are read and checked before a cluster starts."""

import pytest
import torch

from kvrelay import LLM, KvCacheConfig
from kvrelay.api.llm_arguments import LLMArguments
from tests.support.tiny_models import tiny_model


def test_tensorrt_llm_arguments_become_settings():
    arguments = {"max_batch_size": 8, "max_num_tokens": 256, "dtype": torch.bfloat16, "backend": "pytorch"}
    arguments |= {"tensor_parallel_size": 1, "kv_cache_config": KvCacheConfig(free_gpu_memory_fraction=0.5)}
    assert LLMArguments(arguments).settings().model_dump(exclude_unset=True) == {
        "max_num_seqs": 8,
        "max_num_batched_tokens": 256,
        "dtype": "bfloat16",
        "tensor_parallel_size": 1,
        "gpu_memory_utilization": 0.5,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": None}, "give the model"),
        ({"max_batchsize": 1}, "The nearest is 'max_batch_size'"),
        ({"max_batch_size": 0}, "^max_batch_size is 0"),
        ({"max_batch_size": 2, "max_num_seqs": 3}, "the same thing"),
        ({"engine_dir": "other"}, "the same thing"),
        ({"context_parallel_size": 2}, "raise tensor_parallel_size"),
        ({"kv_cache_config": {"dtype": "nvfp4"}}, "kv_cache_config.dtype is 'nvfp4'"),
        ({"tokenizer": object()}, "a Hugging Face name or a folder"),
        ({"url": "grpc://127.0.0.1:1", "max_seq_len": 64}, "max_seq_len would start a cluster"),
        ({"url": "grpc://127.0.0.1:1", "tensor_parallel_size": 2}, "tensor_parallel_size would start"),
    ],
)
def test_bad_arguments_are_refused_before_a_cluster_starts(arguments, message):
    with pytest.raises(ValueError, match=message):
        LLM(**{"model": tiny_model(), **arguments})


@pytest.mark.parametrize("file", ["rank0.engine", "llama_engine.trt", "rank0.safetensors", "config.json"])
def test_a_built_engine_asks_for_the_checkpoint(tmp_path, file):
    (tmp_path / file).write_text('{"build_config": {}}')
    with pytest.raises(ValueError, match="original Hugging Face checkpoint"):
        LLM(engine_dir=tmp_path)
