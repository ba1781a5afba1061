"""The flags by which the hosts of one node find each other, for `kvrelay node` and `kvrelay doctor`."""

from __future__ import annotations

from typing import Annotated

import typer

from kvrelay_common.auth import is_loopback
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import StartupError

DEFAULT_MASTER_PORT = 29501

NodeRank = Annotated[
    int, typer.Option(envvar="KVRELAY_NODE_RANK", min=0, help="With --nnodes: this host's number, from 0.")
]
MasterAddr = Annotated[
    str, typer.Option(envvar="KVRELAY_MASTER_ADDR", help="With --nnodes: the address of host 0.")
]
MasterPort = Annotated[
    int,
    typer.Option(
        envvar="KVRELAY_MASTER_PORT", min=1, max=65534, help="The port at which the others join it."
    ),
]


def check_host_flags(settings: ClusterSettings, node_rank: int, master_addr: str) -> None:
    if node_rank >= settings.nnodes:
        raise StartupError(
            f"--node-rank is {node_rank}. It must be below --nnodes, which is {settings.nnodes}."
        )
    if settings.nnodes == 1:
        return
    if not master_addr:
        raise StartupError("--nnodes needs --master-addr: the address at which the other hosts reach host 0.")
    if not settings.cluster_token:
        raise StartupError(
            "a node that spans hosts needs the same secret on each. Set KVRELAY_CLUSTER_TOKEN."
        )
    if is_loopback(settings.host) and not is_loopback(master_addr):
        raise StartupError(
            f"other nodes read KV from every host of this one, and cannot reach --host {settings.host}. "
            "Give each host its own address."
        )
