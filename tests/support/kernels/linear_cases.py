"""The linears against their plain torch forms, shared by the interpreter's tests and the GPU's."""

import copy
import dataclasses
import random
from functools import partial

import pytest
import torch
from torch.nn import functional

from node_runtime.models.base import FusingLinear
from node_runtime.models.kernels import Kernels
from node_runtime.models.quantization import fp8
from node_runtime.models.quantization.fp4 import Mxfp4Weight, Nvfp4Weight
from node_runtime.models.quantization.int4 import Int4Weight, int4_linear
from node_runtime.models.quantization.packed import widening_linear


def _static_fp8(matrix):
    return fp8.StaticFp8Weight(fp8.quantize(matrix), matrix.new_tensor([0.011]))  # some inputs saturate


def _fp8_rows(matrix):
    return fp8.BlockFp8Weight.quantize(matrix, (1, matrix.shape[1]))


def _int4(matrix, group, zero_points=False, scales=torch.bfloat16, reordered=False):
    weight = Int4Weight.quantize(matrix, group or matrix.shape[1], zero_points)
    order = torch.randperm(matrix.shape[1], generator=torch.Generator().manual_seed(0)).int()
    order = order.to(matrix.device) if reordered else None
    return dataclasses.replace(weight, scales=weight.scales.to(scales), order=order)


# A format's key in `linear_kernels`, what quantises a matrix, and the plain torch form.
FORMATS = {
    "fp8": ("fp8", fp8.quantize, fp8.fp8_linear),
    "fp8 static": ("fp8-static", _static_fp8, fp8.static_fp8_linear),
    "fp8 blocks": ("fp8-block", fp8.BlockFp8Weight.quantize, fp8.block_fp8_linear),
    "fp8 narrow ue8m0": (
        "fp8-block",
        partial(fp8.BlockFp8Weight.quantize, block=(16, 32), power_of_two=True),
        fp8.block_fp8_linear,
    ),
    "fp8 weights": ("fp8-weights", _fp8_rows, widening_linear),
    "fp8 weights in blocks": ("fp8-weights", fp8.BlockFp8Weight.quantize, widening_linear),
    "fp8 weights in odd blocks": (
        "fp8-weights",
        partial(fp8.BlockFp8Weight.quantize, block=(3, 24)),
        widening_linear,
    ),
    "mxfp4": ("mxfp4", Mxfp4Weight.quantize, widening_linear),
    "nvfp4": ("nvfp4", Nvfp4Weight.quantize, widening_linear),
    "int4": ("int4", partial(_int4, group=128), int4_linear),
    "int4 zero points": (
        "int4",
        partial(_int4, group=64, zero_points=True, scales=torch.float16),
        int4_linear,
    ),
    "int4 act-order": ("int4", partial(_int4, group=96, zero_points=True, reordered=True), int4_linear),
    "int4 channels": ("int4", partial(_int4, group=0, scales=torch.float32), int4_linear),
}
LINEAR_FORMATS = FORMATS | {
    "unquantized": (
        "unquantized",
        torch.clone,
        lambda weight, bias, states: functional.linear(states, weight, bias),
    )
}


def normal(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(sum(shape)), device=device)


