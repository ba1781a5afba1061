"""Judges a model by its configuration, with a node's own checks. Run as a module, it is doctor's child."""

from __future__ import annotations

import dataclasses
import functools
import gc
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from kvrelay.launch.child import Parent
from kvrelay.launch.placement import engine_settings
from kvrelay.tools.doctor.findings import Finding, ModelReport, sentence
from kvrelay.tools.doctor.model_devices import KINDS, Card, find_devices
from kvrelay.tools.doctor.model_sizes import Architecture, RankSizes, rank_sizes
from kvrelay.tools.doctor.model_source import CONFIG
from kvrelay.tools.doctor.tokenizer_check import check_tokenizer
from kvrelay.tools.gpus import WORKING_BYTES
from kvrelay_common.model_files import read_config
from kvrelay_common.parallel import ParallelLayout
from kvrelay_common.settings.cluster import ClusterSettings, read_settings
from kvrelay_common.settings.sections import layout_values
from kvrelay_proto.errors import StartupError
from node_runtime.hardware.npu_probe import check_npu_settings
from node_runtime.models.quantization.schemes import MODELOPT_CONFIG
from node_runtime.models.registry import FusedArchitecture, check_quantization, resolve_architecture
from node_runtime.platforms.base import Device
from node_runtime.worker import limits

# What a rank holds beside its weights and its pool: the driver's context, graphs and a step's work.
# A node measures it. The first is what the shipped H100 profiles leave, at the default size of a step.
_WORKING_BYTES = {"fused": WORKING_BYTES, "generic": 7 << 30}
# Without --max-model-len, a layout must have room for a sequence of this length.
_USEFUL_TOKENS = 8192
_ONE_RANK = ParallelLayout()
_MOST_RANKS = 64
_NAMED_FORMAT = re.compile(r"-(NVFP4|MXFP[48]|FP[48]|AWQ|GPTQ|INT[48])(_config\.json)?$", re.IGNORECASE)


def judge_model(folder: Path, settings: ClusterSettings) -> ModelReport:
    devices, cards = find_devices(settings)
    try:
        architecture = resolve_architecture(folder)
        _check_name(folder, settings)
        limits.longest_sequence(engine_settings(settings, "cpu"), architecture.config)
        tokenizer = check_tokenizer(folder)
    except StartupError as error:
        return ModelReport.refusing(
            _as_given(error, folder, settings), *_unquantised(folder, settings, devices)
        )
    findings = [Finding("model", "configuration", True, _summary(architecture)), tokenizer]
    figures: dict[str, Any] = {"model_type": architecture.config.model_type, "devices": {}, "cards": {}}
    targets, verdicts = {}, {}
    for kind in KINDS:
        try:
            targets[kind] = target = _Target(folder, settings, kind, devices[kind])
            verdicts[kind] = Finding("devices", kind, True, target.describe())
            figures["devices"][kind] = target.figures()
        except StartupError as error:
            verdicts[kind] = Finding("devices", kind, False, sentence(error))
            figures["devices"][kind] = None
    findings += verdicts.values()
    layouts = []
    for card in cards:
        runs, on_card = card.kind in targets, targets.get(card.kind)
        if not runs and "cpu" in targets:  # only kernels are lacking, so the memory is still worth knowing
            in_card_dtype = settings.replace(dtype=_dtype(architecture, settings, devices[card.kind]))
            on_card = _Target(folder, in_card_dtype, "cpu", devices["cpu"])
        if on_card:
            layout, figures["cards"][card.name] = on_card.on_cards(card, runs)
            layouts.append(layout)
    findings += layouts
    if settings.device == "auto":
        deciding = list(verdicts.values())
    elif verdicts[settings.device].ok and layouts:
        deciding = layouts
    else:
        deciding = [verdicts[settings.device]]
    return ModelReport(findings, None if any(each.ok for each in deciding) else deciding[0].detail, figures)


