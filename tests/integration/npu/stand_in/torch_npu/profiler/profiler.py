"""The profiler: raw data in a folder of torch_npu's naming, which `analyse` turns into its timeline."""

import contextlib
import json
import os
import threading
import time
from pathlib import Path

from torch.autograd import profiler as torch_profiler

from torch_npu import state
from torch_npu.state import require

_DEVICE_PID = 7


class ProfilerActivity:
    CPU, NPU = "CPU", "NPU"


class ProfilerLevel:
    Level0, Level1, Level2 = "Level0", "Level1", "Level2"


class AiCMetrics:
    PipeUtilization, AiCoreNone = "ACL_AICORE_PIPE_UTILIZATION", "ACL_AICORE_NONE"


class _ExperimentalConfig:
    def __init__(self, profiler_level=ProfilerLevel.Level0, aic_metrics=AiCMetrics.PipeUtilization):
        require(profiler_level != "Level0" or aic_metrics == AiCMetrics.AiCoreNone, "Level0 has no metrics")
        self._profiler_level, self._aic_metrics = profiler_level, aic_metrics


def tensorboard_trace_handler(dir_name=None, worker_name=None, analyse_flag=True):
    require(not analyse_flag, "parsing would fork the process that records")
    return Path(dir_name)


class profile:
    def __init__(
        self,
        *,
        activities=None,
        on_trace_ready=None,
        record_shapes=False,
        profile_memory=False,
        with_stack=False,
        experimental_config=None,
    ):
        require(ProfilerActivity.NPU in activities, "the levels apply only when the NPU is recorded")
        self._folder = on_trace_ready / f"host_{os.getpid()}_{time.time_ns()}_ascend_pt"
        self._config = vars(experimental_config)
        self._marks = []

    def start(self):
        require(state.launches is None, "a profiler is running already")
        (self._folder / "FRAMEWORK").mkdir(parents=True)
        state.launches = []
        self._record_function, torch_profiler.record_function = torch_profiler.record_function, self._mark

    def stop(self):
        torch_profiler.record_function = self._record_function
        raw, state.launches = {"launches": state.launches, "marks": self._marks}, None
        (self._folder / "FRAMEWORK/torch.op_range").write_text(json.dumps(raw))
        info = {"config": {"experimental_config": self._config}}
        (self._folder / "profiler_info.json").write_text(json.dumps(info))

    @contextlib.contextmanager
    def _mark(self, name):
        began = time.time_ns()
        yield
        self._marks.append((name, threading.get_native_id(), began, time.time_ns()))


def analyse(profiler_path):
    for raw in Path(profiler_path).glob("*/FRAMEWORK/torch.op_range"):
        output = raw.parent.with_name("ASCEND_PROFILER_OUTPUT")
        output.mkdir()
        (output / "trace_view.json").write_text(json.dumps(list(_timeline(**json.loads(raw.read_text())))))


def _timeline(launches, marks):
    def at(pid, tid, nanoseconds):
        return {"pid": pid, "tid": tid, "ts": f"{nanoseconds // 1000}.{nanoseconds % 1000:03}"}

    yield {
        "ph": "M",
        "name": "process_name",
        "pid": _DEVICE_PID,
        "tid": 0,
        "args": {"name": "Ascend Hardware"},
    }
    for name, thread, began, ended in marks:
        yield {
            "ph": "X",
            "cat": "cpu_op",
            "name": name,
            "dur": (ended - began) / 1000,
            **at(1, thread, began),
        }
    for name, thread, began in launches:
        # A kernel runs long after its launch, when the step's mark has ended.
        ran = began + 10**9
        arrow = {"cat": "async_npu", "name": "torch_to_npu", "bp": "e", "id": ran}
        yield {"ph": "X", "cat": "cpu_op", "name": name, "dur": 1.0, "args": {}, **at(1, thread, began)}
        yield {"ph": "X", "name": f"aclnn {name}", "dur": 2.0, "args": {}, **at(_DEVICE_PID, 2, ran)}
        yield {"ph": "s", **arrow, **at(1, thread, began)}
        yield {"ph": "f", **arrow, **at(_DEVICE_PID, 2, ran)}
