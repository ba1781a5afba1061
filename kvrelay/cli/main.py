"""The `kvrelay` command and its subcommands."""

from __future__ import annotations

import os
import re
import sys
from typing import Annotated

import typer

from kvrelay.cli import (
    apply,
    bench,
    calibrate,
    certs,
    compare,
    config,
    doctor,
    generate,
    key,
    lora,
    plan,
    pools,
    prefixes,
    profile,
    requests,
    run_batch,
    secrets,
    serve,
    soak,
    status,
)
from kvrelay.cli.repeated_flags import check_repeats
from kvrelay.cli.vllm_flags import VllmFlagsCommand
from kvrelay.launch.display import show_error
from kvrelay_proto import RELEASE
from kvrelay_proto.errors import RelayError, StartupError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    generate.generate,
    run_batch.run_batch,
    serve.serve,
    serve.down,
    serve.coordinator,
    serve.node,
    status.status,
    requests.requests,
    apply.apply,
    pools.scale,
    pools.role,
    pools.drain,
    pools.rollout,
    key.key,
    secrets.secrets,
    secrets.dashboard,
    certs.certs,
    soak.soak,
    bench.bench,
    compare.compare,
    profile.profile,
    calibrate.calibrate,
    doctor.doctor,
):
    takes_vllm_flags = command in (serve.serve, serve.coordinator, serve.node)
    app.command(cls=VllmFlagsCommand if takes_vllm_flags else None)(command)
app.add_typer(plan.commands, name="plan")
app.add_typer(config.commands, name="config")
app.add_typer(prefixes.prefix_commands, name="prefix")
app.add_typer(lora.lora_commands, name="lora")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kvrelay {RELEASE}")
        raise typer.Exit


@app.callback()
def describe(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the release.")
    ] = False,
) -> None:
    """Serve language models from separate prefill and decode pools."""
    # For a Service named kvrelay or kvrelay-grpc, Kubernetes sets KVRELAY_PORT or KVRELAY_GRPC_PORT to a URL.
    for name, value in list(os.environ.items()):
        if re.fullmatch(r"KVRELAY_(\w+_)?PORT", name) and re.match(r"(tcp|udp|sctp)://", value):
            del os.environ[name]


def run() -> None:
    try:
        check_repeats(app, sys.argv[1:])
        app(prog_name="kvrelay")
    except (RelayError, StartupError) as error:
        show_error(str(error))
        sys.exit(1)
