"""`kvrelay key`: makes a team's API key, and the hash that stands for it in the file of teams."""

from __future__ import annotations

import json
import secrets
from pathlib import Path
from typing import Annotated

import typer

from kvrelay.cli.options import AsJson
from kvrelay_common.auth import checked_secret
from kvrelay_common.settings.tenants import key_hash
from kvrelay_common.text_files import read_text

# The prefix lets a scanner of secrets recognise a key that has leaked.
_KEY_PREFIX = "kvr-"


def key(
    existing: Annotated[
        Path | None,
        typer.Option("--from", help="Hash the key in this file and make none. - is standard input."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make an API key for a team, and its hash for --tenants. Nothing is stored."""
    if existing:
        values = {"hash": key_hash(checked_secret(read_text(existing), f"the key in {existing}"))}
    else:
        made = _KEY_PREFIX + secrets.token_urlsafe(32)
        values = {"key": made, "hash": key_hash(made)}
    print(json.dumps(values) if as_json else "\n".join(f"{name}: {each}" for name, each in values.items()))
