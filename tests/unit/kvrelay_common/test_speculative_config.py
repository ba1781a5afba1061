import pytest

from kvrelay_common.settings.cluster import read_settings
from kvrelay_common.settings.speculation import SpeculativeConfig
from kvrelay_proto.errors import StartupError


def read(given):
    return SpeculativeConfig.read(read_settings(speculative_config=given).speculative_config)


def test_vllm_s_spellings():
    assert (
        read('{"method": "ngram", "prompt_lookup_max": 4}')
        == read({"model": "[ngram]"})
        == SpeculativeConfig("ngram")
    )
    assert read({"method": "qwen3_next_mtp", "model": "the model itself"}).drafter is None
    assert read(('{"model": "a"}', '{"num_speculative_tokens": 2}')) == SpeculativeConfig(
        "auto", "a", None, 2
    )


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("ngram", "must be JSON"),
        ({"method": "medusa"}, "must be one of none, ngram"),
        ({"method": "eagle3"}, "needs a model"),
        ({"method": "suffix", "model": "a"}, "takes no model"),
        ({"model": ["a"]}, "must be a name"),
        ({"num_speculative_token": 3}, "The nearest is 'num_speculative_tokens'"),
        ({"num_speculative_tokens": 0}, "at least 1"),
        ({"num_speculative_tokens": True}, "whole number"),
        ({"adaptive": "no"}, "true or false"),
    ],
)
def test_a_bad_value_is_named(given, words):
    with pytest.raises(StartupError, match=f"--speculative-config.*{words}"):
        read(given)


def test_no_pool_loads_an_mtp_head_that_the_other_could_not():
    def methods(**values):
        pools = map(read_settings(**values).for_pool, ("prompt", "decode"))
        return {SpeculativeConfig.read(each.speculative_config).method for each in pools}

    assert methods() == methods(decode_tensor_parallel_size=2) == {"auto"}
    assert methods(pipeline_parallel_size=2, decode_pipeline_parallel_size=1) == {"ngram"}
