from __future__ import annotations

import grpc
import openai
import pytest

from kvrelay_proto.v1 import inference_pb2_grpc
from tests.support.model_tokenizers import model_tokenizer
from tests.support.scripted import ScriptedServer


@pytest.fixture(scope="module")
def serve():
    """Gives the scripted server for a style of model, with its runner reset."""
    servers: dict[str, ScriptedServer] = {}

    def get(style: str) -> ScriptedServer:
        if style not in servers:
            servers[style] = ScriptedServer(model_tokenizer(style))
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
