"""Shows that the stand-in refuses the mistakes that it is there to catch. They run after the other cases."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch_npu
from torch_npu import npu, state

from node_runtime.hardware.npu_probe import look_for_npus


@pytest.fixture(scope="module", autouse=True)
def calls_of_the_product():
    """Noted before the cases below add theirs."""
    aten = [
        (each.name().removeprefix("aten::"), each.is_view, _is_composite(each)) for each in state.aten_calls
    ]
    if path := os.environ.get("NPU_CALLS_FILE"):
        Path(path).write_text(json.dumps({"operators": list(state.operator_calls), "aten": aten}))
    npu.set_device(0)
    npu.set_compile_mode(jit_compile=False)


def _is_composite(operator):
    keys = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key) for key in keys)


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype, device="npu")


def attention_arguments():
    return {
        "query": zeros(5, 4, 64),
        "key": zeros(4, 128, 128),
        "value": zeros(4, 128, 128),
        "atten_mask": torch.ones(2048, 2048, dtype=torch.int8).triu(1).to("npu"),
        "actual_seq_qlen": [2, 5],
        "actual_seq_kvlen": [100, 120],
        "block_table": zeros(2, 1, dtype=torch.int32),
        "num_query_heads": 4,
        "num_key_value_heads": 2,
        "input_layout": "TND",
        "sparse_mode": 3,
        "block_size": 128,
    }


def test_attention_refuses_wrong_layouts_dtypes_block_sizes_and_lengths():
    right = attention_arguments()
    assert torch_npu.npu_fused_infer_attention_score_v2(**right)[0].shape == (5, 4, 64)
    for words, wrong in {
        r"\[block, token, head \* dim\]": dict.fromkeys(("key", "value"), zeros(4, 2, 128, 64)),
        "contiguous": {"key": zeros(4, 2, 128, 128)[:, 0]},
        "float16 or bfloat16": {name: right[name].float() for name in ("query", "key", "value")},
        "block size": {"block_size": 16},
        "cumulative": {"actual_seq_qlen": [2, 3]},
        "each row's own": {"actual_seq_kvlen": [100, 220]},
        "on the host": {"actual_seq_qlen": zeros(2, dtype=torch.int64)},
        "int32": {"block_table": right["block_table"].long()},
        "on one NPU": {"block_table": right["block_table"].cpu()},
        "above the diagonal": {"atten_mask": 1 - right["atten_mask"]},
        "a sink needs bfloat16": {"learnable_sink": zeros(4)},
        "latents need": {"query_rope": zeros(5, 4, 64)},
        "head size for TND": {"query": zeros(5, 4, 512)},
    }.items():
        with pytest.raises(RuntimeError, match=words):
            torch_npu.npu_fused_infer_attention_score_v2(**right | wrong)


def test_latent_attention_refuses_other_heads_and_sizes():
    def attend(heads=4, latent=512, rotated=64):
        cache = zeros(4, 128, latent)
        own = {"query": zeros(5, heads, latent), "key": cache, "value": cache, "num_query_heads": heads}
        own |= {"query_rope": zeros(5, heads, rotated), "key_rope": zeros(4, 128, rotated)}
        torch_npu.npu_fused_infer_attention_score_v2(
            **attention_arguments() | own | {"num_key_value_heads": 1}
        )

    attend()
    for words, wrong in {
        "power of two": {"heads": 20},
        "512": {"latent": 256},
        "64": {"rotated": 32},
    }.items():
        with pytest.raises(RuntimeError, match=words):
            attend(**wrong)


def test_the_experts_operators_refuse_small_groups_and_wrong_dtypes():
    with pytest.raises(RuntimeError, match="more than 2 experts"):
        torch_npu.npu_moe_gating_top_k(zeros(1, 8), 2, group_count=4)
    with pytest.raises(RuntimeError, match="int32"):
        torch_npu.npu_moe_init_routing_v2(zeros(1, 8), zeros(1, 2, dtype=torch.int64))
    rows, stack, bias = ([zeros(*shape, dtype=torch.bfloat16)] for shape in ((1, 8), (2, 8, 8), (2, 8)))
    options = {"split_item": 2, "group_type": 0, "group_list_type": 1}
    with pytest.raises(RuntimeError, match=r"bias must be torch\.float32"):
        torch_npu.npu_grouped_matmul(
            rows, stack, bias=bias, group_list=zeros(2, dtype=torch.int64), **options
        )


def test_the_scatter_refuses_the_default_mode_and_padding_slots():
    new, cache = zeros(2, 2, 64), zeros(1, 128, 2, 64)
    for words, slots, options in [
        ("NZ layout", [0, 1], {}),
        ("out of range", [0, -1], {"cache_mode": "Norm"}),
        ("named twice", [1, 1], {"cache_mode": "Norm"}),
    ]:
        with pytest.raises(RuntimeError, match=words):
            torch_npu.npu_scatter_pa_kv_cache(
                new, new, cache, cache, torch.tensor(slots).to("npu"), **options
            )


def test_a_copy_arrives_only_when_waited_for_and_a_running_graph_cannot_be_updated():
    host = torch.empty(1, pin_memory=True).copy_(zeros(1, dtype=torch.float32), non_blocking=True)
    assert host.isnan()
    npu.current_stream().synchronize()
    assert host == 0

    graph, arguments = npu.NPUGraph(), attention_arguments()
    with npu.graph(graph, auto_dispatch_capture=True):
        torch_npu.npu_fused_infer_attention_score_v2(**arguments)
    with pytest.raises(RuntimeError, match="wait for its update"):
        graph.replay()
    graph.update([{}])
    graph.replay()
    with pytest.raises(RuntimeError, match="could still be running"):
        graph.update([{}])


def test_a_missing_card_an_older_chip_and_an_older_release_are_each_named(monkeypatch):
    assert look_for_npus().names == ("Ascend910B3",) * 2
    monkeypatch.setattr(npu, "get_device_name", lambda index: "Ascend310P3")
    assert look_for_npus().problem == "the Ascend310P3 is not supported. Use an Atlas A2 or A3."
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "")
    assert look_for_npus().problem.startswith("no NPU is visible. Check `npu-smi info`")
    monkeypatch.setattr(torch_npu, "__version__", "2.9.0.post2")
    assert "older than 2.10" in look_for_npus().problem
