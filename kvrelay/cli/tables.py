"""Tables and lines for the terminal, in which names and reasons stay plain text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def output_console() -> Console:
    output = Console(markup=False, highlight=False, emoji=False)
    if not output.is_terminal:
        output.width = 400  # piped output has no width, so names are not truncated
    return output


def as_text(value: object) -> Text:
    """Control characters are spelled out, or a node's name could steer the terminal."""
    return Text(_CONTROL.sub(lambda found: repr(found[0])[1:-1], str(value)))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        result.add_row(*map(as_text, row))
    return result
