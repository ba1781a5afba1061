"""The ranks' slices of a layer add up to the whole layer."""

import pytest
import torch

from kvrelay_proto.errors import StartupError
from node_runtime.models.checkpoint import open_checkpoint
from node_runtime.models.config import read_config
from node_runtime.models.loading import DecoderLoader
from node_runtime.models.shard import Shard
from node_runtime.models.vocabulary import embed_over_ranks
from node_runtime.platforms.cpu.kernels import CpuKernels
from tests.support.model_variants import variant
from tests.support.tiny_models import tiny_model

CPU = torch.device("cpu")


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("width", [2, 4])
def test_shards_add_up_to_the_whole(width, load_format):
    folder, kernels = variant("llama with biases and tied embeddings"), CpuKernels()
    config, checkpoint = read_config(folder), open_checkpoint(folder, load_format, CPU)
    states = torch.randn(3, config.hidden_size, generator=torch.Generator().manual_seed(0))

    def outputs(shard):
        loader = DecoderLoader(config, shard, checkpoint, kernels, torch.float32, CPU)
        layer = loader.load(positions=1, progress=lambda phrase: None).layers[1]
        heads = layer.qkv(states).view(3, -1, config.head_dim)
        queries, keys_and_values = heads.tensor_split([len(shard.query_heads)], dim=1)
        mlp = layer.down(kernels.gated_silu(layer.gate_and_up(states)))
        return mlp + layer.attention_output(queries.flatten(1)), keys_and_values.unflatten(1, (2, -1))

    whole_sum, whole_kv = outputs(Shard.of(config))
    shards = [Shard.of(config, rank, width) for rank in range(width)]
    torch.testing.assert_close(sum(outputs(shard)[0] for shard in shards), whole_sum)
    for shard in shards:
        assert list(shard.kv_heads) == sorted({head // 2 for head in shard.query_heads})
        torch.testing.assert_close(outputs(shard)[1], whole_kv[:, :, list(shard.kv_heads)])


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_ranks_divide_a_vocabulary_of_any_size(load_format):
    folder = tiny_model(vocab_size=509)
    config, checkpoint = read_config(folder), open_checkpoint(folder, load_format, CPU)
    token_ids = torch.arange(config.vocab_size, dtype=torch.int32)
    states = torch.randn(3, config.hidden_size, generator=torch.Generator().manual_seed(0))

    def part(shard):
        loader = DecoderLoader(config, shard, checkpoint, CpuKernels(), torch.float32, CPU)
        decoder, own = loader.load(1, lambda phrase: None), shard.vocabulary(config.vocab_size)
        assert len(decoder.embeddings) - config.vocab_size // shard.width in (0, 1)
        decoder.join_ranks(lambda tensor: None)
        return embed_over_ranks(decoder.embeddings, own, lambda tensor: None, token_ids), decoder.head(states)

    embedded, logits = map(sum, zip(*(part(Shard.of(config, rank, 4)) for rank in range(4)), strict=True))
    whole_embedded, whole_logits = part(Shard.of(config))
    assert torch.equal(embedded, whole_embedded)
    torch.testing.assert_close(logits, whole_logits)


def test_a_width_that_does_not_divide_the_model_is_refused_with_those_that_do():
    with pytest.raises(StartupError, match=r"3 ranks .* \[1, 2, 4\]"):
        Shard.of(read_config(variant("llama")), 0, 3)
