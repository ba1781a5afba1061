"""`kvrelay soak`."""

from __future__ import annotations

import json
from typing import Annotated

import typer
from rich.progress import MofNCompleteColumn, Progress

from kvrelay.cli.options import AsJson, with_settings
from kvrelay.launch.display import console
from kvrelay_common.settings.cluster import ClusterSettings, read_settings
from kvrelay_proto.errors import StartupError

# A pool for a few requests, and chunks shorter than a prompt, so that queues and preemption come into play.
_TIGHT = {
    "prompt_nodes": 2,
    "decode_nodes": 2,
    "split": "always",
    "dtype": "float32",
    "kv_tokens": 512,
    "host_cache_gib": 0.03,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 64,
    "log_level": "error",
}


@with_settings(without=("host", "port", "grpc_port", "max_restarts"))
def soak(
    requests: Annotated[int, typer.Option(min=1, help="A fifth of them are cancelled.")] = 2000,
    faults: Annotated[int, typer.Option(min=1, help="The kinds of fault take turns.")] = 50,
    seed: Annotated[int, typer.Option(help="Chooses the requests and the victims.")] = 0,
    tiny: Annotated[
        bool, typer.Option("--tiny", help="Use a tiny random model, in which one token overflows.")
    ] = False,
    as_json: AsJson = False,
    *,
    settings: ClusterSettings,
) -> None:
    """Kill and overload the nodes of a 2 + 2 cluster, lose their messages, and check every output."""
    import uvloop

    from kvrelay.tools.soak.run import Soak

    if tiny and ("model" in settings.model_fields_set or settings.load_format != "auto"):
        raise StartupError("--tiny brings its own model. Leave out --model and --load-format, or --tiny.")
    settings = read_settings(**_TIGHT | settings.model_dump(exclude_unset=True))
    with Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True
    ) as bar:
        task = bar.add_task("starting", total=requests)
        run = Soak(
            requests,
            faults,
            seed,
            tiny,
            lambda stage, ended: bar.update(task, description=stage, completed=ended),
        )
        counters = uvloop.run(run.run(settings))
    report = {name: getattr(counters, name) for name in (*counters.__slots__, "passed")}
    if as_json:
        print(json.dumps(report))
    else:
        for name, value in report.items():
            print(f"{name.replace('_', ' '):<18} {json.dumps(value)}")
    raise typer.Exit(0 if counters.passed else 1)
