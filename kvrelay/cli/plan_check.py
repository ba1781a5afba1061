"""`kvrelay plan check`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvrelay.cli import plan
from kvrelay.cli.options import AsJson, ModelArgument, with_settings
from kvrelay.cli.result_files import check_files, write_text
from kvrelay.cli.tables import output_console, table
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import Reason, RelayError

if TYPE_CHECKING:
    from kvrelay.tools.plan.check.measurements import Measurements
    from kvrelay_common.cost_model.profile import CostProfile


@with_settings(without=("host", "port", "grpc_port", "served_model_name"))
def check(
    model: ModelArgument = None,
    profile: Annotated[str | None, typer.Option(help="A name or a file. Default: measure one first.")] = None,
    seconds: Annotated[
        float | None, typer.Option(help="How long the loads take in all. Default: 45, or 150 on a CPU.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the measurements.")] = None,
    measurements: Annotated[
        Path | None, typer.Option(help="Compare with saved measurements, and start no cluster.")
    ] = None,
    as_json: AsJson = False,
    *,
    settings: ClusterSettings,
) -> None:
    """Run five loads on a real cluster and on the simulator, and show the simulator's errors."""
    from kvrelay.tools.plan.check.comparison import compare
    from kvrelay.tools.plan.check.measurements import read_measurements
    from kvrelay.tools.plan.profiles import find_profile

    plan.check_positive(seconds=seconds)
    check_files(output, None)
    if settings.backend != "native":
        raise RelayError(Reason.BAD_REQUEST, "only the native back end is simulated. Leave --backend out.")
    costs = find_profile(profile) if profile else None
    real = read_measurements(measurements) if measurements else _measure(settings, costs, seconds)
    if output:
        write_text(output, real.as_text())
    found = list(compare(real, costs or real.profile))
    within = sum(each.is_within for each in found)
    if as_json:
        figures = [dataclasses.asdict(each) | {"error": each.error} for each in found]
        print(json.dumps({"within_bounds": within == len(found), "figures": figures}))
    else:
        rows = (
            (
                *(each.load, each.figure, f"{each.measured:,.1f}", f"{each.simulated:,.1f}"),
                f"{each.error:+.0%}" + ("" if each.is_within else f", over {each.bound:.0%}"),
            )
            for each in found
        )
        output_console().print(table(("Load", "Figure", "Measured", "Simulated", "Error"), rows))
        print(f"{within} of {len(found)} figures are within their bounds.")


def _measure(settings: ClusterSettings, profile: CostProfile | None, seconds: float | None) -> Measurements:
    import uvloop

    from kvrelay.tools.harness import Harness
    from kvrelay.tools.loadgen.timing import BenchError
    from kvrelay.tools.plan.check.cluster_run import measure_cluster

    with plan.progress_bar() as begin:
        total, answered, advance = 0, 0, begin("starting")

        def announce(stage: str, requests: int | None = None) -> None:
            nonlocal total, answered, advance
            total, answered, advance = requests or 0, 0, begin(stage)

        def on_finish() -> None:
            nonlocal answered
            answered += 1
            advance(answered / total if total else 0)

        try:
            return uvloop.run(measure_cluster(Harness(settings, announce, on_finish), profile, seconds))
        except BenchError as error:
            raise RelayError(Reason.INTERNAL_ERROR, f"the check is void: {error}") from None
