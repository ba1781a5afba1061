"""Checks of the Triton kernels for Gemma, gpt-oss and MiniMax, run by the interpreter and on the GPU."""

import pytest
import torch

from node_runtime.models.base import AttentionLayer
from node_runtime.models.config import Activation
from node_runtime.models.kernels import Kernels, OutputNorms
from tests.support.kernels.triton_cases import TritonCases
from tests.support.saved_models import saved_model
from tests.support.window_variants import VARIANTS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# With few heads and layers, since each is a program to the interpreter. Its pages are of two sizes, and its
# full layers fit fewer tokens in a program than its windows.
_GEMMA4 = VARIANTS["gemma4_shared_kv"] | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "num_kv_shared_layers": 1,
    "sliding_window": 5,
    "num_attention_heads": 2,
    "attention_k_eq_v": True,
    "global_head_dim": 24,
}


def triton_kernels():
    from node_runtime.platforms.cuda.device import TritonKernels  # it imports Triton

    return TritonKernels()


def random_tensor(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


class WindowCases:
    """A subclass supplies the fixture `open_triton`, as for TritonCases."""

    def test_gemma_4_matches_the_cpu(self, open_triton):
        TritonCases().compare_logits(open_triton, saved_model(_GEMMA4), lengths=(1, 18), chunk=18)

    @pytest.mark.parametrize("window", [0, 9])
    def test_a_sink_counts_once_however_the_context_is_split(self, monkeypatch, window):
        from node_runtime.platforms.cuda import step_inputs
        from tests.support.kernels.attention_rig import AttentionRig

        monkeypatch.setattr(step_inputs, "EXTRA_PARTS", 3)
        monkeypatch.setattr("node_runtime.platforms.cuda.attention._FILLING_FEATURES", 256)
        monkeypatch.setattr(step_inputs, "_SHORTEST_PART", 4)
        sinks = torch.tensor([3.0, -torch.inf, 0.0], device=DEVICE)
        layer = AttentionLayer(index=0, kv_heads=1, head_dim=16, window=window, rotates=False, sinks=sinks)
        rig = AttentionRig(layer, 1, 40, 3, 1, 16, torch.float32)
        for step in (([0], [0], [35]), ([0], [35], [1])):
            torch.testing.assert_close(rig.run(*step), rig.expected(*step), atol=1e-5, rtol=0)

    @pytest.mark.parametrize("window", [0, 280])
    def test_short_chunks_split_a_long_context(self, window):
        from tests.support.kernels.attention_rig import AttentionRig

        sinks = torch.tensor([5.0, 0.0, 1.0], device=DEVICE)
        layer = AttentionLayer(index=0, kv_heads=1, head_dim=16, window=window, rotates=False, sinks=sinks)
        rig, step = AttentionRig(layer, 2, 580, 3, 1, 16, torch.float16), ([0, 1], [530, 0], [45, 3])
        rig.fill(0, 530)
        torch.testing.assert_close(rig.run(*step), rig.expected(*step), atol=2e-3, rtol=0)

    @pytest.mark.parametrize("kind", ["silu", "gelu_tanh", "relu2", "clamped_silu"])
    def test_activations_match_plain_torch(self, kind):
        activation, inner = Activation(kind, limit=1.5, slope=1.702), random_tensor(3, 48) * 4
        inner[0, 0], inner[1, 30], inner[2, :2] = torch.nan, torch.nan, torch.tensor([-200.0, 200.0])
        expected = Kernels().activate(activation, inner.clone())
        torch.testing.assert_close(triton_kernels().activate(activation, inner), expected, equal_nan=True)

    @pytest.mark.parametrize("kind", ["silu", "gelu_tanh"])
    def test_an_mlp_activates_in_its_first_gemm(self, monkeypatch, kind):
        from node_runtime.platforms.cuda import gated_gemm

        if DEVICE == "cuda" and not gated_gemm.is_hopper(torch.device(DEVICE)):
            pytest.skip("needs Hopper")
        monkeypatch.setattr(gated_gemm, "multiprocessors", lambda device: 3)
        states, weight = (
            random_tensor(140, 72, dtype=torch.half),
            random_tensor(272, 72, dtype=torch.half) / 8,
        )
        expected = Kernels().activate(Activation(kind), states.float() @ weight.float().T)
        result = gated_gemm.gated_gemm(states, weight, Activation(kind))
        torch.testing.assert_close(result.float(), expected, atol=1e-3, rtol=1e-3)

    def test_the_soft_cap_matches_plain_torch(self):
        logits = random_tensor(2, 1100) ** 3 * 100
        Kernels().soft_cap(expected := logits.clone(), 0.5, 30.0)
        triton_kernels().soft_cap(logits, 0.5, 30.0)
        torch.testing.assert_close(logits, expected, atol=2e-5, rtol=0)

    @pytest.mark.parametrize(("terms", "following", "scaled"), [(0, 1, False), (0, 3, False), (2, 0, True)])
    def test_the_norms_around_an_addition_match_plain_torch(self, terms, following, scaled):
        weight, *weights = random_tensor(1 + terms + following, 24)
        factor = random_tensor(1) if scaled else None
        norms = OutputNorms(weight, 0.1, tuple(weights[:terms]), tuple(weights[terms:]), factor)
        results = []
        for kernels in (triton_kernels(), Kernels()):
            residual, *updates = random_tensor(1 + max(1, terms), 3, 24)
            results.append([*kernels.norm_add(updates, residual, norms), residual])
        torch.testing.assert_close(*results)

    @pytest.mark.parametrize("shape", [(3, 40), (3, 2, 40)])
    def test_a_norm_reads_a_view(self, shape):
        states, weight = random_tensor(*shape)[..., 8:32], random_tensor(24)
        torch.testing.assert_close(
            *(each.norm(states, weight, 0.1) for each in (triton_kernels(), Kernels()))
        )

    @pytest.mark.parametrize(("ranks", "all_reduce"), [(1, None), (2, lambda squares: squares.add_(3))])
    def test_norms_across_heads_match_plain_torch(self, ranks, all_reduce):
        weights, results = [random_tensor(24), random_tensor(8)], []
        for kernels in (triton_kernels(), Kernels()):
            results.append(states := random_tensor(3, 40))
            kernels.norm_runs(states, weights, 0.1, all_reduce, ranks)
        torch.testing.assert_close(*results)
