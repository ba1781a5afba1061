"""A model that cannot run is refused before its weights are downloaded."""

import json
import os
import subprocess
import sys

import pytest

from kvrelay.launch.preflight import check_model
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import StartupError
from tests.support.small_hub import MODEL, TOKEN, SmallHub
from tests.support.tiny_models import tiny_model


def test_serve_refuses_a_state_space_model_without_fetching_its_weights(tmp_path):
    with SmallHub(tiny_model()) as hub:
        config = {"model_type": "mamba", "architectures": ["MambaForCausalLM"], "state_size": 16}
        hub.files["config.json"] = json.dumps(config).encode()
        variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HUB_CACHE": str(tmp_path)}
        result = subprocess.run(
            [sys.executable, "-m", "kvrelay", "serve", MODEL, "--port", "0", "--grpc-port", "0"],
            env=os.environ | variables | {"HF_HUB_OFFLINE": "0"},
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert result.returncode == 1
    assert "MambaForCausalLM" in result.stderr and "state-space" in result.stderr
    fetched = {path.rpartition("/")[2] for _, path in hub.requests}
    assert "config.json" in fetched and "model.safetensors" not in fetched


def test_a_format_that_the_device_lacks_is_refused_from_the_small_files(tmp_path):
    (tmp_path / "config.json").write_bytes((tiny_model() / "config.json").read_bytes())
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with pytest.raises(StartupError, match="FP8-STATIC cannot run on npu: an NPU has no FP8 dtype"):
        check_model(read_settings(device="npu"), tmp_path)
