"""Checks of the experts' Triton kernels, shared by the interpreter's tests and the GPU's."""

import functools
import math

import pytest
import torch

from node_runtime.models.config import MoEConfig
from node_runtime.models.kernels import ExpertWeights, Kernels, TorchExperts
from node_runtime.models.quantization.fp8 import Fp8Tensor, fp8_linear, quantize
from tests.support.tiny_mixtures import tiny_mixture

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random_experts(moe, hidden, dtype, device=DEVICE):
    generator, count = torch.Generator(device).manual_seed(0), moe.num_experts
    shapes = [
        (count, hidden),
        (count, 2 * moe.intermediate_size, hidden),
        (count, hidden, moe.intermediate_size),
    ]
    empty = (torch.empty(shape, dtype=dtype, device=device) for shape in shapes)
    return ExpertWeights(*(each.normal_(0, each.shape[-1] ** -0.5, generator=generator) for each in empty))


def in_fp8(weights, device=DEVICE):
    def scaled(stacked):
        rows = quantize(stacked.flatten(0, 1))
        return Fp8Tensor(*(each.unflatten(0, (len(stacked), -1)).to(device) for each in rows))

    return ExpertWeights(weights.router.to(device), scaled(weights.gate_and_up), scaled(weights.down))


def plain_moe(moe, weights, states):
    """In float32, with every token through every expert. Also each token's routing weights."""
    states = states.float()
    odds = (states @ weights.router.float().T).softmax(-1)
    shares = odds * (odds >= odds.topk(moe.top_k).values[:, -1:])
    if moe.renormalize:
        shares /= shares.sum(-1, keepdim=True)
    result = torch.zeros_like(states)
    for gate_and_up, down, share in zip(weights.gate_and_up, weights.down, shares.T, strict=True):
        gate, up = (states @ gate_and_up.float().T).chunk(2, -1)
        result += (torch.nn.functional.silu(gate) * up) @ down.float().T * share[:, None]
    return result, shares


class ExpertCases:
    """For a subclass of TritonCases."""

    def test_a_mixture_matches_the_cpu(self, open_triton):
        self.compare_logits(open_triton, tiny_mixture("mixtral"), lengths=(5,), chunk=5)

    @pytest.mark.parametrize(
        ("moe", "tokens", "dtype", "tolerance"),
        [
            (MoEConfig(5, 3, 24, renormalize=False, layers=(0,)), 26, torch.float32, 1e-5),
            (MoEConfig(40, 2, 72, renormalize=True, layers=(0,)), 6, torch.float16, 5e-3),
        ],
    )
    def test_padding_reads_no_expert_and_nan_stays_in_its_row(self, moe, tokens, dtype, tolerance):
        from node_runtime.platforms.cuda.experts import TritonExperts

        weights, use = random_experts(moe, 136, dtype), torch.zeros(2, dtype=torch.int64, device=DEVICE)
        states = torch.randn(tokens, 136, generator=torch.Generator().manual_seed(1)).to(DEVICE, dtype)
        states[:, :8] += 6 * weights.router[0, :8].sign()  # an expert with more tokens than a tile holds
        states[-3], states[-1] = math.nan, math.inf
        blocks = torch.tensor([0] * (tokens - 2) + [-1] * 2, dtype=torch.int32, device=DEVICE)
        result = TritonExperts(moe, weights, use)(states, blocks)

        expected, shares = plain_moe(moe, weights, states[:-3])
        torch.testing.assert_close(result[:-3].float(), expected, atol=tolerance, rtol=tolerance)
        assert result[-3].isnan().all() and not result[-2:].any()
        used = {*shares.nonzero()[:, 1].tolist(), *range(moe.top_k)}  # NaN takes the first experts
        assert use.tolist() == [1, len(used)]

    def test_fp8_experts_match_the_cpu(self, monkeypatch):
        from node_runtime.platforms.cuda.experts import TritonExperts

        if DEVICE == "cpu":  # the interpreter rounds to FP8 otherwise than a GPU does
            monkeypatch.setattr("node_runtime.platforms.cuda.fp8_quantize.quantize", quantize)
        moe, use = MoEConfig(4, 2, 80, renormalize=True, layers=(0,)), torch.zeros(2, dtype=torch.int64)
        exact = random_experts(moe, 144, torch.float16, "cpu")
        states = torch.randn(5, 144, generator=torch.Generator().manual_seed(1)).half()
        states *= torch.arange(1, 6)[:, None]  # each token needs its own scale
        gemms = (
            [functools.partial(fp8_linear, quantize(weight), None) for weight in stacked]
            for stacked in (exact.gate_and_up, exact.down)
        )
        expected = TorchExperts(Kernels(), moe, exact.router, *gemms, use)(states, None).float()
        result = TritonExperts(moe, in_fp8(exact, DEVICE), use.to(DEVICE))(states.to(DEVICE), None).cpu()
        assert ((result - expected).norm(dim=1) < 0.03 * expected.norm(dim=1)).all()
