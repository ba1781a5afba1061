"""`kvrelay status`: the cluster's nodes, once or live."""

from __future__ import annotations

import contextlib
import json
import time
from typing import Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.live import Live

from kvrelay.api.admin_client import AdminClient
from kvrelay.cli.options import AsJson, with_admin_client
from kvrelay.cli.tables import as_text, output_console, table
from kvrelay_proto.errors import Reason, RelayError

_WATCH_SECONDS = 1.0
_SHOWN_DECISIONS = 3
_COLUMNS = ("role", "state", "version", "running", "waiting")
_BLOCK_COLUMNS = ("in_use", "cached", "pinned", "free")
_TEAM_COLUMNS = {
    "live": "live_requests",
    "ended": "requests",
    "refused": "refused_requests",
    "prompt tokens": "prompt_tokens",
    "cached": "cached_tokens",
    "generated": "generated_tokens",
}


@with_admin_client
def status(
    watch: Annotated[bool, typer.Option("--watch", help="Show it anew each second, until Ctrl-C.")] = False,
    as_json: AsJson = False,
    *,
    admin: AdminClient,
) -> None:
    """Show each node's state, load and KV blocks."""
    cluster, output = admin.status(), output_console()
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        in_place = watch and output.is_terminal and not as_json
        live = stack.enter_context(Live(console=output, auto_refresh=False)) if in_place else None
        while True:
            if as_json:
                print(json.dumps(cluster), flush=True)
            elif live:
                live.update(_describe(cluster), refresh=True)
            else:
                output.print(_describe(cluster))
            if not watch:
                return
            time.sleep(_WATCH_SECONDS)
            cluster = _status_or_error(admin)


def _status_or_error(admin: AdminClient) -> dict[str, Any]:
    """A watch outlasts a coordinator's restart."""
    try:
        return admin.status()
    except RelayError as error:
        if error.reason is not Reason.NOT_SERVING:
            raise
        return {"error": {"reason": error.reason.name, "message": error.message}}


def _describe(cluster: dict[str, Any]) -> RenderableType:
    if "error" in cluster:
        return as_text(cluster["error"]["message"])
    state = "serving" if cluster["serving"] else "not serving"
    nodes = cluster["nodes"]
    rows = (
        (
            *(node[key] for key in ("id", *_COLUMNS)),
            *(node["blocks"][key] for key in _BLOCK_COLUMNS),
            *(f"{node[key] / 2**20:,.1f} MiB" for key in ("kv_bytes_sent", "kv_bytes_received")),
        )
        for node in nodes
    )
    headings = (
        "node",
        *_COLUMNS,
        *(key.replace("_", " ") for key in _BLOCK_COLUMNS),
        "KV sent",
        "KV received",
    )
    notes = [f"{node['id']} is {node['state']}: {node['reason']}" for node in nodes if node["reason"]]
    for node in nodes:
        if node.get("layout") and not node["replica"]:
            notes.append(f"{node['id']} has the layout {node['layout']}")
        if ranks := list(map(_rank_text, node["ranks"])):
            notes.append(f"{node['id']} has {len(ranks)} ranks: {', '.join(ranks)}")
    for node in nodes:
        for source, how in sorted(node["links"].items()):
            if speed := node["link_speeds"].get(source):
                how += f", {speed['bytes_per_second'] / 1e9:.2f} GB/s"
                how += f" after {speed['latency_seconds'] * 1000:.1f} ms"
            notes.append(f"{source} -> {node['id']}: {how}")
    notes += filter(None, map(_cache_line, nodes))
    if errors := [
        f"{node['id']} {node['cost_error']:.0%}" for node in nodes if node["cost_error"] is not None
    ]:
        notes.append(f"Median error of predicted step times: {', '.join(errors)}")
    if limited := next((node for node in nodes if node["unsupported"]), None):
        notes.append(
            f"The {limited['backend']} back end does not support: {', '.join(limited['unsupported'])}"
        )
    if autoscaler := cluster.get("autoscaler"):
        notes += _autoscaler_lines(autoscaler)
    title = f"{cluster['model']}: {state}, split {cluster['split']}, {cluster['requests']} live requests"
    if queued := cluster.get("queued_requests"):
        title += f", {queued} of them waiting in the coordinator"
    lines = [title]
    if verdict := cluster.get("verdict"):
        lines.append(f"{verdict['sentence']} {verdict['advice']}".strip())
    teams = [_team_table(cluster["teams"])] if cluster.get("teams") else []
    return Group(*map(as_text, lines), table(headings, rows), *map(as_text, notes), *teams)


def _team_table(teams: list[dict[str, Any]]) -> RenderableType:
    rows = (
        (team["name"], f"{team['weight']:g}", *(f"{team[key]:,}" for key in _TEAM_COLUMNS.values()))
        for team in teams
    )
    return table(("team", "weight", *_TEAM_COLUMNS), rows)


def _rank_text(rank: dict[str, Any]) -> str:
    return f"{rank['device']} (pid {rank['pid']}{' on ' + rank['host'] if rank.get('host') else ''})"


def _cache_line(node: dict[str, Any]) -> str:
    """Empty for a node that has only its pool, and has had no hit."""
    tiers = {name: use for name in ("host", "disk") if (use := node[f"{name}_cache"])}
    in_pool = node["cached_tokens"] - sum(use["hit_tokens"] for use in tiers.values())
    parts = [f"{in_pool:,} tokens in its pool"]
    for name, use in tiers.items():
        size = f"{use['used_bytes'] / 2**30:.3g} of {use['total_bytes'] / 2**30:.3g} GiB"
        failures = f", {use['failed_blocks']:,} blocks failed" if use["failed_blocks"] else ""
        parts.append(f"{use['hit_tokens']:,} on the {name} ({size}{failures})")
    fetched = f". It has fetched {node['fetched_tokens']:,} from peers" if node["fetched_tokens"] else ""
    return f"{node['id']} has hit {', '.join(parts)}{fetched}" if tiers or in_pool or fetched else ""


def _autoscaler_lines(autoscaler: dict[str, Any]) -> list[str]:
    def bounds(pool: str) -> str:
        least, most = autoscaler[pool]["min_nodes"], autoscaler[pool]["max_nodes"]
        return f"{pool} {least} or more" if most is None else f"{pool} {least} to {most}"

    state = f"{autoscaler['state']}; {bounds('prompt')}, {bounds('decode')}"
    return [
        f"Autoscaler ({state}): {autoscaler['summary']}",
        *(
            f"  {time.strftime('%X', time.localtime(each['time']))} {each['text']}"
            for each in autoscaler["decisions"][:_SHOWN_DECISIONS]
        ),
    ]
