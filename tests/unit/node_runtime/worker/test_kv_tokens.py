"""A pool that is sized in tokens holds them, however many cache groups the model has."""

import pytest

from kvrelay.api.llm_arguments import LLMArguments
from kvrelay_proto.errors import RelayError, StartupError
from tests.support import recurrent_variants, window_variants
from tests.support.runner_driver import cpu_runner
from tests.support.saved_models import saved_model
from tests.support.tiny_models import tiny_model


@pytest.mark.parametrize(
    "config", [window_variants.VARIANTS["gemma3"], recurrent_variants.VARIANTS["granite 4"]]
)
def test_it_holds_one_long_sequence_or_a_batch_of_short_ones(config):
    runner = cpu_runner(saved_model(config), kv_blocks=None, kv_tokens=320, max_num_seqs=10)
    sizes = runner.cache_sizes
    assert len(sizes.groups) > 1 and runner.max_model_len == 320
    assert 10 * sizes.blocks_held(32) <= runner.num_blocks <= 11 * sizes.blocks_held(32)


def test_one_group_gets_just_those_tokens_and_too_many_are_refused():
    assert cpu_runner(tiny_model(), kv_blocks=None, kv_tokens=100).num_blocks == 7
    assert cpu_runner(tiny_model(), kv_blocks=9, kv_tokens=100).num_blocks == 9
    with pytest.raises(StartupError, match=r"--kv-tokens 10000000000 takes .* GiB"):
        cpu_runner(tiny_model(), kv_blocks=None, kv_tokens=10**10)


def test_tensorrt_llms_max_tokens_sets_it():
    pool = {"kv_cache_config": {"max_tokens": 1000}}
    assert LLMArguments(pool).settings().kv_tokens == 1000
    with pytest.raises(RelayError, match=r"kv_blocks and kv_cache_config\.max_tokens set the same"):
        LLMArguments(pool | {"kv_blocks": 4})
    with pytest.raises(RelayError, match=r"kv_cache_config\.max_tokens"):
        LLMArguments({"kv_cache_config": {"max_tokens": 0}}).settings()
