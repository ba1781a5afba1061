"""In float32, the split over CUDA IPC gives transformers' greedy tokens."""

import pytest
import torch

from tests.integration.cluster import test_right_answers as cases
from tests.support.clusters import Cluster
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def linked():
    with Cluster(tiny_model(), device="cuda", kv_transport="cuda-ipc", **cases.SETTINGS) as cluster:
        yield cluster, "cuda-ipc"


test_alone_cold_and_warm = cases.test_alone_cold_and_warm
test_batched_cold_and_warm = cases.test_batched_cold_and_warm
