"""Every family on the NPU, at the head sizes that its operators take. test_npu.py runs these."""

import copy
import json

import pytest
import torch
import torch_npu

from kvrelay_proto.errors import StartupError
from kvrelay_proto.layout import hand_off_bytes
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.distributed.channels import Rendezvous
from node_runtime.models.config import Activation, MoEConfig
from node_runtime.models.kernels import ExpertVectors, ExpertWeights, Kernels, TorchExperts
from node_runtime.platforms.npu import latent_attention
from node_runtime.platforms.selection import open_device
from node_runtime.scheduler.output import SchedulerOutput
from node_runtime.worker import model_runner
from tests.integration.npu.rig import NPU, TOLERANCE, assert_scores_match, npu_runner
from tests.support import latent_variants, recurrent_variants, window_variants
from tests.support.layouts import WithImaginedReplicas
from tests.support.model_variants import assert_logits_match
from tests.support.reference import all_logits
from tests.support.runner_driver import Request, cpu_runner, generate, random_prompt
from tests.support.saved_models import saved_model
from tests.support.speculation import GREEDY, LOOKUP, PENALISED, Oracle, run_streams

CONFIGS = latent_variants.VARIANTS | recurrent_variants.VARIANTS | window_variants.VARIANTS
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
SPARSE = LATENT | {"index_head_dim": 128, "index_topk": 120}
ATTENTION = {"npu_fused_infer_attention_score_v2"}
INDEXED = {"npu_lightning_indexer", "npu_sparse_flash_attention"}
UNROUTED = {"npu_moe_init_routing_v2", "npu_grouped_matmul", "npu_moe_finalize_routing"}
EXPERTS = UNROUTED | {"npu_moe_gating_top_k"}
GEGLU, CLIPPED = {"npu_geglu"}, {"npu_clipped_swiglu"}
# What each changes in its tiny configuration, and the operators that it must use.
FAMILIES = {
    "qwen3-vl-moe": ({}, ATTENTION | EXPERTS),
    "glm-4.5": ({"head_dim": 32}, ATTENTION | EXPERTS),
    "minimax m2": ({}, ATTENTION | EXPERTS),
    "gpt_oss": ({"num_hidden_layers": 2}, ATTENTION | EXPERTS | CLIPPED),
    "gemma3": ({}, ATTENTION | GEGLU),
    # Two full layers' keys share a plane with one window layer's.
    "gemma4_moe": ({"head_dim": 64, "global_head_dim": 128}, ATTENTION | EXPERTS | GEGLU),
    "gemma4_shared_kv": ({"head_dim": 256, "global_head_dim": 512}, ATTENTION | GEGLU),
    "deepseek v2 lite": (LATENT, ATTENTION | EXPERTS),
    "deepseek v3": (LATENT | {"n_routed_experts": 16}, ATTENTION | EXPERTS),
    "glm-4.7-flash": (LATENT | {"num_attention_heads": 5, "num_key_value_heads": 5}, ATTENTION | EXPERTS),
    "deepseek v3.2": (SPARSE, INDEXED | UNROUTED),  # the router's operator takes no groups of two
    "glm-5.2": (SPARSE, INDEXED | EXPERTS),
    "qwen3.5-moe": ({"num_hidden_layers": 2, "full_attention_interval": 2}, ATTENTION | EXPERTS),
    "qwen3-next": ({"num_hidden_layers": 3}, ATTENTION | EXPERTS),
    "nemotron 3 with latent experts and biases": ({}, ATTENTION | EXPERTS),
    "granite 4 with experts": ({}, ATTENTION | EXPERTS),
    "granite 4 without attention": ({}, set()),
}


def config_of(name, **changes):
    config = copy.deepcopy(CONFIGS[name])
    config.get("text_config", config).update(FAMILIES[name][0] | changes)
    return config


def checkpoint(name, **changes):
    return saved_model(config_of(name, **changes))


@pytest.fixture
def called(monkeypatch):
    """The keywords with which each fused operator has been called."""
    keywords = {}

    def watch(name, operator):
        def watched(*arguments, **options):
            keywords.setdefault(name, set()).update(options)
            return operator(*arguments, **options)

        monkeypatch.setattr(torch_npu, name, watched)

    for name in ATTENTION | INDEXED | EXPERTS | GEGLU | CLIPPED:
        watch(name, getattr(torch_npu, name))
    return keywords


