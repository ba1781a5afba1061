"""`kvrelay config`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kvrelay_common.settings.cluster import SECRET_SETTINGS, SETTING_ORDER, ServeSettings

commands = typer.Typer(help="Check cluster files.", no_args_is_help=True)


@commands.command()
def check(file: Annotated[Path, typer.Argument(help="A cluster file.")]) -> None:
    """Report a cluster file's faults, or print its settings as they are read. It starts nothing."""
    import yaml

    from kvrelay.launch.bounds import check_given_bounds, missing_limits
    from kvrelay.launch.cluster_file import VERSION, read_cluster_file

    settings = ServeSettings(**read_cluster_file(file))
    check_given_bounds(settings, has_launcher=True)
    # That is no fault of the file: flags can give them, and `kvrelay coordinator` needs none.
    if flags := missing_limits(settings):
        typer.echo(f"To autoscale with this file, `kvrelay serve` also needs {flags}.", err=True)
    values = settings.model_dump(mode="json", exclude_unset=True)
    values = {name: values[name] for name in SETTING_ORDER if name in values}
    values |= dict.fromkeys(sorted(SECRET_SETTINGS & values.keys()), "(not shown)")
    print(yaml.safe_dump({"version": VERSION, **values}, sort_keys=False), end="")


@commands.command()
def schema() -> None:
    """Print the JSON schema of cluster files."""
    from kvrelay.launch.cluster_file import json_schema

    print(json_schema(), end="")
