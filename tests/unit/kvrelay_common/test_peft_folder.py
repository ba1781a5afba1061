"""Reading adapters as peft writes them, and refusing the rest."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay_common.lora.image import read_image
from kvrelay_common.lora.peft_folder import CONFIG_FILE, WEIGHTS_FILE, PeftFolder
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import Reason, RelayError, StartupError
from tests.support.lora_adapters import adapter, save_adapter
from tests.support.tiny_models import tiny_model


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(adapter(tiny_model(), "qv"), tmp_path / "allowed" / "adapter")


def image_of(folder, allowed=None):
    with PeftFolder(folder, allowed).opened() as files:
        return b"".join(files.image())


def edit_config(folder, encoding="utf-8", **changes):
    config = json.loads((folder / CONFIG_FILE).read_bytes()) | changes
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=4), encoding, newline="\r\n")


def edit_weights(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / WEIGHTS_FILE).items()}
    save_file(change(tensors), folder / WEIGHTS_FILE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_image_has_the_tensors_and_their_scales(folder, dtype):
    edit_weights(folder, lambda tensors: {name: each.to(dtype) for name, each in tensors.items()})
    saved, modules = (
        load_file(folder / WEIGHTS_FILE),
        list(read_image(memoryview(bytearray(image_of(folder))))),
    )
    assert [(each.name, each.rank, each.scale) for each, _ in modules] == [
        (f"model.layers.1.self_attn.{name}", 3, 2.0) for name in ("q_proj", "v_proj")
    ]
    for module, tensors in modules:
        for half, content in zip("AB", tensors, strict=True):
            expected = saved[f"base_model.model.{module.name}.lora_{half}.weight"]
            assert torch.equal(torch.frombuffer(content, dtype=dtype), expected.flatten())


def test_only_what_is_computed_changes_the_image(folder):
    first = image_of(folder)
    for encoding in ("utf-8-sig", "utf-16"):
        edit_config(folder, encoding, target_modules=["v_proj", "q_proj"], lora_dropout=0.1)
        assert image_of(folder) == first
    edit_config(folder, lora_alpha=7)
    assert image_of(folder) != first


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "biases"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embeddings"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [1], "task_type": "CAUSAL_LM"}, "activated LoRA"),
    ],
    ids=str,
)
def test_variants_of_pefts_are_refused_by_name(tmp_path, options, words):
    save_adapter(tiny_model(), tmp_path, **{"target_modules": ["q_proj"], **options})
    with pytest.raises(RelayError, match=f"{words}.*not supported"):
        image_of(tmp_path)


def _renamed(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda it: edit_config(it, peft_type="IA3"), "peft_type IA3"),
        (lambda it: edit_config(it, task_type="SEQ_CLS"), "SEQ_CLS"),
        (lambda it: edit_config(it, target_parameters=["experts.down_proj"]), "experts"),
        (lambda it: edit_config(it, use_next_years_variant=True), "use_next_years_variant"),
        (lambda it: edit_config(it, r=4), "rank 3 in .* says 4"),
        (lambda it: edit_config(it, r=0), "not valid"),
        (lambda it: edit_config(it, alpha_pattern={"(": 1}), "not valid"),
        (lambda it: (it / CONFIG_FILE).write_text("[]x"), "damaged adapter_config.json"),
        (lambda it: edit_weights(it, _renamed("self_attn", "mlp.experts.3")), "routed experts"),
        (lambda it: edit_weights(it, _renamed("lora_B", "other")), "neither"),
        (lambda it: edit_weights(it, _renamed("q_proj.lora_B", "k_proj.lora_B")), "no pair"),
        (
            lambda it: edit_weights(it, lambda tensors: {k: (v / 0).bfloat16() for k, v in tensors.items()}),
            "NaN",
        ),
        (lambda it: edit_weights(it, lambda tensors: {k: v.long() for k, v in tensors.items()}), "I64"),
        (lambda it: edit_weights(it, lambda tensors: {}), "changes nothing"),
        (lambda it: os.truncate(it / WEIGHTS_FILE, 900), "cut short"),
        (lambda it: (it / WEIGHTS_FILE).write_text("version https://git-lfs"), "Git LFS"),
        (lambda it: (it / WEIGHTS_FILE).rename(it / "adapter_model.bin"), "pickled"),
        (lambda it: ((it / WEIGHTS_FILE).unlink(), os.mkfifo(it / WEIGHTS_FILE)), "not a plain file"),
        (shutil.rmtree, "has no adapter_config.json"),
    ],
)
def test_bad_files_are_refused_with_their_cause(folder, damage, words):
    damage(folder)
    with pytest.raises(RelayError, match=words):
        image_of(folder)


def test_no_path_leads_out_of_the_allowed_folders(folder, tmp_path):
    allowed, outside = folder.parent, shutil.copytree(folder, tmp_path / "allowed-too")
    (allowed / "escape").symlink_to(outside)
    (allowed / "alias").symlink_to(folder)
    (tmp_path / "door").symlink_to(allowed)
    linked = shutil.copytree(folder, allowed / "linked")
    (linked / WEIGHTS_FILE).unlink()
    (linked / WEIGHTS_FILE).symlink_to(outside / WEIGHTS_FILE)
    for path in (outside, allowed / ".." / outside.name, allowed / "escape", linked, tmp_path / "missing"):
        with pytest.raises(RelayError, match="outside") as caught:
            image_of(path, [allowed])
        assert caught.value.reason is Reason.FORBIDDEN
    with pytest.raises(RelayError, match="outside"):
        image_of(folder, [])
    assert image_of(allowed / "alias", [tmp_path / "door"]) == image_of(folder)


@pytest.mark.parametrize(
    "given",
    [
        ("a=/x", "b=y=z"),
        '["a=/x", "b=y=z"]',
        {"a": "/x", "b": "y=z"},
        ['{"name": "a", "path": "/x", "base_model_name": "m"}', {"name": "b", "path": "y=z"}],
    ],
)
def test_the_spellings_of_lora_modules(given):
    assert read_settings(lora_modules=given).lora_modules == {"a": "/x", "b": "y=z"}


@pytest.mark.parametrize("given", ["a", "a=", "=x", ("a=x", "a=y"), "{", {"a": 1}])
def test_bad_lora_modules(given):
    with pytest.raises(StartupError, match="--lora-modules"):
        read_settings(lora_modules=given)