@pytest.fixture(autouse=True)
def quick_start(monkeypatch):
    """These steps of the start cost more than all the rest, and the other cases take them."""
    monkeypatch.setattr(model_runner.ModelRunner, "_largest_dummy_run", lambda *arguments: None)
    monkeypatch.setattr(model_runner.ModelRunner, "_find_probe_token", lambda runner: 0)
    monkeypatch.setattr("node_runtime.platforms.npu.forward._GRAPH_ROWS", (4,))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_the_logits_of_transformers_by_its_operators(name, called, replays):
    folder = checkpoint(name)
    runner = npu_runner(folder, max_num_seqs=1, kv_blocks=32)
    replays.clear()
    assert_logits_match(folder, generate(runner, [Request(random_prompt(3), 2)]), TOLERANCE)
    assert (called.keys(), len(replays)) == (FAMILIES[name][1], 1)
    assert not runner.moe or runner.expert_use().experts_read


@pytest.mark.skipif(not hasattr(torch_npu, "state"), reason="only the stand-in can attend in float32")
@pytest.mark.parametrize("name", FAMILIES)
def test_chunks_and_padded_graphs_are_exact_past_every_window_and_top_k(name, replays, monkeypatch, request):
    """In 16 bits, some of so many tokens would choose other experts or positions than transformers."""
    torch_npu.operators.HALVES.append(torch.float32)
    request.addfinalizer(torch_npu.operators.HALVES.pop)
    monkeypatch.setattr(latent_attention, "_EXPANDED_NUMBERS", 30_000)  # a few heads at a time
    folder, settings = checkpoint(name), NPU.replace(dtype="float32", max_num_seqs=4, kv_blocks=32)
    runner = model_runner.ModelRunner(folder, settings, device=open_device(NPU))
    runner.region.bytes.fill_(0xFF)
    replays.clear()
    requests = [Request(random_prompt(length), count) for length, count in ((1, 4), (127, 3), (150, 3))]
    assert_logits_match(folder, generate(runner, requests, chunk=100), tolerance=2e-3)
    assert len(replays) == 2  # of three rows and one of padding


@pytest.mark.parametrize(
    ("name", "flag"),
    [("glm-4.5", "int4"), ("gpt_oss", "mxfp4"), ("minimax m2", "nvfp4"), ("qwen3-vl-moe", "nvfp4")],
)
def test_weights_in_4_bits_give_the_logits_of_the_cpu(name, flag):
    """The last has experts of two formats, because NVFP4 cannot take its 24 intermediate features."""
    folder = checkpoint(name)
    runners = npu_runner(folder, quantization=flag, max_num_seqs=1), cpu_runner(folder, quantization=flag)
    ours, expected = (
        torch.stack(generate(each, [Request(random_prompt(9), 2)])[0].logits) for each in runners
    )
    torch.testing.assert_close(ours, expected, atol=TOLERANCE, rtol=0)
    with pytest.raises(StartupError, match="an NPU has no FP8 dtype"):
        npu_runner(folder, quantization="fp8-block")


def test_in_bfloat16_the_operator_takes_the_sinks(called):
    folder = checkpoint("gpt_oss", num_experts_per_tok=4)
    requests = generate(npu_runner(folder, dtype="bfloat16"), [Request(random_prompt(2), 3)])
    assert_logits_match(folder, requests, tolerance=0.4)
    assert "learnable_sink" in called["npu_fused_infer_attention_score_v2"]


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [
        ("gpt_oss", "npu:0", "npu:0"),
        ("gemma4_moe", "cpu", "npu:0"),
        ("deepseek v3", "cpu", "npu:0"),
        ("deepseek v3.2", "npu:0", "cpu"),
        ("glm-5.2", "npu:0", "npu:0"),
        ("qwen3.5-moe", "cpu", "npu:0"),
        ("granite 4 with experts", "npu:0", "npu:0"),
    ],
)
async def test_each_kind_of_cache_is_handed_over(lab, name, source, target):
    lab.folder = checkpoint(name)
    settings = {"dtype": "float16", "block_size": 128, "max_num_seqs": 4, "max_num_batched_tokens": 256}
    _, decode = await lab.pair(
        {"device": source, "kv_blocks": 24}, {"device": target, "kv_blocks": 31}, **settings
    )
    # The two choices share a partial block and a state, which are copied.
    prompt = random_prompt(140)
    result = await lab.greedy(prompt, 3, logprobs=0, n=2)
    for choice in result.choices:
        assert_scores_match(lab.folder, prompt, choice, greedy=True)
    route = result.route
    assert (route.kv_bytes, route.decode_prefill_tokens) == (hand_off_bytes(decode.info.layout, 140), 0)


