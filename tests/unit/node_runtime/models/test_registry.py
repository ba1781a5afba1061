"""The registry, and the seams through which a family, a weight format or a device is added."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from node_runtime.kv_cache.spec import FullAttentionSpec, SlidingWindowSpec
from node_runtime.models import registry
from node_runtime.models.kernels import Kernels
from node_runtime.models.loader import QUANT_METHODS
from node_runtime.models.quantization.unquantized import UnquantizedMethod
from node_runtime.models.qwen2 import Qwen2ForCausalLM
from node_runtime.platforms.cpu.device import CpuDevice
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.loaded_models import load_model
from tests.support.model_variants import assert_logits_match, variant
from tests.support.runner_driver import Request, cpu_runner, generate, random_prompt
from tests.support.tiny_mixtures import tiny_mixture
from tests.support.tiny_models import tiny_model


def test_a_model_is_checked_and_built_without_torch():
    program = (
        "import pathlib, sys\n"
        "from node_runtime.models.registry import resolve_architecture\n"
        "from node_runtime.models.shard import Shard\n"
        "found = resolve_architecture(pathlib.Path(sys.argv[1]))\n"
        "model = found.family(found.config, Shard.of(found.config, 1, 2))\n"
        "print(type(model).__name__, model.attention_layers[0].kv_heads, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tiny_mixture()], text=True)
    assert printed.split() == ["Qwen3MoeForCausalLM", "1", "False"]


@pytest.mark.parametrize(("kv_cache_dtype", "stored"), [("auto", "float32"), ("fp8", "float8_e4m3fn")])
def test_the_pool_is_sized_from_what_the_layers_declare(kv_cache_dtype, stored):
    runner = cpu_runner(variant("qwen3 with layer types"), kv_blocks=5, kv_cache_dtype=kv_cache_dtype)
    specs = [FullAttentionSpec(2, 32, stored), SlidingWindowSpec(2, 32, stored, 24)]
    assert [entry.spec for entry in runner.pool_plan.entries] == specs
    assert runner.region.nbytes == 5 * runner.pool_plan.block_bytes


@pytest.mark.parametrize("folder", [variant, tiny_mixture], ids=["dense", "moe"])
def test_a_device_without_kernels_runs_the_plain_torch_forms(folder):
    folder = folder("qwen3" if folder is variant else "mixtral")
    settings = EngineSettings(threads=1, kv_blocks=16)
    device = CpuDevice(settings)
    device.kernels = Kernels()
    requests = [Request(random_prompt(length), 3) for length in (1, 40)]
    assert_logits_match(folder, generate(ModelRunner(folder, settings, device=device), requests))


def test_a_family_needs_only_its_entry_in_the_registry(tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model("qwen2"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "new", "architectures": []}
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setitem(registry.FAMILIES, "new", Qwen2ForCausalLM)
    assert_logits_match(tiny_model("qwen2"), generate(cpu_runner(folder), [Request(random_prompt(20), 2)]))


class Negated(UnquantizedMethod):
    """A format that stores each weight with the other sign."""

    name = "negated"

    def read(self, parts):
        return -super().read(parts)

    def read_experts(self, experts):
        return tuple(-stacked for stacked in super().read_experts(experts))

    def torch_linear(self, weight, bias):
        return lambda states: -torch.nn.functional.linear(states, weight, None if bias is None else -bias)


def test_a_weight_format_needs_only_its_quant_method(monkeypatch):
    monkeypatch.setitem(QUANT_METHODS, Negated.name, Negated)
    folder = tiny_mixture("qwen3-moe with dense layers")
    # model_copy does not validate, so it takes a value that --quantization does not offer.
    settings = EngineSettings(threads=1, kv_blocks=8).model_copy(update={"quantization": Negated.name})
    runner = ModelRunner(folder, settings)
    assert runner.layout.quantization == Negated.name
    assert_logits_match(folder, generate(runner, [Request(random_prompt(20), 2)]))


def test_the_warm_up_model_has_one_layer_of_each_kind():
    model = load_model(tiny_mixture("qwen3-moe with dense layers"))
    assert [type(layer.mlp).__name__ for layer in model.for_warm_up().layers] == ["DenseMLP", "FusedMoE"]
    assert len(model.layers) == 4
