import json

import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.tools.plan.check.comparison import compare
from kvrelay.tools.plan.check.measurements import read_measurements
from kvrelay_common.cost_model.profile import write_profile
from kvrelay_proto.errors import RelayError
from tests.support.h100_costs import H100_PROFILE
from tests.support.tiny_models import tiny_model


def check(*arguments):
    arguments = ["plan", "check", "--json", *map(str, arguments)]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def test_a_real_run_is_saved_and_compares_the_same_again(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.tools.plan.check.loads._TRIAL_REQUESTS", 8)
    profile, saved = tmp_path / "profile.json", tmp_path / "saved.json"
    write_profile(H100_PROFILE.model_copy(update={"max_model_len": 64}), profile)
    found = check(
        tiny_model(),
        "--prompt-nodes",
        0,
        "--profile",
        profile,
        "--kv-blocks",
        64,
        "--seconds",
        0.01,
        "-o",
        saved,
    )
    assert len(found["figures"]) == 5 * 7
    assert all(each["measured"] > 0 and each["simulated"] > 0 for each in found["figures"][::7])
    assert check("--measurements", saved) == found

    real = read_measurements(saved)
    slower = real.profile.model_copy(update={"request_seconds": 60.0})
    assert not any(each.is_within for each in compare(real, slower) if each.figure.startswith("First"))
    with pytest.raises(RelayError, match="is not from `kvrelay plan check"):
        check("--measurements", profile)
