"""LLMDataDist with CUDA memory. The imported cases run again, with this module's `device`."""

import pytest
import torch

from tests.integration.adapters.datadist_clusters import (
    DECODER,
    cluster,
    prompt_process,
)
from tests.integration.adapters.test_datadist_caches import (  # noqa: F401
    manager,
    test_a_cache_keeps_the_shape_that_it_was_made_with,
    test_a_copy_that_fails_on_the_device_is_reported,
    test_a_key_names_one_cache_at_a_time,
    test_a_released_or_foreign_cache_cannot_be_used,
    test_bad_copies_change_nothing,
    test_blocks_swap_out_and_back,
    test_copy_cache_moves_part_of_an_entry,
    test_every_data_type_can_be_allocated,
    test_memory_given_by_address_is_used_in_place,
    test_memory_that_does_not_match_its_description_is_refused,
    test_more_than_the_machine_has_is_refused,
)
from tests.integration.adapters.test_datadist_links import round_trip

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def device():
    return "cuda"


def test_blocks_go_both_ways_with_a_cuda_process():
    with prompt_process("cuda") as (_, info):
        for device, transport in [("cuda", "cuda-ipc"), ("cpu", "tcp")]:
            with cluster(DECODER, device=device) as decoder:
                decoder.link_clusters([info], 30_000)
                assert round_trip(decoder) == transport
