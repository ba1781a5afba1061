"""Two hosts, each a network namespace, with one cable between them and no way out."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
from typing import NamedTuple

import pytest

NEAR_ADDRESS, FAR_ADDRESS = "192.0.2.1", "192.0.2.2"
CABLE = "cable"


class Hosts(NamedTuple):
    near: str
    far: str


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def on(host):
    """Goes in front of a command."""
    return ["ip", "netns", "exec", host]


def set_cable(host, state):
    ip("-n", host, "link", "set", CABLE, state)


@contextlib.contextmanager
def two_hosts():
    if not shutil.which("ip"):
        pytest.skip("making network namespaces needs `ip`, from iproute2")
    suffix = secrets.token_hex(4)
    hosts = Hosts(f"kvrelay-near-{suffix}", f"kvrelay-far-{suffix}")
    with contextlib.ExitStack() as stack:
        try:
            for host in hosts:
                ip("netns", "add", host)
                stack.callback(_remove, host)
            ip(
                "-n",
                hosts.near,
                "link",
                "add",
                CABLE,
                "type",
                "veth",
                "peer",
                "name",
                CABLE,
                "netns",
                hosts.far,
            )
        except subprocess.CalledProcessError as error:
            pytest.skip(f"making network namespaces needs root and veth: {error.stderr.strip()}")
        for host, address in zip(hosts, (NEAR_ADDRESS, FAR_ADDRESS), strict=True):
            ip("-n", host, "address", "add", f"{address}/24", "dev", CABLE)
            ip("-n", host, "link", "set", "lo", "up")
            set_cable(host, "up")
        yield hosts


def _remove(host):
    try:
        for pid in ip("netns", "pids", host).split():  # only the test has put any there
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
    finally:
        ip("netns", "delete", host)
