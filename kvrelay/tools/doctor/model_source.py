"""Finds the configuration that `kvrelay doctor --model` names, and has a child process judge it."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kvrelay.launch.child import Child
from kvrelay.tools.doctor.findings import Finding, ModelReport
from kvrelay.tools.doctor.watched_child import WatchedChild
from kvrelay_common.model_files import refuse_adapter
from kvrelay_common.model_overrides import model_folder
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import StartupError
from node_runtime.models.quantization.schemes import MODELOPT_CONFIG

CONFIG = "config.json"
_PATIENCE_SECONDS = 120.0


def check_model(settings: ClusterSettings) -> ModelReport:
    if settings.backend != "native":
        raise StartupError(f"--model checks the native backend only. Leave out --backend {settings.backend}.")
    try:
        with configuration_folder(settings) as folder:
            given = settings.model_dump(mode="json", exclude_unset=True)
            child = Child("kvrelay.tools.doctor.model_check", {"folder": str(folder), "settings": given})
            with contextlib.closing(WatchedChild(child, _PATIENCE_SECONDS)) as watched:
                report = watched.next_report()
    except StartupError as error:
        return ModelReport.refusing(error)
    if "exited" in report:
        raise StartupError(
            f"the process that checks the model failed: {report['exited']}. Run: kvrelay doctor"
        )
    return ModelReport([Finding(**each) for each in report["findings"]], report["refusal"], report["figures"])


@contextlib.contextmanager
def configuration_folder(settings: ClusterSettings) -> Iterator[Path]:
    """A folder that has the model's config.json, with --hf-overrides applied. No weights are fetched."""
    path = Path(settings.model).expanduser()
    with tempfile.TemporaryDirectory(prefix="kvrelay-doctor-") as scratch:
        if path.is_file():
            settings = settings.replace(model=str(_folder_for(path, Path(scratch))))
        elif path.suffix == ".json" and not path.exists():
            raise StartupError(f"{path} does not exist. Give the model's {CONFIG}, or its folder.")
        folder = model_folder(settings, weights=False)
        if settings.load_format != "dummy":
            refuse_adapter(folder)
        yield folder


def _folder_for(file: Path, scratch: Path) -> Path:
    """NAME_config.json and NAME_hf_quant_config.json belong together, whichever of them is given."""
    if file.name in (CONFIG, MODELOPT_CONFIG):
        return file.parent
    if file.suffix in (".safetensors", ".bin", ".gguf"):
        raise StartupError(f"{file} holds weights. Give the model's {CONFIG}, or its folder.")
    config = file.with_name(file.name.replace(MODELOPT_CONFIG, CONFIG))
    modelopt = config.with_name(config.name.removesuffix(CONFIG) + MODELOPT_CONFIG)
    try:
        shutil.copyfile(config, scratch / CONFIG)
        if modelopt.is_file():
            shutil.copyfile(modelopt, scratch / MODELOPT_CONFIG)
    except OSError as error:
        raise StartupError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return scratch
