"""`kvrelay doctor` with TensorRT-LLM: the stand-in, and the real one where it is installed."""

import asyncio

import pytest

from kvrelay.tools.doctor import probes, random_model, verdict, verify
from kvrelay.tools.doctor.reference import reference_logprobs
from kvrelay_proto.errors import StartupError
from tests.integration.backends.libraries import REAL, stand_in_imported
from tests.support.doctor_command import doctor


def test_it_is_reported_as_working_only_beside_a_gpu():
    with stand_in_imported():
        assert probes.probe("trtllm", {"cpu", "cuda"}).endswith("add --verify --backend trtllm")
        with pytest.raises(StartupError, match="loads, but needs a CUDA device"):
            probes.probe("trtllm", {"cpu"})


def test_a_release_that_a_node_would_refuse_is_reported(monkeypatch):
    with stand_in_imported(), pytest.raises(StartupError, match=r"not 1\.3\.0.*pip install"):
        monkeypatch.setattr("tensorrt_llm.__version__", "1.3.0")
        probes.probe("trtllm", {"cpu", "cuda"})


@pytest.mark.parametrize("backend", ["stand-in"])
async def test_its_split_passes_the_verification(rig, tmp_path):
    random_model.write_model(tmp_path)
    rig.lab.folder = tmp_path
    await rig.pair(max_num_batched_tokens=256)
    results = await asyncio.to_thread(verify.generate, rig.lab.coordinator.grpc_address, False)
    scores = reference_logprobs(
        str(tmp_path), verify.PROMPTS, [each.choices[0].token_ids for each in results]
    )
    assert verdict.judge_handoff(results).ok
    assert verdict.judge_choices(results, scores, "float32").detail.startswith("64 tokens agree")


@pytest.mark.parametrize("backend", [REAL])
def test_the_command_passes(backend):
    findings = doctor("--verify", "--backend", backend, "--kv-transport", "nixl")
    assert findings["run"]["detail"].startswith("trtllm back end")
    assert findings["transport"]["detail"] == "trtllm-nixl"
