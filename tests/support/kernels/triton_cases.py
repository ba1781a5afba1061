"""Checks of the Triton kernels against the CPU's, shared by the interpreter's tests and the GPU's."""

import math

import pytest
import torch

from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.models.base import AttentionLayer
from node_runtime.platforms.cpu.device import CpuDevice
from node_runtime.scheduler.output import BAD_LOGITS, NO_TOKEN
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.kernels.sampling_rig import SamplingRig, random_logits, with_bad_words
from tests.support.model_variants import variant
from tests.support.runner_driver import Request, generate, poison_pool, random_prompt

_CPU = EngineSettings(threads=1, kv_blocks=64, max_num_seqs=4, max_num_batched_tokens=192)
_SPECS = [
    SamplingSpec(),
    SamplingSpec(temperature=1.0, seed=2**64 - 1),
    SamplingSpec(temperature=1e-44, top_p=0.5),
    SamplingSpec(temperature=1e300, top_k=3),
    SamplingSpec(temperature=0.8, top_k=40, seed=1),
    SamplingSpec(temperature=1.5, top_p=0.3, seed=2),
    SamplingSpec(temperature=2.0, min_p=0.2, seed=3),
    SamplingSpec(temperature=1.2, top_k=200, top_p=0.6, min_p=0.02, seed=4),
    SamplingSpec(temperature=1.0, top_p=1e-60),
    SamplingSpec(repetition_penalty=1.8),
    with_bad_words(SamplingSpec(temperature=1.0, top_k=2)),
    SamplingSpec(presence_penalty=1.0, frequency_penalty=1.0),
    SamplingSpec(logit_bias={9: 50.0}, stop_token_ids=frozenset({9}), min_tokens=2),
    SamplingSpec(temperature=1.0, top_k=9, logit_bias=dict.fromkeys(range(1024), -math.inf)),
    SamplingSpec(temperature=1.0, top_k=400, grammar="start: /[a-f]{2,40}/", stop_token_ids=frozenset({2})),
]


class TritonCases:
    """A subclass supplies the fixture `open_triton`, which makes a device from settings."""

    def compare_logits(self, open_triton, folder, lengths, chunk, tolerance=5e-4, **changes):
        settings = _CPU.replace(**{"dtype": "float32", **changes})
        runner = ModelRunner(folder, settings, device=open_triton(settings))
        poison_pool(runner)
        requests = generate(runner, [Request(random_prompt(length), 2) for length in lengths], chunk)
        # The CPU goes on from the same tokens, even if rounding would have made it choose others.
        repeats = [Request([*each.prompt, *each.tokens[:step]], 1) for each in requests for step in (0, 1)]
        generate(ModelRunner(folder, _CPU), repeats)
        expected = torch.stack([repeat.logits[0] for repeat in repeats])
        logits = torch.stack([row for request in requests for row in request.logits])
        torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)

    @pytest.mark.parametrize(
        "name", ["groups of 3 and heads of 24", "groups of 7", "groups of 1", "qwen3 with layer types"]
    )
    def test_mixed_batches_match_the_cpu(self, open_triton, name):
        self.compare_logits(open_triton, variant(name), lengths=(1, 15, 33), chunk=17)

    @pytest.mark.parametrize(
        ("name", "block_size"), [("groups of 7", 128), ("qwen2 with some sliding layers", 32)]
    )
    def test_a_long_context_is_split_and_joined(self, open_triton, name, block_size):
        self.compare_logits(open_triton, variant(name), lengths=(2, 135), chunk=100, block_size=block_size)

    @pytest.mark.parametrize(
        ("head_dim", "features"),
        [
            (80, {"window": 9, "scale": 0.3}),
            (256, {"window": 0, "softcap": 1.5}),
            # The smallest scales saturate.
            (64, {"window": 0, "softcap": 4.0, "kv_scales": [[2.0**-8, 0.25], [0.5, 2.0**-8]]}),
        ],
    )
    def test_attention_follows_the_layer(self, head_dim, features):
        from tests.support.kernels.attention_rig import AttentionRig

        if scales := features.get("kv_scales"):
            device = "cuda" if torch.cuda.is_available() else "cpu"
            features = features | {"kv_scales": torch.tensor(scales, device=device)}
        layer = AttentionLayer(index=0, kv_heads=2, head_dim=head_dim, rotates=False, **features)
        rig = AttentionRig(layer, 2, 32, 4, 2, head_dim, torch.float16)
        for step in (([0, 1], [0, 0], [17, 3]), ([0, 1], [17, 3], [1, 11])):
            torch.testing.assert_close(rig.run(*step), rig.expected(*step), atol=4e-3, rtol=0)

    def test_a_window_reads_no_freed_block(self):
        from tests.support.kernels.attention_rig import AttentionRig

        layer = AttentionLayer(index=0, kv_heads=1, head_dim=16, window=9, rotates=False)
        rig = AttentionRig(layer, 2, 48, 2, 1, 16, torch.float16)
        for step in (([0, 1], [0, 0], [24, 26]), ([0, 1], [24, 26], [1, 20])):
            torch.testing.assert_close(rig.run(*step), rig.expected(*step), atol=4e-3, rtol=0)

    def test_a_single_token_matches_the_cpu(self, open_triton):
        self.compare_logits(
            open_triton, variant("llama with biases and tied embeddings"), lengths=(2,), chunk=1
        )

    def test_float16_is_close_to_the_cpu(self, open_triton):
        self.compare_logits(
            open_triton, variant("qwen3"), lengths=(3, 70), chunk=66, tolerance=0.1, dtype="float16"
        )

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    def test_samples_equal_those_of_the_cpu(self, open_triton, dtype):
        vocab_size = 4500
        rigs = [SamplingRig(device, vocab_size, _SPECS) for device in (CpuDevice(_CPU), open_triton(_CPU))]
        logits = random_logits(1, vocab_size).to(dtype)
        for _ in range(3):
            expected, sampled = (rig.sample(logits) for rig in rigs)
            assert sampled == expected
            assert NO_TOKEN not in sampled
        assert torch.equal(rigs[1].tokens.cpu(), rigs[0].tokens)

    def test_unusable_logits_fail_only_their_own_sample(self, open_triton):
        specs = [SamplingSpec(), SamplingSpec(temperature=1.0, top_k=5, top_p=0.9, presence_penalty=1.0)] * 4
        logits = random_logits(8, 2100)
        logits[0:2, 2090], logits[2:4], logits[4:6, 5], logits[6:8, 1:] = (
            math.nan,
            -math.inf,
            math.inf,
            -math.inf,
        )
        rig = SamplingRig(open_triton(_CPU), 2100, specs)
        assert rig.sample(logits) == [BAD_LOGITS] * 2 + [NO_TOKEN] * 2 + [BAD_LOGITS] * 2 + [0, 0]
        assert rig.tokens[:, 1].tolist() == [0] * 8
