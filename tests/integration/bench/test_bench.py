import asyncio
import json
import statistics

from kvrelay.tools.bench import handoff
from kvrelay.tools.harness import Harness
from kvrelay_common.presets import PRESETS
from kvrelay_common.settings.cluster import read_settings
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
    assert list(figures) == [
        *("prefill", "handoff", "handoff_idle", "handoff_left", "trace", "memory_growth", "handoff_left_tcp"),
        *(
            "start",
            "decode_alone",
            "decode_batch",
            "decode_batch_sampled",
            "kv_share",
            "first_token",
            "users",
        ),
    ]
    alone, share = figures["decode_alone"], figures["kv_share"]
    assert (
        alone["value"] == statistics.median(alone["details"]["runs"]) and len(alone["details"]["runs"]) == 2
    )
    memory = share["details"]
    assert share["value"] == 100 * memory["kv_pool"] / (memory["total"] - memory["weights"])
    compared = [
        name for name, each in figures.items() if isinstance(each["details"].get("transformers"), float)
    ]
    assert compared == ["prefill", "decode_alone", "decode_batch"]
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


def test_the_caches_suite_says_which_model_it_changed_and_how(monkeypatch):
    sparse = {"num_hidden_layers": 2, "num_attention_heads": 2, "q_lora_rank": 16, "index_n_heads": 2}
    tiny = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32, **sparse}
    assert {preset for _, preset, _ in handoff.CACHES.values()} <= PRESETS.keys()
    monkeypatch.setattr(handoff, "CACHES", {"indexer": handoff.CACHES["indexer"]})
    harness = Harness(read_settings(device="cpu", dtype="float32", hf_overrides=tiny), lambda *_: None)

    async def measure():
        return [figure async for figure in handoff.every_cache(harness, 64)]

    (figure,) = asyncio.run(measure())
    assert figure.name == "handoff_left_indexer" and figure.description.endswith("GLM-5, on a changed model")
    details = figure.details
    assert (details["caches"], details["kv_bytes"]) == ("indexer, latent", 64 * 2 * (576 + 128) * 4)
    assert json.loads(details["hf_overrides"])["hidden_size"] == 32
