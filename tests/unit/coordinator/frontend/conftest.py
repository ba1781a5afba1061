from __future__ import annotations

import functools
from pathlib import Path

import grpc
import openai
import pytest
from huggingface_hub import snapshot_download

from coordinator.frontend.tokenizer import ModelText
from kvrelay_proto.v1 import inference_pb2_grpc
from tests.support import model_folders
from tests.support.scripted import ScriptedServer

_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEMPLATES = {
    "qwen": model_folders.QWEN_STYLE_TEMPLATE,
    "llama": model_folders.LLAMA_STYLE_TEMPLATE,
    "unknown": model_folders.UNKNOWN_STYLE_TEMPLATE,
    "base": None,
}


@pytest.fixture(scope="session")
def model_text(tmp_path_factory):
    """Loads "smollm", or a generated tokenizer with one of the templates above."""

    @functools.cache
    def load(style: str) -> ModelText:
        if style == "smollm":
            return ModelText(
                Path(snapshot_download(_SMOLLM, allow_patterns=["*config.json", "tokenizer.json"]))
            )
        folder = tmp_path_factory.mktemp(style)
        return ModelText(model_folders.write_sentencepiece_style(folder, _TEMPLATES[style]))

    return load


@pytest.fixture(scope="module")
def serve(model_text):
    """Gives the scripted server for a style of model, with its runner reset."""
    servers: dict[str, ScriptedServer] = {}

    def get(style: str) -> ScriptedServer:
        if style not in servers:
            servers[style] = ScriptedServer(model_text(style))
        servers[style].runner.reset()
        return servers[style]

    yield get
    for each in servers.values():
        each.close()


@pytest.fixture
def server(serve):
    return serve("smollm")


@pytest.fixture
def connect():
    """Makes an official client for anything that has a url."""
    clients = []

    def make(target) -> openai.OpenAI:
        clients.append(openai.OpenAI(base_url=f"{target.url}/v1", api_key="unused", max_retries=0))
        return clients[-1]

    yield make
    for each in clients:
        each.close()


@pytest.fixture
def client(server, connect):
    return connect(server)


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.grpc_address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        yield inference_pb2_grpc.InferenceStub(channel)
