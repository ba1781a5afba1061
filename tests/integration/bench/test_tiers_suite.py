import json

from tests.support.commands import kvrelay
from tests.support.tiny_models import tiny_model


def test_the_tiers_suite_compares_a_node_with_and_without_its_host_tier():
    run = kvrelay("bench", "tiers", "--model", tiny_model(), "--device", "cpu", "--json")
    assert run.returncode == 0, run.stderr
    figures = {figure["name"]: figure for figure in json.loads(run.stdout)["figures"]}
    assert list(figures) == ["document_again", "document_in_pool", "host_load", "agents", "no_reuse"]
    assert figures["document_again"]["details"]["host_tokens"] and figures["host_load"]["of_floor"]
    agents = figures["agents"]["details"]
    # Each turn finds its whole history, the last answer included, but for a partial block.
    assert agents["cached_tokens"] >= agents["prompt_tokens"] - agents["requests"] * (16 + 16)
    assert agents["times_that"] == figures["agents"]["value"] / agents["without_the_tier"]
