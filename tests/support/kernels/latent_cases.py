"""Checks of latent and sparse attention's Triton kernels, shared by the interpreter's tests and the GPU's."""

import pytest
import torch

from node_runtime.models.registry import FAMILIES
from tests.support.kernels.triton_cases import TritonCases
from tests.support.latent_variants import VARIANTS
from tests.support.saved_models import saved_model

_DENSE = {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "first_k_dense_replace": 2,
}
LATENT_MODELS = {
    "latent": VARIANTS["deepseek v2 lite"] | _DENSE | {"num_hidden_layers": 1},
    "sparse": VARIANTS["glm-5.2"]
    | _DENSE
    | {"indexer_types": ["full", "shared"], "mlp_layer_types": ["dense"] * 2, "index_topk": 4},
}


def latent_rig(written, *arguments, **keywords):
    """`written` is a config.json."""
    from tests.support.kernels.latent_rig import LatentRig  # it imports Triton

    family = FAMILIES[written["model_type"]]
    return LatentRig(family.read_config(family.config_defaults | written), *arguments, **keywords)


class LatentCases:
    """A subclass supplies the fixture `open_triton`, as for TritonCases."""

    @pytest.mark.parametrize("name", LATENT_MODELS)
    def test_latent_models_match_the_cpu(self, open_triton, name):
        TritonCases().compare_logits(open_triton, saved_model(LATENT_MODELS[name]), lengths=(1, 7), chunk=5)

    @pytest.mark.parametrize(
        ("dtype", "fp8", "tolerance"),
        [(torch.float32, False, 1e-5), (torch.float16, True, 0.03)],
        ids=["float32", "fp8"],
    )
    def test_absorbed_rows_match_plain_torch(self, dtype, fp8, tolerance):
        rig = latent_rig(VARIANTS["glm-4.7-flash"] | {"num_attention_heads": 3}, dtype, 3, 48, fp8)
        errors = [
            rig.error([2, 0, 1], [0, 0, 0], [1, 19, 2], padding=1),
            rig.error([0, 1, 2], [19, 2, 1], [1, 1, 3]),
        ]
        assert all(error < tolerance for error in errors), errors

    @pytest.mark.parametrize(("fp8", "tolerance"), [(False, 1e-5), (True, 0.03)], ids=["float32", "fp8"])
    def test_expanded_rows_resume_from_piece_to_piece(self, monkeypatch, fp8, tolerance):
        from node_runtime.platforms.cuda import latent, latent_launchers, latent_plan

        for module in (latent_launchers, latent_plan):
            monkeypatch.setattr(module, "RUN_TOKENS", 16)
        monkeypatch.setattr(latent, "_PIECE_TOKENS", 32)
        monkeypatch.setattr(latent.PagedLatentAttention, "_savings", lambda _, batch: batch.counts - 1)
        sizes = {"num_attention_heads": 1, "qk_nope_head_dim": 24}
        rig = latent_rig(VARIANTS["deepseek v3"] | sizes, torch.float32, 2, 48, fp8)
        errors = [
            rig.error([1, 0], [0, 0], [2, 19], graphed=False),
            rig.error([1, 0], [2, 19], [1, 18], graphed=False, padding=1),
        ]
        assert all(error < tolerance for error in errors), errors

    @pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 0.01)], ids=str)
    def test_sparse_rows_match_plain_torch(self, monkeypatch, dtype, tolerance):
        from node_runtime.platforms.cuda import indexer

        monkeypatch.setattr(indexer, "MOST_SCORES", 7 * 16)
        sizes = {"num_attention_heads": 2, "index_topk": 5}
        rig = latent_rig(VARIANTS["deepseek v3.2"] | sizes, dtype, 2, 16)
        errors = [
            rig.error([1, 0], [0, 0], [3, 9], graphed=False),
            rig.error([0, 1], [9, 3], [1, 4], padding=1),
        ]
        assert all(error < tolerance for error in errors), errors

    def test_the_top_k_takes_the_earliest_of_equal_scores(self):
        from node_runtime.platforms.cuda.indexer_kernels import top_k_kernel

        device, length, top_k = "cuda" if torch.cuda.is_available() else "cpu", 300, 40
        scores = torch.randn(3, 304, generator=torch.Generator().manual_seed(0))
        scores[1], scores[2] = scores[1].round() + 0.5, -scores[2].abs() * 1e30
        zeros, chosen = (
            torch.zeros(3, dtype=torch.int32, device=device),
            torch.empty(3, top_k, device=device).int(),
        )
        sizes = {"SLOT_TOKENS": 512, "TABLE_WIDTH": 1, "BLOCK_SIZE": 512, "DIGIT_BITS": 8, "KEY_TILE": 256}
        rows = (zeros, zeros, zeros + length - 1)
        top_k_kernel[(3,)](*rows, chosen, scores.to(device), 304, 0, TOP_K=top_k, **sizes, PDL=False)
        best = scores[:, :length].sort(descending=True, stable=True).indices[:, :top_k]
        assert torch.equal(chosen.cpu().long(), best.sort().values)
