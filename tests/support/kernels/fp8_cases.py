"""The FP8 kernels against the CPU's arithmetic, shared by the interpreter's tests and the GPU's."""

import pytest
import torch

from node_runtime.models.quantization.fp8 import Fp8Tensor, fp8_linear, quantize
from node_runtime.platforms.cpu.device import CpuKernels


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def compare_gemms(device, tokens, outputs, inputs, dtype, tolerance, biased=True):
    """Rows and channels differ in size, so that a scale in the wrong place shows."""
    from node_runtime.platforms.cuda.fp8_linear import Fp8Linear

    weight = quantize(normal(outputs, inputs) * normal(outputs, 1).exp() / inputs**0.5)
    bias = normal(outputs, dtype=dtype) if biased else None
    linear = Fp8Linear(Fp8Tensor(*(each.to(device) for each in weight)), bias.to(device) if biased else None)
    states = (normal(tokens, inputs) * normal(tokens, 1).exp()).to(dtype)
    residual, gains = normal(1, tokens, inputs, dtype=dtype)[0], normal(inputs, dtype=dtype)
    gate_and_up = normal(tokens, 2 * inputs, dtype=dtype)

    summed, cpu = residual.to(device, copy=True), CpuKernels()
    results = [
        linear(states.to(device)),
        linear.after_add_norm(states.to(device), summed, gains.to(device), 1e-5),
        linear.after_gated_silu(gate_and_up.to(device)),
    ]
    assert torch.equal(summed.cpu(), residual + states)
    normed = cpu.add_norm(None, (residual + states).float(), gains.float(), 1e-5)
    for result, given in zip(
        results, (states.float(), normed, cpu.gated_silu(gate_and_up.float())), strict=True
    ):
        expected = fp8_linear(weight, bias, given)
        assert result.dtype == dtype
        assert (result.cpu() - expected).norm() <= tolerance * expected.norm()


class Fp8Cases:
    """A subclass supplies the fixture `device`."""

    @pytest.mark.parametrize(("tokens", "inputs"), [(1, 2100), (1, 24), (3, 256), (17, 200)])
    def test_gemms_match_the_cpu(self, device, tokens, inputs):
        compare_gemms(device, tokens, 70, inputs, torch.float32, tolerance=2e-3)

    def test_tokens_get_the_bytes_that_the_cpu_gives_them(self, device):
        from node_runtime.platforms.cuda import fp8_quantize

        states = normal(4, 300) * torch.tensor([[0.0], [1e-30], [1.0], [1e30]])
        ours, expected = fp8_quantize.quantize(states.to(device)), quantize(states)
        assert torch.equal(ours.values.cpu().float(), expected.values.float())
        assert torch.equal(ours.scales.cpu(), expected.scales)
