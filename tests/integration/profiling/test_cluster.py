"""Profiles of real processes, over HTTP, gRPC and Python."""

import http.client
import json
import urllib.parse
from pathlib import Path

import pytest

from kvrelay import LLM, AsyncClient, Client
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import profiling_pb2, profiling_pb2_grpc
from tests.support.clusters import Cluster, greedy_request
from tests.support.in_process import random_prompt, refused
from tests.support.profile_traces import Trace, end_of, phases_of
from tests.support.programs import run_example
from tests.support.tiny_models import tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("profiles") / "not made yet"


@pytest.fixture(scope="module")
def cluster(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("KVRELAY_TORCH_PROFILER_DIR", raising=False)
        patch.setenv("VLLM_TORCH_PROFILER_DIR", str(folder))
        started = Cluster(tiny_model(), kv_blocks=256, max_num_batched_tokens=64)
    with started:
        yield started


@pytest.fixture
def client(cluster):
    with Client(cluster.url) as client:
        yield client


def post(cluster, path, body=None):
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(cluster.url).netloc)
    connection.request("POST", path, body)
    response = connection.getresponse()
    return response.status, json.load(response)


def test_empty_posts_give_each_node_a_trace_with_its_phases_in_order(cluster, folder):
    assert post(cluster, "/start_profile") == (200, {"nodes": ["prompt-0", "decode-0"]})
    result = cluster.greedy(random_prompt(100, "phases"), 20)
    status, reply = post(cluster, "/stop_profile")
    assert (status, reply["failures"]) == (200, {})
    assert {Path(each["path"]).parent for each in reply["traces"]} == {folder}
    assert not list(folder.glob(".*"))

    counts = [{name: each["count"] for name, each in phases_of(trace).items()} for trace in reply["traces"]]
    assert counts[1].pop("pull") in (1, 2)  # the two chunks may be offered together
    assert counts == [{"prefill": 2}, {"merge": 1, "decode": 19}]
    prompt, decode = (Trace(each["path"]) for each in reply["traces"])
    assert prompt.step_sizes() == [{"prefill": 64, "decode": 0}, {"prefill": 36, "decode": 0}]
    pulls, (merge,), steps = map(decode.marks, ("pull", "merge", "decode"))
    assert sum(pull["args"]["bytes"] for pull in pulls) == result.route.kv_bytes
    # Three threads made these, two of them outside torch's profiler.
    assert len({pulls[0]["tid"], merge["tid"], steps[0]["tid"]}) == 3
    assert end_of(pulls[-1]) <= merge["ts"] <= steps[0]["ts"]
    # No step is lost where one slice ends and the next begins.
    assert len(decode.marks("profiler pause")) > 1
    lookups = [each["ts"] for each in decode.of("cpu_op") if each["name"] == "aten::index_select"]
    assert all(any(step["ts"] <= start <= end_of(step) for start in lookups) for step in steps)
    assert not decode.of("python_function") and not decode.marks("schedule")


def test_the_pools_start_and_stop_apart_over_grpc(cluster):
    stub = profiling_pb2_grpc.ProfilingStub(cluster.channel)
    start, stop = profiling_pb2.StartProfileRequest, profiling_pb2.StopProfileRequest
    assert stub.StartProfile(start(pool="decode")).nodes == ["decode-0"]
    with refused(Reason.DUPLICATE_REQUEST, "^decode-0: .* already. Call stop_profile"):
        stub.StartProfile(start())
    # The refused start has not left the prompt node recording.
    with refused(Reason.BAD_REQUEST, "^prompt-0: no profile .* Call start_profile"):
        stub.StopProfile(stop(pool="prompt"))
    with refused(Reason.BAD_REQUEST, "Give prompt or decode"):
        stub.StopProfile(stop(pool="prefill"))
    (idle,) = stub.StopProfile(stop()).traces
    assert (idle.node, list(idle.phases), Trace(idle.path).of("cpu_op")) == ("decode-0", [], [])
    with refused(Reason.BAD_REQUEST, "^prompt-0, decode-0: no profile"):
        stub.StopProfile(stop())


