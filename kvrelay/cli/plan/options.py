"""The options that the planner's commands share, and what they stand for."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from kvrelay.launch.display import console
from kvrelay_common.settings.cluster import flag_of, read_settings
from kvrelay_proto.errors import Reason, RelayError

if TYPE_CHECKING:
    from kvrelay.tools.loadgen.workload import Workload
    from kvrelay.tools.plan.shortlist import Nodes
    from kvrelay.tools.plan.sizing import Announce

DEFAULT_LINK_GBPS = 400.0
_DEFAULT_PROFILE = "h100-llama-3.1-8b"
# Without a trace: enough arrivals that they have their share of bursts.
_FEWEST_REQUESTS, _MOST_REQUESTS, _SECONDS = 1000, 20_000, 120


def _length(text: str, least: int = 1) -> Any:
    return typer.Option(min=least, max=10**7, help=f"In place of a trace: {text}")


Model = Annotated[
    str | None, typer.Option(help="A name, a folder or a config.json. Its layouts are priced and searched.")
]
Gpu = Annotated[str | None, typer.Option(help="With --model: h100, which is the default, or h200.")]
Quantization = Annotated[str | None, typer.Option(help="With --model: as for `kvrelay serve`.")]
KvCacheDtype = Annotated[str | None, typer.Option(help="With --model: auto or fp8.")]
HfOverrides = Annotated[str | None, typer.Option(help="With --model: JSON that replaces keys of its config.")]
SearchPrecision = Annotated[bool, typer.Option(help="With --model: also try FP8 weights and FP8 KV.")]
Profile = Annotated[
    str | None,
    typer.Option(help=f"In place of --model: a file from `kvrelay calibrate`. Default: {_DEFAULT_PROFILE}."),
]
PromptProfile = Annotated[str | None, typer.Option(help="Another profile for the prompt nodes.")]
InputLen = Annotated[int | None, _length("tokens in a prompt.")]
OutputLen = Annotated[int | None, _length("tokens in an output.")]
PrefixLen = Annotated[int, _length("how many of a prompt's tokens are a shared prefix.", least=0)]
Prefixes = Annotated[int, _length("how many such prefixes there are.")]
Requests = Annotated[int | None, typer.Option(min=1, max=10**7, help="Use only so many.")]
OnTarget = Annotated[float, typer.Option(help="The share of requests that must meet the targets.")]
LinkGbps = Annotated[float, typer.Option(help="Each GPU's network link, in gigabits a second.")]
MaxModelLen = Annotated[
    int | None, typer.Option(min=2, help="Longer requests are counted apart. Default: the model's.")
]
BlockSize = Annotated[
    int | None,
    typer.Option(min=1, max=4096, help="Tokens in a simulated block. Default: by the requests' length."),
]
Plot = Annotated[Path | None, typer.Option(help="Draw the results here, as PNG, SVG or PDF.")]


def chosen_nodes(
    profile: str | None, prompt_profile: str | None, link_gbps: float, model: str | None, **of_model: Any
) -> Nodes:
    """`of_model` has the options that only a priced model takes."""
    from kvrelay.tools.plan.profiles import find_pool_profiles
    from kvrelay.tools.plan.shortlist import Nodes

    if not model:
        if given := [name for name, value in of_model.items() if value]:
            raise bad(f"{flag_of(given[0])} needs --model. A measured profile has its own.")
        return Nodes(find_pool_profiles(profile or _DEFAULT_PROFILE, prompt_profile), are_priced=False)
    if profile or prompt_profile:
        raise bad("--model prices the steps, and a profile has measured ones. Give only one.")
    from kvrelay.tools.plan.pricing.rates import Rates, find_gpu, fitted_rates

    rates = Rates(find_gpu(of_model.pop("gpu") or "h100"), link_gbps * 1e9 / 8, fitted_rates())
    searches_precision = of_model.pop("search_precision")
    settings = read_settings(model=model, **of_model)
    from kvrelay.tools.plan.pricing.layouts import price_layouts  # it loads torch

    return Nodes(price_layouts(settings, rates, searches_precision), are_priced=True)


def fixed_lengths(
    prompt: int, output: int, prefix: int, prefixes: int, count: int | None, rate: float
) -> Workload:
    from kvrelay.tools.loadgen.workload import Workload

    if prefix >= prompt:
        raise bad(f"--prefix-len is part of --input-len, so it must be below {prompt}.")
    count = count or min(max(_FEWEST_REQUESTS, math.ceil(rate * _SECONDS)), _MOST_REQUESTS)
    return Workload.of_fixed_lengths(count, prompt, output, prefix, prefixes).at_rate(rate)


def check_share(on_target: float) -> None:
    if not 0.01 <= on_target <= 1:
        raise bad(f"--on-target is {on_target:g}. It must be a share from 0.01 to 1, such as 0.9.")


@contextlib.contextmanager
def progress_bar() -> Iterator[Announce]:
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


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 1e-6 <= value <= 1e9:
            raise bad(f"{flag_of(name)} is {value:g}. It must be a positive number, from 1e-6 to 1e9.")


def bad(message: str) -> RelayError:
    return RelayError(Reason.BAD_REQUEST, message)
