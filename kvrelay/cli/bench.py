"""`kvrelay bench`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kvrelay.cli.load_options import AGENT_FLAGS, LoadOptions
from kvrelay.cli.options import AsJson, with_flags_of, with_settings
from kvrelay.cli.result_files import check_files, write_text
from kvrelay.launch.display import console
from kvrelay_common.settings.cluster import SECRET_SETTINGS, ClusterSettings, flag_of, read_settings
from kvrelay_proto.errors import Reason, RelayError

if TYPE_CHECKING:
    from kvrelay.tools.bench.figures import Figure

_DEFAULT_SUITES = ("decode", "prefill", "handoff", "memory")
_LOAD_SUITES = ("load", "goodput", "agents")
_TABLE_SUITES = ("decode", "prefill", "handoff", "tcp", "start", "users", "transformers")
_SUITES = (
    *_DEFAULT_SUITES,
    "table",
    *(suite for suite in _TABLE_SUITES if suite not in _DEFAULT_SUITES),
    *_LOAD_SUITES,
    "trace",
    "recovery",
    "scaling",
    "autoscale",
    "ray",
    "fleet",
    "coordinator",
    "frontend",
    "dispatcher",
    "gaps",
    "datadist",
    "manual",
    "transports",
    "caches",
    "fp8",
    "grammars",
    "quality",
    "experts",
    "tiers",
    "teams",
    "speculation",
    "lora",
    "kernels",
)
_LOAD_REQUESTS = 100
_GPU_MODEL = {"model": "llama-3.1-8b", "load_format": "dummy"}
_QUALITY_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_GPU_USERS_MODEL = "qwen3-8b"
_GPU_EXPERTS_MODEL = "qwen3-30b-a3b"


@with_settings(without=("host", "port", "grpc_port"))
@with_flags_of(LoadOptions, "load")
def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"Any of {', '.join(_SUITES)}. "
            "Default: the first four, or load with --url, or trace with --trace."
        ),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(help="A trace to replay: Azure's CSV or Mooncake's JSON Lines.")
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1, max=10**7, help=f"How many to send. Default: the whole trace, or {_LOAD_REQUESTS}."
        ),
    ] = None,
    speed: Annotated[float, typer.Option(min=0.001, help="Replay this many times faster.")] = 1.0,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, max=4096, help="Decode only this many streams. Repeatable.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=64, max=10**7, help="Tokens of context: in a batch, or in recovery.")
    ] = None,
    prompt_len: Annotated[
        list[int] | None, typer.Option(min=2, max=10**7, help="Prefill only prompts this long. Repeatable.")
    ] = None,
    accepted_length: Annotated[
        float,
        typer.Option(min=1, max=16, help="Tokens a step that the speculation suite forces on dummy weights."),
    ] = 3.0,
    streams: Annotated[
        int, typer.Option(min=1, max=4096, help="Streams in the coordinator and frontend suites.")
    ] = 256,
    stream_rate: Annotated[float, typer.Option(min=1, max=1000, help="Tokens a second in each.")] = 60.0,
    seconds: Annotated[float, typer.Option(min=0.1, max=600, help="How long they all run together.")] = 10.0,
    fleet_nodes: Annotated[
        int, typer.Option(min=2, max=1024, help="Nodes in the fleet and dispatcher suites.")
    ] = 256,
    ray_address: Annotated[
        str, typer.Option(envvar="KVRELAY_RAY_ADDRESS", help="For the ray suite: Ray on this machine alone.")
    ] = "auto",
    corpus: Annotated[Path | None, typer.Option(help="A file of prose for the quality suite.")] = None,
    corpus_tokens: Annotated[int, typer.Option(min=2, help="How many of its tokens to score.")] = 6144,
    rows: Annotated[
        list[str] | None,
        typer.Option(help="Rows of the kernels suite, such as experts or 'linear/fp8*/32'. Repeatable."),
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Save the results here, as JSON.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the results here, as PNG, SVG or PDF.")] = None,
    as_json: AsJson = False,
    *,
    load: LoadOptions,
    settings: ClusterSettings,
) -> None:
    """Measure kvrelay or any OpenAI-compatible server. On a GPU, the default is Llama-3.1-8B's shape."""
    import uvloop

    from kvrelay.launch.placement import device_name, usable_gpus
    from kvrelay.tools.bench.coordinator.suite import StreamLoad
    from kvrelay.tools.bench.engine import Cases
    from kvrelay.tools.bench.figures import results
    from kvrelay.tools.bench.kernels.cases import select
    from kvrelay.tools.bench.suites import BenchRun
    from kvrelay.tools.loadgen.timing import BenchError
    from kvrelay.tools.traces import read_trace
    from kvrelay_common.text_files import read_text

    named = {"decode": batch or context, "prefill": prompt_len}
    chosen = _choose(suites or [suite for suite, given in named.items() if given], trace, load)
    if chosen & {"speculation", "lora"} or ("recovery" in chosen and not batch):
        del named["decode"]
    if unused := [suite for suite, given in named.items() if given and suite not in chosen]:
        flags = "--batch and --context are" if unused[0] == "decode" else "--prompt-len is"
        raise RelayError(Reason.BAD_REQUEST, f"{flags} for the {unused[0]} suite. Name it too.")
    if ("quality" in chosen) != bool(corpus):
        raise RelayError(Reason.BAD_REQUEST, "the quality suite and --corpus FILE go together. Give both.")
    if rows and "kernels" not in chosen:
        raise RelayError(
            Reason.BAD_REQUEST, "--rows is for the kernels suite. Name it, or leave the flag out."
        )
    kernel_rows = select(rows or []) if "kernels" in chosen else []
    if kernel_rows and not device_name(settings).startswith("cuda"):
        raise RelayError(Reason.BAD_REQUEST, "the kernels suite times CUDA kernels. Run it on an NVIDIA GPU.")
    if chosen == {"quality"}:
        settings = read_settings(**{"model": _QUALITY_MODEL} | settings.model_dump(exclude_unset=True))
    users_model = experts_model = None
    if "model" not in settings.model_fields_set and not load.url and usable_gpus(settings):
        settings = read_settings(**_GPU_MODEL | settings.model_dump(exclude_unset=True))
        users_model, experts_model = _GPU_USERS_MODEL, _GPU_EXPERTS_MODEL
    check_files(output, plot)
    replayed, plan = read_trace(trace, requests) if trace else [], None
    if chosen & set(_LOAD_SUITES):
        plan = load.plan(settings, requests or _LOAD_REQUESTS, replayed, trace.name if trace else "", speed)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    figures: list[Figure] = []
    with Progress(*columns, TimeElapsedColumn(), console=console, transient=True) as progress:
        bars = [progress.add_task("starting", total=None)]

        def announce(stage: str, requests: int | None = None) -> None:
            progress.remove_task(bars.pop())
            bars.append(progress.add_task(stage, total=requests))

        run = BenchRun(
            settings,
            chosen,
            replayed,
            speed,
            announce,
            lambda: progress.advance(bars[0]),
            StreamLoad(streams, stream_rate, seconds),
            fleet_nodes,
            plan,
            load.url,
            ray_address,
            Cases(batch or (), context, prompt_len or ()),
            lambda line: console.print(line, markup=False),
            users_model,
            experts_model,
            corpus=read_text(corpus) if corpus else "",
            corpus_tokens=corpus_tokens,
            kernel_rows=kernel_rows,
            accepted_length=accepted_length,
        )

        def saved() -> dict[str, Any]:
            given = settings.model_dump(exclude_unset=True, exclude=set(SECRET_SETTINGS))
            given |= {name: getattr(load, name) for name in load.changed() if name != "url"}
            return results(figures, given, run.device)

        async def measure() -> None:
            async for figure in run.figures():
                figures.append(figure)
                if output:  # after each, so that a later failure loses nothing
                    write_text(output, json.dumps(saved(), indent=2) + "\n")
                if not as_json:
                    print("\n".join(_lines(figure)), flush=True)

        try:
            uvloop.run(measure())
        except BenchError as error:
            raise RelayError(Reason.INTERNAL_ERROR, f"the benchmark is void: {error}") from None
    if as_json:
        print(json.dumps(saved()))
    if plot:
        from kvrelay.tools.bench.plots import draw

        if not draw(figures, plot):
            console.print(f"{plot} was not written: these figures have no floor and no curve.")


