"""What a runner refuses, how it sizes its pool, and how it tells models apart."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay_proto.errors import StartupError
from kvrelay_proto.layout import block_bytes
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.runner_driver import Request, generate, random_prompt
from tests.support.tiny_models import tiny_model

MIB = 1 << 20
KEYS = "model.layers.1.self_attn.k_proj.weight"


def start(folder=None, **settings):
    return ModelRunner(folder or tiny_model(), EngineSettings(**{"threads": 1, **settings}))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_weight(folder, name, change):
    tensors = load_file(tiny_model() / "model.safetensors")
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"block_size": 24}, "--block-size 24 .* 16, 32, 64 or 128"),
        ({"device": "tpu"}, "--device tpu"),
        ({"device": "cuda:99"}, "CUDA|cuda:99"),
        ({"threads": 0}, "--threads must be at least 1"),
        ({"tensor_parallel_size": 2}, "without the node's other ranks"),
        ({"max_model_len": 4096}, "--max-model-len 4096 .* 2048"),
        ({"max_model_len": 100, "kv_blocks": 4}, "--max-model-len 100 .* 64 tokens"),
        ({"max_model_len": 2048, "memory_budget_bytes": 3 * MIB}, r"--max-model-len 2048 .* \d+ tokens"),
        ({"kv_blocks": 10**10}, r"--kv-blocks 10000000000 .* \d+ blocks"),
        ({"memory_budget_bytes": 1000}, "too little memory: the weights take 0.5 MiB"),
        ({"memory_budget_bytes": MIB}, "too little memory: .* no room for KV"),
    ],
    ids=str,
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(StartupError, match=message):
        start(**settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [("dtype", "int8"), ("load_format", "gguf"), ("max_num_seqs", 0), ("gpu_memory_utilization", 94)],
)
def test_values_of_the_wrong_kind_never_reach_a_runner(name, value):
    with pytest.raises(ValueError, match=name):
        EngineSettings(**{name: value})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq quantisation"),
        ({"rope_scaling": {"type": "spiral", "factor": 2.0}}, "spiral rope"),
        ({"rope_scaling": {"type": "llama3"}}, "lacks '.*factor'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "wavy"}, "wavy"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"num_key_value_heads": 3}, "not a multiple"),
        ({"num_hidden_layers": 3}, r"lack model\.layers\.2"),
        ({"intermediate_size": 128}, r"gate_proj.weight .* \[96, 64\].* \[128, 64\]"),
    ],
    ids=str,
)
def test_an_unsupported_or_wrong_config_is_named(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(StartupError, match=message):
        start(folder)


def test_damaged_weights_are_named(folder):
    edit_weight(folder, KEYS, lambda weight: weight.to(torch.int8))
    with pytest.raises(StartupError, match=r"k_proj\.weight is quantised to I8"):
        start(folder)
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"model\.safetensors cannot be read"):
        start(folder)
    weights.unlink()
    with pytest.raises(StartupError, match="--load-format dummy"):
        start(folder)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {KEYS: "lost.safetensors"}})
    )
    with pytest.raises(StartupError, match=r"lost\.safetensors cannot be read"):
        start(folder)


def test_the_default_pool_holds_no_more_than_the_slots_can_use():
    runner = start(max_num_seqs=3, max_model_len=100)
    assert (runner.num_blocks, runner.max_model_len) == (3 * 7, 100)
    assert (
        runner.memory_use().kv_pool
        == runner.region.nbytes
        == runner.array_blocks * block_bytes(runner.layout)
    )


def test_the_default_pool_respects_a_budget_and_the_memory_of_the_host(monkeypatch):
    use = start(memory_budget_bytes=8 * MIB).memory_use()
    assert 4 * MIB < use.weights + use.kv_pool <= 8 * MIB
    monkeypatch.setattr("node_runtime.platforms.cpu.device.available_host_memory", lambda: 10 * MIB)
    assert start().region.nbytes == 5 * MIB


def test_a_small_pool_shortens_the_longest_sequence_which_can_fill_it():
    runner = start(kv_blocks=3)
    assert (runner.num_blocks, runner.max_model_len) == (3, 48)
    assert len(generate(runner, [Request(random_prompt(45), 4)])[0].tokens) == 4


def test_the_fingerprint_follows_the_arithmetic_and_not_the_files(folder):
    def fingerprint(**settings):
        return start(folder, kv_blocks=1, **settings).layout.model_fingerprint

    original = start(kv_blocks=1).layout.model_fingerprint
    edit_config(folder, transformers_version="9", max_position_embeddings=512)
    assert fingerprint(dtype="float16", block_size=32) == original
    dummy = fingerprint(load_format="dummy")
    edit_weight(folder, KEYS, lambda weight: weight * 1.001)
    tuned = fingerprint()
    edit_config(folder, rope_theta=20000.0)
    assert len({original, dummy, tuned, fingerprint()}) == 4


def test_dummy_weights_repeat_and_attend_to_the_whole_prompt(folder):
    (folder / "model.safetensors").unlink()
    prompt = random_prompt(30)
    first, second = (
        generate(
            start(folder, load_format="dummy", kv_blocks=8),
            [Request(prompt, 1), Request([1, *prompt[1:]], 1)],
        )
        for _ in range(2)
    )
    assert torch.equal(first[0].logits[0], second[0].logits[0])
    assert 0.5 < first[0].logits[0].std() < 2
    assert (first[0].logits[0] - first[1].logits[0]).abs().max() > 0.01


def test_a_cpu_runner_imports_neither_triton_nor_transformers():
    program = (
        "import pathlib, sys\n"
        "from node_runtime.worker.model_runner import ModelRunner\n"
        "from node_runtime.settings import EngineSettings\n"
        "ModelRunner(pathlib.Path(sys.argv[1]), EngineSettings(threads=1, kv_blocks=1))\n"
        "print(*{'triton', 'transformers'} & set(sys.modules), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tiny_model()], text=True) == ""
