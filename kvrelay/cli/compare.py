"""`kvrelay compare`."""

from __future__ import annotations

import asyncio
import dataclasses
import json
import os
import platform
import signal
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvrelay.cli.tables import as_text, output_console, table
from kvrelay.launch.display import console
from kvrelay.launch.requirements import PLOT
from kvrelay_common.settings.cluster import DEFAULT_MODEL, read_settings
from kvrelay_proto.errors import Reason, RelayError

if TYPE_CHECKING:
    from kvrelay.tools.bench.peers.comparison import PeerComparison
    from kvrelay.tools.bench.peers.servers import ServerSpec

# Each column's heading, and the test and detail that it shows.
_COLUMNS = {
    "Decode/s": ("decode", "tokens_per_s"),
    "Prefill/s": ("prefill", "tokens_per_s"),
    "Clients/s": ("clients", "tokens_per_s"),
    "Worst gap, ms": ("gap", "worst_gap_ms"),
    "Median gap, ms": ("gap", "median_gap_ms"),
    "Long prompt, ms": ("gap", "first_token_ms"),
}


def _file(text: str) -> Any:
    return typer.Option(help=text, exists=True, dir_okay=False)


def compare(
    servers: Annotated[
        list[str] | None,
        typer.Argument(help="Such as kvrelay, kvrelay-split or vllm-chunked. Default: all that can be run."),
    ] = None,
    vllm: Annotated[Path | None, _file("A Python that has vLLM's CPU build.")] = None,
    transformers: Annotated[Path | None, _file("A Python that has transformers' serving extra.")] = None,
    llama_cpp: Annotated[Path | None, _file("A Python that has llama-cpp-python's server.")] = None,
    gguf: Annotated[
        list[Path] | None, _file("The model for llama-cpp-python. Give it for each file.")
    ] = None,
    model: Annotated[str, typer.Option(help="A Hugging Face name or a folder.")] = DEFAULT_MODEL,
    dtype: Annotated[str, typer.Option(help="For every server but llama-cpp-python.")] = "float32",
    quantization: Annotated[
        str | None, typer.Option(help="Adds a row for kvrelay with such weights, as in kvrelay-int4.")
    ] = None,
    tests: Annotated[str, typer.Option(help="Which to run.")] = "decode,prefill,clients,gap",
    repeats: Annotated[int, typer.Option(min=1, max=100, help="Each figure is the median of this many.")] = 3,
    chunk_tokens: Annotated[int, typer.Option(min=16, help="A step's tokens in the chunked rows.")] = 64,
    compile_vllm: Annotated[bool, typer.Option("--compile-vllm", help="It then starts in minutes.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Tiny sizes, to see that all servers work.")] = False,
    patience: Annotated[int, typer.Option(min=1, help="Seconds for a start, and for each run.")] = 300,
    output: Annotated[
        Path, typer.Option(file_okay=False, help="The folder for results.json, results.png and the logs.")
    ] = Path("comparison"),
) -> None:
    """Measure kvrelay and its peers on this machine's CPU, one after another."""
    import uvloop

    from kvrelay.tools.bench.peers.comparison import PeerComparison
    from kvrelay.tools.bench.peers.measures import QUICK_SIZES, TESTS, PeerSizes
    from kvrelay.tools.bench.peers.servers import ServerSpecs
    from kvrelay_common.model_files import resolve_model

    if bool(llama_cpp) != bool(gguf):
        raise _bad("--llama-cpp and --gguf need each other.")
    if len({file.stem for file in gguf or ()}) < len(gguf or ()):
        raise _bad("each --gguf names a row, so the files need different names.")
    chosen_tests = _among(tests.replace(",", " ").split(), list(TESTS), "test")
    sizes, dtype = QUICK_SIZES if quick else PeerSizes(), read_settings(dtype=dtype).dtype
    known_specs = ServerSpecs(
        resolve_model(model), "float32" if dtype == "auto" else dtype, sizes.context, chunk_tokens
    )
    known = [
        *known_specs.kvrelay(read_settings(quantization=quantization).quantization),
        *(known_specs.vllm(vllm.absolute(), compile_vllm) if vllm else ()),
        *(known_specs.transformers(transformers.absolute()) if transformers else ()),
        *(known_specs.llama_cpp(llama_cpp.absolute(), gguf) if llama_cpp and gguf else ()),
    ]
    specs = _choose(known, servers or (), chosen_tests)
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _bad(f"cannot make {output}: {error.strerror}. Give another --output.") from None

    comparison = PeerComparison(sizes, repeats, patience, output, lambda stage: console.print(as_text(stage)))
    settings = {
        "model": model,
        "dtype": known_specs.dtype,
        "repeats": repeats,
        "sizes": dataclasses.asdict(sizes),
    }
    settings["openmp"] = {name: value for name, value in os.environ.items() if name.startswith("OMP_")}

    async def measure() -> None:
        task = asyncio.current_task()
        assert task
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the servers do not get these
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        for spec in specs:
            await comparison.add(spec)
            _save(comparison, settings, output / "results.json")

    try:
        uvloop.run(measure())
    except asyncio.CancelledError:
        raise typer.Abort from None
    _report(comparison, output)
    if any(record.failures for record in comparison.records):
        raise typer.Exit(1)


