import json

import pytest

from kvrelay.tools.bench import engine, experts
from kvrelay.tools.bench.floor import work_of
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import connect_grpc
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay_common.settings.cluster import read_settings
from tests.support.commands import kvrelay
from tests.support.tiny_mixtures import tiny_mixture
from tests.support.tiny_models import tiny_model


async def test_the_floor_follows_from_the_experts_that_were_read(lab, monkeypatch):
    monkeypatch.setattr(engine, "_EXPERT_SAMPLE_SECONDS", 0.001)
    lab.folder, sizes = tiny_mixture(), engine.CPU_SIZES.only(engine.Cases(context=72))
    floor = work_of(lab.folder, "float32").floor(*sizes.decoding(32), 1e9)
    await lab.start_coordinator(split="never", itl_slo_ms=10_000)
    await lab.node("decode", kv_blocks=256, max_num_seqs=32, max_num_batched_tokens=256, itl_slo_ms=10_000)
    async with connect_grpc(lab.coordinator.grpc_address) as client:
        alone, whole = await experts.figures(client, sizes, floor)

    assert 10 < alone.details["experts_a_layer"] <= 12
    expert_bytes = alone.details["experts_a_layer"] * 2 * 3 * 40 * 64 * 4
    other_bytes = (2 * (12 * 32 + 12) + 512) * 64 * 4  # attention, routers and the head
    kv_bytes = 32 * 72 * 2 * 2 * 2 * 32 * 4
    assert alone.floor == pytest.approx(32e9 / expert_bytes, rel=1e-5)
    assert whole.floor == pytest.approx(32e9 / (expert_bytes + other_bytes + kv_bytes), rel=1e-5)


async def test_a_dense_model_is_refused():
    harness = Harness(read_settings(model=str(tiny_model()), device="cpu"), lambda *stage: None)
    with pytest.raises(BenchError, match="needs a fused mixture of experts"):
        await experts.run(harness, engine.CPU_SIZES, on_gpu=False)


def test_named_cases_run_alone_and_those_that_do_not_fit_are_left_out():
    cases = ("--batch", 4, "--batch", 64, "--context", 72, "--prompt-len", 100, "--prompt-len", 9000)
    run = kvrelay("bench", *cases, "--model", tiny_mixture(), "--device", "cpu", "--kv-blocks", 100, "--json")
    assert run.returncode == 0, run.stderr
    assert [each["name"] for each in json.loads(run.stdout)["figures"]] == ["decode_batch_4", "prefill_100"]
    said = " ".join(run.stderr.split())
    assert "Decode, 64 x 72 context, is left out: it needs 384 KV blocks, and the pool has 100." in said
    assert "Prefill, 9,000-token prompts, is left out: it needs 9,001 tokens a sequence" in said
