"""`kvrelay doctor`."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvrelay.cli.host_flags import DEFAULT_MASTER_PORT, MasterAddr, MasterPort, NodeRank, check_host_flags
from kvrelay.cli.options import AsJson, with_settings
from kvrelay.launch.display import console, show_error
from kvrelay.tools.doctor import findings as reporting
from kvrelay.tools.doctor.findings import Finding
from kvrelay_common.settings.cluster import ClusterSettings, flag_of, read_settings
from kvrelay_common.settings.sections import LAYOUT_SETTINGS
from kvrelay_proto.errors import StartupError

_NETWORK_SETTINGS = {"host", "cluster_token", "port_range"}
_SETTINGS = {
    *("backend", "device", "kv_transport", "dtype", "block_size"),
    *("gpu_memory_utilization", "enforce_eager", "log_level"),
    *(pool + name for name in LAYOUT_SETTINGS if name != "nnodes" for pool in ("", "prompt_", "decode_")),
    *("nnodes", *_NETWORK_SETTINGS),
}
# These describe a model, so only --model heeds them.
_MODEL_SETTINGS = {
    *("revision", "download_dir", "hf_overrides", "load_format"),
    *("quantization", "kv_cache_dtype", "max_model_len", "speculative_config"),
}
_NAME_COLUMNS = 19
_UNWRAPPED_COLUMNS = 10_000


@with_settings(without=set(ClusterSettings.model_fields) - _SETTINGS - _MODEL_SETTINGS)
def doctor(
    context: typer.Context,
    # KVRELAY_MODEL and a cluster file's model do not count: with those, the machine is still checked.
    model: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="Check a model instead: a hub name, a preset, a folder or a config.json.",
        ),
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Check a small split generation against the CPU reference.")
    ] = False,
    node_rank: NodeRank = 0,
    master_addr: MasterAddr = "",
    master_port: MasterPort = DEFAULT_MASTER_PORT,
    as_json: AsJson = False,
    *,
    settings: ClusterSettings,
) -> None:
    """Show the devices, libraries and transports that work here, and why the others do not."""
    if model is not None:
        if verify:
            raise StartupError("--verify runs a small model of its own. Leave out either it or --model.")
        _check_model(settings, as_json)
        return
    for name in sorted(_MODEL_SETTINGS):
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise StartupError(f"{flag_of(name)} describes a model. Add --model, or leave it out.")
    # On one host, it listens only on loopback, whatever the variables of a cluster say.
    heeded = _SETTINGS if settings.nnodes > 1 else _SETTINGS - _NETWORK_SETTINGS
    settings = read_settings(**settings.model_dump(include=heeded, exclude_unset=True))
    with console.status("checking") as status:
        if verify:
            from kvrelay.tools.doctor.several_hosts import HostPlace
            from kvrelay.tools.doctor.verify import verify as run

            check_host_flags(settings, node_rank, master_addr)
            place = HostPlace(node_rank, master_addr, master_port)
            findings = list(run(settings, lambda who, what: status.update(Text(f"{who}: {what}")), place))
            failures = [finding for finding in findings if not finding.ok]
        else:
            from kvrelay.tools.doctor.environment import check_environment, faults

            findings = list(check_environment())
            failures = faults(findings, settings)
    if as_json:
        print(json.dumps(reporting.as_json(findings, ok=not failures)))
    else:
        _print(findings, failures)
    if failures:
        names = ", ".join(finding.name for finding in failures)
        show_error(f"the verification failed: {names}." if verify else f"needed, but not working: {names}.")
        raise typer.Exit(1)


def _check_model(settings: ClusterSettings, as_json: bool) -> None:
    from kvrelay.tools.doctor.model_source import check_model

    with console.status("checking"):
        report = check_model(settings)
    failures = [finding for finding in report.findings if finding.detail == report.refusal]
    if as_json:
        print(
            json.dumps(reporting.as_json(report.findings, ok=not report.refusal) | {"model": report.figures})
        )
    else:
        _print(report.findings, failures)
    if report.refusal:
        show_error(f"{settings.model} cannot be served. {report.refusal}")
        raise typer.Exit(1)


def _print(findings: Sequence[Finding], failures: Sequence[Finding]) -> None:
    output = Console(markup=False, highlight=False, emoji=False)
    if not output.is_terminal:  # a log, or a bug report, gets one line a finding
        output.width = _UNWRAPPED_COLUMNS
    for group, members in itertools.groupby(findings, lambda finding: finding.group):
        table = Table.grid(padding=(0, 1))
        table.add_column(width=6, justify="right")
        table.add_column(width=_NAME_COLUMNS)
        table.add_column(overflow="fold")
        for finding in members:
            mark = (
                ("ok", "green")
                if finding.ok
                else ("FAILED", "red")
                if finding in failures
                else ("no", "yellow")
            )
            table.add_row(Text(*mark), finding.name, finding.detail)
        output.print(group.capitalize(), style="bold")
        with output.capture() as captured:
            output.print(table)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))
