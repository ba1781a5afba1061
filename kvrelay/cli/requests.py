"""`kvrelay requests`: lists and cancels requests, and shows who holds KV blocks."""

from __future__ import annotations

import enum
import json
import urllib.parse
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from kvrelay.api.admin_client import AdminClient
from kvrelay.cli.options import AsJson, with_admin_client
from kvrelay.cli.tables import as_text, output_console, table
from kvrelay_common.auth import DEFAULT_TEAM
from kvrelay_proto.errors import Reason, RelayError


class Action(str, enum.Enum):
    LIST = "list"
    RECENT = "recent"
    BLOCKS = "blocks"
    CANCEL = "cancel"


@with_admin_client
def requests(
    action: Annotated[
        Action,
        typer.Argument(
            case_sensitive=False,
            help="list: live requests. recent: the last 100 to end. blocks: who holds KV blocks. "
            "cancel: end requests.",
        ),
    ] = Action.LIST,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Requests to cancel, or nodes for blocks.")
    ] = None,
    as_json: AsJson = False,
    *,
    admin: AdminClient,
) -> None:
    """List or cancel live requests, and see who holds KV blocks."""
    if action is Action.CANCEL:
        _cancel(admin, names or [], as_json)
    elif action is Action.BLOCKS:
        _show_holders(admin, names or [""], as_json)
    elif names:
        raise RelayError(Reason.BAD_REQUEST, f"`kvrelay requests {action.value}` takes no ids.")
    else:
        _show_requests(admin, "live" if action is Action.LIST else "recent", as_json)


def _show_requests(admin: AdminClient, which: str, as_json: bool) -> None:
    listed = admin.call("GET", "/admin/requests")[which]
    if as_json:
        print(json.dumps({"requests": listed}))
    elif not listed:
        print("No request is live." if which == "live" else "No request has ended yet.")
    else:
        headings = ("request", "state", "nodes", "time", "first token", "prompt", "generated", "attempts")
        if all(each["team"] == DEFAULT_TEAM for each in listed):
            _print_table(headings, map(_request_row, listed))
        else:
            _print_table((*headings, "team"), ((*_request_row(each), each["team"]) for each in listed))


def _request_row(request: dict[str, Any]) -> Sequence[object]:
    nodes = dict.fromkeys(
        each["node"] for each in request["phases"] if each["name"] != "queue" and each["node"]
    )
    return (
        request["request_id"],
        request["state"],
        " -> ".join(nodes) or request["phases"][-1]["node"],
        _duration(request["age_ms"]),
        "" if request["ttft_ms"] is None else _duration(request["ttft_ms"]),
        request["prompt_tokens"],
        f"{request['generated_tokens']}/{request['max_tokens']}",
        request["route"]["attempts"],
    )


def _show_holders(admin: AdminClient, node_ids: list[str], as_json: bool) -> None:
    nodes = [
        node
        for node_id in node_ids
        for node in admin.call("GET", f"/admin/holders?node_id={_escaped(node_id)}")["nodes"]
    ]
    if as_json:
        print(json.dumps({"nodes": nodes}))
        return
    if not nodes:
        print("No node has joined.")
    for node in nodes:
        name, blocks = as_text(node["node_id"]), node["blocks"]
        if node["error"]:
            print(f"{name} did not answer: {as_text(node['error'])}")
            continue
        print(
            f"{name}: {blocks['in_use']} of {blocks['total']} blocks in use, "
            f"{blocks['pinned']} pinned by prefixes, {blocks['cached']} cached"
        )
        if node["holders"]:
            _print_table(("request", "state", "blocks", "time", "owner"), map(_holder_row, node["holders"]))
            print()


def _holder_row(holder: dict[str, Any]) -> Sequence[object]:
    owner = "coordinator" if holder["cluster_id"] is None else f"manual client {holder['cluster_id']}"
    return holder["request_id"], holder["state"], holder["blocks"], _duration(holder["age_ms"]), owner


def _cancel(admin: AdminClient, request_ids: list[str], as_json: bool) -> None:
    if not request_ids:
        raise RelayError(Reason.BAD_REQUEST, "give the ids to cancel. `kvrelay requests` lists them.")
    found = {
        each: admin.call("DELETE", f"/admin/requests?request_id={_escaped(each)}")["cancelled"]
        for each in dict.fromkeys(request_ids)
    }
    cancelled = [each for each in found if found[each]]
    if as_json:
        print(json.dumps({"cancelled": cancelled}))
    else:
        for each in cancelled:
            print(f"Cancelled {as_text(each)}.")
    if missing := [repr(each) for each in found if not found[each]]:
        raise RelayError(
            Reason.BAD_REQUEST,
            f"no live request has the id {', '.join(missing)}. `kvrelay requests` lists them.",
        )


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    listing = table(headings, rows)
    listing.columns[0].no_wrap = True  # an id must stay whole, to be copied
    output_console().print(listing)


def _escaped(name: str) -> str:
    return urllib.parse.quote(name, safe="", errors="replace")


def _duration(milliseconds: float) -> str:
    return f"{milliseconds:.0f} ms" if milliseconds < 1000 else f"{milliseconds / 1000:.1f} s"