@pytest.mark.parametrize("own", [range(12), range(4, 8)], ids=["all experts", "some experts"])
@pytest.mark.parametrize(
    "options",
    [
        {"renormalize": True, "scale": 2.0, "expert_scales": True},
        {"groups": 3, "top_groups": 2, "scale": 3.0},
        {"scoring": "sigmoid", "choice_bias": True, "activation": Activation("relu2")},
        {"bias": True, "activation": Activation("clamped_silu", 0.5, 1.702)},
    ],
    ids=lambda options: " ".join(options),
)
def test_experts_equal_the_plain_form(options, own):
    moe = MoEConfig(12, 3, 16, layers=(0,), **{"renormalize": False} | options)
    generator, inner = torch.Generator().manual_seed(0), 32 if moe.activation.gated else 16

    def random(*shape, present=True):
        return (torch.randn(shape, generator=generator) / 2).half().float() if present else None

    states, router, first, second = random(9, 8), random(12, 8), random(12, inner, 8), random(12, 8, 16)
    of_router = [random(12, present=each) for each in (moe.bias, moe.choice_bias, moe.expert_scales)]
    biases = [random(12, size, present=moe.bias) for size in (inner, 8)]
    gemms = [
        [
            lambda rows, e=e, stack=stack, bias=bias: (
                (rows @ stack[e].T + (bias[e] if moe.bias else 0)) * (e in own)
            )
            for e in range(12)
        ]
        for stack, bias in zip((first, second), biases, strict=True)
    ]
    use = torch.zeros(2, dtype=torch.int64)
    expected = TorchExperts(Kernels(), moe, router, *gemms, use, ExpertVectors(*of_router))(states, None)

    device = open_device(NPU)

    def sent(tensor, of_experts=True):
        if tensor is None:
            return None
        return (tensor[own.start : own.stop].half() if of_experts else tensor).to(device.torch_device)

    vectors = ExpertVectors(*(sent(each, False) for each in of_router), *map(sent, biases))
    weights = ExpertWeights(sent(router, False), sent(first), sent(second), vectors)
    counters = sent(torch.zeros_like(use), False)
    experts = device.kernels.expert_kernels["unquantized"](moe, weights, counters)
    states = sent(states.half(), False)
    scales, chosen = experts.route(states, None)
    output = experts.run(states, scales, chosen - own.start)
    torch.testing.assert_close(output.cpu().float(), expected, atol=0.01, rtol=0.01)
    assert counters.cpu().tolist() == [1, len(set(chosen.cpu().flatten().tolist()) & set(own))]


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("deepseek v3", {"kv_lora_rank": 32}, "a latent of 32 and 64 rotated features"),
        ("glm-5.2", {"index_topk": 2500}, "24 heads of 128 choose 2500 tokens"),
        ("gemma4_moe", {"global_head_dim": 96}, "keys of 96 and 256 features"),
        ("gemma3", {"head_dim": 512}, "heads of 512 in groups of 2 and a window"),
    ],
)
def test_sizes_that_the_operators_lack_are_refused_before_loading(tmp_path, name, changes, words):
    (tmp_path / "config.json").write_text(json.dumps(config_of(name, **changes)))
    with pytest.raises(StartupError, match=words):
        model_runner.ModelRunner(tmp_path, NPU)


class WithoutHccl(WithImaginedReplicas):
    """The collectives of a world of one, which the stand-in can capture."""

    def join(self, device, has_experts):
        self._previous_stage = self._next_stage = self._flag = None

    def least_in_node(self, *numbers):
        return numbers

    def all_gather(self, own):
        return own.clone()

    def reduce_scatter(self, terms, own):
        own.copy_(terms)

    def all_to_all(self, sent, *rows):
        return sent.clone()


def test_a_replica_replays_the_graph_of_the_largest_step_even_when_idle(replays, monkeypatch):
    monkeypatch.setattr("node_runtime.platforms.npu.forward._GRAPH_ROWS", (1, 4))
    folder, group = checkpoint("qwen3.5-moe"), WithoutHccl(NPU, Rendezvous(0, None))
    runner = model_runner.ModelRunner(folder, NPU.replace(kv_blocks=64), ranks=group)
    replays.clear()
    for _ in group.others:
        runner.launch(SchedulerOutput(is_idle=True)).result()
    assert replays == [[1] * 4]
    request = Request(random_prompt(20), 9, SamplingSpec(return_logits=True))
    assert_logits_match(folder, generate(runner, [request]), TOLERANCE)
    assert sorted(map(len, replays[1:])) == [1, 1, 4, 4]


@pytest.mark.parametrize("name", ["qwen3.5-moe", "glm-5.2"])
def test_drafts_are_verified_and_rolled_back(name):
    runner = npu_runner(folder := checkpoint(name), speculative_config=LOOKUP)
    requests = [(random_prompt(120), GREEDY), (random_prompt(9), PENALISED)]
    expected = run_streams(runner, requests, 16)[0]
    answers, scores, speculator = run_streams(runner, requests, 16, lambda *parts: Oracle(expected, *parts))
    assert 0 < speculator.accepted_tokens < speculator.drafted_tokens
    exact = all_logits(folder, [*requests[0][0], *answers[0][:-1]])[-16:].log_softmax(-1)
    assert (torch.tensor(scores[0]) - exact[range(16), answers[0]]).abs().median() < TOLERANCE / 4
