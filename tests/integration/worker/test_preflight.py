"""A model that cannot run is refused before its weights are downloaded."""

import json
import os
import subprocess
import sys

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
