"""`kvrelay plan`, with `plan check`, `plan steps` and `plan study`."""

from __future__ import annotations

import typer

from kvrelay.cli.plan import checks, sizing, study

commands = typer.Typer()
commands.callback(invoke_without_command=True)(sizing.plan)
commands.command()(checks.check)
commands.command()(checks.steps)
commands.command()(study.study)
