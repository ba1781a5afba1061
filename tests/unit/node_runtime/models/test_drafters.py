"""A wrongly wired drafter still gives the right text, so its logits are compared with its definition."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay_proto.errors import StartupError
from tests.integration.families.test_split import CONFIGS
from tests.support.runner_driver import cpu_runner
from tests.support.speculation import mixed_requests, overlapping_runner
from tests.support.thread_ranks import cpu_ranks
from tests.support.tiny_drafters import (
    SMALL_VOCAB,
    TinyBlockDrafter,
    TinyEagle3,
    TinyMtp,
    assert_drafts_as_published,
    config_for,
)
from tests.support.tiny_models import tiny_model

SETTINGS = {"dtype": "float32", "kv_blocks": 256, "max_num_batched_tokens": 24, "max_model_len": 128}
REQUESTS = mixed_requests((37, 5, 14))
SMALL = {"draft_vocab_size": SMALL_VOCAB}


def target():
    return tiny_model(num_hidden_layers=3)


def mtp(name, **one_layer):
    config = CONFIGS[name]
    if "text_config" in config:
        kind = "Qwen3_5MoeForCausalLM" if "moe" in name else "Qwen3_5ForCausalLM"
        config = config["text_config"] | {
            "architectures": [kind],
            "model_type": f"{config['model_type']}_text",
        }
    return TinyMtp(config, **one_layer)


DRAFTERS = {
    "eagle3": lambda: TinyEagle3(target(), **SMALL, norm_before_residual=True),
    "eagle3.1": lambda: TinyEagle3(target(), "qwen3", fc_norm=True, norm_output=True),
    "eagle3 by its authors": lambda: TinyEagle3(
        target(), **SMALL, norm_before_fc=True
    ).as_its_authors_save_it(),
    "dflash": lambda: TinyBlockDrafter(target(), "dflash", sliding=True, **SMALL),
    "dflash by its authors": lambda: TinyBlockDrafter(target(), "dflash").as_its_authors_save_it(),
    "dspark": lambda: TinyBlockDrafter(target(), "dspark"),
    "dspark gated": lambda: TinyBlockDrafter(target(), "dspark", markov_head_type="gated", **SMALL),
    "qwen3.5": lambda: mtp("qwen3.5", layer_types=["full_attention"]),
    "qwen3.5-moe": lambda: mtp("qwen3.5-moe", layer_types=["full_attention"]),
    "deepseek v3": lambda: mtp("deepseek v3", first_k_dense_replace=0),
    "deepseek v3.2": lambda: mtp("deepseek v3.2", first_k_dense_replace=0),
    "glm-4.5": lambda: mtp("glm-4.5", first_k_dense_replace=0),
}


@pytest.mark.parametrize("name", DRAFTERS)
def test_drafts_as_published(name):
    drafter = DRAFTERS[name]()
    runner = overlapping_runner(drafter.target, speculative_config=config_for(drafter), **SETTINGS)
    assert_drafts_as_published(runner, drafter, REQUESTS, 14)


@pytest.mark.parametrize("name", ["eagle3", "dspark", "qwen3.5"])
def test_ranks_share_a_drafter(name):
    drafter = DRAFTERS[name]()
    with cpu_ranks(drafter.target, 2, speculative_config=config_for(drafter), **SETTINGS) as runner:
        runner.pipeline_depth = 2
        assert_drafts_as_published(runner, drafter, REQUESTS[:2], 8)


@pytest.mark.parametrize("name", ["qwen3.5", "deepseek v3"])
def test_an_fp8_model_drafts_with_a_copy_of_its_head_in_fp8(name):
    drafter = DRAFTERS[name]()
    runner = cpu_runner(
        drafter.target, speculative_config=config_for(drafter), quantization="fp8", **SETTINGS
    )
    states = torch.randn(5, runner.model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    exact, rounded = runner.model.head(states), runner.launcher.proposer.sampler.head(states, None)
    assert 0 < (rounded - exact).norm() < 0.06 * exact.norm()


def test_the_default_is_the_mtp_head_if_it_is_whole_and_else_lookup(caplog):
    def method(folder, **settings):
        speculation = cpu_runner(folder, speculative_config={}, **SETTINGS, **settings).speculation
        return speculation and speculation.method

    drafter = DRAFTERS["deepseek v3"]()
    assert [method(each) for each in (drafter.target, drafter.original, target())] == [
        "mtp",
        "ngram",
        "ngram",
    ]
    assert method(drafter.target, load_format="dummy") is None
    tensors = load_file(path := drafter.target / "model.safetensors")
    save_file({name: each.clone() for name, each in tensors.items() if "hnorm" not in name}, path)
    assert method(drafter.target) == "ngram" and "hnorm" in caplog.text


def test_a_drafter_is_a_part_of_a_node_s_identity():
    configs = [
        {"method": "ngram"},
        {"method": "none"},
        *(config_for(DRAFTERS[name]()) for name in ("eagle3", "eagle3.1")),
    ]
    lookup, *others = (cpu_runner(target(), speculative_config=each, **SETTINGS).layout for each in configs)
    assert lookup == others[0] and len({each.model_fingerprint for each in others}) == 3


@pytest.mark.parametrize(
    ("changes", "config", "words"),
    [
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, {}, r"layers \[1, 2, 9\], and the model has 3"),
        ({"draft_vocab_size": 100}, {}, "lm_head.weight .* has the shape"),
        ({"transformer_layer_config": {"hidden_size": 128}}, {}, "hidden_size is 128, and the model's 64"),
        ({"transformer_layer_config": None}, {}, "config.json cannot be read"),
        ({"speculators_model_type": "medusa"}, {}, "of type medusa"),
        ({}, {"method": "dflash"}, "its model is for eagle3"),
        ({}, {"method": "mtp"}, "has no MTP head"),
        ({}, {"model": "/no/such/folder"}, "--speculative-config.*no such folder"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_by_name(tmp_path, changes, config, words):
    drafter = DRAFTERS["eagle3"]()
    folder = shutil.copytree(drafter.folder, tmp_path / "drafter")
    (folder / "config.json").write_text(json.dumps(drafter.config | changes))
    with pytest.raises(StartupError, match=words):
        cpu_runner(target(), speculative_config={"model": str(folder), **config}, **SETTINGS)
