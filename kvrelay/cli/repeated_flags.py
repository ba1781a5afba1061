"""Flags that take one value and are given several. Left alone, typer would silently keep only the last."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any

import typer

from kvrelay_proto.errors import StartupError

# To keep only the last of these would lose an input, or lock a key's holder out.
_ONLY_ONCE = (
    "--config",
    "--input",
    "--input-file",
    "-i",
    "--file",
    "--trace",
    "--url",
    "--admin-key",
    "--cluster-token",
)
_FIXES = {"--url": "Put commas between several coordinators."}


def check_repeats(app: typer.Typer, arguments: list[str]) -> None:
    """For any other flag the last value wins, as scripts expect, and the user is told."""
    flags = [each.partition("=")[0] for each in arguments if each.startswith("-")]
    if len(set(flags)) == len(flags):
        return
    command: Any = typer.main.get_command(app)
    for word in arguments:
        command = getattr(command, "commands", {}).get(word, command)
    single = {
        flag
        for option in command.params
        if not (option.multiple or getattr(option, "is_flag", True))
        for flag in option.opts
    }
    values, words = defaultdict(set), iter(arguments)
    for word in iter(lambda: next(words, "--"), "--"):
        flag, equals, value = word.partition("=")
        if flag in single:
            values[flag].add(value if equals else next(words, ""))
    for flag in (flag for flag, given in values.items() if len(given) > 1):
        if flag in _ONLY_ONCE:
            raise StartupError(
                f"{flag} takes one value, and is repeated. {_FIXES.get(flag, 'Give it once.')}"
            )
        print(f"{flag} takes one value, and is repeated. The last is used.", file=sys.stderr)
