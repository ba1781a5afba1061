"""`kvrelay profile`."""

from __future__ import annotations

import contextlib
import json
import random
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvrelay.cli.generate import sampling_params_of_flags
from kvrelay.cli.options import AsJson, with_settings
from kvrelay.launch.display import LoadingDisplay, console
from kvrelay_common.settings.cluster import ClusterSettings, read_settings
from kvrelay_proto.errors import Reason, RelayError

if TYPE_CHECKING:
    from kvrelay.api.client import Client
    from kvrelay.api.sampling_params import SamplingParams

_MOST_PROMPTS = 1024
_UNIT_OF_PHASE = {"pull": ("copy", "copies"), "merge": ("merge", "merges")}


def _switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


@with_settings(without=("profiler_dir", "host", "port", "grpc_port", "served_model_name"))
def profile(
    save_path: Annotated[Path, typer.Option(help="The folder for the traces.")] = Path(".torch_profile"),
    prefill: Annotated[bool, _switch("--prefill", "Record prefill. Default: both phases.")] = False,
    decode: Annotated[bool, _switch("--decode", "Record decode. Default: both phases.")] = False,
    with_stack: Annotated[bool, _switch("--with-stack", "Record every Python call.")] = False,
    with_modules: Annotated[bool, _switch("--with-modules", "Record the model's Python calls.")] = False,
    record_shapes: Annotated[bool, _switch("--record-shapes", "Record input shapes and types.")] = False,
    profile_memory: Annotated[bool, _switch("--profile-memory", "Record tensor allocations.")] = False,
    profiler_level: Annotated[
        str,
        typer.Option(
            help="level0: phases, operators and kernels. level1 adds each step's size and CUDA calls. "
            "level2 adds the scheduler and CUDA waits."
        ),
    ] = "level1",
    prompt_len: Annotated[int, typer.Option(min=1, max=1 << 20, help="Random tokens in a prompt.")] = 256,
    batch_size: Annotated[int, typer.Option(min=1, max=_MOST_PROMPTS, help="Prompts sent at once.")] = 1,
    output_len: Annotated[int, typer.Option(min=1, max=1 << 20, help="Tokens in an output.")] = 5,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, typer.Option(help="Sample from this much of the probability.")] = 0.8,
    top_k: Annotated[int, typer.Option(help="Sample from this many tokens.")] = 20,
    repetition_penalty: Annotated[float, typer.Option(help="1 has no effect.")] = 1.0,
    top: Annotated[int, typer.Option(min=1, max=100, help="Operators to print for each phase.")] = 10,
    as_json: AsJson = False,
    *,
    settings: ClusterSettings,
) -> None:
    """Trace one batch on a cluster of its own, and print the top operators of each phase."""
    from kvrelay.api.client import Client
    from kvrelay.api.engine_folders import refuse_built_engine
    from kvrelay.launch.embedded import EmbeddedCluster
    from kvrelay_common.message_dicts import to_plain
    from kvrelay_proto.v1 import profiling_pb2
    from node_runtime.profiling.options import make_scratch_folder, read_options

    options = profiling_pb2.ProfileOptions(
        level=profiler_level.encode(errors="replace").decode(),
        with_stack=with_stack,
        with_modules=with_modules,
        record_shapes=record_shapes,
        profile_memory=profile_memory,
        phase="" if prefill == decode else "prefill" if prefill else "decode",
    )
    # All that can be wrong is checked before a model is loaded.
    read_options(options)
    if options.phase == "decode" and output_len == 1:
        raise RelayError(
            Reason.BAD_REQUEST, "prefill samples the only token. Raise --output-len for --decode."
        )
    params = sampling_params_of_flags(
        ignore_eos=True,
        seed=0,
        max_tokens=output_len,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
    )
    refuse_built_engine(settings.model)
    folder = save_path.expanduser().absolute()
    make_scratch_folder(folder).rmdir()
    # Split even a short prompt, so that the hand-off is in the trace.
    given = {"split": "always", **settings.model_dump(exclude_unset=True), "profiler_dir": str(folder)}

    with contextlib.ExitStack() as stack:
        with LoadingDisplay() as loading:
            cluster = stack.enter_context(EmbeddedCluster(read_settings(**given), loading))
        client = stack.enter_context(Client._with_access(cluster.grpc_url, cluster.access))
        model = client.model_info()
        if prompt_len + output_len > model["max_model_len"]:
            raise RelayError(
                Reason.TOO_LONG,
                f"--prompt-len and --output-len add up to {prompt_len + output_len}, over the limit of "
                f"{model['max_model_len']}. Lower them, or raise --max-model-len or --kv-blocks.",
            )
        batch = (batch_size, prompt_len, model["vocab_size"])
        console.print("warming up")
        _run_batch(client, *batch, params.replace(max_tokens=min(output_len, 2)), "warm-up")
        console.print("recording")
        nodes = client.start_profile(**to_plain(options))
        _run_batch(client, *batch, params, "profile")
        console.print("writing the traces")
        traces = client.stop_profile()
    print(json.dumps({"traces": traces}) if as_json else "\n".join(_report(traces, top)))
    if len(traces) < len(nodes):
        raise RelayError(Reason.INTERNAL_ERROR, f"only {len(traces)} of {len(nodes)} nodes wrote a trace.")


def _run_batch(client: Client, size: int, length: int, vocab: int, params: SamplingParams, name: str) -> None:
    """Each prompt has a salt of its own, so that none is served from the prefix cache."""
    rng = random.Random(name)
    prompts = [rng.choices(range(vocab), k=length) for _ in range(size)]
    streams = [client.stream(each, params, cache_salt=f"{name} {n}") for n, each in enumerate(prompts)]
    for stream in streams:
        for _ in stream:
            pass


def _report(traces: list[dict[str, Any]], top: int) -> Iterator[str]:
    name_width = max(40, shutil.get_terminal_size((120, 0)).columns - 32)
    for trace in traces:
        for phase in trace["phases"]:
            unit = _UNIT_OF_PHASE.get(phase["name"], ("step", "steps"))[phase["count"] != 1]
            heading = f"{phase['name']} on {trace['node']}: {phase['count']:,} {unit}"
            in_operators = f", {phase['operator_ms']:,.3f} ms in operators" if phase["operators"] else ""
            yield f"{heading}, {phase['host_ms']:,.3f} ms on the host{in_operators}"
            if phase["operators"]:
                yield f"{'self ms':>12} {'share':>6} {'calls':>8}  operator"
            for operator in phase["operators"][:top]:
                share = operator["self_ms"] / (phase["operator_ms"] or 1)
                figures = f"{operator['self_ms']:>12,.3f} {share:>6.1%} {operator['calls']:>8,}"
                yield f"{figures}  {operator['name'][:name_width]}"
            yield ""
    for trace in traces:
        cut_short = " (cut short at the limit on a trace's size)" if trace["truncated"] else ""
        yield f"{trace['node']} wrote {trace['path']}{cut_short}"
