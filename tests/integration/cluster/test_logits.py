"""Logits through the split, on the CPU. tests/hardware/test_cuda_logits.py has the same checks on a GPU."""

from tests.support.split_logits import check_bfloat16_logits, check_fp8_logits
from tests.support.tiny_models import tiny_model


async def test_logits_are_within_twice_transformers_own_error(lab):
    await check_bfloat16_logits(lab, tiny_model(), "cpu", "shm")


async def test_logits_lose_no_more_than_fp8s_rounding_loses_in_transformers(lab):
    await check_fp8_logits(lab, tiny_model(), "cpu")
