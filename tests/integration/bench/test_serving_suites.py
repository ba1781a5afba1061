import json

from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.launch import api_server_process
from kvrelay.tools.bench.coordinator import suite
from kvrelay.tools.bench.fleet import serving
from tests.support.tiny_models import tiny_model


def test_every_token_passes_the_api_servers_and_is_timed(monkeypatch):
    monkeypatch.setattr(suite, "_LEAST_SHARE_OFFERED", 0)  # a busy machine cannot keep the rate
    for module in (api_server_process, serving):
        monkeypatch.setattr(module, "usable_cores", lambda: 2)
    size = ("--streams", "3", "--stream-rate", "10", "--seconds", "1", "--fleet-nodes", "2")
    model = ("--model", str(tiny_model()), "--device", "cpu", "--split", "always")
    command = ["bench", "frontend", "dispatcher", "gaps", *model, *size, "--json"]
    run = CliRunner().invoke(app, command, catch_exceptions=False)
    delay, api_server, _, requests, gaps = json.loads(run.stdout)["figures"]
    assert (delay["details"]["tokens"], delay["details"]["api_servers"]) == (33, 2)
    assert 0 < delay["details"]["median_ms"] <= delay["value"] <= delay["details"]["max_ms"]
    assert api_server["details"]["tokens_per_chunk"] >= 1
    assert requests["details"]["share_split"] == 1
    assert gaps["value"] == gaps["details"]["gap_ms"]["p50"] / gaps["details"]["step_ms"]["p50"]
