"""`kvrelay plan`, with `plan check` and `plan study`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from kvrelay.cli.options import AsJson, ModelArgument, with_settings
from kvrelay.cli.result_files import check_files, write_text
from kvrelay.cli.tables import as_text, output_console, table
from kvrelay.launch.display import console
from kvrelay_common.settings.cluster import ClusterSettings, flag_of, read_settings
from kvrelay_proto.errors import Reason, RelayError

if TYPE_CHECKING:
    from kvrelay.tools.loadgen.workload import Workload
    from kvrelay.tools.plan.check.measurements import Measurements
    from kvrelay.tools.plan.sizing import Announce
    from kvrelay_common.cost_model.profile import CostProfile

_DEFAULT_PROFILE = "h100-llama-3.1-8b"
_DEFAULT_LINK_GBPS = 400.0
# Without a trace: enough arrivals that they have their share of bursts.
_FEWEST_REQUESTS, _MOST_REQUESTS, _SECONDS = 1000, 20_000, 120
_UNFINISHED = 3  # the exit status of a study that ran out of time

commands = typer.Typer()

Profile = Annotated[str, typer.Option(help="h100- and a preset's name, or a file from `kvrelay calibrate`.")]
LinkGbps = Annotated[float, typer.Option(help="Each node's link for KV, in gigabits a second.")]
MaxModelLen = Annotated[
    int | None, typer.Option(min=2, help="Longer requests are counted apart. Default: the profile's.")
]
BlockSize = Annotated[
    int | None,
    typer.Option(min=1, max=4096, help="Tokens in a simulated block. Default: by the requests' length."),
]
Plot = Annotated[Path | None, typer.Option(help="Draw the results here, as PNG, SVG or PDF.")]


def _length(text: str, least: int = 1) -> Any:
    return typer.Option(min=least, max=10**7, help=f"In place of a trace: {text}")


@commands.callback(invoke_without_command=True)
def plan(
    context: typer.Context,
    trace: Annotated[Path | None, typer.Option(help="Azure's CSV or Mooncake's JSON Lines.")] = None,
    profile: Profile = _DEFAULT_PROFILE,
    input_len: Annotated[int | None, _length("tokens in a prompt.")] = None,
    output_len: Annotated[int | None, _length("tokens in an output.")] = None,
    prefix_len: Annotated[int, _length("how many of a prompt's tokens all share.", least=0)] = 0,
    rate: Annotated[float | None, typer.Option(help="Requests a second. Default: the trace's.")] = None,
    speed: Annotated[float | None, typer.Option(help="Plan for this many times the trace's rate.")] = None,
    requests: Annotated[int | None, typer.Option(min=1, max=10**7, help="Use only so many.")] = None,
    ttft_slo_ms: Annotated[float, typer.Option(help="The target for the time to the first token.")] = 2000,
    itl_slo_ms: Annotated[float, typer.Option(help="The target for a request's mean gap.")] = 100,
    link_gbps: LinkGbps = _DEFAULT_LINK_GBPS,
    gpus: Annotated[int | None, typer.Option(min=1, help="The most GPUs to use.")] = None,
    prompt_nodes: Annotated[int | None, typer.Option(help="Simulate these pools, and do not search.")] = None,
    decode_nodes: Annotated[int | None, typer.Option(help="The same. Give both.")] = None,
    split: Annotated[str, typer.Option(help="auto, always or never.")] = "auto",
    max_model_len: MaxModelLen = None,
    block_size: BlockSize = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write a cluster file here.")] = None,
    plot: Plot = None,
    curve: Annotated[bool, typer.Option(help="Also find each ratio's goodput, which takes longer.")] = True,
    as_json: AsJson = False,
) -> None:
    """Find the smallest pools that keep 90% of a load's requests on target, by simulating them."""
    if context.invoked_subcommand:
        _refuse_own_flags(context)
        return
    from kvrelay.tools.loadgen.summary import Targets
    from kvrelay.tools.plan.profiles import find_profile
    from kvrelay.tools.plan.report import Report
    from kvrelay.tools.plan.setup import Layout, set_up
    from kvrelay.tools.plan.sizing import Sizer

    settings = read_settings(
        ttft_slo_ms=ttft_slo_ms,
        itl_slo_ms=itl_slo_ms,
        split=split,
        prompt_nodes=prompt_nodes,
        decode_nodes=decode_nodes,
    )
    if (prompt_nodes is None) != (decode_nodes is None) or (decode_nodes and gpus):
        raise _bad("give both --prompt-nodes and --decode-nodes, or neither and perhaps --gpus.")
    if prompt_nodes and settings.split == "never":
        raise _bad("--split never uses no prompt node. Give --prompt-nodes 0, or another --split.")
    _check_positive(rate=rate, speed=speed, link_gbps=link_gbps)
    check_files(output, plot)
    costs = find_profile(profile)
    fewest_gpus = costs.devices * (2 if settings.split == "always" else 1)
    if gpus and gpus < fewest_gpus:
        raise _bad(f"--gpus is {gpus}, and the smallest such cluster takes {fewest_gpus}. Raise it.")
    if trace:
        if input_len or output_len or prefix_len:
            raise _bad("a trace has its own lengths. Leave --input-len, --output-len and --prefix-len out.")
        if output and output.exists() and trace.exists() and output.samefile(trace):
            raise _bad(f"--output would overwrite the trace {trace}. Name another file.")
        asked = _replayed(trace, requests, rate, speed)
    else:
        asked = _synthetic(input_len, output_len, prefix_len, requests, rate, speed)
    targets = Targets(settings.ttft_slo_ms, settings.itl_slo_ms)
    setup, workload = set_up(costs, asked, targets, link_gbps, max_model_len, block_size)
    with _progress_bar() as announce:
        sizer = Sizer(setup, workload, settings.split, gpus and gpus // costs.devices, announce)
        if decode_nodes:
            sizing = sizer.try_out(Layout(prompt_nodes or 0, decode_nodes, settings.split))
        else:
            sizing = sizer.size(with_curve=curve)
    report = Report(setup, workload, len(asked.requests) - len(workload.requests), gpus, sizing)
    if as_json:
        print(json.dumps(report.as_json()))
    else:
        print("\n".join(as_text(line).plain for line in report.lines()))
    if plot and sizing.curve:
        from kvrelay.tools.plan.plots import draw_goodput

        draw_goodput(report, plot)
    elif plot:
        console.print(f"{plot} was not written: there is no goodput to draw.")
    if not sizing.layout:
        raise typer.Exit(1)
    if output:
        write_text(output, report.cluster_file())
        console.print(f"Start it with: kvrelay serve --config {output}")


@commands.command()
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

    _check_positive(seconds=seconds)
    check_files(output, None)
    if settings.backend != "native":
        raise _bad("only the native back end is simulated. Leave --backend out.")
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

    with _progress_bar() as begin:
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


@commands.command()
def study(
    traces: Annotated[list[Path], typer.Argument(help="Azure's CSV or Mooncake's JSON Lines.")],
    ttft_slo_ms: Annotated[list[float], typer.Option(help="Give it once, or once for each trace.")],
    itl_slo_ms: Annotated[list[float] | None, typer.Option(help="Repeat it. Default: 20 and 50.")] = None,
    gpus: Annotated[list[int] | None, typer.Option(help="Repeat it. Default: 8 and 64.")] = None,
    half: Annotated[str, typer.Option(help="Of each trace: first to tune on, second to report.")] = "second",
    profile: Profile = _DEFAULT_PROFILE,
    link_gbps: LinkGbps = _DEFAULT_LINK_GBPS,
    max_model_len: MaxModelLen = None,
    block_size: BlockSize = None,
    length: Annotated[float, typer.Option(help="Make each run this many times as long.")] = 1.0,
    cache: Annotated[Path, typer.Option(help="The folder that keeps finished runs.")] = Path("study-cache"),
    seconds: Annotated[
        float | None, typer.Option(help=f"Start no run after this long, and exit with {_UNFINISHED}.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the results as JSON.")] = None,
    plot: Plot = None,
    as_json: AsJson = False,
) -> None:
    """Compare the simulated goodput of --split never, always and auto, each at its best."""
    from kvrelay.tools.plan.profiles import find_profile
    from kvrelay.tools.plan.sizing import MOST_NODES
    from kvrelay.tools.plan.study.run import HEADINGS, OutOfTime, Study, table_row

    costs, sizes, gaps = find_profile(profile), gpus or [8, 64], itl_slo_ms or [20.0, 50.0]
    _check_positive(link_gbps=link_gbps, length=length, seconds=seconds)
    for name, targets in ("ttft_slo_ms", ttft_slo_ms), ("itl_slo_ms", gaps):
        for target in targets:
            _check_positive(**{name: target})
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
        with _progress_bar() as announce:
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


@contextlib.contextmanager
def _progress_bar() -> Iterator[Announce]:
    """A terminal gets a bar for the run in hand. A log gets a line for each kind of run."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    logged = set()
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task("starting", total=1)

        def announce(run: str) -> Callable[[float], None]:
            progress.update(bar, description=run, completed=0)
            if not console.is_terminal and (kind := run.partition(":")[0]) not in logged:
                logged.add(kind)
                console.print(kind)
            return lambda share: progress.update(bar, completed=share)

        yield announce


def _check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 1e-6 <= value <= 1e9:
            raise _bad(f"{flag_of(name)} is {value:g}. It must be a positive number, from 1e-6 to 1e9.")


def _refuse_own_flags(context: typer.Context) -> None:
    for option in context.command.params:
        if (source := context.get_parameter_source(option.name or "")) and source.name == "COMMANDLINE":
            name = context.invoked_subcommand
            raise _bad(f"{option.opts[0]} stands before `{name}`, which would not see it. Put it after.")


def _replayed(trace: Path, count: int | None, rate: float | None, speed: float | None) -> Workload:
    from kvrelay.tools.loadgen.workload import Workload
    from kvrelay.tools.traces import read_trace

    if rate and speed:
        raise _bad("--rate and --speed each set the pace. Give only one.")
    workload = Workload(read_trace(trace, count))
    if rate and not workload.rate:
        raise _bad(f"the requests of {trace} all come at once, so they have no rate. Leave --rate out.")
    return workload.at_rate(rate) if rate else workload.sped_up(speed) if speed else workload


def _synthetic(
    prompt: int | None,
    output: int | None,
    prefix: int,
    count: int | None,
    rate: float | None,
    speed: float | None,
) -> Workload:
    from kvrelay.tools.loadgen.workload import Workload

    if not (prompt and output and rate):
        raise _bad("give --trace FILE, or all of --input-len, --output-len and --rate.")
    if prefix >= prompt:
        raise _bad(f"--prefix-len is part of --input-len, so it must be below {prompt}.")
    rate *= speed or 1
    count = count or min(max(_FEWEST_REQUESTS, math.ceil(rate * _SECONDS)), _MOST_REQUESTS)
    return Workload.of_fixed_lengths(count, prompt, output, prefix, 1).at_rate(rate)


def _bad(message: str) -> RelayError:
    return RelayError(Reason.BAD_REQUEST, message)
