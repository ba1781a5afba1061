"""Profiles of two nodes on a real GPU, with CUDA graphs."""

import pytest
import torch

from kvrelay import Client
from tests.support.clusters import Cluster
from tests.support.in_process import random_prompt
from tests.support.profile_traces import Trace, phases_of
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    sizes = {"kv_blocks": 256, "max_num_seqs": 8, "max_num_batched_tokens": 256}
    folder = tmp_path_factory.mktemp("profiles")
    with Cluster(tiny_model(), device="cuda", dtype="float32", profiler_dir=folder, **sizes) as cluster:
        yield cluster


@pytest.mark.parametrize("level", ["level1", "level0", "level2"])
def test_the_kernels_of_every_step_are_traced_and_graphs_still_run(cluster, level):
    prompt = random_prompt(100, level)
    with Client(cluster.url) as client:
        client.start_profile(level=level, with_stack=level == "level2")
        recorded = cluster.greedy(prompt, 41)
        of_prompt, of_decode = client.stop_profile()
    assert cluster.greedy(prompt, 41).choices == recorded.choices

    trace, phases = Trace(of_decode["path"]), phases_of(of_decode)
    kernels = {
        each["name"] for category in ("kernel", "gpu_memcpy", "gpu_memset") for each in trace.of(category)
    }
    assert (phases["decode"]["count"], phases["merge"]["count"]) == (40, 1)
    assert {each["name"] for each in phases["decode"]["operators"]} <= kernels
    # It runs inside the graph, as often in each step, so a slice that had lost its kernels would show.
    attention = [each for each in phases["decode"]["operators"] if "decode_kernel" in each["name"]]
    assert attention and all(each["calls"] % 40 == 0 for each in attention), phases["decode"]
    assert len(trace.marks("profiler pause")) > 1
    assert phases_of(of_prompt)["prefill"]["operator_ms"] > 0
    assert phases["pull"]["operator_ms"] > 0, phases["pull"]

    replays = [each for each in trace.of("cuda_runtime") if each["name"].startswith("cudaGraphLaunch")]
    assert len(replays) == (0 if level == "level0" else 40)
    assert bool(trace.of("cuda_sync")) == (level == "level2")
