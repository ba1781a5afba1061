"""What every long-running kvrelay process sets up: logging, the event loop, and stopping on a signal."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import gc
import logging
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, NoReturn

import uvloop

from kvrelay.launch.json_log import JsonFormatter, logs_are_json
from kvrelay_proto.errors import NodeFault, StartupError

if TYPE_CHECKING:
    from node_runtime.settings import EngineSettings

log = logging.getLogger(__name__)

# Who is doing what, while a cluster starts.
Progress = Callable[[str, str], None]

OWN_PACKAGES = ("kvrelay", "kvrelay_common", "coordinator", "prompt_node", "decode_node", "node_runtime")
_REQUEST_LOG = "coordinator.observability.request_log"
# A thread that wants the interpreter waits this long for a busy one. The default, 5 ms, is a whole step.
_SWITCH_SECONDS = 0.0005
_DESCRIPTORS = 10_240  # the most that macOS allows


def configure_logging(name: str, level: str, log_format: str = "text") -> None:
    handler = logging.StreamHandler()
    line = f"%(asctime)s %(levelname)s {name.replace('%', '%%')}: %(message)s"
    handler.setFormatter(JsonFormatter(name) if log_format == "json" else logging.Formatter(line, "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(log_format == "json")
    for package in OWN_PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
    if (log_format, level) == ("text", "info"):
        logging.getLogger(_REQUEST_LOG).setLevel(logging.WARNING)  # a line a request would flood a terminal


def settle_in() -> None:
    """Call it after loading. The garbage collector then skips start-up's objects, and pauses less."""
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(_SWITCH_SECONDS)
    make_room_for_connections()


def make_room_for_connections() -> None:
    """Growing the table of descriptors pauses every thread, so it is done before the first burst."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(_DESCRIPTORS, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
        os.close(fcntl.fcntl(2, fcntl.F_DUPFD, wanted - 1))


def on_sigterm(wind_down: Callable[[], object]) -> None:
    """From now on SIGTERM asks for an orderly end. SIGINT still stops the process at once."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, wind_down)


def run_until_signal(main: Coroutine[Any, Any, None], on_error: Callable[[str], object]) -> NoReturn:
    """SIGINT, SIGTERM and SIGHUP cancel `main`. The process exits as soon as that has unwound."""

    async def supervise() -> None:
        task = asyncio.create_task(main)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await asyncio.wait([task])
        error = None if task.cancelled() else task.exception()
        if isinstance(error, StartupError | NodeFault):
            on_error(str(error))
        elif error:
            if logs_are_json():
                log.error("the process failed", exc_info=error)
            else:
                traceback.print_exception(error)
            on_error(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
        sys.stdout.flush()
        sys.stderr.flush()
        # An orderly exit would wait for threads that are in the middle of a download or a step.
        os._exit(1 if error else 0)

    uvloop.run(supervise())
    raise AssertionError("unreachable")


def engine_variables(engine: EngineSettings) -> dict[str, str]:
    """Those that a process must have from its start, to run a model with these settings."""
    variables = {"OMP_NUM_THREADS": str(engine.threads)} if engine.threads else {}
    if engine.device == "cpu":
        # Every step reads all the weights, which in small pages flushes the TLB many times over.
        variables["GLIBC_TUNABLES"] = os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    return variables
