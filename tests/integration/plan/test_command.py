import dataclasses
import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.launch.cluster_file import read_cluster_file
from kvrelay.tools.plan.profiles import find_profile, shipped_profiles
from kvrelay.tools.plan.study import cache
from kvrelay_common.cost_model.profile import write_profile
from kvrelay_common.settings.cluster import ServeSettings
from kvrelay_proto.errors import RelayError, StartupError
from tests.support.h100_costs import H100_COSTS, H100_PROFILE

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
# A node computes 8.9 such prompts a second.
LONG_PROMPTS = "--input-len 4096 --output-len 2 --ttft-slo-ms 1000 --itl-slo-ms 50"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kvrelay.tools.plan.curve._FEWEST_JUDGED", 50)
    monkeypatch.setattr("kvrelay.tools.plan.curve._USUAL_SECONDS", 2.5)
    monkeypatch.setattr("kvrelay.tools.plan.curve_part._PRECISION", 1.1)
    monkeypatch.setattr("kvrelay.tools.plan.study.cell._JUDGED_SECONDS", 1)
    monkeypatch.setattr("kvrelay.tools.plan.run_length._TARGETS_A_RUN", 3)
    write_profile(H100_PROFILE, tmp_path / "h100.json")
    return lambda line: CliRunner().invoke(
        app, ["plan", *line.split(), "--profile", "h100.json"], catch_exceptions=False
    )


def test_it_finds_the_smallest_pools_and_writes_their_cluster_file(run, tmp_path):
    load = f"{LONG_PROMPTS} --rate 22 --requests 200 --split always --json"
    found = json.loads(run(f"{load} -o cluster.yaml --plot goodput.svg").stdout)
    assert (found["prompt_nodes"], found["decode_nodes"], found["bottleneck"]) == (3, 1, "prompt")
    assert found["first_token_ms"]["p90"] <= 1000
    rates = [point["requests_per_s"] for point in found["goodput"]]
    assert rates == sorted(rates) and len(rates) == 3
    written = read_cluster_file(tmp_path / "cluster.yaml")
    assert (written["prompt_nodes"], written["decode_nodes"], written["split"]) == ("3", "1", "always")
    assert "Simulated" in (tmp_path / "goodput.svg").read_text()

    smaller = run(f"{load} --prompt-nodes 2 --decode-nodes 1")
    assert "missed with 2 prompt nodes and 1 decode node" in json.loads(smaller.stdout)["verdict"]
    short = run(f"{load} --gpus 3")
    assert short.exit_code == 1
    assert json.loads(short.stdout)["verdict"].startswith("No size within 3 GPUs")


@pytest.mark.parametrize("split", ["auto", "always"])
def test_always_splitting_is_chosen_only_where_it_saves_a_node(run, tmp_path, monkeypatch, split):
    if split == "always":  # `auto` then keeps every prompt on the decode nodes, whose steps miss the target
        monkeypatch.setattr("coordinator.routing.router._TINY_PROMPT_TOKENS", 512)
    write_profile(find_profile("h100-qwen3-30b-a3b"), tmp_path / "h100.json")
    load = "--input-len 512 --output-len 256 --rate 10 --itl-slo-ms 10 --no-curve --gpus 5"
    ending = ", with --split always." if split == "always" else "."
    assert f"are 1 prompt node and 4 decode nodes{ending}" in run(f"{load} -o c.yaml").stdout
    assert read_cluster_file(tmp_path / "c.yaml")["split"] == split


def test_each_pool_may_have_its_own_profile(run, tmp_path):
    costs = dataclasses.replace(
        H100_COSTS, curve_seconds=tuple(each / 3 for each in H100_COSTS.curve_seconds)
    )
    wide = H100_PROFILE.model_copy(update={"devices": 4, "costs": costs, "step_tokens": 4096})
    write_profile(wide, tmp_path / "wide.json")
    load = f"{LONG_PROMPTS} --rate 30 --requests 100 --split always --no-curve --json"
    found = json.loads(run(f"{load} --prompt-profile wide.json -o c.yaml").stdout)
    assert (found["prompt_nodes"], found["decode_nodes"], found["gpus"]) == (2, 1, 9)
    settings = ServeSettings(**read_cluster_file(tmp_path / "c.yaml"))
    assert (settings.prompt_tensor_parallel_size, settings.tensor_parallel_size) == (4, 1)
    assert settings.pools.prompt.max_num_batched_tokens == 4096


def test_without_a_rate_it_finds_what_one_gpu_serves(run):
    found = json.loads(run(f"{LONG_PROMPTS} --gpus 1 --requests 100 --json").stdout)
    assert found["gpus"] == 1 and 6 < found["requests_per_s"] < 10


def test_a_higher_share_on_target_takes_more_gpus(run):
    load = f"{LONG_PROMPTS} --rate 7 --requests 200 --ttft-slo-ms 400 --split never --no-curve --json"
    half, all_ = (json.loads(run(f"{load} --on-target {share}").stdout) for share in (0.5, 1))
    assert (half["gpus"], all_["gpus"], all_["share_on_target"]) == (1, 2, 1)


def test_a_light_trace_is_never_split_and_long_requests_are_counted_apart(run, tmp_path):
    rows = "".join(f"{second},{40_000 if second == 3 else 500},20\n" for second in range(20))
    (tmp_path / "trace.csv").write_text(HEADER + rows)
    text = run("--trace trace.csv --max-model-len 32768 --gpus 1 --ttft-slo-ms 200").stdout
    assert "Never splitting is best" in text and "is 1 decode node." in text
    assert "Left out: 1 request of over 32,768 tokens" in text


