"""`kvrelay plan`, with the commands under it."""

import typer

from kvrelay.cli import plan, plan_check, plan_study

commands = typer.Typer(callback=plan.plan, invoke_without_command=True)
commands.command()(plan_check.check)
commands.command()(plan_study.study)
