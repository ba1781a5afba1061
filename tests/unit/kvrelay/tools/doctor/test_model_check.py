"""`kvrelay doctor --model`, against a node that has really loaded the model, and against published sizes."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.tools.doctor import environment, model_check
from kvrelay.tools.doctor.findings import ModelReport
from kvrelay.tools.doctor.model_devices import Card, find_devices
from kvrelay.tools.doctor.model_source import configuration_folder
from kvrelay_common.presets import PRESETS
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import StartupError
from tests.support.generic_models import generic_model
from tests.support.recurrent_variants import VARIANTS
from tests.support.runner_driver import cpu_runner
from tests.support.saved_models import saved_model
from tests.unit.node_runtime.models.test_drafters import DRAFTERS

LLAMA = PRESETS["llama-3.1-8b"]
LLAMA_70B = LLAMA | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
H100, H200 = "H100 80 GB", "H200 141 GB"


@pytest.fixture(autouse=True)
def without_cards(monkeypatch):
    """Gives the same answers on a machine that has a GPU."""
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


def written(folder, config, name="config.json", encoding="utf-8"):
    (folder / name).write_text(json.dumps(config), encoding=encoding)
    return folder / name


def judged(model, **flags):
    settings = read_settings(model=str(model), **flags)
    try:
        with configuration_folder(settings) as folder:
            return model_check.judge_model(folder, settings)
    except StartupError as error:
        return ModelReport.refusing(error)


def detail(report, name):
    return next(finding.detail for finding in report.findings if finding.name == name)


@pytest.mark.parametrize("path", ["fused", "generic"])
def test_the_sizes_are_those_of_a_node_that_has_the_weights(path, tmp_path):
    folder = saved_model(VARIANTS["qwen3.5-moe"]) if path == "fused" else generic_model("gemma2")
    shutil.copy(folder / "config.json", tmp_path)
    found, runner = judged(tmp_path).figures["devices"]["cpu"], cpu_runner(folder)
    assert (found["path"], found["weight_bytes"]) == (path, runner.memory_use().weights)
    held = runner.cache_sizes.blocks_held(4096) * runner.pool_plan.block_bytes
    assert found["cache_bytes_per_sequence"] > 0
    assert 4096 * found["cache_bytes_per_token"] + found["cache_bytes_per_sequence"] == held


@pytest.mark.parametrize(
    ("name", "key"), [("qwen3.5-moe", "mtp_num_hidden_layers"), ("deepseek v3.2", "num_nextn_predict_layers")]
)
def test_the_mtp_head_counts_where_a_node_would_load_it(name, key, tmp_path):
    folder = DRAFTERS[name]().target
    file = written(tmp_path, json.loads((folder / "config.json").read_text()) | {key: 1})
    found, runner = judged(file).figures["devices"]["cpu"], cpu_runner(folder, speculative_config={})
    assert found["weight_bytes"] == runner.memory_use().weights - runner.launcher.proposer._features.nbytes
    held = runner.cache_sizes.blocks_held(4096) * runner.pool_plan.block_bytes
    assert 4096 * found["cache_bytes_per_token"] + found["cache_bytes_per_sequence"] == held
    for flags in ({"speculative_config": {"method": "ngram"}}, {"decode_data_parallel_size": 2}):
        assert judged(file, **flags).figures["devices"]["cpu"]["weight_bytes"] < found["weight_bytes"]


@pytest.mark.parametrize(
    ("name", "billions", "token_kib", "sequence_mib"),
    [
        ("qwen3.5-27b", 27, 64, 144),
        ("qwen3.5-35b-a3b", 35, 20, 60),
        ("glm-4.7-flash", 30, 52.8, 0),
        ("gemma-3-27b", 27, 80, 416),
        ("gemma-4-26b-a4b", 26, 20, 200),
        ("gpt-oss-20b", 21, 24, 3),
        ("nemotron-3-nano", 31.6, 6, 46),
    ],
)
def test_a_preset_has_its_published_size(name, billions, token_kib, sequence_mib, tmp_path):
    settings = read_settings(dtype="bfloat16")
    folder = written(tmp_path, PRESETS[name]).parent
    found = model_check._Target(folder, settings, "cpu", find_devices(settings)[0]["cpu"]).figures()
    assert found["weight_bytes"] / 2e9 == pytest.approx(billions, rel=0.04)
    # The pool pads its blocks, most of all where heads are unequal.
    assert token_kib <= found["cache_bytes_per_token"] / 2**10 <= 1.2 * token_kib
    assert sequence_mib <= found["cache_bytes_per_sequence"] / 2**20 <= 1.1 * sequence_mib


def test_cards_follow_the_flags(tmp_path):
    file = written(tmp_path, LLAMA_70B)
    assert judged(file).figures["cards"] == {H100: 2, H200: 2}
    assert judged(file, max_model_len=131072).figures["cards"] == {H100: 4, H200: 2}
    in_fp8 = judged(file, quantization="fp8", kv_cache_dtype="fp8").figures
    assert in_fp8["cards"][H200] == 1
    assert in_fp8["devices"]["cuda"]["cache_bytes_per_token"] == 80 * 2 * 8 * 128
    assert in_fp8["devices"]["npu"] is None
    assert "3 ranks cannot share" in judged(file, tensor_parallel_size=3).refusal
    too_few = judged(file, device="cuda", tensor_parallel_size=2, gpu_memory_utilization=0.4)
    assert "Use --tensor-parallel-size 8" in too_few.refusal


def test_this_machines_cards_decide_only_if_their_kind_is_asked_for(tmp_path, monkeypatch):
    cards = [Card("L40S", "cuda", 45 << 30, count=2)]
    monkeypatch.setattr(model_check, "find_devices", lambda settings: (find_devices(settings)[0], cards))
    file = written(tmp_path, LLAMA_70B)
    assert not judged(file).refusal
    report = judged(file, device="cuda")
    assert report.figures["cards"] == {"L40S": 4}
    assert "This machine has only 2" in report.refusal


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "hqq quantisation"),
        ({"quantization_config": {"quant_algo": "MXFP8"}}, {}, "ModelOpt's MXFP8"),
        ({"model_type": "made_up"}, {}, "unknown to transformers"),
        ({"num_hidden_layers": 0}, {}, "my.json cannot be read"),
        ({}, {"max_model_len": 200_000}, "131072 positions"),
        ({}, {"hf_overrides": {"head_dim": 1024}, "device": "npu"}, "heads of 1024"),
    ],
)
def test_a_refusal_says_why(changes, flags, cause, tmp_path):
    assert cause in judged(written(tmp_path, LLAMA | changes, "my.json"), **flags).refusal


@pytest.mark.parametrize("config", [LLAMA, LLAMA | {"hidden_act": "gelu"}], ids=["fused", "generic"])
def test_modelopts_own_file_counts(config, tmp_path):
    file = written(tmp_path, config | {"num_hidden_layers": 1}, "llama-NVFP4_config.json")
    assert "Put its hf_quant_config.json beside it" in judged(file).refusal
    own = written(tmp_path, {"quantization": {"quant_algo": "NVFP4_AWQ"}}, "llama-NVFP4_hf_quant_config.json")
    for given in (file, own):
        report = judged(given)
        assert "ModelOpt's NVFP4_AWQ" in report.refusal
        assert "could be served" in detail(report, "16-bit copy")


def test_files_as_people_have_them(tmp_path):
    for encoding in ("utf-8-sig", "utf-16"):
        assert not judged(written(tmp_path, LLAMA, "my.json", encoding)).refusal
    assert "does not exist" in judged(tmp_path / "other.json").refusal
    assert "has no config.json" in judged(tmp_path).refusal
    assert "cannot be read" in judged(written(tmp_path, [LLAMA])).refusal
    written(tmp_path, LLAMA)
    written(tmp_path, {}, "adapter_config.json")
    assert "holds an adapter" in judged(tmp_path).refusal


def doctor(*flags, **variables):
    return CliRunner().invoke(app, ["doctor", *map(str, flags)], env=variables, catch_exceptions=False)


def test_the_command_gives_its_verdict_as_its_exit_status(tmp_path):
    run = doctor("--json", "--model", written(tmp_path, LLAMA), "--dtype", "bfloat16")
    report = json.loads(run.stdout)
    assert (run.exit_code, report["version"], report["ok"]) == (0, 1, True)
    assert report["model"]["devices"]["cpu"]["cache_bytes_per_token"] == 128 << 10
    run = doctor("--model", tmp_path / "other.json")
    assert run.exit_code == 1
    assert "FAILED" in run.stdout


def test_only_the_flag_asks_for_a_model(monkeypatch):
    monkeypatch.setattr(environment, "check_environment", list)
    run = doctor("--json", KVRELAY_MODEL="no/model", KVRELAY_QUANTIZATION="fp8")
    assert json.loads(run.stdout) == {"format": "kvrelay-doctor", "version": 1, "ok": True, "findings": []}
    with pytest.raises(StartupError, match="Add --model"):
        doctor("--verify", "--quantization", "fp8")
