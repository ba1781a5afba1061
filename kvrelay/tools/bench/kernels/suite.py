"""Times each row in a CUDA graph with cold caches, and compares it with the best of the peers."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence

import torch

from kvrelay.tools.bench.figures import Figure, rounded
from kvrelay.tools.bench.kernels.cases import Case, Instance, Workload
from kvrelay.tools.bench.kernels.comparison import summary
from kvrelay.tools.bench.kernels.preparation import PREPARE, compile_rows
from kvrelay.tools.harness import Announce

# Copies of a workload take turns, and move this many times the L2 cache before one comes again.
_CACHE_FILLS = 3
_MOST_COPIES = 128
# A graph has at least so many launches, so that starting it counts for little.
_LEAST_LAUNCHES = 6
_REPLAYS = 5


def open_card(device: str) -> str:
    """Makes it the current device, and returns its name."""
    torch.cuda.set_device(torch.device(device).index or 0)
    return torch.cuda.get_device_name()


def figures(rows: Sequence[tuple[Case, list[int]]], announce: Announce) -> Iterator[Figure]:
    device = torch.device("cuda", torch.cuda.current_device())
    announce("compiling kernels")
    compile_rows([case.row_name(tokens) for case, sizes in rows for tokens in sizes], device)
    torch.manual_seed(0)
    measured = []
    for case, sizes in rows:
        instances: list[Instance] = []
        for tokens in sizes:
            announce(case.row_name(tokens))
            measured.append(_measure(case, tokens, instances, device))
            yield measured[-1]
    yield from summary(measured, torch.cuda.get_device_name())


@torch.inference_mode()
def _measure(case: Case, tokens: int, instances: list[Instance], device: torch.device) -> Figure:
    """It adds to `instances` if the row needs more of them."""
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    workloads: list[Workload] = []
    while (
        sum(each.bytes for each in workloads) < _CACHE_FILLS * cache_bytes and len(workloads) < _MOST_COPIES
    ):
        if len(instances) == len(workloads):
            instances.append(PREPARE[case.kernel](case, device))
        workloads.append(instances[len(workloads)](tokens))
    microseconds, peers = time_launches([each.launch for each in workloads]), case.microseconds[tokens]
    details = {"kernel": case.kernel, "format": case.format, "tokens": tokens, "shape": case.shape}
    details |= {"bytes": workloads[0].bytes, "flops": workloads[0].flops, "peers": peers}
    remark = "no peer was timed"
    if peers:
        best = min(peers, key=peers.__getitem__)
        details["ratio"] = microseconds / peers[best]
        remark = f"{details['ratio']:.2f} times {best}'s {rounded(peers[best])}"
    name = case.row_name(tokens)
    return Figure(name, name, microseconds, "µs", details=details, remark=remark)


def time_launches(launches: Sequence[Callable[[], object]]) -> float:
    """The mean microseconds of a launch when they run in turn, in the median replay of a graph."""
    rounds, graph, stream = -(-_LEAST_LAUNCHES // len(launches)), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        launches[0]()  # it compiles and loads the kernels
        # torch.cuda.graph() would collect garbage and empty the allocator's cache for every graph.
        graph.capture_begin()
        try:
            for launch in [*launches] * rounds:
                launch()
        finally:
            graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
        for event in events:
            graph.replay()
            event.record()
    stream.synchronize()
    milliseconds = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
    return milliseconds * 1000 / (rounds * len(launches))
