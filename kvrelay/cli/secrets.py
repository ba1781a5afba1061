"""`kvrelay secrets` and `kvrelay dashboard`: print generated secrets, for programs that cannot find them."""

from __future__ import annotations

import urllib.parse
from typing import Annotated

import typer

from kvrelay.api.admin_client import AdminClient
from kvrelay.cli.options import with_admin_client
from kvrelay_proto.errors import StartupError


@with_admin_client
def secrets(
    name: Annotated[str, typer.Argument(help="admin-key or cluster-token.")], *, admin: AdminClient
) -> None:
    """Print a secret that was made for a cluster that you run on this machine."""
    if name not in ("admin-key", "cluster-token"):
        raise StartupError(f"there is no secret called {name!r}. Ask for admin-key or cluster-token.")
    if not (secret := admin.made_secret(name.replace("-", "_"))):
        raise StartupError(
            f"no {name.replace('-', ' ')} was made for you at {admin.url}. The cluster needs none or "
            "was given its own, or it runs as another user or on another machine."
        )
    print(secret)


@with_admin_client
def dashboard(*, admin: AdminClient) -> None:
    """Print a link to the dashboard. If the cluster has an admin key, the link holds it."""
    admin.status()
    key = admin.operations_key()
    # Browsers send no fragment, so the key stays out of the logs of proxies.
    print(f"{admin.url}/" + (f"#admin-key={urllib.parse.quote(key, safe='')}" if key else ""))
