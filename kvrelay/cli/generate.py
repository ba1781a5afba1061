"""`kvrelay generate`: prompts in, text out, on a cluster of its own or on a running one."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.api.blocking import BlockingConnection, run
from kvrelay.api.engine_folders import refuse_built_engine
from kvrelay.api.errors import invalid
from kvrelay.api.ordered_run import DEFAULT_CONCURRENCY, OrderedRun, PromptProgress, Work
from kvrelay.api.prompts import Chat
from kvrelay.api.requests import generate_request
from kvrelay.api.sampling_params import SamplingParams
from kvrelay.cli.options import client_access, with_settings
from kvrelay.cli.output_display import OutputDisplay
from kvrelay.cli.prompt_files import Entry, count_entries, read_entries
from kvrelay.launch.display import LoadingDisplay
from kvrelay.launch.embedded import EmbeddedCluster
from kvrelay_common.settings.cluster import CLIENT_SETTINGS, ClusterSettings, flag_of
from kvrelay_proto.errors import Reason, RelayError

RunningUrl = Annotated[
    str | None,
    typer.Option(
        envvar="KVRELAY_URL",
        help="Use this running cluster. Put commas between several coordinators. "
        "Default: start one, and stop it.",
    ),
]


def _sampling(description: str, *flags: str) -> Any:
    return typer.Option(*flags, help=description, rich_help_panel="Sampling (greedy by default)")


@with_settings()
def generate(
    context: typer.Context,
    prompts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]...", show_default=False)] = None,
    file: Annotated[
        Path | None,
        typer.Option("--input", help="A prompt on each line, as text or JSON Lines. - is standard input."),
    ] = None,
    input_format: Annotated[
        str, typer.Option(help="text or jsonl. auto goes by the file's name and its first line.")
    ] = "auto",
    url: RunningUrl = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object a prompt, in order.")
    ] = False,
    chat: Annotated[bool, typer.Option("--chat", help="Send each text as a user's chat message.")] = False,
    prefix_id: Annotated[
        int | None, typer.Option(help="Put this preloaded prefix before each prompt.")
    ] = None,
    lora: Annotated[str | None, typer.Option(metavar="NAME", help="Use this LoRA adapter.")] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=2048, help="The most prompts that run at once.")
    ] = DEFAULT_CONCURRENCY,
    max_tokens: Annotated[int, _sampling("The most tokens in an output.")] = 128,
    temperature: Annotated[float | None, _sampling("0 is greedy. Higher is more varied.")] = None,
    top_k: Annotated[int | None, _sampling("Sample from this many likeliest tokens.")] = None,
    top_p: Annotated[float | None, _sampling("Sample from the likeliest tokens that add up to this.")] = None,
    min_p: Annotated[float | None, _sampling("Drop tokens below this share of the likeliest.")] = None,
    seed: Annotated[int | None, _sampling("Make sampling repeatable.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("Above 1 discourages repeats.")] = None,
    stop: Annotated[list[str] | None, _sampling("End before this text. Repeat it for several.")] = None,
    ignore_eos: Annotated[bool, _sampling("Go on past the end of text.", "--ignore-eos")] = False,
    *,
    settings: ClusterSettings,
) -> None:
    """Generate text, and show the route that it took."""
    url = chosen_url(context, url)
    params = sampling_params_of_flags(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        repetition_penalty=repetition_penalty,
        stop=stop,
        ignore_eos=ignore_eos,
        prefix_id=prefix_id,
        model=lora,
    )
    if prefix_id is not None and url is None:
        raise invalid("--prefix-id needs the --url of the cluster on which the prefix was preloaded.")
    if input_format not in ("auto", "text", "jsonl"):
        raise invalid(f"--input-format is {input_format!r}. It must be auto, text or jsonl.")
    if bool(prompts) == (file is not None):
        raise invalid('give either prompts, as in `kvrelay generate "Once upon a time"`, or --input FILE.')

    display = OutputDisplay(as_json, "standard input" if str(file) == "-" else str(file))
    if file is not None:
        work = ((entry, _request(entry, params, chat)) for entry in read_entries(file, input_format))
        _run_file(file, work, url, settings, concurrency, display)
    else:
        given = [(entry, _request(entry, params, chat)) for entry in map(Entry, prompts or ())]
        requests = [_unless_error(request) for _, request in given]
        with _connect(url, settings) as connection:
            if len(given) == 1 and not as_json:
                with connection.stream(requests[0]) as stream:
                    display.show_stream(given[0][0], stream, continues_prompt=not chat)
            else:
                with OrderedRun(connection, given, concurrency) as results:
                    for entry, result in results:
                        display.show(entry, result)
    if display.failures:
        raise invalid(f"{display.failures:,} of the prompts failed.")


def _run_file(
    file: Path,
    work: Iterator[tuple[Entry, Work]],
    url: str | None,
    settings: ClusterSettings,
    concurrency: int,
    display: OutputDisplay,
) -> None:
    # No cluster starts until a line needs one.
    for first in work:
        if not isinstance(first[1], RelayError):
            break
        display.show(first[0], first[1])
    else:
        if display.failures:
            return
        raise invalid(f"{file} has no prompts. Put one on each line.")
    total = count_entries(file)
    with (
        _connect(url, settings) as connection,
        PromptProgress(total and total - display.failures) as progress,
        OrderedRun(connection, itertools.chain([first], work), concurrency, progress.count_one) as results,
    ):
        for entry, result in results:
            if isinstance(result, RelayError) and result.reason is Reason.UNAUTHENTICATED:
                raise result  # every line would fail alike
            with progress.hidden_for_output(on_stderr=isinstance(result, RelayError)):
                display.show(entry, result)
            if isinstance(result, RelayError) and result.reason is Reason.NOT_SERVING:
                _check_still_serving(connection, entry)


def _check_still_serving(connection: BlockingConnection, entry: Entry) -> None:
    with contextlib.suppress(RelayError):
        # Unlike the status, this needs no admin key.
        health = run(
            connection.call(
                lambda to: health_pb2_grpc.HealthStub(to.channel).Check, health_pb2.HealthCheckRequest()
            )
        )
        if health.status == health.SERVING:
            return
    raise RelayError(Reason.NOT_SERVING, f"the cluster is not serving, so the run ends at line {entry.line}.")


def chosen_url(context: typer.Context, url: str | None) -> str | None:
    """Flags win over KVRELAY_* variables, which may be meant for another command."""

    def is_typed(name: str) -> bool:
        source = context.get_parameter_source(name)
        return source is not None and source.name == "COMMANDLINE"

    # `kvrelay generate` has a --seed of its own, for its requests.
    of_requests = ["seed"] if context.command.name == "generate" else []
    flags = [
        flag_of(name)
        for name in ClusterSettings.model_fields
        if is_typed(name) and name not in (*CLIENT_SETTINGS, *of_requests)
    ]
    if flags and is_typed("url"):
        raise invalid(
            f"{', '.join(flags)} would start a cluster, and --url names a running one. Leave one out."
        )
    return None if flags else url


def sampling_params_of_flags(**options: Any) -> SamplingParams:
    """Its errors name flags."""
    try:
        return SamplingParams(**options)
    except RelayError as error:
        name = error.field or ""
        raise invalid(error.message.replace(name, flag_of(name), 1)) from None


def _request(entry: Entry, params: SamplingParams, chat: bool) -> Work:
    if entry.error:
        return entry.error
    prompt = entry.prompt
    if chat and prompt and isinstance(prompt, str):
        prompt = Chat([{"role": "user", "content": prompt}])
    try:
        return generate_request(prompt, params, entry.options)
    except RelayError as error:
        return error


def _unless_error(request: Work) -> Any:
    if isinstance(request, RelayError):
        raise request
    return request


def own_cluster(settings: ClusterSettings) -> EmbeddedCluster:
    refuse_built_engine(settings.model)
    with LoadingDisplay() as loading:
        return EmbeddedCluster(settings, loading)


@contextlib.contextmanager
def _connect(url: str | None, settings: ClusterSettings) -> Iterator[BlockingConnection]:
    with contextlib.ExitStack() as stack:
        if url is None:
            cluster = stack.enter_context(own_cluster(settings))
            connection = BlockingConnection(cluster.grpc_url, cluster.access)
        else:
            connection = BlockingConnection(url, client_access(settings))
        yield stack.enter_context(contextlib.closing(connection))
