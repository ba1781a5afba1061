"""One node in the test's process, where its profiler can be stalled or broken."""

import asyncio
import shutil

import pytest

from kvrelay_proto.errors import Reason
from kvrelay_proto.v1 import profiling_pb2, profiling_pb2_grpc
from node_runtime.profiling import recording
from node_runtime.profiling.options import configured_folder, locked_scratch, make_scratch_folder
from node_runtime.profiling.service import NodeProfiler
from tests.support.in_process import random_prompt, refused, until
from tests.support.profile_traces import Trace

START, STOP = profiling_pb2.StartProfileRequest(), profiling_pb2.StopProfileRequest()
PROMPT = random_prompt(20, "faults")


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    monkeypatch.delenv("KVRELAY_TORCH_PROFILER_DIR", raising=False)
    monkeypatch.delenv("VLLM_TORCH_PROFILER_DIR", raising=False)


@pytest.fixture
async def stub(lab):
    await lab.start_coordinator()
    return profiling_pb2_grpc.ProfilingStub(lab.channel)


def test_the_setting_comes_before_our_variable_and_ours_before_vllms(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert configured_folder(None) is None
    monkeypatch.setenv("VLLM_TORCH_PROFILER_DIR", "vllm")
    monkeypatch.setenv("KVRELAY_TORCH_PROFILER_DIR", "")
    assert configured_folder(None) == tmp_path / "vllm"
    monkeypatch.setenv("KVRELAY_TORCH_PROFILER_DIR", "ours")
    assert configured_folder(None) == tmp_path / "ours"
    assert configured_folder("flag") == tmp_path / "flag"


async def test_a_start_that_one_node_refuses_leaves_no_node_recording(lab, stub, tmp_path):
    with refused(Reason.NOT_SERVING, "no node is ready"):
        await stub.StartProfile(START)
    decode = await lab.node("decode", profiler_dir=str(tmp_path))
    await lab.node("prompt")
    with refused(Reason.BAD_REQUEST, "^prompt-0: profiling is not configured.*--profiler-dir.*VLLM_TORCH"):
        await stub.StartProfile(START)
    assert decode.engine.steps.marks.listener is None and not list(tmp_path.iterdir())


async def test_a_folder_that_cannot_be_made_is_named(lab, stub, tmp_path):
    (tmp_path / "file").touch()
    await lab.node("decode", profiler_dir=str(tmp_path / "file"))
    with refused(Reason.BAD_REQUEST, "cannot be written to .*file"):
        await stub.StartProfile(START)


async def test_requests_and_heartbeats_go_on_while_the_trace_is_written(lab, stub, tmp_path, monkeypatch):
    monkeypatch.setattr(NodeProfiler, "_write", NodeProfiler._write)  # so that the gate is taken away again
    gate = lab.gate(NodeProfiler, "_write")
    await lab.node("decode", profiler_dir=str(tmp_path), node_id="rack/7 ../x")
    await stub.StartProfile(START)
    recorded = await lab.greedy(PROMPT, 6)
    stopping = stub.StopProfile(STOP)
    await gate.reached()

    assert (await lab.greedy(PROMPT, 6)).choices == recorded.choices
    (member,) = lab.coordinator.registry.clients.values()
    last_heard = member.load
    await until(lambda: member.load is not last_heard, "a heartbeat comes")
    with refused(Reason.DUPLICATE_REQUEST, "still being written"):
        await stub.StartProfile(START)

    stopping.cancel()  # the trace is written though its caller has gone
    gate.open()
    await until(lambda: [each.suffix for each in tmp_path.iterdir()] == [".gz"], "the trace is written")
    (path,) = tmp_path.iterdir()
    assert path.name.startswith("rack_7____x.") and len(Trace(path).marks("decode")) == 5


async def test_a_profiler_that_fails_costs_the_trace_and_nothing_else(lab, stub, tmp_path):
    await lab.node("decode", profiler_dir=str(tmp_path / "traces"))
    await stub.StartProfile(START)
    shutil.rmtree(tmp_path / "traces")
    assert len((await lab.greedy(PROMPT, 12)).choices[0].token_ids) == 12
    with refused(Reason.INTERNAL_ERROR, "profiler failed"):
        await stub.StopProfile(STOP)
    await stub.StartProfile(START)
    assert len((await stub.StopProfile(STOP)).traces) == 1


async def test_a_forgotten_profile_stops_growing(lab, stub, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_MAX_SLICE_BYTES", 1)
    await lab.node("decode", profiler_dir=str(tmp_path))
    await stub.StartProfile(START)
    await lab.greedy(PROMPT, 30)
    (trace,) = (await stub.StopProfile(STOP)).traces
    assert trace.truncated and [(each.name, each.count) for each in trace.phases] == [
        ("prefill", 1),
        ("decode", 3),
    ]


async def test_a_step_with_both_kinds_of_work_is_marked_as_such(lab, stub, tmp_path):
    node = await lab.node("decode", profiler_dir=str(tmp_path))
    gate = lab.gate(node.runner, "launch", passes=1)
    await stub.StartProfile(START)
    first = lab.greedy(PROMPT, 4)
    await gate.reached()
    second = lab.greedy(random_prompt(3, "late"), 1)
    await until(lambda: node.load.waiting, "the second request waits")
    gate.open()
    await asyncio.gather(first, second)
    (trace,) = (await stub.StopProfile(STOP)).traces
    assert {each.name: each.count for each in trace.phases} == {
        "prefill": 1,
        "prefill+decode": 1,
        "decode": 2,
    }
    assert {"prefill": 3, "decode": 1} in Trace(trace.path).step_sizes()


async def test_a_node_that_stops_drops_its_recording(lab, stub, tmp_path):
    node = await lab.node("decode", profiler_dir=str(tmp_path))
    await stub.StartProfile(START)
    await node.stop()
    assert not list(tmp_path.iterdir())


async def test_a_profile_removes_a_dead_nodes_folder_and_keeps_a_live_ones(lab, stub, tmp_path):
    await lab.node("decode", profiler_dir=str(tmp_path))
    dead, live = make_scratch_folder(tmp_path), make_scratch_folder(tmp_path)
    with locked_scratch(dead):
        (dead / "0.slice").write_text("events")
    with locked_scratch(live):
        await stub.StartProfile(START)
        await stub.StopProfile(STOP)
    assert list(tmp_path.glob(".recording-*")) == [live]
