"""Keeps the garbage collector out of a process's large imports. This module must stay free of any."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """Only for the start of a process of kvrelay's own: no cycle that exists at the end is ever collected.

    torch and transformers make hundreds of thousands of objects that stay. The collector would go over them
    many times while they load, and again at exit.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