class LinearRig:
    """Rows, groups and tokens differ in size, so that a scale in the wrong place shows."""

    def __init__(self, name, outputs, inputs, dtype, device, biased=True):
        from node_runtime.platforms.cuda.device import TritonKernels  # it imports Triton

        key, quantize, plain = LINEAR_FORMATS[name]
        self._inputs, self._dtype, self._normal = inputs, dtype, partial(normal, device=device)
        sizes = self._normal(outputs, 1) + self._normal(-(-inputs // 16)).repeat_interleave(16)[:inputs]
        weight = quantize(self._normal(outputs, inputs) * (sizes / 2).exp() / inputs**0.5)
        bias = self._normal(outputs).to(dtype) if biased else None
        self._plain = partial(plain, copy.deepcopy(weight), bias.float() if biased else None)
        weight = weight.to(dtype) if key == "unquantized" else weight
        self.linear = TritonKernels.linear_kernels[key](weight, bias)

    def errors(self, tokens, fused=True):
        """That of the worst token, for the linear alone and with each operation that it fuses."""
        states = (self._normal(tokens, self._inputs) * self._normal(tokens, 1).exp()).to(self._dtype)
        expected = self._plain(states.float())
        pairs = [(self.linear(states), expected)]
        if fused and isinstance(self.linear, FusingLinear):
            residual, gains = self._normal(1, *states.shape)[0].to(self._dtype), states[0]
            gate_and_up, total = self._normal(tokens, 2 * self._inputs).to(self._dtype), residual + states
            normed = Kernels().add_norm(None, total.float(), gains.float(), 1e-5)
            kept = torch.full_like(states, torch.nan)
            pairs.append(
                (self.linear.after_add_norm(states, residual, gains, 1e-5, kept), self._plain(normed))
            )
            pairs.append((kept, normed))
            assert torch.equal(residual, total)
            gated = Kernels().gated_silu(gate_and_up.float())
            pairs.append((self.linear.after_gated_silu(gate_and_up), self._plain(gated)))
        elif fused:
            residual = expected.to(self._dtype, copy=True)
            update = self.linear.add_to(residual, states)
            pairs.append((residual if update is None else residual + update, 2 * expected))
        assert all(ours.dtype == self._dtype for ours, _ in pairs)
        return [float(((ours - exact).norm(dim=1) / exact.norm(dim=1)).max()) for ours, exact in pairs]


class LinearCases:
    """A subclass supplies the fixture `device`."""

    @pytest.mark.parametrize("name", LINEAR_FORMATS)
    def test_every_format_matches_plain_torch(self, device, name):
        rig = LinearRig(name, 20, 192 if "int4" in name else 160, torch.float32, device)
        errors = [*rig.errors(1), *rig.errors(2, fused=False)]
        assert all(error < 4e-3 for error in errors), errors

    @pytest.mark.parametrize("name", ["fp8 blocks", "int4 zero points"])
    def test_programs_that_share_a_tile_add_up_their_sums_every_time(self, device, monkeypatch, name):
        from node_runtime.platforms.cuda.gemms import Tiled

        rig = LinearRig(name, 136, 512, torch.float32, device)
        monkeypatch.setattr(rig.linear, "choose", lambda *sizes: Tiled(64, 128, 128, 2, parts=2))
        errors = [*rig.errors(2, fused=False), *rig.errors(3, fused=False)]
        assert all(error < 4e-3 for error in errors), errors

    @pytest.mark.parametrize("name", ["nvfp4", "int4 act-order"])
    def test_many_tokens_meet_a_weight_that_is_dequantised_in_pieces(self, device, monkeypatch, name):
        monkeypatch.setattr("node_runtime.platforms.cuda.gemms.DEQUANTIZED_BYTES", 80_000)
        monkeypatch.setattr("node_runtime.platforms.cuda.gemms._DEQUANTIZED_TILE", (128, 128))
        errors = LinearRig(name, 260, 96, torch.float32, device).errors(600)
        assert all(error < 1e-5 for error in errors), errors

    def test_fitted_tiles_cover_the_inputs_and_fit_shared_memory(self, monkeypatch):
        from node_runtime.platforms.cuda import gemms, linear
        from node_runtime.platforms.cuda.gemm_weight import repack

        monkeypatch.setattr(gemms, "multiprocessors", lambda device: 132)
        generator = random.Random(0)
        for _ in range(300):
            outputs, inputs = (
                generator.randrange(1, 1 << generator.randrange(4, 19)),
                8 * generator.randrange(1, 4096),
            )
            weight = repack(torch.empty(outputs, inputs, dtype=torch.bfloat16, device="meta"))
            most_tokens, _, tiled = generator.choice(
                [row for row in linear._UNQUANTIZED if isinstance(row[2], gemms.Tiled)]
            )
            tiled = tiled.fit(gemms.Problem(weight, most_tokens, torch.bfloat16, 2))
            assert -(-inputs // tiled.inputs) % tiled.parts == 0
            assert tiled.parts == 1 or -(-outputs // tiled.outputs) <= gemms.MOST_SPLIT_PROGRAMS
            assert 0 < tiled.stages * tiled.inputs * 2 * (tiled.outputs + tiled.tokens) < 227 << 10

    def test_a_stack_of_partial_blocks_keeps_each_matrixs_scales(self):
        from node_runtime.platforms.cuda.gemm_weight import repack

        stack = fp8.BlockFp8Weight.quantize(normal(3, 192, 128) * normal(3, 192, 1).exp())
        weight = repack(stack)
        scales = weight.scales.repeat_interleave(weight.block_rows.value, 0)
        torch.testing.assert_close(weight.data.float() * scales, stack.dequantize().flatten(0, 1))

    def test_tokens_get_the_bytes_that_the_cpu_gives_them(self, device):
        from node_runtime.platforms.cuda import fp8_quantize

        states = normal(4, 300) * torch.tensor([[0.0], [1e-30], [1.0], [1e30]])
        ours, expected = fp8_quantize.quantize(states.to(device)), fp8.quantize(states)
        assert torch.equal(ours.values.cpu().float(), expected.values.float())
        assert torch.equal(ours.scales.cpu(), expected.scales)
