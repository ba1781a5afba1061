"""A deployment on Ray with GPUs."""

import importlib.util
import re

import pytest
import torch

from tests.integration.ray.loopback_ray import LoopbackRay
from tests.integration.ray.test_deployment import PROMPT, SERVING, Site
from tests.support.clusters import ClusterHandle
from tests.support.small_hub import SmallHub
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and importlib.util.find_spec("ray")), reason="needs Ray and a CUDA device"
)


def test_gpu_actors_of_a_host_hand_kv_over_by_cuda_ipc():
    cards = min(2, torch.cuda.device_count())
    pools = {role: {"resources": {"GPU": cards / 2}} for role in ("prompt", "decode")}
    with LoopbackRay([{"CPU": 2, "GPU": cards}]) as ray, SmallHub(tiny_model()) as hub:
        site = Site(ray, hub)
        flags = ("--device", "cuda", "--coordinators", 1, "--decode-nodes", 1, "--pools", pools, "--detach")
        cluster = ClusterHandle(*re.search(SERVING, site.run("serve", *site.flags, *flags)).groups())
        route = cluster.greedy(PROMPT, 8).route
        assert route.kv_bytes and not route.decode_prefill_tokens
        assert cluster.nodes()["decode-0"]["links"] == {"prompt-0": "cuda-ipc"}
        site.run("down", *site.flags)
