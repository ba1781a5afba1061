"""The `kvrelay` command and its subcommands."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from kvrelay.cli import (
    bench,
    calibrate,
    certs,
    compare,
    config,
    doctor,
    generate,
    plan_commands,
    pools,
    prefixes,
    profile,
    requests,
    serve,
    soak,
    status,
)
from kvrelay.cli.display import show_error
from kvrelay_proto import RELEASE
from kvrelay_proto.errors import RelayError, StartupError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    generate.generate,
    serve.serve,
    serve.down,
    serve.coordinator,
    serve.node,
    status.status,
    requests.requests,
    pools.scale,
    pools.role,
    pools.drain,
    pools.rollout,
    certs.certs,
    soak.soak,
    bench.bench,
    compare.compare,
    profile.profile,
    calibrate.calibrate,
    doctor.doctor,
):
    app.command()(command)
app.add_typer(plan_commands.commands, name="plan")
app.add_typer(config.commands, name="config")
app.add_typer(prefixes.prefix_commands, name="prefix")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kvrelay {RELEASE}")
        raise typer.Exit


@app.callback()
def describe(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the release.")
    ] = False,
) -> None:
    """Serve language models from separate prefill and decode pools."""


def run() -> None:
    try:
        app(prog_name="kvrelay")
    except (RelayError, StartupError) as error:
        show_error(str(error))
        sys.exit(1)
