"""The files that a command is asked to write. They are checked before the work, and written after it."""

from __future__ import annotations

from pathlib import Path

from kvrelay.launch.requirements import PLOT
from kvrelay_proto.errors import Reason, RelayError

_PICTURES = (".png", ".svg", ".pdf")


def check_files(output: Path | None, plot: Path | None) -> None:
    for path in filter(None, (output, plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise RelayError(Reason.BAD_REQUEST, f"cannot write {path}. Name a file in a folder that exists.")
    if plot:
        if plot.suffix.lower() not in _PICTURES:
            raise RelayError(Reason.BAD_REQUEST, f"--plot must end in one of {', '.join(_PICTURES)}.")
        PLOT.require()


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise RelayError(Reason.BAD_REQUEST, f"cannot write {path}: {error.strerror}.") from None
