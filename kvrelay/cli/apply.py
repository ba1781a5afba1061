"""`kvrelay apply`."""

from __future__ import annotations

import dataclasses
import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.api.admin_client import AdminClient
from kvrelay.cli.options import AsJson, with_admin_client
from kvrelay.cli.tables import as_text, output_console, table
from kvrelay.launch.display import console
from kvrelay_common.rpc import join_address
from kvrelay_common.settings.cluster import ServeSettings, as_tuple
from kvrelay_common.tls import CA_FILE
from kvrelay_proto.errors import Reason, RelayError, StartupError

_ROUTE = "/admin/apply"
_POLL_SECONDS = 0.2
# Longer than a coordinator on Ray takes to have its port back.
_REFUSED_SECONDS = 30.0


class ChangeClient:
    """Tries each key that the operator has, since the change itself may replace the one that worked."""

    def __init__(self, admin: AdminClient, settings: ServeSettings | None = None) -> None:
        keys: list[str | None] = []
        for name in ("admin_key", "extra_admin_keys", "cluster_token", "extra_cluster_tokens"):
            keys += as_tuple(getattr(settings, name, None))
        keys += [admin.access.cluster_token, admin.made_secret("cluster_token")]
        accesses = (dataclasses.replace(admin.access, admin_key=key) for key in dict.fromkeys(keys) if key)
        self._clients = [admin, *(AdminClient(",".join(admin.urls), each) for each in accesses)]

    def call(self, method: str, path: str = _ROUTE, body: object = None) -> dict[str, Any]:
        refusals = []
        for client in self._clients:
            try:
                reply = client.call(method, path, body)
            except RelayError as error:
                if error.reason is not Reason.UNAUTHENTICATED:
                    raise
                refusals.append(error)
            else:
                self._clients.sort(key=lambda each: each is not client)
                return reply
        raise refusals[0]

    def follow(self, change: dict[str, Any]) -> dict[str, Any]:
        """Shows the change's steps until it has ended."""
        shown, revision, heard_at = 0, change["revision"], time.monotonic()
        try:
            while True:
                for step in change["steps"][shown:]:
                    console.print(as_text(step))
                shown = len(change["steps"])
                if change["state"] in ("applied", "failed"):
                    return change
                time.sleep(_POLL_SECONDS)
                asked_at = time.monotonic()
                try:
                    change, heard_at = self.call("GET"), time.monotonic()
                except RelayError as error:
                    # A call that had to wait met the launcher's socket, with no coordinator behind it yet.
                    if time.monotonic() - asked_at > _REFUSED_SECONDS / 2:
                        heard_at = time.monotonic()
                    if (
                        error.reason is not Reason.NOT_SERVING
                        or time.monotonic() - heard_at > _REFUSED_SECONDS
                    ):
                        raise
                if change["revision"] != revision:
                    raise StartupError(
                        "the change has ended, and another has begun. Run this again to compare."
                    )
        except KeyboardInterrupt:
            console.print(
                "The change goes on. Run this again to follow it, or `kvrelay apply --cancel` to undo it."
            )
            raise


@with_admin_client
def apply(
    config: Annotated[
        Path | None, typer.Option(envvar="KVRELAY_CONFIG", metavar="FILE", help="The cluster file.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the difference, and change nothing.")
    ] = False,
    allow_pause: Annotated[
        bool,
        typer.Option(
            "--allow-pause", help="With no device to spare, let requests wait while new nodes load."
        ),
    ] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Undo the change that is being made.")] = False,
    as_json: AsJson = False,
    *,
    context: typer.Context,
    admin: AdminClient,
) -> None:
    """Bring a running deployment to a cluster file. No request fails meanwhile."""
    from kvrelay.launch.cluster_file import portable_values

    if cancel and dry_run:
        raise StartupError("--cancel has no dry run. Leave one of them out.")
    if not (config or cancel):
        raise StartupError("give the cluster file, with --config FILE.")
    values = portable_values(config) if config else {}
    settings = ServeSettings(**values)
    source = context.get_parameter_source("url")
    if source and source.name == "DEFAULT":
        admin = _client_for(settings, admin)
    client = ChangeClient(admin, settings)
    if cancel:
        change = client.follow(client.call("DELETE"))
        print(json.dumps(change) if as_json else change["error"] or "The change had been made already.")
        return
    body = {"settings": values, "allow_pause": allow_pause}
    reply = client.call("POST", body=body | {"dry_run": True})
    if not as_json:
        _show(reply)
    if not dry_run:
        reply = client.call("POST", body=body | {"base": reply["base"]})
        if reply["change"]:
            reply["change"] = client.follow(reply["change"])
    if as_json:
        print(json.dumps(reply))
    elif dry_run and reply["differences"]:
        print("This was a dry run. Nothing was changed.")
    if reply["change"] and not dry_run:
        if reply["change"]["state"] == "failed":
            raise StartupError(reply["change"]["error"])
        if not as_json:
            print("Applied.")


def _client_for(settings: ServeSettings, admin: AdminClient) -> AdminClient:
    """Without --url, the file says where its deployment is. Another one may have the default port."""
    if not settings.port:
        return admin
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    ca_file = (
        admin.access.ca_file
        or settings.ssl_ca_certs
        or (settings.tls_dir and f"{settings.tls_dir}/{CA_FILE}")
    )
    scheme = "https" if settings.tls_dir or settings.ssl_certfile else "http"
    return AdminClient(
        f"{scheme}://{join_address(host, settings.port)}", dataclasses.replace(admin.access, ca_file=ca_file)
    )


def _show(reply: dict[str, Any]) -> None:
    output = output_console()
    if rows := [(each["setting"], each["change"], each["effect"]) for each in reply["differences"]]:
        output.print(table(("Setting", "Change", "Needs"), rows))
    else:
        output.print("Nothing to change.")
    for note in reply["notes"]:
        output.print(as_text(note))
