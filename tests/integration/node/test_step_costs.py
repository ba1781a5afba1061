"""Real nodes measure themselves, and tell their coordinators."""

import json

import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.launch.placement import host_settings
from kvrelay_common.cost_model.profile import read_profile
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import RelayError
from tests.support.in_process import random_prompt, until
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model


async def test_the_target_reaches_a_node_from_its_coordinator_unless_it_has_its_own(lab):
    await lab.start_coordinator(itl_slo_ms=250)
    nodes = await lab.node("decode"), await lab.node("decode", itl_slo_ms=40)
    views = [member.view for member in lab.coordinator.registry.clients.values()]
    assert [node.engine.scheduler.token_budget.target_seconds for node in nodes] == [0.25, 0.04]
    assert [view.token_budget.target_seconds for view in views] == [0.25, 0.04]
    given = [host_settings(read_settings(itl_slo_ms=ms), role="decode").itl_slo_ms for ms in (None, 40)]
    assert given == [None, 40]


async def test_the_coordinator_follows_a_fit_that_serving_has_corrected(lab):
    await lab.start_coordinator(split="never")
    node = await lab.node("decode")
    (member,) = lab.coordinator.registry.clients.values()
    first = member.view.token_budget
    assert first == node.engine.scheduler.token_budget and not member.load.HasField("cost_error")
    await lab.greedy(random_prompt(100, 0), 5)
    await until(
        lambda: member.view.token_budget == node.engine.scheduler.token_budget != first, "the new fit arrives"
    )
    await until(lambda: member.load.HasField("cost_error"), "so does its error")
    assert len(node.engine.costs.report().steps) == node.load.steps


@pytest.mark.parametrize("limits", [{"kv_blocks": 1}, {"max_num_seqs": 1}, {"max_num_batched_tokens": 1}])
async def test_probing_keeps_within_the_smallest_limits(lab, monkeypatch, limits):
    monkeypatch.setattr("node_runtime.worker.cost_probe._SECONDS_A_WEIGHT_BYTE", 1.0)
    monkeypatch.setattr("node_runtime.worker.cost_probe._HOST_SECONDS", 60.0)
    await lab.start_coordinator(split="never")
    await lab.node("decode", **limits)
    result = await lab.greedy([5, 6, 7], 4)
    assert list(result.choices[0].token_ids) == greedy_tokens(lab.folder, [5, 6, 7], 4)


def test_calibrate_writes_a_profile_that_it_has_checked_on_unseen_steps(tmp_path):
    path = tmp_path / "tiny.json"
    flags = "--seconds 3 --kv-blocks 200 --max-num-seqs 8 --device cpu --json".split()  # noqa: SIM905
    flags += ["--kv-cache-dtype", "fp8"]
    done = CliRunner().invoke(
        app, ["calibrate", str(tiny_model()), "-o", str(path), *flags], catch_exceptions=False
    )
    errors, profile = json.loads(done.stdout)["errors"], read_profile(path)
    assert errors["all"]["steps"] > 0 and errors["all"]["median"] == profile.median_error
    assert (profile.kv_blocks, profile.max_num_seqs, profile.step_tokens) == (200, 8, 512)
    assert (profile.dtype, profile.quantization, profile.kv_cache_dtype) == ("float32", None, "fp8")
    assert "thread" in profile.hardware and profile.request_seconds > 0 and profile.turnaround_seconds > 0


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (("--seconds", "nan"), "above 0"),
        (("-o", "missing/costs.json"), "writable"),
        (("--backend", "trtllm"), "native"),
    ],
)
def test_calibrate_refuses_bad_flags_before_it_loads_a_model(flags, complaint):
    with pytest.raises(RelayError, match=complaint):
        CliRunner().invoke(app, ["calibrate", "no/such-model", *flags], catch_exceptions=False)
