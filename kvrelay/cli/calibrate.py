"""`kvrelay calibrate`."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvrelay.cli.options import AsJson, ModelArgument, with_settings
from kvrelay.cli.tables import as_text, output_console, table
from kvrelay.launch.display import LoadingDisplay, console
from kvrelay_common.settings.cluster import ClusterSettings, read_settings
from kvrelay_proto.errors import Reason, RelayError

if TYPE_CHECKING:
    from kvrelay.tools.calibration.measuring import Calibration

_ONE_NODE = {"prompt_nodes": 0, "decode_nodes": 1, "split": "never"}


@with_settings(without=(*_ONE_NODE, "host", "port", "grpc_port", "served_model_name"))
def calibrate(
    model: ModelArgument = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The profile to write.")] = Path(
        "costs.json"
    ),
    seconds: Annotated[
        float | None, typer.Option(help="How long to load the node. Default: 4 to 60, by the model's speed.")
    ] = None,
    as_json: AsJson = False,
    *,
    settings: ClusterSettings,
) -> None:
    """Measure what a model's steps cost on one node of this machine, and save that as a cost profile."""
    from kvrelay_common.cost_model.profile import write_profile

    # All that can be wrong is checked before a model is loaded.
    if seconds is not None and not 0 < seconds < math.inf:
        raise RelayError(Reason.BAD_REQUEST, f"--seconds must be above 0, not {seconds:g}.")
    if settings.backend != "native":
        raise RelayError(Reason.BAD_REQUEST, "only the native back end times its steps. Leave --backend out.")
    output = output.expanduser()
    if output.is_dir() or not output.parent.is_dir() or not os.access(output.parent, os.W_OK):
        raise RelayError(Reason.BAD_REQUEST, f"cannot write {output}. Give -o a file in a writable folder.")

    found = asyncio.run(
        _measure(read_settings(**settings.model_dump(exclude_unset=True) | _ONE_NODE), seconds)
    )
    write_profile(found.profile, output)
    if as_json:
        errors = {kind: dataclasses.asdict(each) for kind, each in found.errors.items()}
        own = {"first_fit_error": found.first_fit_error, "running_error": found.running_error}
        print(json.dumps({"profile": str(output), "errors": errors, **own}))
    else:
        _show(found, output)


async def _measure(settings: ClusterSettings, seconds: float | None) -> Calibration:
    from kvrelay.tools.calibration.measuring import measure_profile
    from kvrelay.tools.harness import Harness
    from kvrelay.tools.loadgen.timing import BenchError
    from kvrelay_common.credentials import PeerAccess

    async with contextlib.AsyncExitStack() as stack:
        harness = Harness(settings, lambda stage, requests=None: console.print(stage))
        with LoadingDisplay() as loading:
            client, _, _ = await stack.enter_async_context(harness.cluster(progress=loading))
        peers = PeerAccess(settings.cluster_token, settings.tls_dir)
        try:
            return await measure_profile(client, settings.model, peers, seconds, harness.announce)
        except BenchError as error:
            raise RelayError(Reason.INTERNAL_ERROR, f"no profile was written: {error}") from None


def _show(found: Calibration, output: Path) -> None:
    profile, out = found.profile, output_console()
    tokens = min(1024, profile.max_model_len)
    token, prompt = (profile.costs.prefill_seconds(0, n, profile.step_tokens) * 1000 for n in (1, tokens))
    speed = f"{token:.1f} ms for one token, and {prompt:.1f} ms for a prompt of {tokens:,}"
    out.print(as_text(f"{profile.model} on {profile.hardware}: {speed}."))
    rows = (
        (kind, each.steps, f"{each.median:.1%}", f"{each.p90:.1%}") for kind, each in found.errors.items()
    )
    out.print(table(("unseen steps", "count", "median error", "p90 error"), rows))
    own = f"{found.first_fit_error:.1%} from warm-up alone, and {found.running_error:.1%} as corrected"
    out.print(as_text(f"The node's own fit had a median error of {own}."))
    out.print(as_text(f"Wrote {output}."))
