"""`kvrelay doctor --verify` passes a sound split, and fails each kind of unsound one."""

import asyncio
import dataclasses
import math

import numpy as np
import pytest

from kvrelay.launch.preflight import check_layout
from kvrelay.tools.doctor import random_model, verdict, verify
from kvrelay.tools.doctor.reference import reference_logprobs
from kvrelay_common.parallel import ParallelLayout
from kvrelay_proto.v1.inference_pb2 import GenerateResult
from node_runtime.kv_transfer.transports import Reader, TransportError
from tests.support.doctor_command import doctor


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    random_model.write_model(folder)
    return folder


@pytest.fixture
def run(lab, folder):
    async def generate():
        lab.folder = folder
        await lab.pair(max_num_batched_tokens=256, max_num_seqs=4)
        results = await asyncio.to_thread(verify.generate, lab.coordinator.grpc_address, True)
        outputs = [result.choices[0].token_ids for result in results]
        return results, reference_logprobs(str(folder), verify.PROMPTS, outputs)

    return generate


async def test_a_sound_split_passes_unless_another_transport_was_asked_for(run):
    results, logprobs = await run()
    blocks = sum(math.ceil(len(prompt) / 16) for prompt in verify.PROMPTS)
    assert verdict.judge_handoff(results).detail.startswith(f"{blocks * 16 * 2 * 2 * 2 * 128 * 4:,} bytes")
    assert verdict.judge_choices(results, logprobs, "float32").detail.startswith("64 tokens agree")
    assert verdict.judge_transport(results, "auto").ok
    assert verdict.judge_transport(results, "nixl").detail.startswith("KV went over shm, not nixl")

    results[1].choices[0].logprobs[0].logprob = math.nan
    assert "The prompt node must be wrong" in verdict.judge_choices(results, logprobs, "float32").detail
    del results[0].choices[0].token_ids[-1]
    assert verdict.judge_choices(results, logprobs, "float32").detail == "Answer 1 has 15 tokens, not 16."


async def test_misplaced_kv_fails_at_the_widest_tolerance_and_without_log_probabilities(run, monkeypatch):
    read = Reader.read_spans

    def misplace(reader, spans, target):
        read(reader, dataclasses.replace(spans, sources=np.flip(spans.sources)), target)

    monkeypatch.setattr(Reader, "read_spans", misplace)
    results, logprobs = await run()
    assert verdict.judge_handoff(results).ok
    for _ in range(2):
        finding = verdict.judge_choices(results, logprobs, "bfloat16")
        assert not finding.ok and "The KV handed over" in finding.detail
        for result in results:
            result.choices[0].ClearField("logprobs")


async def test_right_answers_do_not_hide_a_failed_handoff(run, monkeypatch):
    def fail(*arguments):
        raise TransportError("the cable is out")

    monkeypatch.setattr(Reader, "read_spans", fail)
    results, logprobs = await run()
    assert verdict.judge_choices(results, logprobs, "float32").ok
    assert verdict.judge_handoff(results).detail.startswith("Only 0 of 4 prompts were handed over")
    assert not verdict.judge_transport([GenerateResult()], "auto").ok


def test_what_cannot_start_fails_with_its_cause():
    findings = doctor("--verify", "--device", "npu", "--kv-transport", "nixl", ok=False)
    assert findings["run"]["detail"].endswith("Use --kv-transport tcp.")


async def test_the_model_grows_to_fit_any_layout_and_its_routing_survives_rounding(lab, tmp_path):
    layouts = [
        ParallelLayout(3, 4),
        ParallelLayout(2, data=5),
        ParallelLayout(8, data=4, expert_parallel=True),
    ]
    random_model.write_model(tmp_path, layouts[:2])
    for layout in layouts[:2]:
        check_layout(tmp_path, layout)

    random_model.write_model(tmp_path, layouts[2:])
    check_layout(tmp_path, layouts[2])
    lab.folder = tmp_path
    await lab.pair(max_num_batched_tokens=256, max_num_seqs=4, dtype="bfloat16")
    prompts = verify.PROMPTS[2:]
    results = await asyncio.to_thread(verify.generate, lab.coordinator.grpc_address, True, prompts)
    logprobs = reference_logprobs(str(tmp_path), prompts, [each.choices[0].token_ids for each in results])
    assert verdict.judge_choices(results, logprobs, "bfloat16").ok
