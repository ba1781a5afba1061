"""`kvrelay plan study`."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.cli import plan
from kvrelay.cli.options import AsJson
from kvrelay.cli.result_files import check_files, write_text
from kvrelay.cli.tables import output_console, table
from kvrelay.launch.display import console
from kvrelay_proto.errors import Reason, RelayError

_UNFINISHED = 3


def study(
    traces: Annotated[list[Path], typer.Argument(help="Azure's CSV or Mooncake's JSON Lines.")],
    ttft_slo_ms: Annotated[list[float], typer.Option(help="Give it once, or once for each trace.")],
    itl_slo_ms: Annotated[list[float] | None, typer.Option(help="Repeat it. Default: 20 and 50.")] = None,
    gpus: Annotated[list[int] | None, typer.Option(help="Repeat it. Default: 8 and 64.")] = None,
    half: Annotated[str, typer.Option(help="Of each trace: first to tune on, second to report.")] = "second",
    profile: plan.Profile = plan.DEFAULT_PROFILE,
    link_gbps: plan.LinkGbps = plan.DEFAULT_LINK_GBPS,
    max_model_len: plan.MaxModelLen = None,
    block_size: plan.BlockSize = None,
    length: Annotated[float, typer.Option(help="Make each run this many times as long.")] = 1.0,
    cache: Annotated[Path, typer.Option(help="The folder that keeps finished runs.")] = Path("study-cache"),
    seconds: Annotated[
        float | None, typer.Option(help=f"Start no run after this long, and exit with {_UNFINISHED}.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the results as JSON.")] = None,
    plot: plan.Plot = None,
    as_json: AsJson = False,
) -> None:
    """Compare the simulated goodput of --split never, always and auto, each at its best."""
    from kvrelay.tools.plan.profiles import find_profile
    from kvrelay.tools.plan.sizing import MOST_NODES
    from kvrelay.tools.plan.study.run import HEADINGS, OutOfTime, Study, table_row

    costs, sizes, gaps = find_profile(profile), gpus or [8, 64], itl_slo_ms or [20.0, 50.0]
    plan.check_positive(link_gbps=link_gbps, length=length, seconds=seconds)
    for name, targets in ("ttft_slo_ms", ttft_slo_ms), ("itl_slo_ms", gaps):
        for target in targets:
            plan.check_positive(**{name: target})
    if len(ttft_slo_ms) not in (1, len(traces)):
        raise _bad(f"give --ttft-slo-ms once, or once for each of the {len(traces)} traces.")
    if half.lower() not in ("first", "second"):
        raise _bad(f"--half is {half!r}. It must be first or second.")
    if not all(2 <= each // costs.devices <= MOST_NODES for each in sizes):
        raise _bad(f"--gpus must be from {2 * costs.devices} to {MOST_NODES * costs.devices}.")
    check_files(output, plot)
    try:
        cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _bad(f"cannot make the folder {cache}: {error.strerror}. Give another --cache.") from None
    paired = list(zip(traces, ttft_slo_ms * len(traces), strict=False))
    asked = Study(costs, paired, sizes, gaps, half.lower(), max_model_len, link_gbps, block_size, length)
    rows: list[dict[str, Any]] = []
    try:
        with plan.progress_bar() as announce:
            rows += asked.rows(cache, announce, seconds or math.inf)
    except OutOfTime:
        cells = len(traces) * len(sizes) * len(gaps)
        console.print(f"{len(rows)} of {cells} cells are done. Run the same command to go on.")
        raise typer.Exit(_UNFINISHED) from None
    results = asked.results(rows)
    if as_json:
        print(json.dumps(results))
    else:
        print("Simulated goodput, in requests a second a GPU:")
        output_console().print(table(HEADINGS, map(table_row, rows)))
    if output:
        write_text(output, json.dumps(results, indent=1) + "\n")
    if plot:
        from kvrelay.tools.plan.plots import draw_study

        draw_study(results, plot)


def _bad(message: str) -> RelayError:
    return RelayError(Reason.BAD_REQUEST, message)
