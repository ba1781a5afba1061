"""Refuses a model or a parallel layout that no node could run, before the weights are downloaded.

A child process reads the configuration, because that may take torch and transformers' model code.
"""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Iterable
from pathlib import Path

from kvrelay.launch.child import Child, Parent
from kvrelay_common.lora.image import check_fit
from kvrelay_common.lora.peft_folder import PeftFolder, about_adapter, find_adapter
from kvrelay_common.model_overrides import model_folder
from kvrelay_common.parallel import ParallelLayout
from kvrelay_common.settings.cluster import ClusterSettings, ServeSettings
from kvrelay_common.settings.sections import EngineSection
from kvrelay_proto.errors import RelayError, StartupError
from node_runtime.models.lora_targets import fused_support
from node_runtime.models.registry import (
    FusedArchitecture,
    check_quantization,
    is_fused,
    read_config,
    resolve_architecture,
)
from node_runtime.models.shard import Shard
from node_runtime.settings import EngineSettings


def fetch_model(settings: ClusterSettings, weights: bool = True) -> Path:
    return model_folder(settings, weights=weights, preflight=functools.partial(check_model, settings))


def check_model(settings: ClusterSettings, folder: Path) -> None:
    if settings.backend != "native":
        return
    engine = {name: getattr(settings, name) for name in ("device", "quantization", "kv_cache_dtype")}
    on_ray = isinstance(settings, ServeSettings) and settings.ray_address
    child = Child(__name__, {"folder": str(folder), "engine": engine, "is_local": not on_ray})
    try:
        # If the child merely fails, the node is left to say why.
        refusals = [report["error"] for report in child.reports() if "error" in report]
    finally:
        child.stop()
    if refusals:
        raise StartupError(refusals[0])


def check_layout(folder: Path, layout: ParallelLayout, flags: str = "") -> None:
    """`flags` are those with which the user asked for the layout."""
    layout.check_hosts()
    if layout == ParallelLayout():
        return
    flags = flags or f"the layout {layout}"
    if not is_fused(folder):
        raise StartupError(
            f"{flags} cannot be used, because only fused models (see docs/reference/models.md) can be "
            "divided. Leave it out, and add nodes for more replicas."
        )
    config = read_config(folder)
    try:
        Shard.in_layout(config, layout)
    except StartupError as error:
        raise StartupError(f"{flags} cannot be used: {error}") from None


def check_layouts(
    settings: ClusterSettings, roles: Iterable[str] = ("prompt", "decode"), folder: Path | None = None
) -> None:
    """Without a `folder`, it blocks while it fetches the model's small files."""
    for role in roles:
        if (layout := settings.layout_of(role)) != ParallelLayout():
            folder = folder or model_folder(settings, weights=False)
            check_layout(folder, layout, settings.layout_flags(role))


def check_adapters(settings: ClusterSettings, folder: Path) -> None:
    """Refuses --lora-modules that no node could run. Only its nodes know a generic model's targets."""
    if not (settings.enable_lora and settings.lora_modules and is_fused(folder)):
        return
    support = fused_support(folder, EngineSettings(**settings.values_of(EngineSection)))
    try:
        for name, path in settings.lora_modules.items():
            with about_adapter(name, path):
                check_fit(PeftFolder(find_adapter(path, settings.download_dir)).modules(), support)
    except RelayError as error:
        raise StartupError(f"--lora-modules: {error}") from None


def _gpu_obstacle(name: str) -> str | None:
    import torch

    if not torch.cuda.is_available():
        return None
    from node_runtime.platforms.cuda.device import cuda_quantization_obstacle

    return cuda_quantization_obstacle(name, torch.device("cuda"))


def _check_device(folder: Path, settings: EngineSettings, is_local: bool) -> None:
    architecture = resolve_architecture(folder, settings)
    if settings.device.startswith("npu"):
        from node_runtime.platforms.npu.limits import check_npu_model, npu_quantization_obstacle

        check_npu_model(architecture.config)
        check_quantization(architecture, settings, "npu", npu_quantization_obstacle)
    elif is_local and settings.device != "cpu":
        check_quantization(architecture, settings, "cuda", _gpu_obstacle)
    if not isinstance(architecture, FusedArchitecture):
        import torch

        from node_runtime.models.transformers.loading import trial_without_weights

        trial_without_weights(architecture, torch.bfloat16)


def main() -> None:
    parent = Parent()
    parent.when_gone(lambda: os._exit(0))
    gc.disable()  # the process only imports, reads a file and exits

    try:
        _check_device(
            Path(parent.orders["folder"]),
            EngineSettings(**parent.orders["engine"]),
            parent.orders["is_local"],
        )
    except StartupError as error:
        parent.report(error=str(error))
    os._exit(0)


if __name__ == "__main__":
    main()
