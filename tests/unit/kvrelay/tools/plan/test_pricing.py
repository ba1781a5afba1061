"""Steps that are priced from a configuration, and the plans that are made from them."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.launch.cluster_file import read_cluster_file
from kvrelay.tools.gpus import GPUS
from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.pricing.layouts import LayoutPricer, price_layouts, read_architecture
from kvrelay.tools.plan.pricing.rates import Rates, fitted_rates
from kvrelay.tools.plan.profiles import find_profile
from kvrelay.tools.plan.report import Report
from kvrelay.tools.plan.search import Plan
from kvrelay.tools.plan.setup import Conditions, PoolSizes
from kvrelay.tools.plan.simulator.record import Record
from kvrelay.tools.plan.sizing import Sizing
from kvrelay_common.cost_model.cache_shape import GroupSize
from kvrelay_common.cost_model.profile import read_profile, write_profile
from kvrelay_common.parallel import ParallelLayout
from kvrelay_common.presets import PRESETS
from kvrelay_common.settings.cluster import ServeSettings, read_settings
from kvrelay_proto.errors import RelayError
from node_runtime.models.loader import QUANT_METHODS
from tests.support.h100_costs import H100_PROFILE

H100 = Rates(GPUS["h100"], 50e9, fitted_rates())
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_hidden_layers": 80,
}


def priced(model, layout=None, rates=H100, **more):
    settings, layout = read_settings(model=model, **more), layout or ParallelLayout()
    return LayoutPricer(read_architecture(settings), settings, rates, layout.tensor).profile(layout)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kvrelay.tools.plan.search._FEWEST_JUDGED", 30)
    monkeypatch.setattr("kvrelay.tools.plan.search._RATING_REQUESTS", 60)
    monkeypatch.setattr("kvrelay.tools.plan.search._RATING_EFFORT", 0)
    monkeypatch.setattr("kvrelay.tools.plan.shortlist._UNSPLIT_SETUPS", 2)
    monkeypatch.setattr("kvrelay.tools.plan.shortlist._SPLIT_SETUPS", 2)
    monkeypatch.setattr("kvrelay.tools.plan.contest._FINALISTS", 0)
    monkeypatch.setattr("kvrelay.tools.plan.search._RATING_PRECISION", 1.15)
    monkeypatch.setattr("kvrelay.tools.plan.run_length._TARGETS_A_SIZING", 5)
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["llama-3.1-8b"] | LLAMA_70B))
    return lambda line: CliRunner().invoke(app, ["plan", *line.split()], catch_exceptions=False)


@pytest.mark.parametrize("model", ["llama-3.1-8b", "qwen3-8b"])
def test_prices_are_near_a_measured_profile(model):
    found, measured = priced(model), find_profile(f"h100-{model}")
    assert found.kv_blocks == pytest.approx(measured.kv_blocks, rel=0.03)
    for step in (1, 1, 256), (32, 32, 32 * 1152), (256, 256, 256 * 1152), (4096, 1, 0, 4096 * 2048):
        assert found.costs.step_seconds(*step) == pytest.approx(measured.costs.step_seconds(*step), rel=0.15)


def test_every_format_has_its_rates():
    wanted = {
        f"{kernel}/{name}" for kernel in ("linear", "experts") for name in (*QUANT_METHODS, "unquantized")
    }
    assert wanted <= fitted_rates().kernels.keys()


def test_a_rank_costs_what_a_model_of_its_shape_does_and_its_all_reduces():
    share = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "intermediate_size": 3584}
    alone = priced("llama-3.1-8b", hf_overrides=share | {"vocab_size": 128256 // 4})
    rank = priced("llama-3.1-8b", ParallelLayout(tensor=4))
    all_reduces = 2 * 32 * H100.collective_seconds("all_reduce", 64 * 4096 * 2, 4)
    assert rank.costs.gemm_seconds(64) == pytest.approx(alone.costs.gemm_seconds(64) + all_reduces)
    assert (rank.weight_bytes, rank.costs.context_seconds) == (
        alone.weight_bytes,
        alone.costs.context_seconds,
    )


def test_replicas_share_the_experts_and_hold_a_latent_cache_once():
    tensor = priced("glm-4.7-flash", ParallelLayout(tensor=4))
    data = priced("glm-4.7-flash", ParallelLayout(data=4, expert_parallel=True))
    assert data.in_lockstep and not tensor.in_lockstep
    assert tensor.weight_bytes < data.weight_bytes < 1.25 * tensor.weight_bytes
    assert 3.5 < 4 * data.tokens_held / tensor.tokens_held < 4


def test_an_mtp_head_takes_room_unless_either_pool_cannot_have_one():
    tensor, stages = (
        priced("glm-4.7-flash", layout, hf_overrides={"num_nextn_predict_layers": 1})
        for layout in (ParallelLayout(tensor=2), ParallelLayout(pipeline=2))
    )
    plain = tensor.without_mtp
    assert 1.01 < tensor.weight_bytes / plain.weight_bytes < 1.04 and stages.without_mtp is None
    assert tensor.block_bytes / plain.block_bytes == pytest.approx(48 / 47, rel=0.01)
    conditions, load = Conditions(Targets(1000, 50), 400), Workload.of_fixed_lengths(2, 10, 10, 0, 1)
    decode_profiles = [conditions.set_up(load, tensor, each)[0].profile for each in (None, tensor, stages)]
    assert decode_profiles == [tensor, tensor, plain]


def test_the_largest_cache_group_sets_the_size_of_a_block():
    groups = (GroupSize(1000), GroupSize(3000, window=128))
    assert H100_PROFILE.model_copy(update={"cache_groups": groups, "block_size": 16}).block_bytes == 48000


def test_a_slow_network_costs_only_the_nodes_that_span_hosts():
    def seconds(hosts, link):
        layout = ParallelLayout(data=8, expert_parallel=True, hosts=hosts)
        return priced("qwen3-30b-a3b", layout, Rates(H100.gpu, link, H100.fitted)).costs.gemm_seconds(64)

    assert seconds(1, 1e9) == seconds(1, 50e9) < seconds(2, 50e9) < seconds(2, 1e9) / 2


def test_only_layouts_that_fit_are_offered_and_each_can_be_saved(tmp_path):
    profiles = price_layouts(read_settings(model="llama-3.1-8b", hf_overrides=LLAMA_70B), H100, True)
    fewest = {each: min(p.devices for p in profiles if p.quantization == each) for each in (None, "fp8")}
    assert fewest[None] == 2 >= fewest["fp8"] and {each.kv_cache_dtype for each in profiles} == {
        "auto",
        "fp8",
    }
    write_profile(profiles[-1], tmp_path / "priced.json")
    assert read_profile(tmp_path / "priced.json") == profiles[-1]


def test_a_configuration_gives_a_plan_a_cluster_file_and_a_picture(plan, tmp_path):
    load = "--model config.json --input-len 8000 --output-len 40 --requests 40 --itl-slo-ms 20"
    found = json.loads(plan(f"{load} --rate 3 --json -o c.yaml --plot p.svg").stdout)
    pools = found["pools"].values()
    assert found["priced"] and found["share_on_target"] >= 0.9
    assert found["gpus"] == sum(each["gpus"] for each in pools) >= 6  # its prompts alone keep 5 GPUs busy
    assert all(each["weights_gib"] + each["cache_gib"] < 79 * 0.94 for each in pools)
    settings = ServeSettings(**read_cluster_file(tmp_path / "c.yaml"))
    assert settings.layout_of("decode").tensor == found["pools"]["decode"]["layout"]["tensor"]
    assert "a second a user" in (tmp_path / "p.svg").read_text()

    most = json.loads(plan(f"{load} --gpus {2 * found['gpus']} --json").stdout)
    assert 5 < most["requests_per_s"] < 15 and most["share_on_target"] >= 0.9
    assert most["prompt_nodes"] and 0 < most["unsplit_requests_per_s"] < 15 and most["unsplit_layout"]
    short = plan(f"{load} --rate 3 --gpus 4")
    assert short.exit_code == 1 and "No size within 4 GPUs" in short.stdout
    assert "Raise --itl-slo-ms" in plan(f"{load} --rate 3 --itl-slo-ms 2").stdout


def test_a_cluster_file_asks_for_no_length_that_a_pool_may_not_hold():
    def written(prompt_blocks):
        decode = priced("qwen3-8b")
        prompt = decode.model_copy(update={"kv_blocks": prompt_blocks})
        load = Workload.of_fixed_lengths(2, 10, 10, 0, 1)
        setup, _ = Conditions(Targets(1000, 50), 400).set_up(load, decode, prompt)
        sizing = Sizing(setup, PoolSizes(1, 1, "auto"), Record(2), False, "auto")
        return yaml.safe_load(Report(Plan(sizing, load), 0, None, hf_overrides={"a": 1}).cluster_file())

    assert written(10_000).items() >= {"max_model_len": 40960, "hf_overrides": {"a": 1}}.items()
    assert "max_model_len" not in written(40960 // 16)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--model config.json --gpu a100", "only h100 and h200"),
        ("--model config.json --gpus 1", "smallest such cluster takes 2"),
        (
            "--model config.json --input-len 5 --output-len 5 --rate 1 --prompt-nodes 1 --decode-nodes 1",
            "--gpus",
        ),
        ("steps config.json", "not from `kvrelay bench"),
    ],
)
def test_bad_flags_are_refused(plan, line, words):
    with pytest.raises(RelayError, match=words):
        plan(line)


def test_timed_steps_are_compared_with_their_prices(plan, tmp_path):
    seconds = priced("qwen3-8b").costs.step_seconds(32, 32, 32 * 1000)
    figure = {"description": "Decode", "value": 32 / seconds / 1.25, "details": {"step": [32, 1000, 1]}}
    results = {
        "format": "kvrelay-bench",
        "machine": {"device": "NVIDIA H100"},
        "settings": {"model": "qwen3-8b"},
    }
    (tmp_path / "r.json").write_text(json.dumps(results | {"figures": [figure]}))
    found = json.loads(plan("steps r.json --json").stdout)
    assert not found["within_bounds"] and found["figures"][0]["error"] == pytest.approx(-0.2)
