"""`kvrelay plan`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvrelay.cli.options import AsJson
from kvrelay.cli.plan import options
from kvrelay.cli.plan.options import bad, check_positive
from kvrelay.cli.result_files import check_files, write_text
from kvrelay.cli.tables import as_text
from kvrelay.launch.display import console
from kvrelay_common.settings.cluster import flag_of, read_settings

if TYPE_CHECKING:
    from kvrelay.tools.loadgen.workload import Workload
    from kvrelay.tools.plan.report import Report
    from kvrelay.tools.plan.shortlist import Nodes

# With --model and no load at all, it plans for these lengths, on at least one host.
_USUAL_INPUT, _USUAL_OUTPUT, _USUAL_GPUS = 4000, 500, 8
_REQUESTS_A_LAP = 500
_MOST_TIER_GIB = 100_000


def plan(
    context: typer.Context,
    model: options.Model = None,
    gpu: options.Gpu = None,
    quantization: options.Quantization = None,
    kv_cache_dtype: options.KvCacheDtype = None,
    hf_overrides: options.HfOverrides = None,
    search_precision: options.SearchPrecision = False,
    profile: options.Profile = None,
    prompt_profile: options.PromptProfile = None,
    trace: Annotated[Path | None, typer.Option(help="Azure's CSV or Mooncake's JSON Lines.")] = None,
    input_len: options.InputLen = None,
    output_len: options.OutputLen = None,
    prefix_len: options.PrefixLen = 0,
    prefixes: options.Prefixes = 1,
    rate: Annotated[
        float | None, typer.Option(help="Requests a second. Default: the trace's, or all that --gpus serve.")
    ] = None,
    speed: Annotated[float | None, typer.Option(help="Plan for this many times the trace's rate.")] = None,
    requests: options.Requests = None,
    ttft_slo_ms: Annotated[float, typer.Option(help="The target for the time to the first token.")] = 2000,
    itl_slo_ms: Annotated[float, typer.Option(help="The target for a request's mean gap.")] = 100,
    on_target: options.OnTarget = 0.9,
    link_gbps: options.LinkGbps = options.DEFAULT_LINK_GBPS,
    gpus: Annotated[int | None, typer.Option(min=1, help="The most GPUs to use.")] = None,
    prompt_nodes: Annotated[int | None, typer.Option(help="Simulate these pools, and do not search.")] = None,
    decode_nodes: Annotated[int | None, typer.Option(help="The same. Give both.")] = None,
    split: Annotated[str, typer.Option(help="auto, always or never.")] = "auto",
    max_model_len: options.MaxModelLen = None,
    block_size: options.BlockSize = None,
    host_cache_gib: Annotated[
        float | None, typer.Option(help="Each node's host tier. Default: 64 a GPU with --model.")
    ] = None,
    disk_cache_gib: Annotated[float, typer.Option(help="Each host's disk tier, for 8 GPUs.")] = 0,
    draft_acceptance: Annotated[
        float, typer.Option(help="Plan for speculation: a draft's chance, if those before it were accepted.")
    ] = 0,
    drafter_cost: Annotated[float, typer.Option(help="A drafter's pass, as a share of a step.")] = 0.05,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write a cluster file here.")] = None,
    plot: options.Plot = None,
    curve: Annotated[bool, typer.Option(help="With a profile, also find each ratio's goodput.")] = True,
    as_json: AsJson = False,
) -> None:
    """Find the layouts and the fewest GPUs that keep a load on target, by simulating them."""
    if context.invoked_subcommand:
        _refuse_own_flags(context)
        return
    from kvrelay.tools.loadgen.summary import Targets
    from kvrelay.tools.plan.pricing.rates import GPUS_A_HOST
    from kvrelay.tools.plan.report import Report
    from kvrelay.tools.plan.search import Plan, Planner
    from kvrelay.tools.plan.setup import Conditions, Drafting, PoolSizes, TierSizes
    from kvrelay.tools.plan.sizing import Sizer

    settings = read_settings(
        ttft_slo_ms=ttft_slo_ms,
        itl_slo_ms=itl_slo_ms,
        split=split,
        hf_overrides=hf_overrides,
        prompt_nodes=prompt_nodes,
        decode_nodes=decode_nodes,
    )
    if (prompt_nodes is None) != (decode_nodes is None) or (decode_nodes and gpus):
        raise bad("give both --prompt-nodes and --decode-nodes, or neither and perhaps --gpus.")
    if decode_nodes and model:
        raise bad("with --model the planner chooses the nodes. Give --gpus in place of their numbers.")
    if prompt_nodes and settings.split == "never":
        raise bad("--split never uses no prompt node. Give --prompt-nodes 0, or another --split.")
    check_positive(rate=rate, speed=speed, link_gbps=link_gbps)
    options.check_share(on_target)
    tiers = TierSizes(host_cache_gib, disk_cache_gib)
    for name, gib in tiers._asdict().items():
        if gib is not None and not 0 <= gib <= _MOST_TIER_GIB:
            raise bad(f"{flag_of(name)} is {gib:g}. It must be from 0 to {_MOST_TIER_GIB:,}.")
    drafting = Drafting(draft_acceptance, drafter_cost)
    for name, share in drafting._asdict().items():
        if not 0 <= share <= 1:
            raise bad(f"{flag_of(name)} is {share:g}. It must be a share from 0 to 1.")
    check_files(output, plot)
    fills_gpus = bool(not trace and not rate and (gpus or model))
    if model and fills_gpus and not (input_len or output_len):
        input_len, output_len = _USUAL_INPUT, _USUAL_OUTPUT
        console.print(f"With no load given, prompts have {input_len:,} tokens and outputs {output_len}.")
    if trace:
        if input_len or output_len or prefix_len:
            raise bad("a trace has its own lengths. Leave --input-len, --output-len and --prefix-len out.")
        if output and output.exists() and trace.exists() and output.samefile(trace):
            raise bad(f"--output would overwrite the trace {trace}. Name another file.")
        asked = _replayed(trace, requests, rate, speed)
    elif input_len and output_len and (rate or fills_gpus):
        count = max(2, requests or _REQUESTS_A_LAP) if fills_gpus else requests
        pace = (rate or 1) * (speed or 1)
        asked = options.fixed_lengths(input_len, output_len, prefix_len, prefixes, count, pace)
    else:
        raise bad("give --trace FILE, or --input-len and --output-len with --rate or --gpus.")
    nodes = options.chosen_nodes(
        profile,
        prompt_profile,
        link_gbps,
        model,
        gpu=gpu,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        hf_overrides=hf_overrides,
        search_precision=search_precision,
    )
    if gpus and gpus < (least := nodes.fewest_gpus(settings.split)):
        raise bad(f"--gpus is {gpus}, and the smallest such cluster takes {least}. Raise it.")
    if fills_gpus and not gpus:
        gpus = max(_USUAL_GPUS, nodes.fewest_gpus("always"))
    targets = Targets(settings.ttft_slo_ms, settings.itl_slo_ms)
    conditions = Conditions(targets, link_gbps, max_model_len, block_size, on_target, tiers, drafting)
    shortlist = nodes.shortlist(conditions, asked, gpus, fills_gpus)
    with options.progress_bar() as announce:
        if model or fills_gpus:
            planner = Planner(shortlist, settings.split, gpus, announce)
            found = planner.most_load() if fills_gpus else planner.fewest_gpus()
        else:
            sizer = Sizer(shortlist.split[0], shortlist.workload, settings.split, gpus, announce)
            given = decode_nodes and PoolSizes(prompt_nodes or 0, decode_nodes, settings.split)
            found = Plan(sizer.try_out(given) if given else sizer.size(with_curve=curve), shortlist.workload)
    report = Report(
        found, len(asked.requests) - len(found.workload.requests), gpus, fills_gpus, settings.hf_overrides
    )
    print(
        json.dumps(report.as_json()) if as_json else "\n".join(as_text(each).plain for each in report.lines())
    )
    if plot:
        _draw(report, nodes, plot)
    if not found.sizing.pools:
        raise typer.Exit(1)
    if output:
        write_text(output, report.cluster_file())
        on_ray = " --ray-address auto" * ((found.sizing.gpus or 0) > GPUS_A_HOST)
        console.print(f"Start it with: kvrelay serve --config {output}{on_ray}")


def _draw(report: Report, nodes: Nodes, path: Path) -> None:
    from kvrelay.tools.plan import plots

    if nodes.are_priced or report.fills_gpus:
        plots.draw_frontier(report, nodes.profiles, path)
    elif report.sizing.curve:
        plots.draw_goodput(report, path)
    else:
        console.print(f"{path} was not written: there is no goodput to draw.")


def _refuse_own_flags(context: typer.Context) -> None:
    for option in context.command.params:
        if (source := context.get_parameter_source(option.name or "")) and source.name == "COMMANDLINE":
            name = context.invoked_subcommand
            raise bad(f"{option.opts[0]} stands before `{name}`, which would not see it. Put it after.")


def _replayed(trace: Path, count: int | None, rate: float | None, speed: float | None) -> Workload:
    from kvrelay.tools.loadgen.workload import Workload
    from kvrelay.tools.traces import read_trace

    if rate and speed:
        raise bad("--rate and --speed each set the pace. Give only one.")
    workload = Workload(read_trace(trace, count))
    if rate and not workload.rate:
        raise bad(f"the requests of {trace} all come at once, so they have no rate. Leave --rate out.")
    return workload.at_rate(rate) if rate else workload.sped_up(speed) if speed else workload
