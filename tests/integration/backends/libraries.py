"""The TensorRT-LLM that a test runs on: the stand-in, or the real one where it is installed beside a GPU."""

import contextlib
import importlib.metadata
import json
import sys
from pathlib import Path

import pytest
import torch

from tests.support.reference import all_logits
from tests.support.tiny_models import VOCAB_SIZE, tiny_model

STAND_IN = Path(__file__).parent / "stand_in"
# In 16 bits a token may be chosen whose float32 score is this far below the best.
_NEAR_TIE = 0.1


def _has_real_library():
    try:
        return bool(importlib.metadata.version("tensorrt_llm")) and torch.cuda.is_available()
    except importlib.metadata.PackageNotFoundError:
        return False


REAL = pytest.param(
    "trtllm", marks=pytest.mark.skipif(not _has_real_library(), reason="needs TensorRT-LLM and a CUDA device")
)
LIBRARIES = ["stand-in", REAL]


def model_for(backend):
    """The real attention kernels need 16 bits and wider heads."""
    return tiny_model(hidden_size=256, torch_dtype="float16") if backend == "trtllm" else tiny_model()


def assert_greedy(backend, prompt, tokens, count):
    """Each token is transformers' choice after those before it."""
    assert len(tokens) == count
    scores = all_logits(model_for(backend), [*prompt, *tokens])[len(prompt) - 1 : -1]
    if backend == "trtllm":
        assert (scores.max(1).values - scores[range(count), list(tokens)]).max() <= _NEAR_TIE
    else:
        assert list(tokens) == scores.argmax(1).tolist()


@contextlib.contextmanager
def stand_in_imported():
    """Inside this process, and without a trace afterwards."""

    def take_modules():
        names = [name for name in sys.modules if name.partition(".")[0] == "tensorrt_llm"]
        return {name: sys.modules.pop(name) for name in names}

    real = take_modules()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STAND_IN)
        try:
            yield
        finally:
            take_modules()
            sys.modules.update(real)


def write_engine(folder, world_size=1, paged=True):
    """A stand-in's engine, as trtllm-build leaves one, without a tokenizer."""
    shape = {
        "architecture": "LlamaForCausalLM",
        "dtype": "float32",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_size": 16,
        "mapping": {"world_size": world_size},
    }
    build = {"max_input_len": 80, "max_seq_len": 128, "max_batch_size": 4, "max_num_tokens": 256}
    build["plugin_config"] = {"tokens_per_block": 32, "use_paged_context_fmha": paged}
    folder.mkdir(exist_ok=True)
    config = {"version": "1.2.1", "pretrained_config": shape, "build_config": build}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "rank0.engine").write_text(str(tiny_model()))
    return folder
