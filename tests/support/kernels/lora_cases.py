"""The LoRA kernels against exact arithmetic and the CPU, shared by the interpreter's tests and the GPU's."""

import functools

import numpy as np
import pytest
import torch

from kvrelay.tools.bench.lora import write_random_adapter
from kvrelay_common.lora.image import LoraModule, encode_manifest, padding
from node_runtime.models.lora_targets import fused_support
from node_runtime.models.shard import MatrixPart
from node_runtime.platforms.cuda import lora
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.lora_adapters import put_in_slot
from tests.support.runner_driver import Request, generate, random_prompt
from tests.support.tiny_models import tiny_model

_SETTINGS = EngineSettings(
    threads=1, dtype="float32", kv_blocks=64, max_num_seqs=8, max_num_batched_tokens=64
).replace(enable_lora=True, max_loras=3, max_lora_rank=33)


def check_linear(device, dtype, inputs, outputs, ranks, steps, tolerance):
    """`ranks` has each adapter's rank in each projection. A step is its tokens' slots, and a padded size."""
    generator = torch.Generator().manual_seed(0)
    random = functools.partial(torch.randn, generator=generator)
    limits = {"max_loras": len(ranks), "max_lora_rank": max(map(max, ranks))}
    settings = _SETTINGS.replace(**limits, max_num_batched_tokens=max(size for _, size in steps))
    slots = lora.TritonLoraSlots(settings, torch.device(device))
    parts = [
        MatrixPart(f"m{n}.weight", (size, inputs), range(size), range(inputs))
        for n, size in enumerate(outputs)
    ]
    slots.for_linear(parts[:1])  # so that the linear's entries are not the table's first
    add_lora = slots.for_linear(parts)
    slots.allocate(dtype)
    slots.weights.fill_(torch.nan)
    deltas = torch.zeros(len(ranks) + 1, sum(outputs), inputs, device=device)  # the last is the base model's
    for slot, own_ranks in enumerate(ranks):
        modules, content = [], b""
        for place, (rank, delta) in enumerate(zip(own_ranks, deltas[slot].split(outputs), strict=True)):
            if rank:
                a, b = random(rank, inputs) / inputs**0.5, random(outputs[place], rank) / rank**0.5
                delta.copy_(0.5 * b @ a)
                modules.append(LoraModule(f"m{place}", outputs[place], inputs, rank, 0.5, ("F32", "F32")))
                content += b"".join(each.numpy().tobytes() + padding(each.nbytes) for each in (a, b))
        slots.write(slot, slots.pack(memoryview(bytearray(encode_manifest(modules) + content))))
    for token_slots, size in steps:
        slots.begin_step(
            np.array(token_slots, np.int64), lambda array, into: into.copy_(torch.from_numpy(array))
        )
        states = random(size, inputs + 16).to(device, dtype)[:, :inputs]
        result = random(size, sum(outputs)).to(device, dtype)
        owners = torch.tensor([*token_slots, *[-1] * (size - len(token_slots))], device=device)
        before, expected = result.clone(), result.to(torch.float32, copy=True)
        for slot in range(len(ranks)):
            expected[owners == slot] += states[owners == slot].float() @ deltas[slot].t()
        add_lora(states, result)
        torch.testing.assert_close(result.float(), expected, atol=tolerance, rtol=tolerance)
        assert torch.equal(result[owners < 0], before[owners < 0])


class LoraCases:
    """A subclass supplies the fixtures `device`, and `open_triton`, which makes a device from settings."""

    @pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
    def test_mixed_ranks_and_targets(self, device, dtype, tolerance, monkeypatch):
        monkeypatch.setattr(lora, "TILINGS", {8: lora.Tiling(32, 2, 32), 64: lora.Tiling(64, 1, 64)})
        steps = [([2, -1, *[0] * 17, 1, 2], 24), ([1, 2, -1, 0], 8), ([], 2)]
        check_linear(device, dtype, 75, (40, 9, 16), [(16, 0, 3), (0, 33, 0), (1, 17, 8)], steps, tolerance)

    @pytest.mark.parametrize("quantization", [None, "fp8"])
    def test_a_model_matches_the_cpu(self, open_triton, quantization, tmp_path):
        folder, settings = tiny_model(num_hidden_layers=1), _SETTINGS.replace(quantization=quantization)
        runners = ModelRunner(folder, settings, device=open_triton(settings)), ModelRunner(folder, settings)
        for slot, rank in enumerate((5, 16)):
            write_random_adapter(tmp_path / str(slot), fused_support(folder, settings), rank, slot, gain=0.5)
            for runner in runners:
                put_in_slot(runner, tmp_path / str(slot), slot)

        def logits(runner):
            requests = [Request(random_prompt(3), 1, adapter_slot=slot) for slot in (1, -1, 0)]
            return torch.stack([each.logits[0] for each in generate(runner, requests)])

        ours, expected = map(logits, runners)
        tolerance = 0.3 if quantization else 5e-4
        torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)
        assert min((expected[row] - expected[1]).abs().max() for row in (0, 2)) > 4 * tolerance
