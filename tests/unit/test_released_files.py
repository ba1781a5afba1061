"""Files of the last release still open, and today's output keeps their keys and types."""

import json
import sys
import time
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.tools.bench.peers.servers import ServerSpec, ServerSpecs, run_server
from kvrelay.tools.doctor import environment
from kvrelay_common.cost_model.profile import read_profile, write_profile

SUPPORT = Path(__file__).parents[1] / "support"
RELEASED = SUPPORT / "released"
PLANNED = ("--profile", RELEASED / "costs.json", "--itl-slo-ms", 200, "--gpus", 2)
STAND_IN = ServerSpec(
    "stand-in", "", Path(sys.executable), "aiohttp", (str(SUPPORT / "stand_in_server.py"), "--word", "a")
)


def released(name):
    return json.loads((RELEASED / name).read_text())


def kvrelay(*arguments):
    run = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert run.exit_code == 0, run.output
    return run.stdout


def leaves(value, path=""):
    """Each value that holds no other, under a path such as .figures[0].name."""
    if isinstance(value, dict) and value:
        for key, each in value.items():
            yield from leaves(each, f"{path}.{key}")
    elif isinstance(value, list) and value:
        for index, each in enumerate(value):
            yield from leaves(each, f"{path}[{index}]")
    else:
        yield path, value


def assert_keeps_values(today, old):
    assert dict(leaves(today)).items() >= dict(leaves(old)).items()


def assert_keeps_keys(today, old, path=""):
    """New keys are allowed. Each item of a list must be like the old list's first."""
    assert type(today) is type(old), path
    if isinstance(old, dict):
        assert not old.keys() - today.keys(), path
        for key in old:
            assert_keeps_keys(today[key], old[key], f"{path}.{key}")
    elif isinstance(old, list) and old:
        assert {type(each) for each in today} >= {type(each) for each in old}, path
        for each in today if isinstance(old[0], dict) else ():
            assert_keeps_keys(each, old[0], f"{path}[]")


def assert_same_format(today, old):
    assert (today["format"], today["version"]) == (old["format"], 1)
    assert_keeps_keys(today, old)


@pytest.mark.parametrize("today", [{"a": [{}]}, {"a": [{"b": "1"}]}, {"a": []}, {}])
def test_a_lost_key_or_a_changed_type_is_noticed(today):
    with pytest.raises(AssertionError):
        assert_keeps_keys(today, {"a": [{"b": 1}]})


@pytest.mark.parametrize("name", ["cluster.yaml", "planned-cluster.yaml"])
def test_a_cluster_file_opens_with_every_value(name):
    read = yaml.safe_load(kvrelay("config", "check", RELEASED / name))
    written = yaml.safe_load((RELEASED / name).read_text().replace("20000-20099", "[20000, 20099]"))
    assert read == written


def test_a_cost_profile_opens_with_every_value(tmp_path):
    profile = read_profile(RELEASED / "costs.json")
    assert (profile.model, profile.kv_blocks, profile.costs.curve_tokens[-1]) == ("tiny-llama", 256, 512)
    write_profile(profile, tmp_path / "costs.json")
    assert_keeps_values(json.loads((tmp_path / "costs.json").read_text()), released("costs.json"))


def test_a_checks_measurements_open_with_every_value_and_are_compared_again(tmp_path):
    saved = tmp_path / "check.json"
    report = json.loads(
        kvrelay("plan", "check", "--measurements", RELEASED / "check.json", "-o", saved, "--json")
    )
    assert_keeps_values(json.loads(saved.read_text()), released("check.json"))
    old = released("check-report.json")
    assert_keeps_keys(report, old)
    rows = [
        [(each["load"], each["figure"], each["measured"]) for each in side["figures"]]
        for side in (report, old)
    ]
    assert rows[0] == rows[1]


def test_a_plan_keeps_its_keys(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.tools.plan.curve._FEWEST_JUDGED", 20)
    monkeypatch.setattr("kvrelay.tools.plan.curve_part._PRECISION", 1.2)
    flags = ("--trace", RELEASED / "trace.csv", "--rate", 0.5, *PLANNED, "-o", tmp_path / "cluster.yaml")
    assert_same_format(json.loads(kvrelay("plan", *flags, "--json")), released("plan.json"))
    files = (tmp_path / "cluster.yaml", RELEASED / "planned-cluster.yaml")
    assert_keeps_keys(*(yaml.safe_load(file.read_text()) for file in files))


def test_a_study_keeps_its_keys(tmp_path):
    flags = (*PLANNED, "--ttft-slo-ms", 2000, "--length", 0.005, "--cache", tmp_path)
    today = json.loads(kvrelay("plan", "study", RELEASED / "trace.csv", *flags, "--json"))
    assert_same_format(today, released("study.json"))


def test_benchmark_results_keep_their_keys(tmp_path):
    model = ("--model", "stand-in", "--device", "cpu", "--prompt-nodes", 0, "--kv-blocks", 256)
    load = ("--input-len", 16, "--output-len", 4, "--requests", 6, "--rate", 50, "--text")
    with run_server(STAND_IN, tmp_path / "log") as server:
        while "Running on" not in (tmp_path / "log").read_text():
            server.check_alive()
            time.sleep(0.02)
        today = json.loads(kvrelay("bench", "load", "--url", server.url, *model, *load, "--json"))
    assert_same_format(today, released("bench.json"))


def test_a_comparison_keeps_its_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(ServerSpecs, "kvrelay", lambda *_: [STAND_IN])
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    (tmp_path / "config.json").write_text("{}")
    flags = ("--quick", "--repeats", 1, "--tests", "decode,prefill")
    kvrelay("compare", "--model", tmp_path, *flags, "--output", tmp_path)
    assert_same_format(json.loads((tmp_path / "results.json").read_text()), released("compare.json"))


def test_doctors_report_keeps_its_keys_and_findings(monkeypatch):
    monkeypatch.setattr(environment._Prober, "next_result", lambda _: (True, "works"))  # it would load torch
    today, old = json.loads(kvrelay("doctor", "--json")), released("doctor.json")
    assert_same_format(today, old)
    names = [{(each["group"], each["name"]) for each in side["findings"]} for side in (today, old)]
    assert names[0] >= names[1]
