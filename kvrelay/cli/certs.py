"""`kvrelay certs`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer


def certs(
    folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path("kvrelay-certs"),
    host: Annotated[
        list[str] | None,
        typer.Option(help="A name or address by which clients reach a coordinator. Repeat it for several."),
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=36500, help="How long they are valid.")] = 825,
    force: Annotated[bool, typer.Option("--force", help="Replace those that are there.")] = False,
) -> None:
    """Make the certificates for TLS with clients and mutual TLS between nodes."""
    from kvrelay.tools.certificates import LOCAL_HOSTS, make_certificates

    folder, hosts = folder.expanduser(), host or []
    files = make_certificates(folder, hosts, days, force)
    print(f"Wrote {', '.join(path.name for path in files)} to {folder}, valid for {days} days.")
    print(f"Start every coordinator and node with --tls-dir {folder}.")
    names = ", ".join(dict.fromkeys((*LOCAL_HOSTS, *hosts)))
    print(f"Clients need only --ssl-ca-certs {files[0]}, and can connect to {names}.")
