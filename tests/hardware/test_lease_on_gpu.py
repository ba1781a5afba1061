"""A read over CUDA IPC that outlives its lease. It needs two processes: none can open its own handle."""

import pytest
import torch

from kvrelay.launch.local_nodes import start_node
from kvrelay.launch.placement import NodePlan
from kvrelay_proto.v1.common_pb2 import ROLE_PROMPT
from node_runtime.settings import EngineSettings, HostSettings
from tests.support.in_process import random_prompt, until
from tests.support.reference import greedy_tokens


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
async def test_blocks_that_were_used_again_are_discarded(lab):
    engine = {"device": "cuda:0", "dtype": "float32", "kv_blocks": 4, "max_num_seqs": 2}
    await lab.start_coordinator()
    host = HostSettings(role="prompt", join=(lab.coordinator.grpc_address,), lease_seconds=0.5)
    child = start_node(lab.folder, NodePlan(EngineSettings(**engine), host), "warning")
    try:
        decode = await lab.node("decode", **engine)
        await until(lambda: lab.coordinator.registry.ready(ROLE_PROMPT), "the prompt node joins")
        (source,) = lab.coordinator.registry.ready(ROLE_PROMPT)
        reader, prompt = decode.reader_of(source), random_prompt(40, "expired")
        assert reader.name == "cuda-ipc"
        copy = lab.gate(reader, "read_spans")
        call = lab.greedy(prompt, 10)
        await copy.reached()
        await lab.greedy(random_prompt(60, "in its place"), 1)  # it needs every block, so waits for the lease
        copy.open()
        result = await call
    finally:
        child.stop()
    assert list(result.choices[0].token_ids) == greedy_tokens(lab.folder, prompt, 10)
    assert (result.route.attempts, result.route.kv_bytes, result.route.decode_prefill_tokens) == (2, 0, 41)
