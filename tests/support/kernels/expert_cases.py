"""Checks of the experts' Triton kernels, shared by the interpreter's tests and the GPU's."""

import functools
import math

import pytest
import torch
from torch.nn import functional

from node_runtime.models.config import Activation, MoEConfig
from node_runtime.models.kernels import ExpertVectors, ExpertWeights, Kernels, TorchExperts, route
from node_runtime.models.quantization.fp8 import Fp8Tensor, fp8_linear, quantize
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


def triton_experts(moe, weights):
    """Also the counters that they add to."""
    from node_runtime.platforms.cuda.experts import TritonExperts

    use = torch.zeros(2, dtype=torch.int64, device=DEVICE)
    return TritonExperts(moe, weights, use), use


def in_fp8(weights, device=DEVICE):
    def scaled(stacked):
        rows = quantize(stacked.flatten(0, 1))
        return Fp8Tensor(*(each.unflatten(0, (len(stacked), -1)).to(device) for each in rows))

    return ExpertWeights(weights.router.to(device), scaled(weights.gate_and_up), scaled(weights.down))


def plain_routing(moe, weights, states):
    return route(moe, states.float() @ weights.router.float().T, weights.vectors)


def plain_experts(moe, weights, states, shares, chosen):
    """In float32, one expert at a time."""

    def gemm(inputs, stack, biases, expert):
        bias = None if biases is None else biases[expert].float()
        return functional.linear(inputs, stack[expert].float(), bias)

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

    def test_fp8_experts_match_the_cpu(self, monkeypatch):
        if DEVICE == "cpu":  # the interpreter rounds to FP8 otherwise than a GPU does
            monkeypatch.setattr("node_runtime.platforms.cuda.fp8_quantize.quantize", quantize)
        moe, use = mixture(4, 2, 80), torch.zeros(2, dtype=torch.int64)
        exact = random_experts(moe, 144, torch.float16, "cpu")
        states = torch.randn(5, 144, generator=torch.Generator().manual_seed(1)).half()
        states *= torch.arange(1, 6)[:, None]  # each token needs its own scale
        gemms = (
            [functools.partial(fp8_linear, quantize(weight), None) for weight in stacked]
            for stacked in (exact.gate_and_up, exact.down)
        )
        expected = TorchExperts(Kernels(), moe, exact.router, *gemms, use)(states, None).float()
        result = triton_experts(moe, in_fp8(exact, DEVICE))[0](states.to(DEVICE), None).cpu()
        assert ((result - expected).norm(dim=1) < 0.03 * expected.norm(dim=1)).all()
