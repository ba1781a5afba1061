"""Ranks on CUDA. One card is enough for these, and with several the ranks take one each, over NCCL."""

import gc
import tempfile

import pytest
import torch

from node_runtime.distributed.channels import Rendezvous
from node_runtime.distributed.group import RankGroup
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.doctor_command import doctor
from tests.support.reference import greedy_tokens
from tests.support.runner_driver import Request, generate, random_prompt
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_graphs_capture_the_all_reduces_of_nccl():
    folder, sums = tiny_model(), []
    settings = EngineSettings(
        device="cuda:0", dtype="float32", kv_blocks=64, max_num_seqs=2, max_num_batched_tokens=32
    )

    class Counting(RankGroup):
        def all_reduce(self, tensor):
            sums.append(torch.cuda.is_current_stream_capturing())
            return super().all_reduce(tensor)

    with tempfile.TemporaryFile() as rendezvous:
        group = Counting(settings, Rendezvous(0, rendezvous.fileno()))
        group.divides_layers = True
        runner = ModelRunner(folder, settings, ranks=group)
    assert torch.distributed.get_backend() == "nccl" and any(sums)
    for request in generate(runner, [Request(random_prompt(length), 12) for length in (5, 40)]):
        assert request.tokens == greedy_tokens(folder, request.prompt, 12)
    del runner  # NCCL waits for the graphs that use it to go
    gc.collect()
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("prompt_tp", "decode_tp"), [(1, 2), (2, 1)])
def test_slices_of_heads_move_by_cuda_ipc(prompt_tp, decode_tp):
    sizes = "--prompt-tensor-parallel-size", prompt_tp, "--decode-tensor-parallel-size", decode_tp
    shared = ["--enforce-eager"] * (torch.cuda.device_count() < 2)
    findings = doctor("--verify", "--device", "cuda", "--kv-transport", "cuda-ipc", *sizes, *shared)
    assert findings["run"]["detail"].count("+cuda:") == 1
