"""`kvrelay lora`: loads and unloads LoRA adapters on a running cluster."""

from __future__ import annotations

import json
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.api.admin_client import SLOW_CALL_SECONDS, AdminClient
from kvrelay.cli.options import AsJson, with_admin_client
from kvrelay.cli.tables import output_console, table
from kvrelay_proto.errors import RelayError

lora_commands = typer.Typer(help="Load, unload and list LoRA adapters.", no_args_is_help=True)

_Name = Annotated[str, typer.Argument(help="What a request's model is, to use the adapter.")]
_DIGEST_CHARS = 12


@lora_commands.command()
@with_admin_client
def load(
    name: _Name,
    path: Annotated[Path, typer.Argument(help="Its folder on the coordinator's machine.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace the adapter that has this name.")
    ] = False,
    as_json: AsJson = False,
    *,
    admin: AdminClient,
) -> None:
    """Serve a PEFT adapter, on every coordinator that --url names."""
    body = {"lora_name": name, "lora_path": str(path.absolute()), "load_inplace": replace}
    adapter = _on_each(admin, lambda each: each.call("POST", "/admin/adapters", body, SLOW_CALL_SECONDS))
    said = f"Loaded {name}: rank {adapter['rank']}, digest {adapter['digest'][:_DIGEST_CHARS]}."
    print(json.dumps(adapter) if as_json else said)


@lora_commands.command()
@with_admin_client
def unload(name: _Name, *, admin: AdminClient) -> None:
    """Stop serving an adapter. Requests that use it run to their end."""
    path = f"/admin/adapters/{urllib.parse.quote(name, safe='', errors='replace')}"
    _on_each(admin, lambda each: each.call("DELETE", path, timeout=SLOW_CALL_SECONDS))
    print(f"Unloaded {name}.")


@lora_commands.command("list")
@with_admin_client
def list_adapters(as_json: AsJson = False, *, admin: AdminClient) -> None:
    """Show the adapters, and the nodes that have each in memory."""
    listing = admin.call("GET", "/admin/adapters")
    if as_json:
        print(json.dumps(listing))
    elif listing["adapters"]:
        rows = (_row(each["adapter"], each["nodes"]) for each in listing["adapters"])
        output_console().print(table(("name", "rank", "MiB", "digest", "nodes", "path"), rows))
    else:
        print("No adapter is loaded.")


def _row(adapter: dict[str, Any], nodes: list[str]) -> tuple[object, ...]:
    size, digest = f"{adapter['size'] / 2**20:.1f}", adapter["digest"][:_DIGEST_CHARS]
    return adapter["name"], adapter["rank"], size, digest, ", ".join(nodes), adapter["path"]


def _on_each(admin: AdminClient, call: Callable[[AdminClient], dict[str, Any]]) -> dict[str, Any]:
    """Each coordinator has its own adapters. One that fails does not keep the others from the change."""
    replies, failures = [], []
    for each in admin.each_coordinator():
        try:
            replies.append(call(each))
        except RelayError as error:
            failures.append((each.url, error))
    if not failures:
        return replies[0]
    if len(admin.urls) == 1:
        raise failures[0][1]
    causes = "".join(f"\n  {url}: {error}" for url, error in failures)
    raise RelayError(
        failures[0][1].reason, f"{len(failures)} of {len(admin.urls)} coordinators failed:{causes}"
    )
