import pytest

from tests.support.agent_protocols import agent_tokenizer
from tests.support.scripted import ScriptedServer


@pytest.fixture(scope="module")
def scripted():
    server = ScriptedServer(agent_tokenizer())
    yield server
    server.close()


@pytest.fixture
def server(scripted):
    scripted.runner.reset()
    return scripted


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
