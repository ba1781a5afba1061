"""`--backend trtllm` and built engines as users start them, in processes of their own."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from packaging.specifiers import SpecifierSet
from tokenizers import Tokenizer

from kvrelay import LLM, SamplingParams
from kvrelay.adapters.model_runner import ModelRunnerCpp
from kvrelay.launch.requirements import TRTLLM
from kvrelay_common.model_files import resolve_model
from kvrelay_proto.errors import StartupError
from tests.integration.backends.hand_offs import PROMPT, tokens_of
from tests.integration.backends.libraries import LIBRARIES, STAND_IN, assert_greedy, model_for, write_engine
from tests.support.clusters import TINY_BLOCK_BYTES, Cluster
from tests.support.commands import kvrelay
from tests.support.http_calls import COMPLETIONS, call
from tests.support.tiny_models import tiny_model

# A folder with the releases that TensorRT-LLM pins. If it is given, every process below runs on them.
PINS = os.environ.get("KVRELAY_TEST_TRTLLM_PINS") and Path(os.environ["KVRELAY_TEST_TRTLLM_PINS"]).resolve()
with_pins = pytest.mark.skipif(
    not PINS, reason="needs transformers 4.57 and NumPy 1 in KVRELAY_TEST_TRTLLM_PINS"
)
without_the_library = pytest.mark.skipif(TRTLLM.installed, reason="TensorRT-LLM is installed")


def put_on_path(patch, *folders):
    patch.setenv("PYTHONPATH", os.pathsep.join(str(each) for each in folders if each), prepend=os.pathsep)


@pytest.fixture(scope="module", params=LIBRARIES)
def served(request):
    backend = request.param
    settings = {"backend": "trtllm", "device": "auto", "dtype": "auto", "kv_blocks": 64, "max_restarts": 0}
    with pytest.MonkeyPatch.context() as patch:
        if backend == "stand-in":
            put_on_path(patch, PINS, STAND_IN)
        cluster = Cluster(model_for(backend), lease_seconds=60, **settings)
    with cluster:
        yield cluster, backend


def test_a_cluster_splits_and_shows_what_it_cannot_do(served):
    cluster, backend = served
    result = cluster.greedy(PROMPT, 16)
    assert_greedy(backend, PROMPT, tokens_of(result), 16)
    assert (result.route.transport, result.route.decode_prefill_tokens) == ("trtllm-nixl", 0)
    decode = cluster.wait_idle()["decode-0"]
    assert decode["kv_bytes_received"] == result.route.kv_bytes > 0
    assert (decode["backend"], "logprobs" in decode["unsupported"]) == ("trtllm", True)
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    assert cluster.greedy([], 4, chat=chat).usage.completion_tokens == 4


def test_a_stream_that_asks_for_what_it_cannot_do_gets_a_400(served):
    body = {"prompt": "Hello", "max_tokens": 4, "stream": True, "logprobs": 1, "presence_penalty": 1}
    reply = call(served[0].url, COMPLETIONS, body)
    assert reply.status == 400
    assert "does not support logprobs or presence_penalty" in reply.error["message"]


def test_a_grammar_gets_a_400_whichever_llguidance_is_installed(served):
    body = {"prompt": "Hello", "stream": True, "guided_regex": "[ab]{9}"}
    reply = call(served[0].url, COMPLETIONS, body)
    assert reply.status == 400 and "--backend native" in reply.error["message"]


def test_the_extra_can_be_installed_beside_what_kvrelay_requires():
    # Releases that the requirements.txt of TensorRT-LLM 1.2.1 allows, and no later ones in most cases.
    pins = {"transformers": "4.57.3", "numpy": "1.26.4", "torch": "2.9.1", "protobuf": "6.33.5"}
    pins |= {"llguidance": "0.7.29", "fastapi": "0.121.3", "huggingface-hub": "0.36.0"}
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    for name, release in pins.items():
        (specifier,) = re.findall(rf'^    "{name}([<>=!~][^"]*)"', project, re.MULTILINE)
        assert release in SpecifierSet(specifier), name


@with_pins
def test_it_runs_under_the_librarys_pins(served):
    cluster, backend = served
    if backend != "stand-in":
        pytest.skip("the real library brings its own pins")
    assert list(PINS.glob("transformers-4.57.*.dist-info")) and list(PINS.glob("numpy-1.*.dist-info"))
    for pid in (cluster.embedded.pid, *(node["pid"] for node in cluster.nodes().values())):
        process = psutil.Process(pid)
        assert process.environ()["PYTHONPATH"].startswith(str(PINS))
        numpy = [each.path for each in process.memory_maps() if "_multiarray_umath" in each.path]
        assert numpy and all(path.startswith(str(PINS)) for path in numpy)


@with_pins
def test_the_native_back_end_runs_under_them_too(monkeypatch):
    put_on_path(monkeypatch, PINS)
    flags = ("--device", "cpu", "--split", "always", "--max-tokens", 8, "--temperature", 0, "--json")
    result = kvrelay("generate", "Hello there", "--model", tiny_model(), *flags)
    assert result.returncode == 0, result.stderr
    completion = json.loads(result.stdout)
    prompt = Tokenizer.from_file(str(tiny_model() / "tokenizer.json")).encode("Hello there").ids
    assert_greedy("native", prompt, completion["token_ids"], 8)
    assert completion["route"]["kv_bytes"] == TINY_BLOCK_BYTES


def test_requests_go_on_when_the_prompt_node_is_killed(served):
    cluster, backend = served
    os.kill(cluster.nodes()["prompt-0"]["pid"], signal.SIGKILL)
    result = cluster.greedy(PROMPT[::-1], 8)
    assert_greedy(backend, PROMPT[::-1], tokens_of(result), 8)
    assert result.route.decode_prefill_tokens == len(PROMPT)


@without_the_library
def test_a_missing_library_is_one_line_with_the_install_command():
    result = kvrelay(
        "serve", tiny_model(), "--backend", "trtllm", "--port", 0, "--grpc-port", 0, COLUMNS="300"
    )
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert result.returncode and 'pip install ".[trtllm]"' in result.stderr


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(STAND_IN)
    put_on_path(monkeypatch, PINS, STAND_IN)


@pytest.mark.parametrize("backend", LIBRARIES)
def test_llm_sends_an_engine_folder_to_the_library(backend, request, tmp_path):
    engine, model = tmp_path / "engine", model_for(backend)
    if backend == "stand-in":
        request.getfixturevalue("stand_in")
        write_engine(engine)
    else:
        build = f"from tensorrt_llm._tensorrt_engine import LLM; LLM({str(model)!r}).save({str(engine)!r})"
        subprocess.run([sys.executable, "-c", build], check=True)
    with LLM(engine, tokenizer=model, served_model_name="built") as llm:
        output = llm.generate("Hello there", SamplingParams(max_tokens=8, temperature=0, ignore_eos=True))
        completion = output.outputs[0]
        assert_greedy(backend, output.prompt_token_ids, completion.token_ids, 8)
        assert completion.text == llm.tokenizer.decode(completion.token_ids, skip_special_tokens=True)


def test_a_runner_needs_no_tokenizer_and_keeps_to_the_engines_limits(stand_in, tmp_path):
    with ModelRunnerCpp.from_dir(write_engine(tmp_path / "engine", paged=False)) as runner:
        output_ids = runner.generate([torch.tensor(PROMPT)], max_new_tokens=8, end_id=-1, pad_id=0)
        assert output_ids.shape == (1, 1, 128)
        assert_greedy("stand-in", PROMPT, output_ids[0, 0, 70:78].tolist(), 8)
        with pytest.raises(ValueError, match="the engine takes 80"):
            runner.generate([torch.tensor([5] * 81)])


def test_an_engine_that_cannot_run_names_the_fix(stand_in, tmp_path):
    engine = write_engine(tmp_path / "engine")
    for arguments, words in (
        ({}, "has no tokenizer. Give tokenizer="),
        ({"backend": "native"}, "only TensorRT-LLM runs"),
        ({"prompt_nodes": 1}, "decode nodes only"),
    ):
        with pytest.raises(ValueError, match=words):
            LLM(engine, **arguments)
    with pytest.raises(StartupError, match="only LLM and ModelRunnerCpp"):
        resolve_model(str(engine))  # as every command does
    with pytest.raises(ValueError, match="Give its folder"):
        LLM(engine / "rank0.engine")
    with pytest.raises(StartupError, match="built for 2 GPUs"):
        ModelRunnerCpp.from_dir(write_engine(tmp_path / "wide", world_size=2))


@without_the_library
def test_an_engine_without_the_library_names_the_install_command(tmp_path):
    with pytest.raises(StartupError, match=r'pip install "\.\[trtllm\]"'):
        ModelRunnerCpp.from_dir(write_engine(tmp_path))
