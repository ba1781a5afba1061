"""Pipelines, replicas and experts on CUDA. All but the last test need only one card."""

import gc
import tempfile

import pytest
import torch

from kvrelay.launch.rank_process import start_rank
from node_runtime.distributed.channels import Rendezvous
from node_runtime.scheduler.output import SchedulerOutput
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.doctor_command import doctor
from tests.support.family_checks import LONG, SHORT, FamilyChecks
from tests.support.in_process import random_prompt
from tests.support.layouts import WithImaginedReplicas, checkpoint, pair_in, swap_roles
from tests.support.reference import greedy_tokens
from tests.support.runner_driver import Request, generate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class OverNccl(WithImaginedReplicas):
    def all_gather(self, own):
        self.calls.append("captured" if torch.cuda.is_current_stream_capturing() else "padded")
        return super().all_gather(own)

    def all_to_all(self, *arguments):
        self.calls.append("exact")
        return super().all_to_all(*arguments)


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek v3", "qwen3.5-moe"])
def test_graphs_capture_the_exchange_of_tokens_over_nccl(name):
    folder = checkpoint(name)
    settings = EngineSettings(
        device="cuda:0", dtype="float32", kv_blocks=512, max_num_seqs=4, max_num_batched_tokens=48
    )
    with tempfile.TemporaryFile() as rendezvous:
        group = OverNccl(settings, Rendezvous(0, rendezvous.fileno()))
        runner = ModelRunner(folder, settings, ranks=group)
    try:
        assert torch.distributed.get_backend() == "nccl" and "captured" in group.calls
        group.calls.clear()
        for _ in group.others:
            runner.launch(SchedulerOutput(is_idle=True)).result()
        for request in generate(runner, [Request(random_prompt(length, name), 12) for length in (5, 70)]):
            assert request.tokens == greedy_tokens(folder, request.prompt, 12)
        assert set(group.calls) == {"exact"}  # every step of fixed shape was replayed
    finally:
        del runner  # NCCL waits for the graphs that use it to go
        gc.collect()
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("name", "layout", "eager"),
    [("qwen3.5-moe", "p2", False), ("gemma3", "p2", False), ("deepseek v3", "d2 experts", True)],
)
async def test_ranks_that_share_a_card(lab, name, layout, eager):
    """They talk over Gloo. A pipeline's exchanges are outside its graphs, so it can still replay them."""
    settings = {"device": "cuda:0", "max_num_seqs": 4, "memory_budget_bytes": 2 << 30, "enforce_eager": eager}
    first, second = await pair_in(lab, name, (layout, "t1"), workers=start_rank, **settings)
    await FamilyChecks(lab, first, second).split(random_prompt(LONG, "there"), 4)
    await swap_roles(lab, first, second)
    for length in (LONG, SHORT):
        await FamilyChecks(lab, second, first).split(random_prompt(length, "back"), 20)


@pytest.mark.skipif(torch.cuda.device_count() < 4, reason="needs four CUDA devices")
def test_layouts_across_cards():
    flags = "--prompt-pipeline-parallel-size 2 --decode-data-parallel-size 2 --decode-enable-expert-parallel"
    assert doctor("--verify", "--device", "cuda", *flags.split())["layouts"]["ok"]
