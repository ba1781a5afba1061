"""The commands that operate a running cluster."""

from __future__ import annotations

import json
import urllib.parse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from kvrelay.admin_client import AdminClient
from kvrelay.cli.options import AsJson, with_admin_client
from kvrelay.text_files import read_text
from kvrelay_proto.errors import Reason, RelayError

prefix_commands = typer.Typer(help="Pin shared prompt prefixes on every node.", no_args_is_help=True)

# A drain, or a long prefix on a CPU, can take minutes.
_SLOW_CALL_SECONDS = 3600


@with_admin_client
def status(as_json: AsJson = False, *, admin: AdminClient) -> None:
    """Show each node's state, load and KV blocks."""
    cluster = admin.status()
    if as_json:
        print(json.dumps(cluster))
        return
    state = "serving" if cluster["serving"] else "not serving: no decode node is ready"
    print(f"{cluster['model']}: {state}, split {cluster['split']}, {cluster['requests']} live requests")
    _print_table(
        (
            "node",
            "state",
            "running",
            "waiting",
            "in use",
            "cached",
            "pinned",
            "free",
            "KV sent",
            "KV received",
        ),
        (
            (
                *(node[key] for key in ("id", "state", "running", "waiting")),
                *(node["blocks"][key] for key in ("in_use", "cached", "pinned", "free")),
                *(f"{node[key] / 2**20:,.1f} MiB" for key in ("kv_bytes_sent", "kv_bytes_received")),
            )
            for node in cluster["nodes"]
        ),
    )
    for node in cluster["nodes"]:
        if node["reason"]:
            print(f"{node['id']} is {node['state']}: {node['reason']}")
        for source, transport in node["links"].items():
            print(f"{source} -> {node['id']}: {transport}")


@with_admin_client
def drain(
    node: Annotated[str, typer.Argument(help="Its id, such as decode-0.")], *, admin: AdminClient
) -> None:
    """Move a node's requests to other nodes, with their KV, and have it exit."""
    path = f"/admin/nodes/{urllib.parse.quote(node, safe='', errors='replace')}/drain"
    left = admin.call("POST", path, timeout=_SLOW_CALL_SECONDS)
    print(f"{left['id']} has left: {left['reason']}.")


@prefix_commands.command()
@with_admin_client
def preload(
    text: Annotated[str | None, typer.Argument(help="The prefix.")] = None,
    file: Annotated[Path | None, typer.Option(help="Read the prefix from this file.")] = None,
    prefix_id: Annotated[int | None, typer.Option("--id", help="Default: the lowest free one.")] = None,
    cache_salt: Annotated[
        str, typer.Option(help="Share its KV only with requests that have this salt.")
    ] = "",
    as_json: AsJson = False,
    *,
    admin: AdminClient,
) -> None:
    """Compute a prefix on every node and keep it there."""
    if (text is None) == (file is None):
        raise RelayError(Reason.BAD_REQUEST, "give the prefix either as an argument or with --file.")
    body = {"text": read_text(file) if file else text, "prefix_id": prefix_id, "cache_salt": cache_salt}
    prefix = admin.call("POST", "/admin/prefixes", body, _SLOW_CALL_SECONDS)
    if as_json:
        print(json.dumps(prefix))
    else:
        _print_prefixes([prefix])


@prefix_commands.command()
@with_admin_client
def release(prefix_id: Annotated[int, typer.Argument(metavar="ID")], *, admin: AdminClient) -> None:
    """Unpin a prefix. Requests that use it run to their end."""
    admin.call("DELETE", f"/admin/prefixes/{prefix_id}", timeout=_SLOW_CALL_SECONDS)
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
    _print_table(
        ("prefix_id", "tokens", "pinned tokens", "nodes"),
        (
            (each["prefix_id"], each["tokens"], each["pinned_tokens"], ", ".join(each["nodes"]))
            for each in prefixes
        ),
    )


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    output = Console(markup=False, highlight=False, emoji=False)
    if not output.is_terminal:
        output.width = 200  # a pipe has no edge at which to cut names short
    output.print(table)
