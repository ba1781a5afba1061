"""The commands that run a cluster or one of its processes."""

from __future__ import annotations

import asyncio
import functools
import logging
import os
import re
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.cli.host_flags import DEFAULT_MASTER_PORT, MasterAddr, MasterPort, NodeRank, check_host_flags
from kvrelay.cli.options import ModelArgument, with_settings
from kvrelay.launch.display import LoadingDisplay, announce, show_error
from kvrelay_common.auth import SECRET_VARIABLES, require_token_off_loopback
from kvrelay_common.secret_store import find_secret, own_address
from kvrelay_common.settings.cluster import ClusterSettings, ServeSettings, flag_of
from kvrelay_common.settings.sections import AutoscalerSection
from kvrelay_proto.errors import StartupError

log = logging.getLogger(__name__)

_LAUNCHER_ONLY = ("prompt_nodes", "decode_nodes", "max_restarts")
_COORDINATOR_ONLY = (
    "split",
    "served_model_name",
    "chat_template",
    "default_chat_template_kwargs",
    "tool_call_parser",
    "reasoning_parser",
    "generation_config",
    "override_generation_config",
    "seed",
    "enable_prefix_caching",
    "allowed_origins",
    "port",
    "grpc_port",
    "node_wait_seconds",
    "api_key",
    "tenants",
    "admin_key",
    "extra_admin_keys",
    "ssl_certfile",
    "ssl_keyfile",
    *AutoscalerSection.model_fields,
)
_COORDINATOR_SETTINGS = (
    *_COORDINATOR_ONLY,
    *("revision", "load_format", "max_model_len", "host", "log_level", "drain_seconds"),
    *("download_dir", "tokenizer", "tokenizer_revision", "hf_overrides"),
    *("ttft_slo_ms", "itl_slo_ms", "log_format", "otlp_traces_endpoint"),
    *("cluster_token", "extra_cluster_tokens", "tls_dir", "ssl_ca_certs"),
)


@with_settings()
def serve(model: ModelArgument = None, *, config: Path | None, settings: ServeSettings) -> None:
    """Serve a model from a coordinator and its nodes, on this machine or on Ray.

    It also takes the flags of `vllm serve`, such as --model: see docs/getting-started/from-vllm.md.
    """
    if not settings.ray_address and (settings.detach or settings.coordinators > 1):
        flag = flag_of("detach" if settings.detach else "coordinators")
        raise StartupError(f"{flag} works only on Ray. Add --ray-address, or leave it out.")
    from kvrelay.launch.cluster_file import portable_values
    from kvrelay.launch.cluster_process import deploy

    _run_coordinator(settings, functools.partial(deploy, settings, portable_values(config) if config else {}))


@with_settings(without=set(ServeSettings.model_fields) - {"ray_address", "deployment"})
def down(
    now: Annotated[bool, typer.Option("--now", help="Do not let live streams finish.")] = False,
    *,
    settings: ServeSettings,
) -> None:
    """Remove a deployment from Ray."""
    from kvrelay.launch.ray_cluster.connection import connect

    name = settings.deployment
    connect(settings.ray_address or "auto", name, show_logs=False)
    from kvrelay.launch.ray_cluster.driver import remove
    from kvrelay.launch.ray_cluster.records import deployments

    if name not in (found := deployments()):
        others = f"Name one of these with --deployment: {', '.join(found)}." if found else "It has none."
        raise StartupError(f"Ray has no deployment called {name!r}. {others}")
    asyncio.run(remove(name, finish_streams=not now))
    print(f"Removed {name}.")


@with_settings(without=set(ClusterSettings.model_fields) - set(_COORDINATOR_SETTINGS))
def coordinator(model: ModelArgument = None, *, settings: ClusterSettings) -> None:
    """Run a coordinator alone. Nodes join it at its gRPC port."""
    from kvrelay.launch.cluster_process import launch

    _run_coordinator(settings, functools.partial(launch, settings, nodes=False))


