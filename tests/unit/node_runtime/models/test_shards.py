"""The ranks' slices of a layer add up to the whole layer."""

import pytest
import torch

from kvrelay_common.parallel import ParallelLayout
from kvrelay_proto.errors import StartupError
from node_runtime.models.kernels import Kernels
from node_runtime.models.registry import read_config
from node_runtime.models.shard import Shard
from tests.support.layouts import checkpoint
from tests.support.loaded_models import load_model
from tests.support.model_variants import variant
from tests.support.tiny_models import tiny_model


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("tp_size", [2, 4])
def test_shards_add_up_to_the_whole(tp_size, load_format):
    folder = variant("llama with biases and tied embeddings")
    states = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))

    def outputs(model):
        attention, mlp = model.layers[1].attention, model.layers[1].mlp
        heads = attention.qkv_proj.gemm(states).view(3, -1, model.config.head_dim)
        queries, keys_and_values = heads.tensor_split([len(model.shard.query_heads)], dim=1)
        down = mlp.down_proj.gemm(Kernels().gated_silu(mlp.gate_up_proj.gemm(states)))
        return down + attention.o_proj.gemm(queries.flatten(1)), keys_and_values.unflatten(1, (2, -1))

    whole_output, whole_kv = outputs(load_model(folder, load_format=load_format))
    models = [load_model(folder, rank, tp_size, load_format=load_format) for rank in range(tp_size)]
    torch.testing.assert_close(sum(outputs(model)[0] for model in models), whole_output)
    for model in models:
        assert list(model.shard.kv_heads) == sorted({head // 2 for head in model.shard.query_heads})
        torch.testing.assert_close(outputs(model)[1], whole_kv[:, :, list(model.shard.kv_heads)])


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_ranks_divide_a_vocabulary_of_any_size(load_format):
    folder, token_ids = tiny_model(vocab_size=509), torch.arange(509, dtype=torch.int32)
    states = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))

    def part(rank, tp_size):
        model = load_model(folder, rank, tp_size, load_format=load_format, all_reduce=lambda tensor: None)
        assert len(model.embeddings) - 509 // tp_size in (0, 1)
        return model.embed_tokens(token_ids), model.head(states)

    embedded, logits = map(sum, zip(*(part(rank, 4) for rank in range(4)), strict=True))
    whole_embedded, whole_logits = part(0, 1)
    assert torch.equal(embedded, whole_embedded)
    torch.testing.assert_close(logits, whole_logits)


def test_a_tp_size_that_does_not_divide_the_model_is_refused_with_those_that_do():
    with pytest.raises(StartupError, match=r"3 ranks .* \[1, 2, 4\]"):
        Shard.of(read_config(variant("llama")), 0, 3)


@pytest.mark.parametrize(
    ("name", "layout", "words"),
    [
        ("llama", ParallelLayout(2, expert_parallel=True), "has no experts"),
        ("llama", ParallelLayout(pipeline=3), "at most 2 pipeline stages"),
        ("qwen3-moe", ParallelLayout(data=13, expert_parallel=True), "13 ranks cannot each hold some of 12"),
        ("qwen3-moe", ParallelLayout(data=3), "40 features. Add --enable-expert-parallel"),
        ("gemma4_shared_kv", ParallelLayout(pipeline=2), "cannot be cut into pipeline stages"),
    ],
)
def test_a_layout_that_does_not_fit_the_model_is_refused_with_the_reason(name, layout, words):
    with pytest.raises(StartupError, match=words):
        Shard.in_layout(read_config(checkpoint(name)), layout)
