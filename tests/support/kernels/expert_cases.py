"""Checks of the experts' Triton kernels, shared by the interpreter's tests and the GPU's."""

import dataclasses
import math

import pytest
import torch
from torch.nn import functional

from node_runtime.models.config import Activation, MoEConfig
from node_runtime.models.kernels import ExpertVectors, ExpertWeights, Kernels, route
from node_runtime.models.quantization.fp8 import BlockFp8Weight, Fp8Tensor, StaticFp8Weight
from node_runtime.models.quantization.packed import widening_linear
from tests.support.kernels.linear_cases import FORMATS
from tests.support.tiny_mixtures import tiny_mixture

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

SIGMOID = {"scoring": "sigmoid", "choice_bias": True, "scale": 2.5}
GPT_OSS = {"activation": Activation("clamped_silu", 1.0, 1.702), "bias": True}
GEMMA = {"activation": Activation("gelu_tanh"), "expert_scales": True}
NEMOTRON = {"activation": Activation("relu2"), **SIGMOID}


def mixture(experts, top_k, size, renormalize=True, **options):
    return MoEConfig(experts, top_k, size, renormalize, (0,), **options)


def random_states(tokens, hidden, dtype):
    return torch.randn(tokens, hidden, generator=torch.Generator().manual_seed(1)).to(DEVICE, dtype)


def random_experts(moe, hidden, dtype, device=DEVICE):
    generator, count, inner = torch.Generator(device).manual_seed(0), moe.num_experts, moe.intermediate_size
    rows = inner * (1 + moe.activation.gated)

    def normal(*shape, dtype=dtype, mean=0.0, spread=None):
        empty = torch.empty(count, *shape, dtype=dtype, device=device)
        return empty.normal_(mean, spread or shape[-1] ** -0.5, generator=generator)

    vectors = ExpertVectors(
        normal(dtype=torch.float32, spread=0.3) if moe.bias else None,
        normal(dtype=torch.float32, spread=0.1) if moe.choice_bias else None,
        normal(dtype=torch.float32, spread=0.3, mean=1.0) if moe.expert_scales else None,
        normal(rows, spread=0.3) if moe.bias else None,
        normal(hidden, spread=0.3) if moe.bias else None,
    )
    router = normal(hidden, dtype=torch.float32 if moe.scoring == "sigmoid" else dtype)
    return ExpertWeights(router, normal(rows, hidden), normal(hidden, inner), vectors)


def triton_experts(moe, weights, key="unquantized"):
    """Also the counters that they add to."""
    from node_runtime.platforms.cuda.experts import EXPERT_KERNELS

    use = torch.zeros(2, dtype=torch.int64, device=DEVICE)
    return EXPERT_KERNELS[key](moe, weights, use), use


def _stacked(matrices):
    first = matrices[0]
    if isinstance(first, StaticFp8Weight):
        return first._replace(weight=_stacked([each.weight for each in matrices]))
    if isinstance(first, Fp8Tensor):
        return Fp8Tensor(*map(torch.stack, zip(*matrices, strict=True)))
    tensors = {name: torch.stack([each.tensors()[name] for each in matrices]) for name in first.tensors()}
    return dataclasses.replace(first, **tensors)


def _widened_linear(weight, bias, states):
    weight = weight.weight if isinstance(weight, StaticFp8Weight) else weight
    if isinstance(weight, Fp8Tensor):
        weight = BlockFp8Weight(weight.values, weight.scales[:, None], (1, weight.values.shape[1]))
    return widening_linear(weight, bias, states)


class QuantizedRig:
    """Experts in one of FORMATS. Rows and columns differ in size, so that a misplaced scale shows."""

    def __init__(self, name, moe, hidden, dtype):
        key, quantize, self._linear = FORMATS[name]
        weights = random_experts(moe, hidden, dtype)

        def quantized(stack):
            rows, columns = (torch.arange(size, device=DEVICE) for size in stack.shape[1:])
            sizes = (rows[:, None] / 37).sin() + (columns / 29).cos()
            return [quantize(each.float() * (sizes / 2).exp()) for each in stack]

        stacks = {"gate_and_up": quantized(weights.gate_and_up), "down": quantized(weights.down)}
        self._moe, self._hidden, self._dtype, self._weights = moe, hidden, dtype, weights._replace(**stacks)
        packed = weights._replace(**{each: _stacked(matrices) for each, matrices in stacks.items()})
        self.experts, _ = triton_experts(moe, packed, key)
        self._is_fp8 = key.startswith("fp8")

    def error(self, tokens):
        """That of the worst token."""
        moe, states = self._moe, random_states(tokens, self._hidden, self._dtype)
        routing = self.experts.route(states, None)
        tiling = self.experts.down.tiling(tokens * moe.top_k / moe.num_experts, states)
        linear = _widened_linear if self._is_fp8 and tiling.widens else self._linear
        expected = plain_experts(moe, self._weights, states, *routing, linear)
        result = self.experts.run(states, *routing)
        assert DEVICE == "cpu" or torch.equal(result, self.experts.run(states, *routing))  # no race
        return float(((result - expected).norm(dim=1) / expected.norm(dim=1)).max())


