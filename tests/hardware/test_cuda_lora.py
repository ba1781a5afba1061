"""LoRA on a CUDA device: the kernels at real sizes, the graphs, and paging beside running steps."""

import asyncio

import pytest
import torch

from kvrelay.tools.bench.lora import write_random_adapter
from node_runtime.models.lora_targets import fused_support
from node_runtime.platforms.selection import open_device
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.kernels.lora_cases import LoraCases, check_linear
from tests.support.lora_adapters import put_in_slot
from tests.support.runner_driver import Request, generate, random_prompt
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICE = "cuda:0"
LORA = {"enable_lora": True, "max_loras": 3, "max_lora_rank": 40}
SIZES = {
    "dtype": "float32",
    "kv_blocks": 1024,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 320,
    "threads": 1,
}


def random_adapters(root, ranks):
    support = fused_support(tiny_model(), EngineSettings(**LORA))
    for seed, rank in enumerate(ranks):
        write_random_adapter(root / str(seed), support, rank, seed, gain=0.5)
    return {str(seed): str(root / str(seed)) for seed in range(len(ranks))}


class TestCompiled(LoraCases):
    @pytest.fixture
    def device(self):
        return DEVICE

    @pytest.fixture
    def open_triton(self):
        return lambda settings: open_device(settings.replace(device=DEVICE))


@pytest.mark.parametrize(
    ("inputs", "outputs"), [(4096, (4096, 1024, 1024)), (4096, (14336, 14336)), (14336, (4096,))], ids=str
)
def test_the_linears_of_llama_8b(inputs, outputs):
    ranks = [[rank] * len(outputs) for rank in (16, 16, 8, 64)]
    steps = [([0] * 700 + [3] * 300 + [-1, 1], 1024), ([0, 1, 2, 3, -1] * 12, 64), ([2], 1)]
    check_linear(DEVICE, torch.bfloat16, inputs, outputs, ranks, steps, tolerance=0.04)


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_graphs_replay_any_mix_of_adapters(enforce_eager, tmp_path, monkeypatch):
    from triton import knobs

    gpu, cpu = (
        ModelRunner(tiny_model(), EngineSettings(device=device, enforce_eager=enforce_eager, **SIZES, **LORA))
        for device in (DEVICE, "cpu")
    )
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("it compiled while serving"))
    paths = list(random_adapters(tmp_path, (16, 3, 40, 8)).values())
    for in_slots in paths[:3], paths[:0:-1]:  # the graphs were captured before any was there
        answers = []
        for runner in gpu, cpu:
            for slot, path in enumerate(in_slots):
                put_in_slot(runner, tmp_path / path, slot)
            requests = [
                Request(random_prompt(length), 3 + place, adapter_slot=place % 4 - 1)
                for place, length in enumerate((1, 300, 17, 40, 5, 33, 2, 90, 64))
            ]
            answers.append(torch.stack([row for each in generate(runner, requests) for row in each.logits]))
        torch.testing.assert_close(*answers, atol=1e-3, rtol=0)


async def test_adapters_are_paged_in_beside_running_steps(lab, tmp_path):
    modules, answers = random_adapters(tmp_path, (16, 3, 40, 8, 16, 1)), []
    await lab.start_coordinator(split="never", enable_lora=True, lora_modules=modules)
    for device in DEVICE, "cpu":
        node = await lab.node("decode", device=device, **SIZES, **LORA)
        calls = [
            lab.greedy(random_prompt(20, turn), 10 + 7 * turn, model=name)
            for turn in range(3)
            for name in ("", *modules)
        ]
        answers.append([list(each.choices[0].token_ids) for each in await asyncio.gather(*calls)])
        await node.stop()
    assert answers[0] == answers[1]