def _choose(known: list[ServerSpec], servers: Sequence[str], tests: list[str]) -> list[ServerSpec]:
    names = _among(
        servers, [each.name for each in known], "server", " A peer needs its flag, such as --vllm."
    )
    narrowed = (
        dataclasses.replace(each, tests=tuple(test for test in each.tests if test in tests)) for each in known
    )
    if not (specs := [each for each in narrowed if each.name in names and each.tests]):
        raise _bad("none of these servers takes any of these tests. Leave --tests out.")
    return specs


def _among(asked: Sequence[str], known: list[str], kind: str, hint: str = "") -> list[str]:
    """Asking for none is asking for all."""
    by_lower_case = {name.lower(): name for name in known}
    for name in asked:
        if name.lower() not in by_lower_case:
            raise _bad(f"there is no {kind} {name!r}. Choose from {', '.join(known)}.{hint}")
    return [by_lower_case[name.lower()] for name in asked] or known


def _save(comparison: PeerComparison, settings: dict[str, Any], path: Path) -> None:
    from kvrelay.tools.bench.figures import results

    saved = results(comparison.figures, settings, platform.processor() or platform.machine())
    saved["servers"] = [dataclasses.asdict(record) for record in comparison.records]
    path.write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")


def _report(comparison: PeerComparison, folder: Path) -> None:
    found = {figure.name: figure.details for figure in comparison.figures}
    rows, notes = [], []
    texts = Counter(record.greedy_text for record in comparison.records if record.greedy_text is not None)
    for record in comparison.records:
        values = [found.get(f"{record.name}/{test}", {}).get(detail) for test, detail in _COLUMNS.values()]
        cells = ["-" if value is None else f"{value:,.1f}" for value in (record.start_seconds, *values)]
        rows.append([record.name, record.version or "-", record.description, *cells])
        for stage, reason in record.failures.items():
            notes.append(f"{record.name} failed in {stage}: {reason} See {folder / record.name}.log")
        if record.greedy_text is not None and record.greedy_text != texts.most_common(1)[0][0]:
            notes.append(f"{record.name} answers the check's prompt differently: {record.greedy_text!r}")
    terminal = output_console()
    terminal.print(table(["Server", "Version", "Settings", "Start, s", *_COLUMNS], rows))
    if not PLOT.installed:
        notes.append(f"No plot was drawn, because that needs {PLOT.library}. {PLOT.advice}")
    elif comparison.figures:
        from kvrelay.tools.bench.peers.plot import draw

        draw(comparison.figures, folder / "results.png")
    for note in notes:
        terminal.print(as_text(note))


def _bad(message: str) -> RelayError:
    return RelayError(Reason.BAD_REQUEST, message)