def test_never_splitting_is_called_best_only_after_a_comparison(run):
    load = "--input-len 512 --output-len 2 --rate 1 --requests 20 --json"
    verdicts = [
        json.loads(run(f"{load} --no-curve --split {each}").stdout)["verdict"] for each in ("auto", "never")
    ]
    assert [each.partition(" the ")[0] for each in verdicts] == [
        "Splitting saves no node:",
        "Without splitting,",
    ]


@pytest.mark.parametrize(
    "load",
    [
        # The streams outlast the arrivals. Together they need 1.6 times the node's KV.
        "--input-len 64 --output-len 2000 --rate 3 --requests 12",
        # The node is 20% short, and its queue takes over a minute to reach the target.
        "--input-len 4096 --output-len 2 --rate 11 --requests 100 --ttft-slo-ms 10000",
    ],
)
def test_a_short_load_is_repeated_until_an_overload_shows(run, tmp_path, load):
    small = {"kv_blocks": 30_000 // H100_PROFILE.block_size}
    write_profile(H100_PROFILE.model_copy(update=small), tmp_path / "h100.json")
    found = json.loads(run(f"{load} --split never --gpus 1 --no-curve --json").stdout)
    assert found["repeated"] and not found["meets_targets"] and "within 1 GPU meets" in found["verdict"]


def test_a_link_that_is_too_slow_for_one_request_is_named(run):
    result = run(f"{LONG_PROMPTS} --rate 1 --requests 20 --split always --link-gbps 1 --json")
    assert "Raise --link-gbps" in json.loads(result.stdout)["verdict"]


def test_the_cluster_file_of_an_fp8_profile_serves_in_fp8(run, tmp_path):
    fp8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    write_profile(H100_PROFILE.model_copy(update=fp8), tmp_path / "h100.json")
    run(f"{LONG_PROMPTS} --rate 1 --requests 20 --no-curve -o cluster.yaml")
    settings = ServeSettings(**read_cluster_file(tmp_path / "cluster.yaml"))
    assert (settings.quantization, settings.kv_cache_dtype, settings.dtype) == ("fp8", "fp8", "bfloat16")


@pytest.mark.parametrize("flag", ["--ttft-slo-ms", "--itl-slo-ms"])
def test_a_target_beyond_the_hardware_is_named(run, flag):
    result = run(f"{LONG_PROMPTS} --rate 1 --requests 20 {flag} 3 --json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["meets_targets"], found["prompt_nodes"]) == (1, False, None)
    assert found["verdict"].startswith("No size can meet") and flag in found["verdict"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--input-len 5", "give --trace FILE"),
        (f"{LONG_PROMPTS} --rate nan", "--rate is nan"),
        (f"{LONG_PROMPTS} --rate 1 --link-gbps 0", "--link-gbps is 0"),
        (f"{LONG_PROMPTS} --rate 1 --itl-slo-ms -1", "--itl-slo-ms is -1"),
        (f"{LONG_PROMPTS} --rate 1 --max-model-len 100", "every request is longer than the 100"),
        (f"{LONG_PROMPTS} --rate 1 --gpus 1 --split always", "takes 2"),
        (f"{LONG_PROMPTS} --rate 1 -o missing/cluster.yaml", "cannot write"),
        (f"{LONG_PROMPTS} --rate 1 --decode-nodes 2", "give both"),
        (f"{LONG_PROMPTS} --rate 1 --prompt-nodes 2 --decode-nodes 1 --split never", "uses no prompt node"),
        (f"{LONG_PROMPTS} --rate 1 --on-target 90", "such as 0.9"),
        (f"{LONG_PROMPTS} --rate 1 --gpu h200", "--gpu needs --model"),
        (f"{LONG_PROMPTS} --rate 1 --model qwen3-8b", "Give only one"),
        (f"{LONG_PROMPTS} --rate 1 --prompt-profile h100-qwen3-8b", "KV cannot pass"),
        ("--gpus 2 study a --ttft-slo-ms 1", "--gpus stands before `study`"),
        ("study a b c --ttft-slo-ms 1 --ttft-slo-ms 2", "once for each of the 3 loads"),
    ],
)
def test_bad_flags_are_refused(run, line, words):
    with pytest.raises((RelayError, StartupError), match=words):
        run(line)


def test_a_study_goes_on_from_its_cache_until_the_code_changes(run, tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.tools.plan.study.cell._LEAD_IN_SECONDS", 0.5)
    lines = (
        {"timestamp": 100 * each, "input_length": 8192, "output_length": 2, "hash_ids": [each % 5] * 12}
        for each in range(40)
    )
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    study = "study trace.jsonl --ttft-slo-ms 500 --itl-slo-ms 50 --gpus 2 --json"
    assert run(f"{study} --seconds 1e-6").exit_code == 3
    first = run(f"{study} --plot study.svg").stdout
    (cell,) = json.loads(first)["cells"]
    assert cell["requests"] == 20 and cell["least_loaded"]["requests_per_s_per_gpu"] > 0
    # Its outputs are two tokens long, so a decode node that computes no prompts is nearly wasted.
    assert cell["auto"]["requests_per_s_per_gpu"] > 1.5 * cell["always"]["requests_per_s_per_gpu"] > 0
    assert "Simulated" in (tmp_path / "study.svg").read_text()
    assert run(f"{study} --seconds 1e-6").stdout == first
    monkeypatch.setattr(cache, "_SOURCES", cache._SOURCES[1:])
    assert run(f"{study} --seconds 1e-6").exit_code == 3


@pytest.mark.parametrize("name", shipped_profiles())
def test_each_shipped_profile_is_of_its_preset(name):
    profile = find_profile(name.upper())
    assert name == f"h100-{profile.model}" and "H100" in profile.hardware and profile.median_error


def test_the_planner_loads_no_torch():
    modules = "kvrelay.tools.plan.report, kvrelay.tools.plan.study.run"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
