"""What commands show besides their results. It all goes to stderr, so that stdout can be piped."""

from __future__ import annotations

import logging
import sys

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from kvrelay.launch.json_log import logs_are_json

log = logging.getLogger(__name__)

# No markup: names and messages may hold anything that a user typed.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def show_error(message: str) -> None:
    if logs_are_json():
        log.error("%s", message)
    else:
        console.print(Text.assemble(("error: ", "bold red"), message))


def announce(message: str) -> None:
    if logs_are_json():
        log.info("%s", message)
    else:
        console.print(message)


class LoadingDisplay:
    """Call it with who is doing what. A terminal gets a live line for each; a log gets every change."""

    def __init__(self) -> None:
        self._lines: dict[str, Spinner | Text] = {}
        self._live: Live | None = None

    def __call__(self, who: str, what: str) -> None:
        if logs_are_json():
            log.info("%s: %s", who, what)
            return
        line = Text.assemble((f"{who:<13} ", "bold"), what)
        if not sys.stderr.isatty():
            console.print(line)
            return
        self._lines[who] = Text.assemble(("✓ ", "green"), line) if what == "ready" else Spinner("dots", line)
        if not self._live:
            self._live = Live(console=console, redirect_stdout=False)
            self._live.start()
        self._live.update(Group(*self._lines.values()))

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def __enter__(self) -> LoadingDisplay:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
