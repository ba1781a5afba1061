"""The secrets that kvrelay generates for a user, in files that only that user can read.

`secrets.json` lasts, so a cluster has the same secrets after a restart. A process that requires generated
secrets keeps a record of them under its address, and holds a lock on that record while it listens. Callers
take secrets only from locked records, so whatever takes the port later is sent none.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hmac
import ipaddress
import json
import logging
import os
import secrets
import socket
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import psutil

from kvrelay_proto.errors import StartupError

log = logging.getLogger(__name__)

_VERSION = 1
# This marks a generated secret. One that the user gave is never written to a file.
_MADE_PREFIX = "kvr_made_"
_SEED_FILE = "secrets.json"
_SEED_OF_THIS_PROCESS = secrets.token_hex(32)


def is_made(secret: str | None) -> bool:
    return bool(secret and secret.startswith(_MADE_PREFIX))


def make_secret(purpose: str) -> str:
    """The same for the same user and purpose. It tells nothing about those for other purposes."""
    return _MADE_PREFIX + hmac.new(_seed().encode(), purpose.encode(), "sha256").hexdigest()


def local_token() -> str:
    """The cluster token that the user's loopback processes share, so they can start in any order."""
    return make_secret("cluster token on loopback")


@contextlib.contextmanager
def recorded(host: str, port: int, **named: str | None) -> Iterator[None]:
    """Lets the user's other processes find the generated secrets among `named`. The port must be bound."""
    made = {name: secret for name, secret in named.items() if is_made(secret)}
    with contextlib.ExitStack() as stack:
        if made and (folder := _writable_folder()):
            ip = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0]
            path = folder / _record_name(str(ip), port)
            with _locked(folder):
                _remove_stale_records(folder)
                stack.enter_context(_write(path, made))
            stack.callback(path.unlink, missing_ok=True)
        yield


def find_secret(address: str, name: str) -> str | None:
    """The generated secret that the user's own process at IP:PORT asks for, if one listens there now."""
    return _record_at(address).get(name)


def own_address(address: str) -> str:
    """`localhost` is two addresses, and another user may hold one. This gives the one with a record."""
    host, _, port = address.rpartition(":")
    candidates = (f"127.0.0.1:{port}", f"[::1]:{port}") if host.lower() == "localhost" else ()
    return next(filter(_record_at, candidates), address)


def _record_at(address: str) -> dict[str, Any]:
    host, _, port = address.rpartition(":")
    try:
        ip, number = ipaddress.ip_address(host.strip("[]")), int(port)
    except ValueError:
        return {}
    wildcards = ("0.0.0.0", "::") if ip.version == 4 else ("::",)
    for folder in filter(_is_own, _folders()):
        for listener in (str(ip), *wildcards):
            path = folder / _record_name(listener, number)
            with contextlib.suppress(OSError, ValueError), path.open() as file:
                reaches_it = listener == str(ip) or ip.is_loopback or str(ip) in _interface_addresses()
                if reaches_it and _is_held(file):
                    record: dict[str, Any] = json.load(file)
                    return record if record.get("version") == _VERSION else {}
    return {}


def _seed() -> str:
    if not (folder := _writable_folder()):
        return _SEED_OF_THIS_PROCESS
    path = folder / _SEED_FILE
    with _locked(folder):
        if not path.exists():
            _write(path, {"seed": secrets.token_hex(32)}).close()
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(path.read_text())
        if stored["version"] == _VERSION and len(stored["seed"]) >= 32:
            return str(stored["seed"])
    raise StartupError(
        f"{path} is damaged, or from a later release. Delete it, and kvrelay makes new secrets."
    )


def _folders() -> list[Path]:
    """The second is for a user whose home is read-only or missing."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    folders = Path(state, "kvrelay"), Path(os.environ.get("TMPDIR") or "/tmp", f"kvrelay-{os.geteuid()}")
    return [folder for folder in folders if folder.is_absolute()]


def _is_own(folder: Path) -> bool:
    """Anyone can make a folder or a link of that name in /tmp."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def _writable_folder() -> Path | None:
    folders = _folders()
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if _is_own(folder):
                folder.chmod(folder.stat().st_mode & 0o700)
                with _locked(folder), tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
                    trial.write(b"the disk has room")
                return folder
    _warn_of_no_folder(" or ".join(map(str, folders)))
    return None


@functools.cache
def _warn_of_no_folder(folders: str) -> None:
    log.warning(
        "cannot keep secrets in %s, so other commands will not find them. Set XDG_STATE_HOME to a folder "
        "that can be written, or give --cluster-token and --admin-key.",
        folders,
    )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with os.fdopen(os.open(folder / "lock", os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _write(path: Path, fields: dict[str, Any]) -> IO[str]:
    """The file appears whole, with mode 0600, and is locked until it is closed."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    file = os.fdopen(descriptor, "w")
    fcntl.flock(file, fcntl.LOCK_EX)
    json.dump({"version": _VERSION, **fields}, file)
    file.flush()
    Path(draft).replace(path)
    return file


def _is_held(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _remove_stale_records(folder: Path) -> None:
    for path in folder.glob(f"{_network()}_*.json"):
        with contextlib.suppress(OSError), path.open() as file:
            if not _is_held(file):
                path.unlink()


def _record_name(ip: str, port: int) -> str:
    return f"{_network()}_{ip}_{port}.json"


@functools.cache
def _network() -> str:
    """Hosts and containers may share a home, and each has ports of its own."""
    if sys.platform != "linux":
        return "local"  # a Mac changes its name with the network that it is on
    return f"{socket.gethostname()}-{Path('/proc/self/ns/net').stat().st_ino}"


def _interface_addresses() -> set[str]:
    return {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
