"""Folders as fine-tuners and converters leave them give transformers' logits, or a refusal with the cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay_common.model_files import resolve_model
from kvrelay_proto.errors import StartupError
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.generic_models import GENERIC_MODELS, generic_model, save_random_model
from tests.support.runner_driver import Request, generate, random_prompt
from tests.support.tiny_models import tiny_model

EMBEDDINGS, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.fixture(params=["fused", "generic"])
def folder(request, tmp_path):
    """The same tensors on either path."""
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    return configure(folder, hidden_act="silu" if request.param == "fused" else "gelu")


def start(folder):
    return ModelRunner(folder, EngineSettings(threads=1, kv_blocks=8, max_num_seqs=2, max_model_len=64))


def configure(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in without}))
    return folder


def stored(seed=0):
    return load_file(tiny_model(seed=seed) / SINGLE)


def save(folder, tensors, name=SINGLE):
    tensors = {key: each.clone() for key, each in tensors.items() if each is not None}
    save_file(tensors, folder / name, metadata={"format": "pt"})


def save_shards(folder, tensors):
    files = {name: f"part_{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save(folder, {name: each for name, each in tensors.items() if files[name] == file}, file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def logits(runner):
    return generate(runner, [Request(random_prompt(50), 1)])[0].logits[0]


def assert_as_transformers(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        expected = model(torch.tensor([random_prompt(50)])).logits[0, -1]
    torch.testing.assert_close(logits(runner := start(folder)), expected, atol=5e-4, rtol=0)
    return runner.layout.model_fingerprint


def test_a_tied_config_with_its_own_head(folder):
    assert_as_transformers(configure(folder, tie_word_embeddings=True))
    head = stored()[EMBEDDINGS].clone()
    head[-1] += 1
    save(folder, stored() | {HEAD: head})
    assert_as_transformers(folder)


def test_a_tied_config_with_either_tensor_or_both(folder):
    configure(folder, tie_word_embeddings=True)
    embeddings, fingerprints = stored()[EMBEDDINGS], set()
    for changes in ({HEAD: None}, {HEAD: embeddings}, {HEAD: embeddings, EMBEDDINGS: None}):
        save(folder, stored() | changes)
        fingerprints.add(assert_as_transformers(folder))
    assert len(fingerprints) == 1


def test_a_missing_head_is_not_made_up(folder):
    save(folder, stored() | {HEAD: None})
    with pytest.raises(StartupError, match=r"lack lm_head\.weight"):
        start(folder)


def test_other_prefixes_shards_and_old_buffers_are_the_same_model(folder, caplog):
    original = assert_as_transformers(folder)
    for tensors in (
        {name.removeprefix("model."): each for name, each in stored().items()},
        {f"model.{name}": each for name, each in stored().items()},
        stored() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)},
    ):
        save(folder, tensors)
        assert assert_as_transformers(folder) == original
    (folder / SINGLE).unlink()
    save_shards(folder, stored())
    assert assert_as_transformers(folder) == original
    assert "has no place" not in caplog.text


def test_only_the_files_that_transformers_reads_count(folder):
    original = assert_as_transformers(folder)
    for name in ("consolidated.safetensors", "model.fp16.safetensors", "model-00001-of-00009.safetensors"):
        save(folder, stored(seed=1), name)
    save_shards(folder, stored(seed=1))
    assert assert_as_transformers(folder) == original
    (folder / SINGLE).rename(folder / "chosen.safetensors")
    assert assert_as_transformers(folder) != original
    assert_as_transformers(configure(folder, transformers_weights="chosen.safetensors"))


def test_a_tensor_with_two_values_is_refused(folder):
    (folder / SINGLE).unlink()
    save_shards(folder, stored())
    for file in ("part_0.safetensors", "part_1.safetensors"):
        save(folder, load_file(folder / file) | {NORM: torch.full([64], float(file[5]))}, file)
    with pytest.raises(StartupError, match=r"different values for model\.norm\.weight"):
        start(folder)
    save(folder, stored() | {"norm.weight": torch.ones(64)})
    with pytest.raises(StartupError, match=r"both model\.norm\.weight and norm\.weight"):
        start(folder)


def test_mixed_dtypes(folder):
    dtypes = (torch.float16, torch.bfloat16, torch.float64, torch.float32)
    save(folder, {name: each.to(dtypes[at % 4]) for at, (name, each) in enumerate(stored().items())})
    assert_as_transformers(folder)


def test_tensors_that_transformers_leaves_out_are_named(folder, caplog):
    extra = ("model.layers.0.self_attn.q_proj.bias", "model.layers.1.self_attn.k_norm.weight", "v_head.bias")
    save(folder, stored() | dict.fromkeys(extra, torch.ones(64)))
    assert_as_transformers(folder)
    (message,) = [each.getMessage() for each in caplog.records if each.name.startswith("node_runtime")]
    assert all(name in message for name in extra)


def test_an_adapter_beside_the_weights_is_refused(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    for load in (start, lambda folder: resolve_model(str(folder))):
        with pytest.raises(StartupError, match=r"adapter_config\.json.*--lora-modules"):
            load(folder)


def test_rope_scaling_never_discards_theta(folder):
    parameters = {"rope_type": "default", "rope_theta": 5e5}
    configure(folder, without=["rope_theta"], rope_parameters=parameters, rope_scaling=YARN)
    with pytest.raises(StartupError, match=r"rope_theta of 500000\.0 would be lost"):
        start(folder)
    assert_as_transformers(configure(folder, rope_theta=5e5))
    assert_as_transformers(
        configure(folder, ["rope_theta", "rope_scaling"], rope_parameters=parameters | YARN)
    )


def test_swapped_llama3_factors_are_refused(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 4.0, "high_freq_factor": 1.0}
    with pytest.raises(StartupError, match="high_freq_factor"):
        start(configure(shutil.copytree(tiny_model(), tmp_path / "model"), rope_scaling=rope))


def test_rope_scaling_never_discards_a_partial_rotation(tmp_path):
    parameters = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    folder = shutil.copytree(generic_model("phi3"), tmp_path / "model")
    configure(folder, model_type="olmo2", rope_parameters=parameters, rope_scaling=YARN)
    with pytest.raises(StartupError, match=r"partial_rotary_factor of 0\.5 would be lost"):
        start(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mistral", "sliding_window": 8, "head_dim": 16}
        | {"layer_types": ["full_attention", "sliding_attention"]},
        {"model_type": "mistral", "sliding_window": 8, "attention_bias": True, "mlp_bias": True},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.5}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 32},
        {
            "sliding_window": 8,
            "attention_multiplier": 3.0,
            "final_logit_softcapping": 2.0,
            "pretraining_tp": 2,
        },
    ],
    ids=str,
)
def test_config_keys_mean_what_they_mean_to_transformers(folder, changes):
    assert_as_transformers(configure(folder, **changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"is_causal": False}, "both directions"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ({"transformers_weights": "../model.safetensors"}, "outside itself"),
        ({"architectures": ["OwnForCausalLM"], "auto_map": {"AutoModel": "own.Model"}}, "OwnForCausalLM"),
    ],
    ids=str,
)
def test_config_keys_that_cannot_be_honoured_are_refused(folder, changes, cause):
    with pytest.raises(StartupError, match=cause):
        start(configure(folder, **changes))


@pytest.mark.parametrize(("kind", "name"), [("exaone", "ExaoneForCausalLM"), ("phimoe", "PhiMoEForCausalLM")])
def test_a_model_that_transformers_took_in_loads_under_its_published_name(tmp_path, kind, name):
    from transformers import CONFIG_MAPPING

    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    settings = dict(GENERIC_MODELS["olmo2"])
    if kind == "phimoe":
        rope = GENERIC_MODELS["phi3"]["rope_parameters"] | {"original_max_position_embeddings": 128}
        settings |= {
            "rope_parameters": rope | {"short_mscale": 1.2, "long_mscale": 1.3},
            "lm_head_bias": True,
        }
    save_random_model(tmp_path, kind, settings)
    assert_as_transformers(configure(tmp_path, architectures=[name], auto_map={"AutoConfig": "own.Config"}))


def test_one_changed_number_changes_the_fingerprint(folder):
    original, tensors = start(folder).layout.model_fingerprint, stored()
    embeddings = tensors[EMBEDDINGS].clone()
    embeddings[501, 7] += 1e-3
    save(folder, tensors | {EMBEDDINGS: embeddings})
    assert start(folder).layout.model_fingerprint != original


def test_writing_over_the_files_does_not_change_a_running_model(folder):
    before = logits(runner := start(folder))
    with (folder / SINGLE).open("r+b") as file:
        file.write((tiny_model(seed=1) / SINGLE).read_bytes())
    assert torch.equal(logits(runner), before)


def test_files_that_are_swapped_during_the_load_are_refused(folder):
    def swap(phrase):
        if phrase.startswith("loading weights"):
            shutil.copy2(tiny_model(seed=1) / SINGLE, folder / "new")
            (folder / "new").replace(folder / SINGLE)

    with pytest.raises(StartupError, match="changed while it was loading"):
        ModelRunner(folder, EngineSettings(threads=1, kv_blocks=8), swap)
