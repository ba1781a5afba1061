"""The packed weights themselves, and quantising while a model loads."""

import dataclasses
import functools
import random

import pytest
import torch

from node_runtime.models.kernels import Kernels
from node_runtime.models.quantization import packed
from node_runtime.models.quantization.fp4 import Mxfp4Weight, Nvfp4Weight
from node_runtime.models.quantization.fp8 import BlockFp8Weight
from node_runtime.models.quantization.int4 import Int4Weight, int4_linear
from node_runtime.models.shard import MatrixPart
from tests.support.loaded_models import build_model, load_model, weight_loader
from tests.support.runner_driver import Request, cpu_runner, generate, random_prompt
from tests.support.tiny_mixtures import tiny_mixture
from tests.support.tiny_models import tiny_model

# How to quantise, and the most that it may change normal numbers, relative to their size.
QUANTIZERS = {
    "fp8-block": (BlockFp8Weight.quantize, 0.03),
    "ue8m0": (functools.partial(BlockFp8Weight.quantize, block=(32, 64), power_of_two=True), 0.03),
    "mxfp4": (Mxfp4Weight.quantize, 0.13),
    "nvfp4": (Nvfp4Weight.quantize, 0.1),
    "int4": (Int4Weight.quantize, 0.12),
    "zero points": (functools.partial(Int4Weight.quantize, group=32, zero_points=True), 0.09),
}
FLAGS = ["fp8-block", "mxfp4", "nvfp4", "int4"]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("name", QUANTIZERS)
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e5])
def test_a_stack_with_partial_blocks_is_near_its_source(name, size):
    (quantize, most), stack = QUANTIZERS[name], normal(3, 200, 288) * size
    stack[1, 7] = 0
    weight = quantize(stack)
    assert weight.shape == (200, 288)
    assert (weight.dequantize() - stack).norm() < most * stack.norm()
    assert torch.equal(weight[1].dequantize(), quantize(stack[1]).dequantize())
    assert not weight[1].dequantize()[7].any()


@pytest.mark.parametrize("name", QUANTIZERS)
def test_any_rows_and_columns_keep_their_numbers(name):
    weight, choose = QUANTIZERS[name][0](normal(300, 416)), random.Random(0)
    step = 32 if name.endswith("fp4") else 2
    for _ in range(30):
        rows = slice(*sorted(choose.sample(range(301), 2)), choose.choice([1, 2]))
        first, last = sorted(choose.sample(range(0, 417, step), 2))
        part = weight.rows(rows).columns(range(first, last))
        assert torch.equal(part.dequantize(), weight.dequantize()[rows, first:last])


@pytest.mark.parametrize("zero_points", [False, True])
def test_the_ranks_of_a_weight_in_act_order_add_up(zero_points):
    order = torch.randperm(320, generator=torch.Generator().manual_seed(0)).int()
    weight = dataclasses.replace(Int4Weight.quantize(normal(24, 320), 128, zero_points), order=order)
    states = normal(3, 320, seed=1)
    terms = [
        int4_linear(weight.columns(range(k, k + 80)), None, states[:, k : k + 80]) for k in (0, 80, 160, 240)
    ]
    torch.testing.assert_close(sum(terms), states[:, order] @ weight.dequantize().T, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("flag", FLAGS)
def test_fused_parts_have_the_numbers_of_their_whole_matrices(flag, monkeypatch):
    monkeypatch.setattr(packed, "_CPU_PIECE_ELEMENTS", 384 * 50)
    loader = weight_loader(tiny_model(), "dummy", quantization=flag)

    def read(*parts):
        return loader.method_for(parts).read(parts)

    first, second = (MatrixPart(f"{name}.weight", (320, 384), range(320), range(384)) for name in "ab")
    own = range(192, 384)
    fused = read(
        first._replace(rows=range(64, 320), columns=own), second._replace(rows=range(150), columns=own)
    )
    expected = torch.cat([read(first).dequantize()[64:], read(second).dequantize()[:150]])
    assert torch.equal(fused.dequantize(), expected[:, 192:])
    if flag == "fp8-block":
        assert (read(first).block, fused.block) == ((128, 128), (64, 64))


@pytest.mark.parametrize("flag", FLAGS)
def test_a_model_that_is_quantised_as_it_loads_stays_near_and_shrinks(flag):
    runners = cpu_runner(tiny_mixture("mixtral")), cpu_runner(tiny_mixture("mixtral"), quantization=flag)
    exact, rounded = (generate(each, [Request(random_prompt(9), 1)])[0].logits[0] for each in runners)
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.6
    assert runners[1].layout.quantization == flag
    assert runners[1].memory_use().weights < runners[0].memory_use().weights / 2


def test_a_kernel_gets_the_packed_weight_and_may_decline_it():
    taken = []

    class Declining(Kernels):
        linear_kernels = {"int4": lambda weight, bias: taken.append(weight)}  # noqa: RUF012

    model = load_model(tiny_model(), quantization="int4", kernels=Declining())
    assert [weight.shape for weight in taken[:4]] == [(128, 64), (64, 64), (192, 64), (64, 96)]
    states = normal(2, 64)
    torch.testing.assert_close(
        model.layers[0].attention.qkv_proj.gemm(states), states @ taken[0].dequantize().T
    )
    held = sum(tensor.nbytes for weight in taken for tensor in weight.tensors().values())
    layers = build_model(tiny_model()).layers
    assert held == sum(
        layer.weight_bytes(weight_loader(tiny_model(), quantization="int4")) for layer in layers
    )
