"""PARunner in each process of a job, with the variables that torchrun sets."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from kvrelay.adapters import torchrun
from kvrelay.adapters.pa_runner import PARunner
from kvrelay_proto.errors import RelayError, StartupError
from tests.support.in_process import random_prompt
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model

PROGRAM = """
import json, os, sys
from kvrelay.adapters.pa_runner import PARunner
from kvrelay.api.admin_client import AdminClient

ranks = {name: int(os.environ[name.upper()]) for name in ("rank", "local_rank", "world_size")}
with PARunner(model_path=sys.argv[1], device="cpu", max_input_length=16, kv_blocks=8, **ranks) as runner:
    runner.warm_up()
    sizes = [len(node["ranks"]) for node in AdminClient(runner.llm.url).status()["nodes"]]
    texts, counts, _ = runner.infer(None, 2, 6, True, [json.loads(sys.argv[2])])
print(json.dumps([sizes, texts, repr(counts)]))
"""


@pytest.fixture(autouse=True)
def job_variables(monkeypatch):
    """Nothing listens at this port: it only names the job."""
    monkeypatch.setenv("MASTER_PORT", str(os.getpid()))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")


def test_every_rank_gets_the_outputs_of_one_node_that_spans_the_job():
    folder, prompt = tiny_model(), random_prompt(20, "job")

    def run(rank):
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
        command = [sys.executable, "-c", PROGRAM, folder, json.dumps(prompt)]
        return json.loads(subprocess.check_output(command, env=os.environ | own, timeout=200))

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = tokenizer.decode(greedy_tokens(folder, prompt, 6), skip_special_tokens=False)
    with ThreadPoolExecutor(2) as processes:
        assert list(processes.map(run, range(2))) == [[[2], [text, text], "[(0, 6), (1, 12)]"]] * 2


@pytest.fixture
def on_both(monkeypatch):
    monkeypatch.setattr(torchrun, "_meetings", iter([0, 0]))
    with ThreadPoolExecutor(2) as threads:
        jobs = list(threads.map(torchrun.TorchrunGroup, range(2), (2, 2)))
        yield lambda act: [threads.submit(act, rank, job).exception for rank, job in enumerate(jobs)]
    for job in jobs:
        job.close()


def test_all_ranks_hear_of_a_failure(on_both):
    def fail():
        raise StartupError("too little memory")

    for error in on_both(lambda rank, job: job.on_rank_zero("start", fail)):
        assert isinstance(error(), StartupError) and str(error()) == "too little memory"
    for error in on_both(lambda rank, job: job.on_rank_zero(f"prompt {rank}", list)):
        assert isinstance(error(), ValueError) and "the ranks made different calls" in str(error())
    _, error = on_both(lambda rank, job: job.on_rank_zero("infer", list) if rank else job.close())
    assert isinstance(error(), RelayError) and "another rank has ended" in str(error())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"world_size": 4}, "--nnodes 1"),
        ({"world_size": 2, "rank": 1}, "--nnodes 1"),
        ({"world_size": 2, "tensor_parallel_size": 4}, "world_size and tensor_parallel_size differ"),
    ],
)
def test_a_job_that_is_not_one_node_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        PARunner(model_path=tiny_model(), **arguments)
