"""--hf-overrides, --tokenizer and --download-dir."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from kvrelay_common.model_files import config_fingerprint, tokenizer_fingerprint
from kvrelay_common.model_overrides import model_folder, overridden_config
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import StartupError
from tests.support.small_hub import MODEL, TOKEN, SmallHub
from tests.support.tiny_models import tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0}
OLDER = {"rope_theta": 5.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
NEWER = {"rope_parameters": {"rope_theta": 5.0, "rope_type": "linear", "factor": 2.0}}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_either_name_of_rope_replaces_the_files_own_and_keeps_its_theta(key):
    assert overridden_config(OLDER, {key: YARN}) == {"rope_theta": 5.0, "rope_scaling": YARN}
    assert overridden_config(NEWER, {key: YARN}) == {"rope_parameters": {"rope_theta": 5.0, **YARN}}
    assert overridden_config(OLDER, {key: {**YARN, "rope_theta": 9}})["rope_theta"] == 9
    assert overridden_config(NEWER, {key: None, "rope_theta": 9})["rope_parameters"] == {
        "rope_theta": 9,
        "rope_type": "default",
    }
    nested = overridden_config({"text_config": {"kept": 1, **OLDER}}, {"text_config": {key: YARN}})
    assert nested == {"text_config": {"kept": 1, "rope_theta": 5.0, "rope_scaling": YARN}}


def test_overrides_change_the_models_identity_and_not_its_files(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    before = {path: path.read_bytes() for path in model.iterdir()}
    (other := tmp_path / "tokenizer").mkdir()
    shutil.copy(model / "tokenizer.json", other)
    settings = read_settings(model=str(model), hf_overrides={"rope_theta": 5}, tokenizer=other)
    folder = model_folder(settings)
    assert json.loads((folder / "config.json").read_text())["rope_theta"] == 5
    assert config_fingerprint(folder) != config_fingerprint(model)
    assert tokenizer_fingerprint(folder) == tokenizer_fingerprint(other) != tokenizer_fingerprint(model)
    assert before == {path: path.read_bytes() for path in model.iterdir()}
    assert model_folder(settings) == folder
    assert model_folder(read_settings(model=str(model), tokenizer=str(model))) == model

    shutil.copy(model / "tokenizer_config.json", other)
    assert tokenizer_fingerprint(model_folder(settings)) == tokenizer_fingerprint(model)
    with pytest.raises(StartupError, match=r"has no tokenizer\.json"):
        model_folder(settings.replace(tokenizer=str(tmp_path)))


def test_a_model_and_a_tokenizer_from_the_hub_go_to_the_download_folder(tmp_path):
    program = f"""
from kvrelay_common.model_overrides import model_folder
from kvrelay_common.settings.cluster import read_settings
for model in ({str(tiny_model())!r}, {MODEL!r}):
    settings = read_settings(model=model, tokenizer={MODEL!r}, download_dir={str(tmp_path / "d")!r})
    folder = model_folder(settings)
    print(*((folder / name).resolve() for name in ("tokenizer.json", "model.safetensors")))
"""
    with SmallHub(tiny_model()) as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HUB_CACHE": str(tmp_path / "usual")}
        run = subprocess.run(
            [sys.executable, "-c", program], env=os.environ | variables, capture_output=True, text=True
        )
    downloaded = [path.startswith(f"{tmp_path}/d/") for path in run.stdout.split()]
    assert downloaded == [True, False, True, True], run.stderr
    assert not (tmp_path / "usual").exists()