def plain_routing(moe, weights, states):
    return route(moe, states.float() @ weights.router.float().T, weights.vectors)


def _float_linear(weight, bias, states):
    return functional.linear(states, weight.float(), bias)


def plain_experts(moe, weights, states, shares, chosen, linear=_float_linear):
    """In float32, one expert at a time."""

    def gemm(inputs, stack, biases, expert):
        bias = None if biases is None else biases[expert].float()
        return linear(stack[expert], bias, inputs)

    result = torch.zeros_like(states, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, ranks = (chosen == expert).nonzero().T
        inner = gemm(states[tokens].float(), weights.gate_and_up, weights.vectors.gate_and_up_bias, expert)
        inner = Kernels().activate(moe.activation, inner)
        outputs = gemm(inner, weights.down, weights.vectors.down_bias, expert)
        result[tokens] += outputs * shares[tokens, ranks, None]
    return result


class ExpertCases:
    """For a subclass of TritonCases."""

    def test_a_mixture_matches_the_cpu(self, open_triton):
        self.compare_logits(open_triton, tiny_mixture("mixtral"), lengths=(5,), chunk=5)

    @pytest.mark.parametrize(
        "moe",
        [
            mixture(48, 5, 8, groups=4, top_groups=2, **SIGMOID),
            mixture(24, 3, 8, renormalize=False, groups=3, top_groups=1, scale=16.0),
            mixture(20, 4, 8, renormalize=False, scoring="sigmoid"),
            mixture(12, 2, 8, bias=True, expert_scales=True),
        ],
        ids=["deepseek-v3", "deepseek-v2", "sigmoid", "bias and scales"],
    )
    def test_the_routing_matches_plain_torch(self, moe):
        weights, states = random_experts(moe, 264, torch.float16), random_states(5, 264, torch.float16)
        shares, chosen = triton_experts(moe, weights)[0].route(states, None)
        expected_shares, expected = plain_routing(moe, weights, states)
        assert chosen.tolist() == expected.tolist()
        torch.testing.assert_close(shares, expected_shares, atol=0, rtol=2e-5)

    @pytest.mark.parametrize(
        ("moe", "tokens", "dtype", "tolerance"),
        [
            (mixture(5, 3, 24, renormalize=False), 22, torch.float32, 1e-5),
            (mixture(40, 2, 40, **GPT_OSS), 5, torch.float16, 5e-3),
            (mixture(3, 2, 24, **GEMMA), 5, torch.float32, 1e-5),
            (mixture(6, 2, 72, groups=2, top_groups=1, **NEMOTRON), 5, torch.float32, 1e-4),
        ],
        ids=["silu", "gpt-oss", "gemma", "nemotron"],
    )
    def test_padding_reads_no_expert_and_nan_stays_in_its_row(self, moe, tokens, dtype, tolerance):
        weights, states = random_experts(moe, 72, dtype), random_states(tokens, 72, dtype)
        states[:, :8] += 2 * weights.router[0, :8].sign()  # an expert with more tokens than a tile holds
        states[-3], states[-1] = math.nan, math.inf
        blocks = torch.tensor([0] * (tokens - 2) + [-1] * 2, dtype=torch.int32, device=DEVICE)
        experts, use = triton_experts(moe, weights)
        result = experts(states, blocks)

        shares, chosen = plain_routing(moe, weights, states[:-3])
        expected = plain_experts(moe, weights, states[:-3], shares, chosen)
        torch.testing.assert_close(result[:-3].float(), expected, atol=tolerance, rtol=tolerance)
        assert result[-3].isnan().all() and not result[-2:].any()
        used = {*chosen.flatten().tolist(), *range(moe.top_k)}  # NaN takes the first experts
        assert use.tolist() == [1, len(used)]

    @pytest.mark.parametrize("tokens", [8, 17])
    def test_experts_outside_the_stack_are_skipped(self, tokens):
        moe = mixture(6, 2, 16)
        weights, states = random_experts(moe, 32, torch.float32), random_states(tokens, 32, torch.float32)
        shares, chosen = plain_routing(moe, weights, states)
        own = weights._replace(gate_and_up=weights.gate_and_up[2:4], down=weights.down[2:4])
        result = triton_experts(moe, own)[0].run(states, shares, chosen.int() - 2)
        expected = plain_experts(moe, weights, states, shares * (chosen // 2 == 1), chosen)
        assert expected.any()
        torch.testing.assert_close(result, expected)

    @pytest.mark.parametrize("name", FORMATS)
    def test_experts_in_every_format_match_plain_torch(self, name):
        assert QuantizedRig(name, mixture(3, 2, 96, **GPT_OSS), 192, torch.float32).error(1) < 5e-3

    @pytest.mark.parametrize("options", [{"widens": True}, {"apart": True}])
    def test_the_other_ways_of_block_fp8_experts_match_plain_torch(self, monkeypatch, options):
        from node_runtime.platforms.cuda.experts import GroupedGemm, Tiling

        monkeypatch.setattr(GroupedGemm, "tiling", lambda *arguments: Tiling(64, 128, 128, 1, **options))
        assert QuantizedRig("fp8 blocks", mixture(2, 1, 192), 256, torch.float32).error(3) < 5e-3
