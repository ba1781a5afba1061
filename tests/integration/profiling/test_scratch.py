"""The folder in which a recording waits."""

from kvrelay_proto.v1 import profiling_pb2, profiling_pb2_grpc
from node_runtime.profiling.options import locked_scratch, make_scratch_folder


async def test_a_profile_removes_a_dead_nodes_folder_and_keeps_a_live_ones(lab, tmp_path):
    await lab.start_coordinator()
    await lab.node("decode", profiler_dir=str(tmp_path))
    stub = profiling_pb2_grpc.ProfilingStub(lab.channel)
    dead, live = make_scratch_folder(tmp_path), make_scratch_folder(tmp_path)
    with locked_scratch(dead):
        (dead / "0.slice").write_text("events")
    with locked_scratch(live):
        await stub.StartProfile(profiling_pb2.StartProfileRequest())
        await stub.StopProfile(profiling_pb2.StopProfileRequest())
    assert list(tmp_path.glob(".recording-*")) == [live]
