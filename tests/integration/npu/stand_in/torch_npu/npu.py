"""torch.npu: devices, memory, streams and graphs.

Work on the device is done at once. What crosses to the host arrives only when it has been waited for.
"""

import collections
import contextlib
import os
import threading
import types

import torch

from torch_npu import state, tensors
from torch_npu.state import require

_CARDS = 2
_CARD_BYTES = 4 << 30
_ATTENTION = "npu_fused_infer_attention_score_v2"
_UPDATABLE = {"actual_seq_qlen", "actual_seq_kvlen"}

config = types.SimpleNamespace()
_default_streams = {}


def device_count():
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if visible is None:
        return _CARDS
    return sum(each in map(str, range(_CARDS)) for each in visible.split(","))


def is_available():
    return device_count() > 0


def get_device_name(device_name=None):
    return "Ascend910B3"


def set_device(device):
    require(_index(device) < device_count(), "there is no such device")
    state.thread.device = _index(device)


def current_device():
    return state.thread.device or 0


def set_compile_mode(jit_compile=False):
    state.jit_compile = jit_compile


def mem_get_info(device=None):
    return _CARD_BYTES - state.allocated, _CARD_BYTES


def memory_allocated(device=None):
    return state.allocated


def memory_reserved(device=None):
    return state.allocated


def max_memory_allocated(device=None):
    return state.peak


def reset_peak_memory_stats(device=None):
    state.peak = state.allocated


def empty_cache():
    """Nothing is cached."""


class Stream:
    def __init__(self, device=None, priority=0):
        self.index = _index(device)
        self.queued = self.finished = 0
        self._unfinished = collections.deque()
        self._lock = threading.Lock()

    def synchronize(self):
        self.finish(self.queued)

    def later(self, effect):
        with self._lock:
            self._unfinished.append(effect)
            self.queued += 1

    def finish(self, count):
        require(state.thread.device == self.index, "waiting for a device needs set_device on this thread")
        require(not state.thread.graph, "a capture cannot wait for the device")
        with self._lock:
            while self.finished < count:
                self.finished += 1
                self._unfinished.popleft()()


class Event:
    def record(self, stream=None):
        self._stream = stream or current_stream()
        self._count = self._stream.queued

    def synchronize(self):
        self._stream.finish(self._count)


def current_stream(device=None):
    index, chosen = _index(device), state.thread.stream
    return chosen if chosen and chosen.index == index else _default_streams.setdefault(index, Stream(index))


@contextlib.contextmanager
def stream(stream):
    previous, state.thread.stream = state.thread.stream, stream
    try:
        yield
    finally:
        state.thread.stream = previous


_use_stream = stream


class NPUGraph:
    """Replays the captured launches on the same memory, with the host's arguments as they were."""

    replays = 0

    def __init__(self):
        self.auto_dispatch_capture = False
        self._launches = []
        self._updated = self._running = False

    def add(self, name, function, arguments, options, result):
        results = [] if result is None else list(result) if isinstance(result, list | tuple) else [result]
        self._launches.append((name, function, arguments, options, results))
        # A capture computes nothing. Integers are left, because later launches are tried with them.
        for each in results:
            if each.is_floating_point():
                tensors.poison(each)

    def update(self, cpu_update_input):
        require(self.auto_dispatch_capture, "only a graph captured with auto_dispatch_capture can be updated")
        require(not self._running, "the graph was updated while a replay could still be running")
        calls = [options for name, _, _, options, _ in self._launches if name == _ATTENTION]
        changes = cpu_update_input * len(calls) if len(cpu_update_input) == 1 else cpu_update_input
        for options, change in zip(calls, changes, strict=True):
            require(change.keys() <= _UPDATABLE, f"only {_UPDATABLE} can be updated")
            options.update(change)
        self._updated = True

    def replay(self):
        require(
            self._updated or not self.auto_dispatch_capture, "a replay would wait for its update for ever"
        )
        self._updated, self._running = False, True
        NPUGraph.replays += 1
        for _, function, arguments, options, results in self._launches:
            fresh = function(*arguments, **options)
            for kept, new in zip(
                results, fresh if isinstance(fresh, list | tuple) else [fresh], strict=False
            ):
                kept.copy_(new)
        current_stream().later(lambda: setattr(self, "_running", False))


def graph_pool_handle():
    return object()


@contextlib.contextmanager
def graph(npu_graph, pool=None, stream=None, auto_dispatch_capture=False, capture_error_mode="global"):
    require(os.environ.get("TASK_QUEUE_ENABLE") != "2", "a capture does not work with TASK_QUEUE_ENABLE=2")
    require(stream not in _default_streams.values(), "the default stream cannot be captured")
    npu_graph.auto_dispatch_capture = auto_dispatch_capture
    state.thread.graph = npu_graph
    try:
        with _use_stream(stream or Stream()):
            yield
    finally:
        state.thread.graph = None


def _index(device):
    index = device.index if isinstance(device, torch.device) else device
    return current_device() if index is None else index


def _is_in_bad_fork():
    return False


def manual_seed_all(seed):
    """torch.manual_seed calls it on every device."""


def get_rng_state(device="npu"):
    """torch.random.fork_rng calls this and the next."""


def set_rng_state(new_state, device="npu"):
    """No random numbers are made on the device."""
