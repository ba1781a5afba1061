"""Checks of the recurrent layers' Triton kernels, shared by the interpreter's tests and the GPU's."""

import pytest
import torch

from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.models.hybrid_config import RecurrentConfig
from tests.support.kernels.triton_cases import TritonCases
from tests.support.recurrent_variants import VARIANTS
from tests.support.saved_models import saved_model

_ODD = {"key_heads": 1, "key_dim": 24, "value_heads": 2, "value_dim": 12, "conv_width": 4}
_MAMBA = {"key_heads": 2, "key_dim": 16, "value_heads": 2, "value_dim": 8, "conv_bias": True}
# With few heads, since each is a program to the interpreter.
HYBRIDS = {
    "gated delta net": VARIANTS["qwen3.5 text with biases and tied embeddings"]
    | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
    "mamba2 alone": VARIANTS["granite 4 without attention"]
    | {"num_hidden_layers": 1, "layer_types": ["mamba"], "mamba_n_heads": 2, "mamba_d_head": 64},
}


def recurrence_rig(sizes, *arguments, **keywords):
    from tests.support.kernels.recurrence_rig import RecurrenceRig  # it imports Triton

    return RecurrenceRig(RecurrentConfig(**sizes), *arguments, **keywords)


class RecurrentCases:
    """A subclass supplies the fixture `open_triton`, as for TritonCases."""

    @pytest.mark.parametrize("name", HYBRIDS)
    def test_recurrent_models_match_the_cpu(self, open_triton, name):
        TritonCases().compare_logits(open_triton, saved_model(HYBRIDS[name]), lengths=(1, 7), chunk=5)

    @pytest.mark.parametrize(
        ("sizes", "delta", "dtype", "tolerance"),
        [
            (_ODD, True, torch.float32, 1e-4),  # its rows straddle pages
            (_ODD | {"key_dim": 16}, True, torch.float16, 1e-2),
            (_MAMBA | {"conv_width": 3, "step_limits": (0.1, 0.6)}, False, torch.float32, 1e-4),
        ],
        ids=["delta", "delta-float16", "mamba"],
    )
    def test_mixed_rows_match_plain_torch(self, monkeypatch, sizes, delta, dtype, tolerance):
        monkeypatch.setattr("node_runtime.platforms.cuda.recurrent._STEP_LANES", 1)
        monkeypatch.setattr("node_runtime.platforms.cuda.recurrent._SCAN_LANES", 2)
        rig = recurrence_rig(sizes, delta, dtype, 5)
        chunk = rig.recurrence.tiling.tokens
        errors = [
            *rig.errors([3, 0, 1, 4], [0, 0, 0, 0], [1, 2, chunk + 1, 1], padding=1),
            *rig.errors([0, 4, 3, 1], [2, 1, 1, chunk + 1], [1, 1, 2, chunk + 9], repeats=True),
        ]
        assert all(error < tolerance for error in errors), errors

    def test_ranks_that_share_a_group_share_its_norm(self):
        from node_runtime.models.torch_recurrence import TorchMamba2

        sizes = _MAMBA | {"value_heads": 4, "conv_width": 2}
        rig = recurrence_rig(sizes, False, torch.float32, 1, heads=(range(1, 2), range(3, 4)))
        rig.layer.all_reduce = lambda squares: squares[:, 1].add_(5)
        _, qkv, _, gate = rig.inputs(ForwardBatch([0], [0], [3]))
        output = qkv[:, :8].clone()
        expected = TorchMamba2(None)._gated_norm(rig.layer, output.clone(), torch.nn.functional.silu(gate))
        rig.recurrence.gated_norm(rig.layer, False, output, gate)
        torch.testing.assert_close(output, expected)

    @pytest.mark.parametrize("gates", [1, 24])
    def test_the_sigmoid_gate_reads_a_view(self, gates):
        from node_runtime.platforms.cuda.layer_kernels import sigmoid_gate

        states, gate = torch.randn(2, 3, 24, device="cuda" if torch.cuda.is_available() else "cpu")
        expected = states * gate[:, -gates:].sigmoid()
        torch.testing.assert_close(sigmoid_gate(states, gate[:, -gates:]), expected)

    def test_blocks_are_copied_and_zeroed(self, monkeypatch):
        from node_runtime.platforms.cuda import block_kernels

        monkeypatch.setattr(block_kernels, "_TILE", 64)
        rig = recurrence_rig(_ODD, True, torch.float32, 2, page=(1, 3), planes=2)
        pool = rig.pools[0]
        expected = pool.bytes.random_(1, 256).clone()
        expected[:, [0, 5]], expected[:, [2, 3]] = expected[:, [4, 1]], 0
        for blocks in ([(4, 0), (1, 5)], [3, 2]):
            block_kernels.fill_blocks(pool, torch.tensor(blocks, device=rig.device))
        assert torch.equal(pool.bytes, expected)
