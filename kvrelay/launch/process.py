"""What every long-running kvrelay process sets up: logging, the event loop, and stopping on a signal."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import uvloop

from kvrelay_proto.errors import StartupError

# Who is doing what, while a cluster starts.
Progress = Callable[[str, str], None]

_OWN_PACKAGES = ("kvrelay", "kvrelay_proto", "coordinator", "prompt_node", "decode_node", "node_runtime")
# A thread that wants the interpreter waits this long for a busy one. The default, 5 ms, is a whole step.
_SWITCH_SECONDS = 0.0005


def configure_logging(name: str, level: str) -> None:
    prefix = name.replace("%", "%%")
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {prefix}: %(message)s", datefmt="%H:%M:%S")
    for package in _OWN_PACKAGES:
        logging.getLogger(package).setLevel(level.upper())


def settle_in() -> None:
    """Call once loaded: the collector then skips all that start-up made, and its pauses stay short."""
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(_SWITCH_SECONDS)


def run_until_signal(main: Coroutine[Any, Any, None], on_error: Callable[[str], object]) -> NoReturn:
    """SIGINT, SIGTERM and SIGHUP cancel `main`. The process exits as soon as that has unwound."""

    async def supervise() -> None:
        task = asyncio.create_task(main)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await asyncio.wait([task])
        error = None if task.cancelled() else task.exception()
        if isinstance(error, StartupError):
            on_error(str(error))
        elif error:
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
        # An orderly exit would wait for threads that are in the middle of a download or a step.
        os._exit(1 if error else 0)

    uvloop.run(supervise())
    raise AssertionError("unreachable")
