"""`kvrelay plan check` and `plan steps`, which compare the planner with real runs."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvrelay.cli.options import AsJson, ModelArgument, with_settings
from kvrelay.cli.plan.options import bad, check_positive, progress_bar
from kvrelay.cli.result_files import check_files, write_text
from kvrelay.cli.tables import output_console, table
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import Reason, RelayError

if TYPE_CHECKING:
    from kvrelay.tools.plan.check.comparison import Comparison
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

    check_positive(seconds=seconds)
    check_files(output, None)
    if settings.backend != "native":
        raise bad("only the native back end is simulated. Leave --backend out.")
    costs = find_profile(profile) if profile else None
    real = read_measurements(measurements) if measurements else _measure(settings, costs, seconds)
    if output:
        write_text(output, real.as_text())
    _show(list(compare(real, costs or real.profile)), ("Load", "Figure", "Measured", "Simulated"), as_json)


def steps(
    results: Annotated[
        list[Path], typer.Argument(help="Files from `kvrelay bench decode prefill --output`.")
    ],
    as_json: AsJson = False,
) -> None:
    """Show how far the steps that `plan --model` prices are from those that a GPU has run."""
    from kvrelay.tools.plan.check.steps import compare_steps  # it loads torch

    found = [each for path in results for each in compare_steps(path)]
    _show(found, ("Model", "Step", "Measured, ms", "Priced, ms"), as_json)


def _show(found: list[Comparison], headings: tuple[str, ...], as_json: bool) -> None:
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
        output_console().print(table((*headings, "Error"), rows))
        print(f"{within} of {len(found)} figures are within their bounds.")


def _measure(settings: ClusterSettings, profile: CostProfile | None, seconds: float | None) -> Measurements:
    import uvloop

    from kvrelay.tools.harness import Harness
    from kvrelay.tools.loadgen.timing import BenchError
    from kvrelay.tools.plan.check.cluster_run import measure_cluster

    with progress_bar() as begin:
        total, finished, advance = 0, 0, begin("starting")

        def announce(stage: str, requests: int | None = None) -> None:
            nonlocal total, finished, advance
            total, finished, advance = requests or 0, 0, begin(stage)

        def on_finish() -> None:
            nonlocal finished
            finished += 1
            advance(finished / total if total else 0)

        try:
            return uvloop.run(measure_cluster(Harness(settings, announce, on_finish), profile, seconds))
        except BenchError as error:
            raise RelayError(Reason.INTERNAL_ERROR, f"the check is void: {error}") from None
