"""What a profile records, and the folders that it is written to."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import profiling_pb2

LEVELS = ("level0", "level1", "level2")
DEFAULT_LEVEL = "level1"
_FOLDER_VARIABLES = ("KVRELAY_TORCH_PROFILER_DIR", "VLLM_TORCH_PROFILER_DIR")


@dataclass(frozen=True, slots=True)
class Options:
    level: int = 1
    with_stack: bool = False
    with_modules: bool = False
    record_shapes: bool = False
    profile_memory: bool = False
    phase: str = ""  # empty for every step


def read_options(given: profiling_pb2.ProfileOptions) -> Options:
    level = given.level.lower() or DEFAULT_LEVEL
    if level not in LEVELS:
        message = f"the profiler level is {given.level[:40]!r}. It must be level0, level1 or level2."
        raise RelayError(Reason.BAD_REQUEST, message, "level")
    if given.phase not in ("", "prefill", "decode"):
        message = f"phase is {given.phase[:40]!r}. Give prefill or decode, or leave it out for both."
        raise RelayError(Reason.BAD_REQUEST, message, "phase")
    switches = given.with_stack, given.with_modules, given.record_shapes, given.profile_memory
    return Options(LEVELS.index(level), *switches, given.phase)


def configured_folder(setting: str | None) -> Path | None:
    """The setting has priority, then kvrelay's variable, then vLLM's."""
    named = next(filter(None, (setting, *map(os.environ.get, _FOLDER_VARIABLES))), None)
    return Path(named).expanduser().absolute() if named else None


def make_scratch_folder(folder: Path | None) -> Path:
    """Makes a hidden folder beside the traces, which also checks that they can be written."""
    if folder is None:
        raise RelayError(
            Reason.BAD_REQUEST,
            "profiling is not configured. Start the nodes with --profiler-dir (profiler_dir= in Python), "
            f"{' or '.join(_FOLDER_VARIABLES)}.",
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".recording-", dir=folder))
    except OSError as error:
        raise RelayError(
            Reason.BAD_REQUEST,
            f"traces cannot be written to {folder} ({error.strerror}). Name a folder that is writable.",
        ) from None


@contextlib.contextmanager
def locked_scratch(scratch: Path) -> Iterator[None]:
    """Marks the folder as in use. The lock ends with the process, however that ends."""
    draft = scratch / "lock.new"
    with draft.open("w") as file:
        with contextlib.suppress(OSError):  # on a file system without locks, no node removes the folder
            fcntl.flock(file, fcntl.LOCK_EX)
            draft.rename(scratch / "lock")
        yield


def remove_abandoned_scratch(folder: Path) -> None:
    """Removes what nodes left behind by dying during a profile."""
    for lock in folder.glob(".recording-*/lock"):
        with contextlib.suppress(OSError):
            with lock.open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
