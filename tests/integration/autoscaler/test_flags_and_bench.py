"""The autoscaler's flags, and its benchmark on real processes."""

import json

import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay_proto.errors import StartupError
from tests.support.commands import kvrelay
from tests.support.tiny_models import tiny_model

LIMITS = "--autoscale --max-prompt-nodes 2 --max-decode-nodes 2"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--autoscale", "Add --max-prompt-nodes N and --max-decode-nodes N"),
        ("--autoscale-dry-run --split never", "Add --max-decode-nodes N"),
        (f"{LIMITS} --min-decode-nodes 0", "--min-decode-nodes is '0'"),
        ("--autoscale --max-prompt-nodes many", "--max-prompt-nodes is 'many'"),
        (f"{LIMITS} --min-prompt-nodes 3", "--min-prompt-nodes is 3, above --max-prompt-nodes 2"),
        (f"{LIMITS} --decode-nodes 3", "--decode-nodes is 3, above --max-decode-nodes 2"),
        (
            f"{LIMITS} --min-prompt-nodes 2 --prompt-nodes 1",
            "--prompt-nodes is 1, below --min-prompt-nodes 2",
        ),
        (f"{LIMITS} --autoscale-after-seconds 0", "--autoscale-after-seconds is '0'"),
    ],
)
def test_bad_bounds_are_refused_before_anything_starts(flags, words):
    with pytest.raises(StartupError, match=words):
        CliRunner().invoke(app, ["serve", "no/model", *flags.split()], catch_exceptions=False)


def test_a_file_a_variable_and_a_flag_are_checked_together(tmp_path):
    (file := tmp_path / "cluster.yaml").write_text("model: no/model\nautoscale: true\nmin_decode_nodes: 4\n")
    words, variables = ["coordinator", "--config", str(file)], {"KVRELAY_MAX_DECODE_NODES": "3"}
    with pytest.raises(StartupError, match="--min-decode-nodes is 4, above --max-decode-nodes 3"):
        CliRunner().invoke(app, words, env=variables, catch_exceptions=False)


def test_the_pools_follow_a_turning_load_and_no_request_fails():
    flags = ("--device", "cpu", "--ttft-slo-ms", 40, "--itl-slo-ms", 5000, "--autoscale-after-seconds", 1)
    run = kvrelay("bench", "autoscale", "--model", tiny_model(), *flags, "--json")
    assert run.returncode == 0, run.stderr
    *moves, failures = json.loads(run.stdout)["figures"]
    assert [move["name"] for move in moves] == [
        f"autoscale_to_{each}" for each in ("prompt", "decode", "prompt_again")
    ]
    # On a busy machine the other pool may have no node to spare, and one is added.
    first, second, third = ([int(each) for each in move["details"]["pools"].split("+")] for move in moves)
    assert first[0] > 1 and second[1] > first[1] and third[0] > second[0]
    assert failures["value"] == failures["details"]["blocks_in_use"] == 0 < failures["details"]["requests"]
    assert any(change.startswith("switch") for change in failures["details"]["changes"])
