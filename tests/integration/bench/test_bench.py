import json

from tests.support.commands import kvrelay
from tests.support.tiny_models import tiny_model


def test_the_engine_suites_and_a_trace_give_versioned_figures(tmp_path):
    trace, saved = tmp_path / "trace.csv", tmp_path / "results.json"
    trace.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,300,5\n0.1,40,1\n0.2,9000,5\n")
    suites = ("table", "memory")
    run = kvrelay(
        "bench", *suites, "--trace", trace, "--model", tiny_model(), "--device", "cpu", "--output", saved
    )
    assert run.returncode == 0, run.stderr
    results = json.loads(saved.read_text())
    assert (results["format"], results["version"]) == ("kvrelay-bench", 1)
    figures = {figure["name"]: figure for figure in results["figures"]}
    assert all(figures[name]["value"] > 0 for name in ("decode_alone", "decode_batch", "prefill", "kv_share"))
    assert all(
        figures[name]["value"] > 0 for name in ("decode_batch_sampled", "start", "first_token", "users")
    )
    assert all(figures[name]["details"]["transformers"] > 0 for name in ("decode_batch", "prefill"))
    assert figures["users"]["details"]["cached_tokens"] == 0
    assert figures["handoff_left_tcp"]["details"]["transport"] == "tcp"
    assert figures["handoff"]["details"]["kv_bytes"] == 1024 * 2 * 2 * 2 * 16 * 4
    left = figures["handoff_left"]
    assert left["details"]["kv_bytes"] == figures["handoff"]["details"]["kv_bytes"]
    assert left["details"]["transport"] == "shm" and min(left["details"]["runs"]) > 0
    assert "prompt-0 host" in figures["memory_growth"]["details"]["growth_mib"]
    replayed = figures["trace"]
    assert replayed["value"] == 1 and "9000" in replayed["details"]["first_errors"][0]
    assert (replayed["details"]["output_tokens"], replayed["details"]["blocks_left_in_use"]) == (6, 0)
    assert all(figure["description"] in run.stdout for figure in figures.values())
