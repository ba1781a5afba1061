"""Reads users' text files, however they were saved."""

from __future__ import annotations

import codecs
import sys
from pathlib import Path

from kvrelay_proto.errors import Reason, RelayError

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, errors: str = "strict") -> str:
    """The file's text with "\\n" line ends. "-" is standard input. `errors` is as for `bytes.decode`."""
    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise RelayError(Reason.BAD_REQUEST, f"cannot read {path}: {error.strerror}.") from None
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise RelayError(
            Reason.BAD_REQUEST, f"{path}, line {line}, is not UTF-8. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise RelayError(Reason.BAD_REQUEST, f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