def _choose(suites: list[str] | None, trace: Path | None, load: LoadOptions) -> set[str]:
    load_flags = load.changed()
    agent_flags = [name for name in load_flags if name in AGENT_FLAGS]
    unused_by_agents = [name for name in load_flags if name in ("rate", "prefix_len", "prefixes")]
    default = ("agents",) if agent_flags else ("load",) if load_flags else () if trace else _DEFAULT_SUITES
    chosen = {suite.lower() for suite in suites or default}
    if "table" in chosen:
        chosen = chosen - {"table"} | set(_TABLE_SUITES)
    others = chosen - set(_LOAD_SUITES)
    if unknown := chosen - set(_SUITES):
        fault = f"there is no suite {min(unknown)!r}. Choose from {', '.join(_SUITES)}."
    elif "trace" in chosen and not trace:
        fault = "the trace suite needs --trace FILE."
    elif "transformers" in chosen and not chosen & {"decode", "prefill"}:
        fault = "transformers is measured beside the decode or the prefill suite. Name one of them too."
    elif load.url and others:
        fault = f"the {min(others)} suite starts a cluster of its own. With --url, choose load or goodput."
    elif agent_flags and "agents" not in chosen:
        fault = f"{flag_of(agent_flags[0])} is for the agents suite. Name it, or leave that out."
    elif chosen == {"agents"} and (unused_by_agents or trace):
        flag = flag_of(unused_by_agents[0]) if unused_by_agents else "--trace"
        fault = f"agents make their own prompts and set their own pace. Leave {flag} out."
    elif load_flags and chosen == others:
        fault = f"{flag_of(load_flags[0])} is for the load and goodput suites. Name one, or leave it out."
    else:
        return chosen | {"trace"} if trace and chosen == others else chosen
    raise RelayError(Reason.BAD_REQUEST, fault)


def _lines(figure: Figure) -> Iterator[str]:
    against = f", {figure.of_floor:.2f} of the floor ({_number(figure.floor)})" if figure.floor else ""
    headline = f"{figure.description}: {_number(figure.value)} {figure.unit}{against}"
    if figure.remark:
        yield f"{headline}, {figure.remark}"
        return
    yield headline
    for name, detail in figure.details.items():
        yield f"    {name}: {_number(detail)}"


def _number(value: Any) -> str:
    from kvrelay.tools.bench.figures import rounded

    if isinstance(value, dict):
        return ", ".join(f"{name} {_number(each)}" for name, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(_number, value)) or "none"
    if isinstance(value, float):
        return rounded(value)
    return f"{value:,}" if isinstance(value, int) else str(value)
