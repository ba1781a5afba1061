"""Flags that are repeated, and variables that are empty or that Kubernetes has set."""

import pytest
from typer.testing import CliRunner

from kvrelay import Client, InvalidInputError
from kvrelay.cli import serve
from kvrelay.cli.main import app
from kvrelay.cli.repeated_flags import check_repeats
from kvrelay_proto.errors import StartupError


@pytest.fixture
def served(monkeypatch):
    """The settings with which `kvrelay serve` would start."""

    def run(*flags, **variables):
        started = []
        monkeypatch.setattr(serve, "_run_coordinator", lambda settings, nodes: started.append(settings))
        CliRunner().invoke(app, ["serve", "m", *flags], env=variables, catch_exceptions=False)
        return started[0]

    return run


def test_every_value_of_a_repeated_flag_counts(served, tmp_path):
    flags = served("--api-key", "a", "--api-key", "b,c", "--served-model-name=x", "--served-model-name=y z")
    variables = served(KVRELAY_API_KEY='["a", "b,c"]', KVRELAY_SERVED_MODEL_NAME='["x", "y z"]')
    (file := tmp_path / "cluster.yaml").write_text("api_key: [a, 'b,c']\nserved_model_name:\n- x\n- y z\n")
    for settings in (flags, variables, served("--config", str(file))):
        assert (settings.api_key, settings.served_model_name) == (("a", "b,c"), ("x", "y z"))
    assert served(KVRELAY_API_KEY="[one, key] only").api_key == "[one, key] only"
    pools = served("--pools", "{decode: {kv_blocks: 5}}", "--pools", "{decode: {max_num_seqs: 6}}").pools
    assert (pools.decode.kv_blocks, pools.decode.max_num_seqs) == (5, 6)
    assert served(KVRELAY_POOLS="{prompt: {kv_blocks: 7}}").pools.prompt.kv_blocks == 7


def test_no_other_repeat_drops_a_value_silently(capsys):
    for line in (
        "generate --input a --input=b",
        "prefix preload --file a --file b",
        "status --url a --url b",
    ):
        with pytest.raises(StartupError, match="takes one value"):
            check_repeats(app, line.split())
    check_repeats(app, ["serve", "--api-key=a", "--api-key=b", "--config=c", "--config=c"])
    check_repeats(app, ["generate", "--", "--input=a", "--input=b"])
    assert not capsys.readouterr().err
    check_repeats(app, ["serve", "--port=1", "--port=2"])
    assert "--port takes one value" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["api-key", "admin-key", "cluster-token"])
@pytest.mark.parametrize("blank", ["", " \n"])
def test_an_empty_secret_is_an_error(served, monkeypatch, name, blank):
    variable = "KVRELAY_" + name.upper().replace("-", "_")
    with pytest.raises(StartupError, match=f"--{name} is empty"):
        served(f"--{name}", blank)
    monkeypatch.setenv(variable, blank)
    with pytest.raises(StartupError, match=f"{variable} is empty"):
        served()
    with pytest.raises(InvalidInputError, match=f"{variable} is empty"):
        Client("grpc://127.0.0.1:1")
    assert getattr(served(f"--{name}", "given"), name.replace("-", "_")) == "given"


def test_the_variables_that_kubernetes_injects_are_ignored(served):
    injected = dict.fromkeys(
        ["KVRELAY_PORT", "KVRELAY_GRPC_PORT", "KVRELAY_PORT_80_TCP"], "tcp://10.0.0.1:80"
    )
    settings = served(**injected, KVRELAY_SERVICE_HOST="10.0.0.1", KVRELAY_SERVICE_PORT="80")
    assert (settings.host, settings.port, settings.grpc_port) == ("127.0.0.1", 8000, 50051)
    assert served(KVRELAY_PORT="9").port == 9
