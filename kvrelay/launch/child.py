"""Child processes that cannot outlive their parent.

A child reads its arguments (`orders`) as one line of JSON on stdin, and reports in lines of JSON on stdout.
It exits at an empty line or when stdin closes, which happens however the parent dies.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from kvrelay_common.auth import child_environment

Report = dict[str, Any]

_EXIT_SECONDS = 10.0
_PR_SET_PDEATHSIG = 1


class Child:
    """The parent's end."""

    def __init__(
        self,
        module: str,
        orders: Mapping[str, Any],
        env: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**child_environment(), **(env or {})},
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C is for the parent, which stops its children in order
        )
        self.pid = self._process.pid
        self._telling = threading.Lock()
        assert self._process.stdin
        self._process.stdin.write(json.dumps({**orders, "parent": os.getpid()}).encode() + b"\n")
        self._process.stdin.flush()

    def reports(self) -> Iterator[Report]:
        """Blocks for each. The last has "exited", which says why, and "status"."""
        assert self._process.stdout
        error = None
        with self._process.stdout as lines:
            for line in lines:
                # Start-up hooks of the environment may print before the child takes stdout over.
                if line.startswith(b'{"'):
                    report = json.loads(line)
                    error = report.get("error", error)
                    yield report
        status = self._process.wait()
        yield {"exited": error or _describe_exit(status), "status": status}

    def tell(self, message: Mapping[str, Any]) -> None:
        """Blocks while the pipe is full. A child that has gone is told nothing."""
        assert self._process.stdin
        with self._telling, contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()

    def ask_to_stop(self) -> None:
        assert self._process.stdin
        self._process.send_signal(signal.SIGCONT)
        with contextlib.suppress(OSError, ValueError):  # it has gone, or has been asked already
            self._process.stdin.write(b"\n")  # closing is not enough if a fork of the parent has the pipe too
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def stop(self) -> None:
        self.ask_to_stop()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class Parent:
    """The child's end."""

    def __init__(self) -> None:
        # Ray's threads block SIGINT and SIGTERM, and pass that on to what they start.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        line = b""
        while not line.endswith(b"\n"):  # byte by byte, so that a request to stop stays unread
            line += os.read(0, 1) or sys.exit()
        self.orders: dict[str, Any] = json.loads(line)
        self._reports = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # whatever a library prints must not be taken for a report

    def report(self, **report: Any) -> None:
        with contextlib.suppress(OSError):
            self._reports.write(json.dumps(report) + "\n")

    def die_with_thread(self) -> None:
        """Has Linux kill this process when the thread that started it ends.

        A frozen process could not see its pipe close, and would keep its device's memory.
        """
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    def when_gone(self, stop: Callable[[], object], take: Callable[[Report], object] | None = None) -> None:
        """On another thread, calls `take` with what the parent tells, and `stop` when it dies or asks."""

        def watch() -> None:
            for line in itertools.takewhile(bool, self._lines()):
                if take:
                    take(json.loads(line))
            stop()

        threading.Thread(target=watch, name="kvrelay-parent", daemon=True).start()

    def _lines(self) -> Iterator[bytes]:
        rest = b""
        while os.getppid() == self.orders["parent"]:
            if select.select([0], [], [], 1.0)[0]:
                if not (more := os.read(0, 2**16)):
                    return
                *lines, rest = (rest + more).split(b"\n")
                yield from lines


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed by SIGKILL, as happens when memory runs out"
    if status < 0:
        return f"it was killed by {signal.Signals(-status).name}"
    return f"it exited with status {status}"
