"""`kvrelay plan study`."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.cli.options import AsJson
from kvrelay.cli.plan import options
from kvrelay.cli.plan.options import bad, check_positive
from kvrelay.cli.result_files import check_files, write_text
from kvrelay.cli.tables import output_console, table
from kvrelay.launch.display import console

_UNFINISHED = 3  # the exit status of a study that ran out of time


def study(
    ttft_slo_ms: Annotated[list[float], typer.Option(help="Give it once, or once for each load.")],
    traces: Annotated[list[Path] | None, typer.Argument(help="Azure's CSV or Mooncake's JSON Lines.")] = None,
    input_len: options.InputLen = None,
    output_len: options.OutputLen = None,
    prefix_len: options.PrefixLen = 0,
    prefixes: options.Prefixes = 1,
    requests: options.Requests = None,
    itl_slo_ms: Annotated[list[float] | None, typer.Option(help="Repeat it. Default: 20 and 50.")] = None,
    on_target: options.OnTarget = 0.9,
    gpus: Annotated[list[int] | None, typer.Option(help="Repeat it. Default: 8 and 64.")] = None,
    half: Annotated[str, typer.Option(help="Of each trace: first to tune on, second to report.")] = "second",
    model: options.Model = None,
    gpu: options.Gpu = None,
    quantization: options.Quantization = None,
    kv_cache_dtype: options.KvCacheDtype = None,
    hf_overrides: options.HfOverrides = None,
    profile: options.Profile = None,
    prompt_profile: options.PromptProfile = None,
    link_gbps: options.LinkGbps = options.DEFAULT_LINK_GBPS,
    max_model_len: options.MaxModelLen = None,
    block_size: options.BlockSize = None,
    length: Annotated[float, typer.Option(help="Make each run this many times as long.")] = 1.0,
    precision: Annotated[
        float, typer.Option(min=1.001, max=2, help="Find each goodput to within this factor.")
    ] = 1.01,
    least_loaded: Annotated[bool, typer.Option(help="Also try a router that is blind to caches.")] = True,
    cache: Annotated[Path, typer.Option(help="The folder that keeps finished runs.")] = Path("study-cache"),
    seconds: Annotated[
        float | None, typer.Option(help=f"Start no run after this long, and exit with {_UNFINISHED}.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the results as JSON.")] = None,
    plot: options.Plot = None,
    as_json: AsJson = False,
) -> None:
    """Compare the simulated goodput of --split never, always and auto, each at its best."""
    from kvrelay.tools.loadgen.summary import Targets
    from kvrelay.tools.plan.setup import Conditions, TierSizes
    from kvrelay.tools.plan.sizing import MOST_NODES
    from kvrelay.tools.plan.study.run import HEADINGS, Load, OutOfTime, Study, half_of, table_row

    sizes, gaps, half = gpus or [8, 64], itl_slo_ms or [20.0, 50.0], half.lower()
    check_positive(link_gbps=link_gbps, length=length, seconds=seconds, precision=precision)
    options.check_share(on_target)
    for name, targets in ("ttft_slo_ms", ttft_slo_ms), ("itl_slo_ms", gaps):
        for target in targets:
            check_positive(**{name: target})
    if bool(input_len) != bool(output_len) or not (count := len(traces or ()) + bool(input_len)):
        raise bad("give traces, or both --input-len and --output-len.")
    if len(ttft_slo_ms) not in (1, count):
        raise bad(f"give --ttft-slo-ms once, or once for each of the {count} loads.")
    if half not in ("first", "second"):
        raise bad(f"--half is {half!r}. It must be first or second.")
    check_files(output, plot)
    of_model = {"gpu": gpu, "quantization": quantization, "kv_cache_dtype": kv_cache_dtype}
    nodes = options.chosen_nodes(
        profile,
        prompt_profile,
        link_gbps,
        model,
        search_precision=False,
        hf_overrides=hf_overrides,
        **of_model,
    )
    least, most = nodes.fewest_gpus("never" if model else "always"), MOST_NODES * nodes.fewest_gpus("never")
    if not all(least <= each <= most for each in sizes):
        raise bad(f"--gpus must be from {least} to {most}.")
    workloads = [(path.name, half_of(path, half, requests)) for path in traces or ()]
    if input_len and output_len:
        fixed = options.fixed_lengths(input_len, output_len, prefix_len, prefixes, requests, rate=1)
        workloads.append((f"{input_len:,} in, {output_len:,} out", fixed))
    loads = [Load(*each, target) for each, target in zip(workloads, ttft_slo_ms * count, strict=False)]
    try:
        cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise bad(f"cannot make the folder {cache}: {error.strerror}. Give another --cache.") from None
    conditions = Conditions(
        Targets(ttft_slo_ms[0], gaps[0]), link_gbps, max_model_len, block_size, on_target, TierSizes(None)
    )
    asked = Study(nodes, conditions, loads, sizes, gaps, half, length, precision, least_loaded)
    rows: list[dict[str, Any]] = []
    try:
        with options.progress_bar() as announce:
            rows += asked.rows(cache, announce, seconds or math.inf)
    except OutOfTime:
        cells = len(loads) * len(sizes) * len(gaps)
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
