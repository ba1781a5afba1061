"""Opens users' text files."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from kvrelay_proto.errors import Reason, RelayError

# What `open_text` makes of bytes that are not text.
NOT_TEXT = re.compile("[\0\udc80-\udcff]")


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32, read with "\\n" line ends. "-" is standard input."""
    try:
        # Not sys.stdin, whose lock a reading thread would hold while Python exits.
        with io.BufferedReader(io.FileIO(os.dup(0) if str(path) == "-" else path)) as content:
            yield io.TextIOWrapper(content, json.detect_encoding(content.peek(4)[:4]), "surrogateescape")
    except OSError as error:
        raise RelayError(Reason.BAD_REQUEST, f"cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise RelayError(Reason.BAD_REQUEST, f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        text = file.read()
    if bad := NOT_TEXT.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise RelayError(Reason.BAD_REQUEST, f"{path}, line {line}, is not UTF-8. Save it as UTF-8.")
    return text