@with_settings(without=(*_LAUNCHER_ONLY, *_COORDINATOR_ONLY))
def node(
    model: ModelArgument = None,
    *,
    role: Annotated[str, typer.Option(envvar="KVRELAY_ROLE", help="prompt or decode.")],
    join: Annotated[
        list[str] | None,
        typer.Option(envvar="KVRELAY_JOIN", metavar="HOST:GRPC_PORT", help="A coordinator to join."),
    ] = None,
    node_id: Annotated[
        str, typer.Option(envvar="KVRELAY_NODE_ID", help="Its name. Default: the coordinator chooses.")
    ] = "",
    cluster_id: Annotated[
        int | None,
        typer.Option(
            envvar="KVRELAY_CLUSTER_ID",
            min=0,
            max=2**64 - 1,
            help="An optional number for the node, shown in its status. No two live nodes may share one.",
        ),
    ] = None,
    advertise_host: Annotated[
        str | None,
        typer.Option(envvar="KVRELAY_ADVERTISE_HOST", help="Where others reach it. Default: --host."),
    ] = None,
    # Not KVRELAY_PORT, which is the coordinator's and may be set for the whole machine.
    port: Annotated[
        int,
        typer.Option(envvar="KVRELAY_NODE_PORT", min=0, max=65535, help="Its gRPC port. 0 takes a free one."),
    ] = 0,
    threads: Annotated[
        int | None,
        typer.Option(envvar="KVRELAY_THREADS", min=1, help="CPU threads a rank. Default: one a core in all."),
    ] = None,
    node_rank: NodeRank = 0,
    master_addr: MasterAddr = "",
    master_port: MasterPort = DEFAULT_MASTER_PORT,
    settings: ClusterSettings,
) -> None:
    """Run one prompt or decode node, or one host's part of it."""

    from kvrelay.launch.node_process import run_node
    from kvrelay.launch.placement import engine_settings, host_settings, node_devices
    from kvrelay.launch.preflight import check_layouts, fetch_model
    from kvrelay.launch.process import configure_logging, run_until_signal
    from kvrelay.launch.requirements import require
    from kvrelay_common.credentials import PeerAccess
    from kvrelay_common.rpc import listen
    from node_runtime.hardware.host_limits import usable_cores

    if role.lower() not in ("prompt", "decode"):
        raise StartupError(f"--role is {role!r}. It must be prompt or decode.")
    _require_model(settings)
    _forget_secret_variables()
    settings = settings.for_pool(role.lower())
    check_host_flags(settings, node_rank, master_addr)
    coordinators = tuple(_coordinator_address(each) for listed in join or () for each in listed.split(","))
    token = settings.cluster_token
    if not token:
        coordinators = tuple(map(_by_number, coordinators))
        found = (find_secret(each.removeprefix("grpcs://"), "cluster_token") for each in coordinators)
        token = next(filter(None, found), None)
    host = host_settings(
        settings.model_copy(update={"cluster_token": token}),
        trusts_join_addresses=bool(settings.cluster_token),
        role=role.lower(),
        join=tuple(dict.fromkeys(coordinators)),  # joining twice would end the first membership
        node_id=node_id,
        cluster_id=cluster_id,
        host=settings.host,
        port=port,
        advertise_host=advertise_host,
        node_rank=node_rank,
        master_addr=master_addr,
        master_port=master_port,
    )
    configure_logging(node_id or host.role, settings.log_level, settings.log_format)
    # What can fail at once must not wait for a download.
    require(settings)
    engine = engine_settings(settings, *node_devices(settings))
    if engine.layout.ranks > 1:
        threads = threads or max(1, usable_cores() // engine.layout.host_ranks)
    require_token_off_loopback(settings.host, settings.cluster_token)
    PeerAccess(settings.cluster_token, settings.tls_dir)
    listen(settings.host, port, "--port").close()

    def report(progress: str = "", address: str = "", **others: object) -> None:
        log.info("%s", progress or f"listening on {address}")

    async def main() -> None:
        await asyncio.to_thread(check_layouts, settings, [host.role])
        folder = await asyncio.to_thread(fetch_model, settings)
        await run_node(folder, engine.replace(threads=threads), host, report)

    run_until_signal(main(), show_error)


def _coordinator_address(text: str) -> str:
    address = text.strip().removeprefix("grpc://")
    host, _, port = address.removeprefix("grpcs://").rpartition(":")
    if not host or "/" in host or not port.isdigit():
        raise StartupError(
            f"--join is {text!r}. Give the coordinator's HOST:GRPC_PORT, as in 127.0.0.1:50051."
        )
    return address


def _by_number(address: str) -> str:
    """Generated secrets are never sent to a host name, and the coordinator may not listen yet."""
    return re.sub(r"(?i)^localhost:", "127.0.0.1:", own_address(address))


def _forget_secret_variables() -> None:
    """The settings hold them now, and libraries start helper processes that would inherit them."""
    for name in SECRET_VARIABLES:
        os.environ.pop(name, None)


def _require_model(settings: ClusterSettings) -> None:
    if "model" not in settings.model_fields_set:
        raise StartupError("no model is named. Give MODEL, or a --config file that has `model`.")


def _run_coordinator(settings: ClusterSettings, launch: Callable[..., Coroutine[Any, Any, None]]) -> None:
    from kvrelay.launch.process import configure_logging, run_until_signal

    _require_model(settings)
    _forget_secret_variables()
    configure_logging("coordinator", settings.log_level, settings.log_format)
    loading = LoadingDisplay()

    def on_ready(url: str, grpc_address: str) -> None:
        loading.close()
        announce(f"Serving {settings.model} at {url}, and over gRPC at {grpc_address}.")
        if settings.guards_inference and not settings.admin_key:
            announce(f"For a link that opens the dashboard, run `kvrelay dashboard --url {url}`.")

    cluster = launch(loading, on_ready)

    async def main() -> None:
        with loading:
            await cluster

    run_until_signal(main(), show_error)
