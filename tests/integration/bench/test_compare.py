import contextlib
import json
import sys
from pathlib import Path

import psutil
import pytest
import typer
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.tools.bench.peers.measures import gaps_since
from kvrelay.tools.bench.peers.servers import ServerSpec, ServerSpecs
from tests.support.commands import is_gone

STAND_IN = str(Path(__file__).parents[2] / "support" / "stand_in_server.py")


@pytest.fixture
def compare(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    common = ["compare", "--model", str(tmp_path), "--output", str(tmp_path / "found")]
    return lambda *flags: CliRunner().invoke(app, [*common, *flags])


def test_every_server_is_measured_whatever_became_of_the_last(compare, tmp_path, monkeypatch):
    def spec(name, *arguments, package="aiohttp"):
        return ServerSpec(name, "", Path(sys.executable), package, arguments)

    known_specs = [
        spec("absent", package="no_such_package"),
        spec("dying", "-c", "raise SystemExit(3)"),
        spec("sound", STAND_IN, "--word", "a", "--stall", "0.2"),
        spec("caching", STAND_IN, "--word", "b", "--stall", "0", "--cached-from", "60"),
    ]
    monkeypatch.setattr(ServerSpecs, "kvrelay", lambda *_: known_specs)
    run = compare("--quick", "--repeats", "2")
    assert run.exit_code == 1 and "caching answers the check's prompt differently" in run.stdout

    saved = json.loads((tmp_path / "found/results.json").read_text())
    figures = {figure["name"]: figure for figure in saved["figures"]}
    absent, dying, sound, caching = saved["servers"]
    assert (saved["format"], saved["version"]) == ("kvrelay-bench", 1)
    assert "not installed" in absent["failures"]["start"] and "status 3" in dying["failures"]["start"]
    assert (sound["failures"], sound["greedy_text"], sound["reports_cached_tokens"]) == ({}, "a" * 16, True)
    assert set(caching["failures"]) == {"prefill", "gap"} and "cached" in caching["failures"]["gap"]
    measured = "sound/decode sound/prefill sound/clients sound/gap caching/decode caching/clients"
    assert list(figures) == measured.split()
    gap = figures["sound/gap"]
    assert len(gap["details"]["runs"]) == 2 and gap["details"]["first_token_ms"] >= 200
    assert gap["value"] == gap["details"]["worst_gap_ms"] > gap["details"]["median_gap_ms"]
    assert (tmp_path / "found/results.png").read_bytes().startswith(b"\x89PNG")
    with contextlib.suppress(psutil.NoSuchProcess):
        assert is_gone(psutil.Process(int((tmp_path / "found/sound.log").read_text().split()[1])))


def test_the_gap_that_was_open_when_the_prompt_came_counts():
    assert gaps_since([0, 5, 6, 9, 10], moment=6.5).tolist() == [3, 1]


def test_serve_takes_the_flags_of_kvrelays_rows(tmp_path):
    serve = typer.main.get_command(app).commands["serve"]
    rows = [each.arguments for each in ServerSpecs(tmp_path, "float32", 4096, 64).kvrelay()]
    parsed = [serve.make_context("serve", list(row[row.index("serve") + 1 :])).params for row in rows]
    pools = [(int(each["prompt_nodes"]), each["split"]) for each in parsed]
    assert pools == [(0, "never"), (0, "never"), (1, "always")]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["vllm"], "such as --vllm"),
        (["--tests", "decode,speed"], "no test 'speed'"),
        (["--llama-cpp", sys.executable], "need each other"),
        (["--llama-cpp", sys.executable, "--gguf", STAND_IN, "--gguf", STAND_IN], "different names"),
        (["VLLM-chunked", "--vllm", sys.executable, "--tests", "Decode"], "none of these servers"),
    ],
)
def test_a_comparison_of_nothing_is_refused(compare, flags, words):
    assert words in str(compare(*flags).exception)
