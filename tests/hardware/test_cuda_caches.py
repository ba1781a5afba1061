"""Every kind of cache goes from one process to another on a card, and damage to any of it is noticed."""

import asyncio

import pytest
import torch

from kvrelay.launch.local_nodes import start_node
from kvrelay.launch.placement import NodePlan
from kvrelay.tools.bench.handoff import cache_kinds
from kvrelay_proto.layout import hand_off_bytes
from node_runtime.settings import EngineSettings, HostSettings
from tests.integration.families.test_split import checkpoint
from tests.support.family_checks import SETTINGS, SHORT, check_damage_is_noticed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICE, TRANSPORTS = "cuda:0", ("cuda-ipc", "tcp")


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("glm-5.2", "indexer latent"),
        ("gemma3", "kv window"),
        ("qwen3.5", "kv state"),
        ("deepseek v3", "latent"),
    ],
)
async def test_a_split_gives_transformers_logits_unless_its_bytes_are_damaged(lab, name, kinds):
    folder, engine = checkpoint(name), SETTINGS | {"device": DEVICE, "max_num_seqs": 4}
    child = start_node(folder, NodePlan(EngineSettings(**engine), HostSettings(role="prompt")), "warning")
    try:
        decodes = [await lab.node("decode", folder, kv_transport=each, **engine) for each in TRANSPORTS]
        started = await asyncio.to_thread(next, (each for each in child.reports() if "progress" not in each))
        for transport, decode in zip(TRANSPORTS, decodes, strict=True):
            used, runs = await check_damage_is_noticed(folder, started["address"], decode)
            layout, load = decode.info.layout, decode.load
            assert (used, cache_kinds(layout)) == (transport, kinds.split())
            assert (load.prefill_tokens, load.kv_bytes_received) == (0, runs * hand_off_bytes(layout, SHORT))
    finally:
        child.stop()
