"""`kvrelay prefix`: pins shared prompt prefixes on a running cluster."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.api.admin_client import SLOW_CALL_SECONDS, AdminClient
from kvrelay.cli.options import AsJson, with_admin_client
from kvrelay.cli.tables import output_console, table
from kvrelay_common.text_files import read_text
from kvrelay_proto.errors import Reason, RelayError

prefix_commands = typer.Typer(help="Pin shared prompt prefixes on every node.", no_args_is_help=True)


@prefix_commands.command()
@with_admin_client
def preload(
    text: Annotated[str | None, typer.Argument(help="The prefix.")] = None,
    file: Annotated[Path | None, typer.Option(help="Read the prefix from this file.")] = None,
    prefix_id: Annotated[int | None, typer.Option("--id", help="Default: the lowest free one.")] = None,
    cache_salt: Annotated[
        str, typer.Option(help="Share its KV only with requests that have this salt.")
    ] = "",
    team: Annotated[str, typer.Option(help="The team that may use it, with --tenants.")] = "",
    as_json: AsJson = False,
    *,
    admin: AdminClient,
) -> None:
    """Compute a prefix on every node and keep it there."""
    if (text is None) == (file is None):
        raise RelayError(Reason.BAD_REQUEST, "give the prefix either as an argument or with --file.")
    body = {"text": read_text(file) if file else text, "prefix_id": prefix_id, "cache_salt": cache_salt}
    prefix = admin.call("POST", "/admin/prefixes", body | {"team": team}, SLOW_CALL_SECONDS)
    if as_json:
        print(json.dumps(prefix))
    else:
        _print_prefixes([prefix])


@prefix_commands.command()
@with_admin_client
def release(prefix_id: Annotated[int, typer.Argument(metavar="ID")], *, admin: AdminClient) -> None:
    """Unpin a prefix. Requests that use it run to their end."""
    admin.call("DELETE", f"/admin/prefixes/{prefix_id}", timeout=SLOW_CALL_SECONDS)
    print(f"Released prefix {prefix_id}.")


@prefix_commands.command("list")
@with_admin_client
def list_prefixes(as_json: AsJson = False, *, admin: AdminClient) -> None:
    """Show the preloaded prefixes."""
    listing = admin.call("GET", "/admin/prefixes")
    if as_json:
        print(json.dumps(listing))
    elif listing["prefixes"]:
        _print_prefixes(listing["prefixes"])
    else:
        print("No prefix is preloaded.")


def _print_prefixes(prefixes: list[dict[str, Any]]) -> None:
    rows = (
        (each["prefix_id"], each["team"], each["tokens"], each["pinned_tokens"], ", ".join(each["nodes"]))
        for each in prefixes
    )
    output_console().print(table(("prefix_id", "team", "tokens", "pinned tokens", "nodes"), rows))
