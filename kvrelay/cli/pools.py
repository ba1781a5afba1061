"""The commands that change a running cluster's pools."""

from __future__ import annotations

import json
import time
import urllib.parse
from collections import Counter
from typing import Annotated, Any

import typer

from kvrelay.api.admin_client import SLOW_CALL_SECONDS, AdminClient
from kvrelay.cli.apply import ChangeClient
from kvrelay.cli.options import AsJson, with_admin_client
from kvrelay.cli.tables import as_text, output_console
from kvrelay.launch.display import console
from kvrelay_proto.errors import Reason, RelayError

_POLL_SECONDS = 0.2
_ROLES = ("prompt", "decode")
_COORDINATORS = ("coordinators", "coordinator")

NodeId = Annotated[str, typer.Argument(help="Its id, such as decode-0.")]


@with_admin_client
def scale(
    prompt: Annotated[int | None, typer.Option(help="Prompt nodes. Default: as many as now.")] = None,
    decode: Annotated[int | None, typer.Option(help="Decode nodes. Default: as many as now.")] = None,
    wait: Annotated[bool, typer.Option(help="Wait until new nodes serve and leaving ones have gone.")] = True,
    as_json: AsJson = False,
    *,
    admin: AdminClient,
) -> None:
    """Set the size of each pool. Leaving nodes drain first."""
    if prompt is None and decode is None:
        raise RelayError(Reason.BAD_REQUEST, "give --prompt N, --decode M or both.")
    cluster = admin.call("POST", "/admin/scale", {"prompt": prompt, "decode": decode}, SLOW_CALL_SECONDS)
    if wait:
        cluster = _until_settled(admin, cluster)
    if as_json:
        print(json.dumps(cluster))
    else:
        sizes = " and ".join(f"{cluster[f'wanted_{role}_nodes']} {role}" for role in _ROLES)
        print(f"The pools {'have' if wait else 'will have'} {sizes} nodes.")
        if (autoscaler := cluster.get("autoscaler")) and autoscaler["state"] == "paused":
            _say(f"Autoscaler: {autoscaler['summary']}")


@with_admin_client
def role(
    node: NodeId, new_role: Annotated[str, typer.Argument(metavar="prompt|decode")], *, admin: AdminClient
) -> None:
    """Switch a node's role, with no restart. It keeps its cache, its streams and its parallel layout."""
    turned = admin.call("POST", _path(node, "role"), {"role": new_role}, SLOW_CALL_SECONDS)
    _say(f"{turned['id']} is a {turned['role']} node. {turned.get('note', '')}".strip())


@with_admin_client
def drain(node: NodeId, *, admin: AdminClient) -> None:
    """Move a node's requests to other nodes, with their KV, and have it exit."""
    left = admin.call("POST", _path(node, "drain"), timeout=SLOW_CALL_SECONDS)
    _say(f"{left['id']} has left: {left['reason']}.")


@with_admin_client
def rollout(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NODE|coordinators]...", help="Default: all that the launcher runs."),
    ] = None,
    *,
    admin: AdminClient,
) -> None:
    """Replace the coordinators, then each node, with processes of the release that is installed now."""
    cluster = admin.status()
    nodes = [name for name in names or () if name not in _COORDINATORS]
    if len(nodes) < len(names or ()) or (not names and cluster["changeable"]):
        client = ChangeClient(admin)
        if error := client.follow(client.call("POST", "/admin/coordinators/replace"))["error"]:
            raise RelayError(Reason.CANNOT_SCALE, error)
        _say(f"The coordinators are replaced, version {admin.status()['version']}.")
    # Failed nodes go first: if no new node can start, the rollout ends before it has touched one that serves.
    listed = sorted(cluster["nodes"], key=lambda node: node["state"] != "failed")
    # With no launcher, asking for any node gets the coordinator's explanation.
    chosen = nodes if names else [node["id"] for node in listed if node["managed"]] or ["any"]
    for number, node_id in enumerate(dict.fromkeys(chosen), 1):
        with console.status(as_text(f"Replacing {node_id} ({number} of {len(chosen)})")):
            new = admin.call("POST", _path(node_id, "replace"), timeout=SLOW_CALL_SECONDS)
        _say(f"{node_id} is replaced by {new['id']}, version {new['version']}.")


def _until_settled(admin: AdminClient, cluster: dict[str, Any]) -> dict[str, Any]:
    failed_before = {node["id"] for node in cluster["nodes"] if node["state"] == "failed"}
    said: set[str] = set()
    with console.status("Scaling") as progress:
        while True:
            ready: Counter[str] = Counter()
            busy = []
            for node in cluster["nodes"]:
                name, state, reason = node["id"], node["state"], node["reason"]
                if node["managed"] and state == "failed" and name not in failed_before:
                    raise RelayError(Reason.CANNOT_SCALE, f"{name} has failed: {reason}")
                if state in ("starting", "draining"):
                    busy.append(f"{name} is {state}")
                if state == "starting" and reason and name not in said:
                    said.add(name)
                    console.print(as_text(f"{name} is starting: {reason}"))
                ready[node["role"]] += node["managed"] and state == "ready"
            if not busy and all(ready[role] == cluster[f"wanted_{role}_nodes"] for role in _ROLES):
                return cluster
            progress.update(as_text(", ".join(busy) or "Scaling"))
            time.sleep(_POLL_SECONDS)
            cluster = admin.status()


def _path(node_id: str, action: str) -> str:
    return f"/admin/nodes/{urllib.parse.quote(node_id, safe='', errors='replace')}/{action}"


def _say(line: str) -> None:
    output_console().print(as_text(line))
