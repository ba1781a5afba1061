import json

from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.tools.bench.coordinator import suite
from tests.support.tiny_models import tiny_model


def test_every_token_of_every_stream_is_timed_over_each_protocol(monkeypatch):
    monkeypatch.setattr(suite, "_LEAST_SHARE_OFFERED", 0)  # a busy machine cannot keep the rate
    monkeypatch.setattr(suite, "usable_cores", lambda: 2)
    monkeypatch.setattr(suite, "_HISTORY_TOKENS", 6000)
    monkeypatch.setattr(suite, "_HISTORY_MESSAGES", 20)
    size = ("--streams", "3", "--stream-rate", "10", "--seconds", "1")
    command = ["bench", "coordinator", "--model", str(tiny_model()), *size, "--json"]
    run = CliRunner().invoke(app, command, catch_exceptions=False)
    figures = {each["name"].removeprefix("coordinator_"): each for each in json.loads(run.stdout)["figures"]}
    for protocol in ("http", "chat", "grpc", "grpc_aio"):
        delay = figures.pop(f"delay_{protocol}")
        assert (delay["details"]["streams"], delay["details"]["tokens"]) == (3, 33)
        assert 0 < delay["details"]["median_ms"] <= delay["value"] <= delay["details"]["max_ms"]
        assert delay["details"]["client_processes"] == (2 if protocol == "grpc" else 1)
    for protocol in ("http", "chat", "grpc_aio"):
        for name in ("first_token", "split_first_token"):
            added = figures.pop(f"{name}_{protocol}")
            times = added["details"]
            assert added["value"] == times["through_coordinator_ms"] - times["from_node_directly_ms"]
    assert list(figures) == ["memory_growth", "further_turn", "split_further_turn"]
    assert figures["further_turn"]["details"]["turns"] == 5
