"""Models that run transformers' own modules, against transformers with its own attention."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from coordinator.frontend.tokenizer import ModelTokenizer
from kvrelay.launch import preflight
from kvrelay_proto.errors import StartupError
from node_runtime.settings import EngineSettings
from tests.support.generic_models import GENERIC_MODELS, config_only, generic_model
from tests.support.runner_driver import Request, generate, random_prompt
from tests.support.tiny_models import EOS_TOKEN_ID, VOCAB_SIZE, tiny_model
from tests.support.transformers_checks import (
    assert_same_as_transformers,
    assert_within_twice_transformers_error,
    edited,
    expected_logits,
    run_requests,
    start,
)


@pytest.mark.parametrize("kind", GENERIC_MODELS)
def test_logits_and_tokens_match(kind):
    assert_same_as_transformers(generic_model(kind), start(generic_model(kind)))


@pytest.mark.parametrize("kind", ["gemma2", "olmo2"])
def test_bfloat16_is_within_twice_transformers_own_error(kind):
    assert_within_twice_transformers_error(generic_model(kind), start(generic_model(kind), dtype="bfloat16"))


@pytest.mark.parametrize(
    "changes", [{"hidden_act": "gelu"}, {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}], ids=str
)
def test_a_llama_that_the_fused_family_cannot_compute_runs_too(changes):
    assert_same_as_transformers(tiny_model(**changes), start(tiny_model(**changes)))


def test_the_coordinator_reads_a_multimodal_config(tmp_path):
    folder = edited(generic_model("gemma3"), tmp_path)
    (folder / "generation_config.json").unlink()
    text = ModelTokenizer(folder)
    assert (text.vocab_size, text.eos_token_ids) == (VOCAB_SIZE, (EOS_TOKEN_ID, 0))
    # As published, Gemma 3's config.json leaves the vocabulary's size to transformers' default.
    assert ModelTokenizer(edited(folder, tmp_path / "bare", text_config={})).vocab_size == 262208


def test_longrope_ends_where_its_frequencies_would_change():
    folder = generic_model("phi3")
    runner = start(folder)
    assert runner.max_model_len == 128
    (request,) = generate(runner, [Request(random_prompt(126), 3)])
    expected = expected_logits(folder, request.prompt, request.tokens)
    torch.testing.assert_close(torch.stack(request.logits), expected, atol=2e-4, rtol=1e-4)
    with pytest.raises(StartupError, match=r"--max-model-len 129 .* 128"):
        start(folder, max_model_len=129)


@pytest.mark.parametrize("kind", ["gpt2", "gemma3"])
def test_dummy_weights_are_the_same_on_every_node(tmp_path, kind):
    shutil.copy(generic_model(kind) / "config.json", tmp_path)
    first, second = (run_requests(start(tmp_path, load_format="dummy"))[-1] for _ in range(2))
    assert torch.equal(torch.stack(first.logits), torch.stack(second.logits))
    assert first.logits[0].std() > 0.1


def test_the_smallest_node_passes_its_self_check():
    runner = start(generic_model("gemma2"), kv_blocks=2, max_num_seqs=1, max_num_batched_tokens=1)
    assert runner.max_model_len == 16
    with pytest.raises(StartupError, match=r"--kv-blocks 1 is too few: .* takes 2 blocks"):
        start(generic_model("gemma2"), kv_blocks=1)


def test_the_fingerprint_follows_settings_and_weights(tmp_path):
    folder = generic_model("granite")
    retrained = edited(folder, tmp_path / "retrained")
    weights = load_file(folder / "model.safetensors")
    save_file({name: each * 1.01 for name, each in weights.items()}, retrained / "model.safetensors")
    others = edited(folder, tmp_path / "copy"), edited(folder, tmp_path / "scaled", residual_multiplier=0.5)
    own, copy, scaled, changed = (
        start(each).layout.model_fingerprint for each in (folder, *others, retrained)
    )
    assert own == copy and len({own, scaled, changed}) == 3


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("mamba", {}, "state-space"),
        ("jamba", {}, "state-space"),
        ("minimax", {}, "linear_attention"),
        ("youtu", {}, "latent attention"),
        ("t5", {}, "encoder-decoder"),
        ("bert", {}, "is an encoder"),
        ("gemma2", {"architectures": ["Gemma2ForSequenceClassification"]}, "no head that generates"),
        ("gemma2", {"quantization_config": {"quant_method": "hqq"}}, "hqq quantisation"),
        ("gemma2", {"quantization_config": {"quant_method": "fp8"}}, "saved in FP8"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "both directions"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("bloom", {}, "attention interface"),
        ("gpt_oss", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "attention sinks"),
        ("llama4_text", {}, "chunked attention"),
        ("gemma3n_text", {}, "shares keys and values"),
        ("homemade", {"auto_map": {"AutoConfig": "own.Config"}}, "own code is never run"),
        ("olmo2", {"hidden_size": "wide"}, "cannot build a model .*hidden_size"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_from_its_config_alone(tmp_path, kind, settings, reason):
    with pytest.raises(StartupError, match=reason):
        start(config_only(tmp_path, kind, **settings))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"device": "npu"}, "--device npu"),
        ({"quantization": "fp8"}, "--quantization fp8"),
    ],
    ids=str,
)
def test_options_of_the_fused_models_are_refused(settings, words):
    with pytest.raises(StartupError, match=f"{words} is not supported for Olmo2ForCausalLM"):
        start(generic_model("olmo2"), **settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, r"lack model\.layers\.2"),
        ({"intermediate_size": 128}, r"\[64, 96\].*\[64, 128\]"),
    ],
    ids=str,
)
def test_weights_that_do_not_fit_the_config_are_named(tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        start(edited(generic_model("olmo2"), tmp_path, **changes))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("flaw", ["mixes tokens", "counts positions", "follows the longest"])
def test_the_self_check_refuses_what_no_setting_shows(monkeypatch, flaw, dtype):
    from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP, Olmo2RotaryEmbedding

    folder, mlp, rope = generic_model("olmo2"), Olmo2MLP.forward, Olmo2RotaryEmbedding.forward

    def flawed_rope(self, states, position_ids):
        if flaw == "counts positions":
            return rope(self, states, torch.arange(states.shape[1])[None])
        return rope(self, states, position_ids / (2 if position_ids.max() > 99 else 1))

    if flaw == "mixes tokens":
        monkeypatch.setattr(Olmo2MLP, "forward", lambda self, states: mlp(self, states.cumsum(1)))
    else:
        monkeypatch.setattr(Olmo2RotaryEmbedding, "forward", flawed_rope)
    with pytest.raises(StartupError, match=r"Olmo2ForCausalLM .* failed the self-check"):
        start(folder, dtype=dtype)


def test_what_only_a_trial_run_shows_is_refused_before_weights_are_read(monkeypatch):
    monkeypatch.setattr("node_runtime.models.transformers.probe._LARGEST_HEAD", 8)
    monkeypatch.delattr("node_runtime.models.transformers.loading._with_saved_weights")
    with pytest.raises(StartupError, match="heads of"):
        start(generic_model("olmo2"))


@pytest.mark.parametrize(("kind", "device"), [("olmo2", "cuda"), ("llama", "npu")])
def test_heads_that_a_device_lacks_are_refused_before_any_download(tmp_path, kind, device):
    folder = config_only(tmp_path, kind, head_dim=1024)
    with pytest.raises(StartupError, match="heads of 1024"):
        preflight._check_device(folder, EngineSettings(device=device), is_local=False)
