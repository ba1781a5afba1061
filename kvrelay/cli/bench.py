"""`kvrelay bench`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from kvrelay.cli.display import console
from kvrelay.cli.options import AsJson, with_settings
from kvrelay.settings import ClusterSettings, read_settings
from kvrelay_proto.errors import Reason, RelayError

if TYPE_CHECKING:
    from kvrelay.bench.figures import Figure

_DEFAULT_SUITES = ("decode", "prefill", "handoff", "memory")
_SUITES = (*_DEFAULT_SUITES, "trace", "recovery", "scaling", "fleet", "coordinator", "datadist", "manual")
_GPU_MODEL = {"model": "llama-3.1-8b", "load_format": "dummy"}


@with_settings(without=("prompt_nodes", "decode_nodes", "split", "host", "port", "grpc_port"))
def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(help=f"Any of {', '.join(_SUITES)}. Default: the first four, or trace with --trace."),
    ] = None,
    trace: Annotated[Path | None, typer.Option(help="A CSV trace to replay.")] = None,
    requests: Annotated[int | None, typer.Option(min=1, help="Replay only this many.")] = None,
    speed: Annotated[float, typer.Option(min=0.001, help="Replay this many times faster.")] = 1.0,
    streams: Annotated[int, typer.Option(min=1, max=2048, help="Streams in the coordinator suite.")] = 256,
    stream_rate: Annotated[float, typer.Option(min=1, max=1000, help="Tokens a second in each.")] = 60.0,
    seconds: Annotated[float, typer.Option(min=0.1, max=600, help="How long they all run together.")] = 10.0,
    fleet_nodes: Annotated[int, typer.Option(min=2, max=1024, help="Nodes in the fleet suite.")] = 256,
    output: Annotated[Path | None, typer.Option(help="Save the results here, as JSON.")] = None,
    as_json: AsJson = False,
    *,
    settings: ClusterSettings,
) -> None:
    """Measure kvrelay on this machine. On a GPU, the default model is Llama-3.1-8B's shape."""
    import uvloop

    from kvrelay.bench.coordinator.suite import Load
    from kvrelay.bench.figures import BenchError, results
    from kvrelay.bench.suites import Run
    from kvrelay.launch.placement import usable_gpus
    from kvrelay.traces import read_trace

    chosen = _choose(suites, trace)
    if "model" not in settings.model_fields_set and usable_gpus(settings):
        settings = read_settings(**_GPU_MODEL | settings.model_dump(exclude_unset=True))
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise RelayError(Reason.BAD_REQUEST, f"cannot write {output}. Name a file in a folder that exists.")
    columns = SpinnerColumn(), TextColumn("{task.description}, {task.completed} answers", markup=False)
    figures: list[Figure] = []
    with Progress(*columns, TimeElapsedColumn(), console=console, transient=True) as progress:
        task = progress.add_task("starting", total=None)
        run = Run(
            settings,
            chosen,
            read_trace(trace, requests) if trace else [],
            speed,
            lambda stage: progress.update(task, description=stage),
            lambda: progress.advance(task),
            Load(streams, stream_rate, seconds),
            fleet_nodes,
        )

        def saved() -> dict[str, Any]:
            return results(figures, settings.model_dump(exclude_unset=True), run.device)

        async def measure() -> None:
            async for figure in run.figures():
                figures.append(figure)
                if output:  # after each, so that a later failure loses nothing
                    output.write_text(json.dumps(saved(), indent=2) + "\n", encoding="utf-8")
                if not as_json:
                    print("\n".join(_lines(figure)), flush=True)

        try:
            uvloop.run(measure())
        except BenchError as error:
            raise RelayError(Reason.INTERNAL_ERROR, f"the benchmark is void: {error}") from None
    if as_json:
        print(json.dumps(saved()))


def _choose(suites: list[str] | None, trace: Path | None) -> set[str]:
    chosen = {suite.lower() for suite in suites or (() if trace else _DEFAULT_SUITES)}
    if unknown := chosen - set(_SUITES):
        raise RelayError(
            Reason.BAD_REQUEST, f"there is no suite {min(unknown)!r}. Choose from {', '.join(_SUITES)}."
        )
    if "trace" in chosen and not trace:
        raise RelayError(Reason.BAD_REQUEST, "the trace suite needs --trace FILE.")
    return chosen | {"trace"} if trace else chosen


def _lines(figure: Figure) -> Iterator[str]:
    against = f", {figure.of_floor:.2f} of the floor ({_number(figure.floor)})" if figure.floor else ""
    yield f"{figure.description}: {_number(figure.value)} {figure.unit}{against}"
    for name, detail in figure.details.items():
        yield f"    {name}: {_number(detail)}"


def _number(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_number(each)}" for name, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(_number, value)) or "none"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
