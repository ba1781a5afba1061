"""The quantised linears in every format, with each GEMM that a number of tokens can choose."""

import pytest
import torch

from tests.support.kernels.linear_cases import FORMATS, LinearCases, LinearRig

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9),
    reason="needs a GPU with FP8",
)


class TestCompiled(LinearCases):
    @pytest.fixture
    def device(self):
        return "cuda"


def check(rig, sizes, tolerance):
    errors = {tokens: max(rig.errors(tokens)) for tokens in sizes}
    print({tokens: round(error, 4) for tokens, error in errors.items()})
    assert all(error < tolerance for error in errors.values()), errors


@pytest.mark.parametrize("name", FORMATS)
def test_bfloat16_matches_plain_torch(name):
    check(LinearRig(name, 2048, 4096, torch.bfloat16, "cuda"), (1, 2, 32, 48, 128, 301, 1024, 16384), 0.012)


@pytest.mark.parametrize("name", ["fp8 blocks", "mxfp4", "int4 zero points"])
def test_partial_tiles_and_blocks_match_plain_torch(name):
    check(LinearRig(name, 8392, 2880, torch.bfloat16, "cuda", biased=False), (1, 5, 200, 1024), 0.012)


@pytest.mark.parametrize("name", ["fp8 blocks", "nvfp4", "int4", "int4 zero points"])
def test_float16_matches_plain_torch(name):
    check(LinearRig(name, 1024, 2048, torch.float16, "cuda"), (1, 16, 1024), 0.006)
