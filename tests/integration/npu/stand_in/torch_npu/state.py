"""What the stand-in's parts share: each thread's context, the memory in use, and a record of the calls."""

import threading


class _Thread(threading.local):
    device = None  # CANN gives a thread no context until it sets one
    stream = None
    graph = None  # being captured


thread = _Thread()
jit_compile = True
allocated = peak = 0
# For the check against the real wheel.
aten_calls = set()
operator_calls = set()
# (name, thread, nanoseconds) of each launch while the profiler runs, or else None.
launches = None


def require(condition, message):
    if not condition:
        raise RuntimeError(f"torch_npu stand-in: {message}")
