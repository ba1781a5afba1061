"""On CUDA, an overflow fails one request, and late grammar masks change no token."""

import pytest
import torch

from tests.integration.node.test_masks import assert_disturbances_change_no_token
from tests.integration.node.test_overflow import assert_a_pair_survives_overflows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [("float16", {}), ("bfloat16", {"quantization": "fp8", "kv_cache_dtype": "fp8"})],
    ids=str,
)
async def test_an_overflow_fails_its_request_alone(lab, tmp_path, dtype, settings):
    await assert_a_pair_survives_overflows(lab, tmp_path, dtype, 2, device="cuda:0", **settings)


async def test_late_masks_preemption_and_lost_workers_change_no_token(lab, monkeypatch):
    await assert_disturbances_change_no_token(lab, monkeypatch, "cuda:0")