class _Target:
    """A model on one kind of device. Building it raises the StartupError that a node would."""

    def __init__(self, folder: Path, settings: ClusterSettings, kind: str, device: Device) -> None:
        speculative = settings.for_pool("decode").speculative_config  # the pools' layouts may rule out MTP
        self._engine = engine = engine_settings(settings, kind).replace(speculative_config=speculative)
        self._asked = sorted(
            set(map(settings.layout_of, ("prompt", "decode"))), key=lambda each: (each.ranks, str(each))
        )
        if kind == "npu":
            check_npu_settings(engine.dtype, engine.block_size, engine.enforce_eager)
        largest = engine.replace(**layout_values(self._asked[-1]))
        self._architecture = architecture = resolve_architecture(folder, largest)
        device.check_model(architecture.config)
        check_quantization(architecture, engine, device.torch_device, device.quantization_obstacle)
        self._dtype = _dtype(architecture, settings, device)
        self._path = "fused" if isinstance(architecture, FusedArchitecture) else "generic"
        self._sizes = functools.cache(self._rank_sizes)
        for layout in self._asked:
            layout.check_hosts()
            self._sizes(layout)

    def describe(self) -> str:
        whole = self._sizes(_ONE_RANK)
        fused = self._architecture if isinstance(self._architecture, FusedArchitecture) else None
        quantization = fused and fused.quantization(self._engine.quantization)
        dtype = f"{self._dtype} with {quantization.name.upper()} weights" if quantization else self._dtype
        text = f"{self._path} path, in {dtype}. Weights: {_in_units(whole.weight_bytes)}"
        text += f", of which {_in_units(whole.mtp_bytes)} for the MTP head. " if whole.mtp_bytes else ". "
        if not whole.cache:
            return text + "Its attention and cache are known only once a node has tried its weights."
        fixed = f", and {_in_units(size)} a sequence" if (size := whole.cache.sequence_bytes) else ""
        return text + f"Cache: {_in_units(whole.cache.token_bytes)} a token{fixed}."

    def figures(self) -> dict[str, Any]:
        whole = self._sizes(_ONE_RANK)
        return {
            "path": self._path,
            "dtype": self._dtype,
            "weight_bytes": whole.weight_bytes,
            "cache_bytes_per_token": whole.cache and whole.cache.token_bytes,
            "cache_bytes_per_sequence": whole.cache and whole.cache.sequence_bytes,
        }

    def on_cards(self, card: Card, runs: bool) -> tuple[Finding, int | None]:
        """The fewest cards that hold a node, which is None if no allowed number does."""
        positions, allowed = self._architecture.config.max_positions, self._allowed_ranks()
        tokens = self._engine.max_model_len or min(positions, _USEFUL_TOKENS)
        fewest = self._fewest_ranks(card, tokens)
        layout = self._asked[0] if self._asked[-1].ranks > 1 else ParallelLayout(fewest or allowed[-1])
        ranks = layout.ranks
        if not self._holds(card, layout, tokens):
            if fewest:
                fix = f"Use --tensor-parallel-size {fewest}."
            elif self._path == "generic":
                fix = "The generic path cannot divide a model among cards."
            else:
                fix = f"The model allows at most {allowed[-1]} ranks."
            held = f"The weights and a sequence of {tokens:,} tokens do not fit {_cards(ranks)}"
            return Finding("cards", card.name, False, f"{held}. {fix}"), fewest
        sizes, how = (
            self._sizes(layout),
            f"--tensor-parallel-size {ranks}" if ranks == layout.tensor else layout,
        )
        text = f"{_cards(ranks)} a node" + (f" ({how})" if ranks > 1 else "")
        text += f", with {_in_units(sizes.weight_bytes)} of weights and about "
        text += f"{_in_units(self._room(card, layout))} of cache" + (" on each." if ranks > 1 else ".")
        if sizes.cache and not self._holds(card, layout, positions):
            longest = sizes.cache.sizes.tokens_in(self._room(card, layout) // sizes.cache.block_bytes)
            text += f" A sequence can have about {round(longest, -2):,} of the model's {positions:,} tokens"
            text += f", or all on {_cards(more)}." if (more := self._fewest_ranks(card, positions)) else "."
        enough = card.count is None or card.count >= max(each.host_ranks for each in (layout, *self._asked))
        if card.count is not None:
            text += f" This machine has {'' if enough else 'only '}{card.count}."
        if not runs:
            text = f"It does not run on {card.kind}. By memory alone: {text}"
        return Finding("cards", card.name, runs and enough, text), fewest

    def _rank_sizes(self, layout: ParallelLayout) -> RankSizes:
        return rank_sizes(self._architecture, self._engine.replace(**layout_values(layout)), self._dtype)

    def _allowed_ranks(self) -> list[int]:
        config = self._architecture.config
        return list(filter(config.divides_among, range(1, min(config.query_heads, _MOST_RANKS) + 1)))

    def _fewest_ranks(self, card: Card, tokens: int) -> int | None:
        least = self._sizes(_ONE_RANK).weight_bytes / card.memory_bytes
        enough = (ranks for ranks in self._allowed_ranks() if ranks >= least)
        return next((ranks for ranks in enough if self._holds(card, ParallelLayout(ranks), tokens)), None)

    def _room(self, card: Card, layout: ParallelLayout) -> int:
        budget = int(card.memory_bytes * self._engine.gpu_memory_utilization)
        return budget - _WORKING_BYTES[self._path] - self._sizes(layout).weight_bytes

    def _holds(self, card: Card, layout: ParallelLayout, tokens: int) -> bool:
        cache = self._sizes(layout).cache
        return self._room(card, layout) > (cache.sizes.blocks_for(tokens) * cache.block_bytes if cache else 0)


def _dtype(architecture: Architecture, settings: ClusterSettings, device: Device) -> str:
    return (
        device.default_dtype(architecture.config.saved_dtype) if settings.dtype == "auto" else settings.dtype
    )


def _summary(architecture: Architecture) -> str:
    config = architecture.config
    parts = [config.model_type, *([f"{config.layers} layers"] if config.layers else [])]
    if config.moe:
        parts.append(f"{config.moe.top_k} of {config.moe.num_experts} experts")
    return ", ".join([*parts, f"up to {config.max_positions:,} tokens"])


def _check_name(folder: Path, settings: ClusterSettings) -> None:
    """ModelOpt may declare its format only in a file that was left behind when config.json was copied."""
    path = Path(settings.model).expanduser().absolute()
    named = _NAMED_FORMAT.search(path.parent.name if path.name == CONFIG else path.name)
    is_partial_copy = path.exists() and not any(folder.glob("*.safetensors"))
    if named and is_partial_copy and settings.load_format != "dummy" and not _without_scheme(folder):
        raise StartupError(
            f"the model's name says {named[1]}, but its configuration declares no quantisation, so its "
            f"format and size are unknown. Put its {MODELOPT_CONFIG} beside it, or give "
            "its name on the hub."
        )


def _without_scheme(folder: Path) -> dict[str, Any] | None:
    """config.json as a 16-bit copy would have it, or None if the model declares no quantisation."""
    written = read_config(folder)
    levels = [each for each in (written, written.get("text_config")) if isinstance(each, dict)]
    schemes = [level.pop("quantization_config", None) for level in levels]
    return written if any(schemes) or (folder / MODELOPT_CONFIG).exists() else None


def _unquantised(folder: Path, settings: ClusterSettings, devices: dict[str, Device]) -> list[Finding]:
    """If a refused model is quantised, whether its format is all that stands in the way."""
    try:
        if not (written := _without_scheme(folder)):
            return []
    except (StartupError, OSError):
        return []
    with tempfile.TemporaryDirectory(prefix="kvrelay-doctor-") as scratch:
        (Path(scratch) / CONFIG).write_text(json.dumps(written), encoding="utf-8")
        try:
            size = _Target(Path(scratch), settings.replace(dtype="bfloat16"), "cpu", devices["cpu"]).figures()
        except StartupError as error:
            cause = _as_given(error, Path(scratch), settings)
            return [Finding("model", "16-bit copy", False, f"It would be refused too: {cause}")]
    detail = f"It could be served, at least on a CPU, with {_in_units(size['weight_bytes'])} of weights."
    return [Finding("model", "16-bit copy", True, detail)]


def _as_given(error: StartupError, folder: Path, settings: ClusterSettings) -> str:
    """Names the file that the user gave, of which the folder may hold only a copy."""
    is_file = Path(settings.model).expanduser().is_file()
    return str(error).replace(str(folder / CONFIG), settings.model) if is_file else str(error)


def _cards(count: int) -> str:
    return f"{count} card{'' if count == 1 else 's'}"


def _in_units(size: int) -> str:
    unit, shift = ("GiB", 30) if size >> 30 else ("MiB", 20) if size >> 20 else ("KiB", 10)
    return f"{size / 2**shift:,.1f}".removesuffix(".0") + f" {unit}"


def main() -> None:
    parent = Parent()
    parent.when_gone(lambda: os._exit(0))
    gc.disable()  # the process is short, and mostly imports
    settings = read_settings(**parent.orders["settings"])
    parent.report(**dataclasses.asdict(judge_model(Path(parent.orders["folder"]), settings)))


if __name__ == "__main__":
    main()
