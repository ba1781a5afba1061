import json

from tests.support.commands import kvrelay
from tests.support.tiny_models import tiny_model


def test_light_nodes_join_are_routed_to_and_leave_quietly():
    model = ("--model", tiny_model(), "--device", "cpu")
    run = kvrelay("bench", "fleet", "--fleet-nodes", 4, "--seconds", 0.1, *model, "--json")
    assert run.returncode == 0 and "Traceback" not in run.stderr, run.stderr
    routing, heartbeats = json.loads(run.stdout)["figures"]
    assert (routing["name"], heartbeats["name"]) == ("fleet_routing", "fleet_heartbeats")
    assert "among 4 nodes" in routing["description"]
    assert (
        0 < routing["value"] <= routing["details"]["p99_ms"] and heartbeats["details"]["heartbeats_per_s"] > 0
    )
