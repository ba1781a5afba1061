"""Mixtures of experts against transformers, on the CPU."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kvrelay_common.presets import PRESETS
from kvrelay_proto.errors import StartupError
from node_runtime.models.checkpoint import model_fingerprint, open_checkpoint
from node_runtime.models.quantization.fp8 import quantize
from node_runtime.models.registry import read_config
from node_runtime.models.shard import Shard
from tests.support.loaded_models import build_model, load_model, weight_loader
from tests.support.model_variants import assert_logits_match
from tests.support.reference import reference_model
from tests.support.runner_driver import Request, cpu_runner, generate, random_prompt
from tests.support.tiny_mixtures import MIXTURES, tiny_mixture

CPU = torch.device("cpu")


def with_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def changed(tmp_path, name="qwen3-moe", without=(), **changes):
    folder = shutil.copytree(tiny_mixture(name), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | changes
    return with_config(folder, {key: value for key, value in config.items() if key not in without})


@pytest.mark.parametrize("name", MIXTURES)
def test_logits_match_transformers_in_chunked_and_mixed_batches(name):
    folder, requests = tiny_mixture(name), [Request(random_prompt(length), 4) for length in (1, 16, 90)]
    assert_logits_match(folder, generate(cpu_runner(folder), requests, chunk=50))


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral"])
def test_experts_that_transformers_saved_in_one_tensor_are_the_same_model(name, tmp_path):
    reference_model(tiny_mixture(name)).save_pretrained(tmp_path, save_original_format=False)
    names = safe_open(tmp_path / "model.safetensors", "pt").keys()
    assert "model.layers.0.mlp.experts.gate_up_proj" in names
    assert_logits_match(tiny_mixture(name), generate(cpu_runner(tmp_path), [Request(random_prompt(50), 2)]))


def test_mixtral_has_defaults_of_its_own(tmp_path):
    absent = ("rope_theta", "rms_norm_eps", "sliding_window", "num_experts_per_tok")
    folder = changed(tmp_path, "mixtral", without=absent)
    assert_logits_match(folder, generate(cpu_runner(folder), [Request(random_prompt(60), 2)]))


@pytest.mark.parametrize("stacked", [False, True])
def test_fp8_experts_are_each_matrix_quantised_alone(stacked, tmp_path):
    folder, model = tiny_mixture(), reference_model(tiny_mixture())
    model.save_pretrained(tmp_path, save_original_format=not stacked)
    loader = weight_loader(tmp_path, quantization="fp8")
    _, experts = build_model(folder, rank=1, tp_size=2).layers[1].mlp.find_parts(loader.checkpoint)
    gate_and_up, down = loader.method_for(experts[0]).read_experts(experts)
    exact = model.model.layers[1].mlp.experts
    first, second = quantize(exact.gate_up_proj[5].detach()), quantize(exact.down_proj[5].detach())
    rows = [*range(20, 40), *range(60, 80)]
    assert torch.equal(gate_and_up.values[5].float(), first.values.float()[rows])
    assert torch.equal(gate_and_up.scales[5], first.scales[rows])
    assert torch.equal(down.values[5].float(), second.values.float()[:, 20:])
    assert torch.equal(down.scales[5], second.scales)


def test_an_fp8_checkpoint_equals_quantising_while_loading(tmp_path):
    folder = changed(tmp_path, quantization_config={"quant_method": "fp8"})
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], tensors[f"{name}_scale"] = quantize(tensors[name])
    save_file(tensors, folder / "model.safetensors")
    runners = cpu_runner(folder), cpu_runner(tiny_mixture(), quantization="fp8"), cpu_runner(tiny_mixture())
    saved, quantised, exact = (
        torch.stack([request.logits[0] for request in generate(runner, [Request([t], 1) for t in range(16)])])
        for runner in runners
    )
    assert torch.equal(saved, quantised)
    assert 0 < ((quantised - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.12
    assert runners[0].memory_use().weights < runners[2].memory_use().weights / 2


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_experts_of_the_ranks_add_up_to_the_whole(load_format):
    states = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))

    def output(*shard):
        return load_model(tiny_mixture(), *shard, load_format=load_format).layers[1].mlp.experts(states, None)

    whole = output()
    assert whole.std() > 0.1
    torch.testing.assert_close(sum(output(rank, 4) for rank in range(4)), whole)


def test_the_tp_size_must_divide_the_experts_but_not_an_unused_mlp(tmp_path):
    config = read_config(changed(tmp_path, moe_intermediate_size=42, intermediate_size=97))
    with pytest.raises(StartupError, match=r"\[1, 2\]"):
        Shard.of(config, 0, 4)


@pytest.mark.parametrize("name", MIXTURES)
def test_the_weights_are_counted(name):
    folder = tiny_mixture(name)
    tensors = reference_model(folder).parameters()
    matrices = sum(tensor.nbytes for tensor in tensors if tensor.ndim > 1)
    assert build_model(folder).weight_bytes(weight_loader(folder)) == matrices


def test_the_preset_has_the_published_size(tmp_path):
    model = build_model(with_config(tmp_path, PRESETS["qwen3-30b-a3b"]))
    assert round(model.weight_bytes(weight_loader(tmp_path, "dummy", torch.bfloat16)) / 2e9, 1) == 30.5


def test_routing_is_part_of_the_fingerprint(tmp_path):
    checkpoint, folders = open_checkpoint(tiny_mixture(), "auto", CPU), [tiny_mixture()]
    folders += [changed(tmp_path / "a", norm_topk_prob=False), changed(tmp_path / "b", num_experts_per_tok=2)]
    assert len({model_fingerprint(read_config(folder), checkpoint) for folder in folders}) == 3


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_experts_per_tok": 13}, "num_experts_per_tok is 13, but num_experts is only 12"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        ({"num_experts": 16}, r"mlp.gate.weight .* has the shape \[12, 64\]"),
    ],
)
def test_a_wrong_configuration_is_refused_by_name(tmp_path, changes, words):
    with pytest.raises(StartupError, match=words):
        cpu_runner(changed(tmp_path, **changes))