def test_a_stream_is_unharmed_by_profiles_that_begin_and_end_inside_it(cluster, client):
    prompt = random_prompt(30, "stream")
    before = cluster.nodes()
    stream = cluster.inference.Generate(greedy_request(prompt, 600))
    replies = [next(stream), next(stream)]
    client.start_profile(with_stack=True, record_shapes=True, profile_memory=True)
    client.stop_profile()
    replies += stream
    tokens = [token for reply in replies for token in reply.token_ids]
    assert tokens == list(cluster.greedy(prompt, 600).choices[0].token_ids)
    assert replies[-1].route.attempts == 1
    after = cluster.wait_idle()
    assert all(
        (after[name]["pid"], after[name]["state"]) == (before[name]["pid"], "ready") for name in before
    )


def test_each_option_adds_its_events(cluster, client):
    def trace_with(**options):
        client.start_profile("decode", **options)
        cluster.greedy(random_prompt(20, str(options)), 8)
        (trace,) = client.stop_profile()
        return Trace(trace["path"])

    def python_files(trace):
        return {Path(each["name"].partition("(")[0]).name for each in trace.of("python_function")}

    least = trace_with(level="level0", with_modules=True)
    assert len(least.marks("decode")) == 7 and not least.step_sizes()
    assert "causal_lm.py" in python_files(least) and "step_loop.py" not in python_files(least)
    assert not least.of("cpu_instant_event") and "Input Dims" not in least.of("cpu_op")[0]["args"]

    most = trace_with(level="LEVEL2", with_stack=True, record_shapes=True, profile_memory=True)
    assert len(most.step_sizes()) == len(most.marks("deliver")) == 7 and most.marks("schedule")
    assert {"causal_lm.py", "model_runner.py"} <= python_files(most)
    assert most.of("cpu_instant_event") and "Input Dims" in most.of("cpu_op")[0]["args"]
    ids = [each["args"]["Python id"] for each in most.of("python_function")]
    assert len(set(ids)) == len(ids)

    other_phase = trace_with(phase="prefill")
    assert other_phase.marks("merge") and not other_phase.marks("decode") and not other_phase.of("cpu_op")


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/start_profile", '{"output_dir": "elsewhere"}', 400, "each node's --profiler-dir"),
        ("/start_profile?path=elsewhere", None, 400, "no option 'path'"),
        ("/stop_profile", '{"path": "elsewhere"}', 400, "no option 'path'"),
        ("/start_profile?pool=both", None, 400, "'prompt' or 'decode'"),
        ("/start_profile", '{"level": "level3"}', 400, "level0, level1 or level2"),
        ("/start_profile", '{"level": "\\ud800"}', 400, "JSON"),
        ("/start_profile", '{"phase": "pull"}', 400, "prefill or decode"),
        ("/start_profile", '{"with_stack": "maybe"}', 400, "with_stack"),
        ("/start_profile", "[1]", 400, "JSON object"),
        ("/start_profile", "{", 400, "JSON"),
        ("/start_profile", "[" * 5000, 413, "Send only options"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_starts_nothing(cluster, path, body, status, words):
    refusal = post(cluster, path, body)
    assert refusal[0] == status and words in refusal[1]["error"]["message"]
    assert "no profile is being taken" in post(cluster, "/stop_profile")[1]["error"]["message"]


async def test_the_python_clients(cluster):
    with LLM(url=cluster.url) as llm:
        for options, words in (({"save_path": "x"}, "no option 'save_path'"), ({"level": 2}, "level is 2")):
            with pytest.raises(RelayError, match=words):
                llm.start_profile(**options)
    async with AsyncClient(cluster.url) as client:
        assert await client.start_profile("prompt") == ["prompt-0"]
        assert [trace["node"] for trace in await client.stop_profile("prompt")] == ["prompt-0"]


def test_the_example(cluster, folder):
    printed = run_example("profiling.py", cluster.url)
    assert f"prompt-0 wrote {folder}" in printed and f"decode-0 wrote {folder}" in printed
    assert all(f"  {phase}: " in printed for phase in ("prefill", "pull", "merge", "decode"))
