import pytest

from kvrelay.tools.bench import experts
from kvrelay.tools.loadgen.grpc_client import connect_grpc
from kvrelay.tools.loadgen.timing import BenchError
from tests.support.generic_models import config_only
from tests.support.tiny_mixtures import tiny_mixture
from tests.support.tiny_models import tiny_model


async def test_the_floor_follows_from_the_experts_that_were_read(lab, monkeypatch):
    monkeypatch.setattr(experts, "copy_rate", lambda device: 1e9)
    monkeypatch.setattr(experts, "_SAMPLE_SECONDS", 0.001)
    lab.folder = tiny_mixture()
    await lab.start_coordinator(split="never")
    await lab.node("decode", kv_blocks=256, max_num_seqs=32, max_num_batched_tokens=256)
    async with connect_grpc(lab.coordinator.grpc_address) as client:
        decoding = await experts.decode(client, prompt=8, output=64)
    alone, whole = experts.figures(decoding, experts.read_mixture_config(lab.folder), "cpu")

    assert 10 < decoding.experts_a_layer <= 12 and 8 < decoding.context < 72
    expert_bytes = decoding.experts_a_layer * 2 * 3 * 40 * 64 * 4
    other_bytes = (2 * (12 * 32 + 12) + 512) * 64 * 4  # attention, routers and the head
    kv_bytes = 32 * decoding.context * 2 * 2 * 2 * 32 * 4
    assert alone.floor == pytest.approx(32e9 / expert_bytes, rel=1e-5)
    assert whole.floor == pytest.approx(32e9 / (expert_bytes + other_bytes + kv_bytes), rel=1e-5)


def test_dense_and_generic_models_are_refused(tmp_path):
    for folder in (tiny_model(), config_only(tmp_path, "olmoe")):
        with pytest.raises(BenchError, match="needs a Mixtral or Qwen3-MoE model"):
            experts.read_mixture_config(folder)
