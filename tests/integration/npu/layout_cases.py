"""Pipeline stages on the NPU, with plain copies for HCCL. test_npu.py runs these."""

from collections import deque

import pytest

from node_runtime.distributed.channels import Rendezvous
from node_runtime.distributed.group import RankGroup
from node_runtime.worker.model_runner import ModelRunner
from tests.integration.npu.family_cases import checkpoint
from tests.integration.npu.rig import NPU, TOLERANCE
from tests.support.model_variants import assert_logits_match
from tests.support.runner_driver import Request, generate, random_prompt


class Stage(RankGroup):
    """The first stage runs each step to its end before the second begins it."""

    def __init__(self, settings, residuals):
        super().__init__(settings, Rendezvous(0, None))
        self._residuals = residuals

    def join(self, device, has_experts):
        pass

    def follow_other_ranks(self):
        pass

    def least_in_node(self, *numbers):
        return numbers

    def send_to_next_stage(self, tensor):
        if not self.place.stage:
            self._residuals.append(tensor.clone())

    def receive_from_previous_stage(self, tensor):
        tensor.copy_(self._residuals.popleft())


# In the first, one stage has only a state and the other only pages. In the second, each lacks a group.
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt_oss"])
def test_two_stages_give_transformers_logits(name, monkeypatch):
    monkeypatch.setattr("node_runtime.platforms.npu.forward._GRAPH_ROWS", (2,))
    folder, settings, residuals = (
        checkpoint(name),
        NPU.replace(pipeline_parallel_size=2, kv_blocks=64),
        deque(),
    )
    groups = [Stage(settings.for_rank(rank), residuals) for rank in (1, 0)]
    first, last = (ModelRunner(folder, settings.for_rank(each.rank), ranks=each) for each in groups)
    groups[1].broadcast_plan = lambda plan: first.launch(plan).result()
    last.pipeline_depth = 1  # a stream's token must be read before its next step
    requests = generate(last, [Request(random_prompt(length), 3) for length in (5, 140)], chunk=100)
    assert_logits_match(folder, requests, TOLERANCE)
