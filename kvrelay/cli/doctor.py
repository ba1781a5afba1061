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

from kvrelay.cli.options import AsJson, with_settings
from kvrelay.launch.display import console, show_error
from kvrelay.tools.doctor import findings as reporting
from kvrelay.tools.doctor.findings import Finding
from kvrelay_common.settings.cluster import ClusterSettings

_SETTINGS = {
    *("backend", "device", "kv_transport", "dtype", "block_size"),
    *("gpu_memory_utilization", "enforce_eager", "log_level"),
    *("tensor_parallel_size", "prompt_tensor_parallel_size", "decode_tensor_parallel_size"),
}
_NAME_COLUMNS = 19
_UNWRAPPED_COLUMNS = 10_000


@with_settings(without=set(ClusterSettings.model_fields) - _SETTINGS)
def doctor(
    verify: Annotated[
        bool, typer.Option("--verify", help="Check a small split generation against the CPU reference.")
    ] = False,
    as_json: AsJson = False,
    *,
    settings: ClusterSettings,
) -> None:
    """Show the devices, libraries and transports that work here, and why the others do not."""
    with console.status("checking") as status:
        if verify:
            from kvrelay.tools.doctor.verify import verify as run

            findings = list(run(settings, lambda who, what: status.update(Text(f"{who}: {what}"))))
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
