"""`kvrelay profile`."""

import re

import pytest
import typer

from kvrelay.cli.main import app
from kvrelay_proto.errors import RelayError
from tests.support.commands import kvrelay
from tests.support.profile_traces import Trace
from tests.support.tiny_models import tiny_model

COMMAND = typer.main.get_command(app).commands["profile"]


def test_the_flags_of_offline_profile_have_its_defaults():
    defaults = {parameter.opts[0]: parameter.default for parameter in COMMAND.params}
    switches = (
        "--prefill",
        "--decode",
        "--with-stack",
        "--with-modules",
        "--record-shapes",
        "--profile-memory",
    )
    expected = {
        "--profiler-level": "level1",
        "--prompt-len": 256,
        "--batch-size": 1,
        "--output-len": 5,
        "--temperature": 0,
        "--top-p": 0.8,
        "--top-k": 20,
        "--repetition-penalty": 1,
        **dict.fromkeys(switches, False),
    }
    assert {flag: defaults[flag] for flag in expected} == expected
    assert str(defaults["--save-path"]) == ".torch_profile"


def test_it_writes_the_traces_and_prints_each_phases_operators(tmp_path):
    run = kvrelay(
        *("profile", "--save-path", tmp_path, "--model", tiny_model(), "--device", "cpu", "--kv-blocks", 64),
        *("--record-shapes", "--with-stack", "--with-modules", "--prefill", "--decode", "--enforce-eager"),
        *("--output-len", 9, "--top", 3, "--api-key", "an-api-key", "--admin-key", "an-admin-key"),
    )
    assert run.returncode == 0 and "ERROR" not in run.stderr, run.stderr
    for heading in ("prefill on prompt-0: 1 step", "decode on decode-0: 8 steps"):
        # Which three come first depends on the machine's load, and not every name has a namespace.
        assert re.search(rf"{heading},.*\n.*operator\n( +[\d.,]+ +[\d.]+% +\d+  \S+\n){{3}}\n", run.stdout)
    assert "pull on decode-0" in run.stdout and "merge on decode-0" in run.stdout
    decode, prompt = paths = sorted(tmp_path.iterdir())
    assert all(str(path) in run.stdout for path in paths)
    # The warm-up's prompt has not been taken from the cache.
    assert Trace(prompt).step_sizes() == [{"prefill": 256, "decode": 0}]
    assert Trace(decode).header["record_shapes"] and Trace(decode).of("python_function")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--profiler-level", "3"], "level0, level1 or level2"),
        (["--top-p", "2"], "--top-p is 2"),
        (["--temperature", "nan"], "--temperature is nan"),
        (["--decode", "--output-len", "1"], "Raise --output-len"),
        (["--save-path", "file/traces"], "cannot be written to"),
    ],
)
def test_bad_flags_are_refused_before_a_model_is_loaded(flags, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(RelayError, match=words):
        COMMAND.main(["--model", "./no-such-model", *flags], standalone_mode=False)
    assert [each.name for each in tmp_path.iterdir()] == ["file"]
