from node_runtime.profiling.summary import TraceSummary

DEVICE, LINK = 1, 2


def event(category, name, start, length, thread=DEVICE, **arguments):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "ts": start,
        "dur": length,
        "tid": thread,
        "args": arguments,
    }


def summed(events, own_events=()):
    summary = TraceSummary(list(own_events))
    summary.add_slice(events)
    return {
        phase["name"]: [(each["name"], each["calls"], each["self_ms"]) for each in phase["operators"]]
        for phase in summary.phases()
    }


def test_an_operator_is_not_charged_for_those_that_it_calls():
    assert summed(
        [
            event("user_annotation", "decode", 0, 20_000),
            event("cpu_op", "addmm", 2000, 6000),
            event("cpu_op", "linear", 1000, 8000),
            event("cpu_op", "addmm", 8999.999, 3000),
            event("cpu_op", "outside every step", 30_000, 1000),
        ]
    ) == {"decode": [("addmm", 2, 9.0), ("linear", 1, 2.0)]}


def test_a_kernel_belongs_to_the_phase_that_launched_it_however_late_it_runs():
    assert summed(
        [
            event("user_annotation", "prefill", 0, 100),
            event("user_annotation", "decode", 200, 100),
            event("cpu_op", "aten::mm", 10, 50),
            event("cuda_driver", "cuLaunchKernel", 20, 5, correlation=1),
            event("cuda_runtime", "cudaGraphLaunch", 210, 5, correlation=2),
            event("cuda_driver", "cuLaunchKernel", 220, 5, LINK, correlation=3),
            event("kernel", "gemm", 250, 4000, 7, correlation=1),
            event("kernel", "gemm", 5000, 1000, 7, correlation=2),
            event("kernel", "attend", 6000, 2000, 7, correlation=2),
            event("kernel", "copy", 230, 500, 8, correlation=3),
        ],
        [event("user_annotation", "pull", 215, 600, LINK)],
    ) == {
        "prefill": [("gemm", 1, 4.0)],
        "pull": [("copy", 1, 0.5)],
        "decode": [("attend", 1, 2.0), ("gemm", 1, 1.0)],
    }
