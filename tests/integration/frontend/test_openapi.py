"""/version, and /openapi.json against what the routes really take and give."""

import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI

import kvrelay
from tests.support.agent_protocols import CITY, THOUGHT, agent_tokenizer, written_call
from tests.support.http_calls import HELLO, call
from tests.support.scripted import ScriptedServer

FUNCTION = {"name": "weather", "parameters": CITY}
LOGPROBS = {"prompt_logprobs": 1, "return_token_ids": True}
REQUESTS = {
    "/version": None,
    "/openapi.json": None,
    "/v1/models": None,
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [5]},
    "/v1/completions": {"prompt": "a", "logprobs": 1, "echo": True, **LOGPROBS},
    "/v1/chat/completions": {
        "messages": HELLO,
        "tools": [{"type": "function", "function": FUNCTION}],
        "logprobs": True,
        **LOGPROBS,
    },
    "/v1/responses": {
        "input": HELLO,
        "tools": [{"type": "function", **FUNCTION}, {"type": "custom", "name": "patch"}],
        "include": ["reasoning.encrypted_content"],
    },
    "/v1/responses/input_tokens": {"input": "Hello"},
    "/v1/messages": {
        "messages": HELLO,
        "system": "Be brief.",
        "tools": [{"name": "weather", "input_schema": CITY}],
        "thinking": {"type": "adaptive"},
    },
    "/v1/messages/count_tokens": {"messages": HELLO},
}


def closed(schema):
    """The schema with no room for members that it does not describe."""
    if isinstance(schema, list):
        return [closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    limit = (
        {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    )
    return {name: closed(value) for name, value in schema.items()} | limit


def check(document, part, value):
    schema = part["content"]["application/json"]["schema"]
    assert schema.keys() & {"$ref", "properties"}
    jsonschema.Draft202012Validator(closed(schema | {"components": document["components"]})).validate(value)


def check_route(document, url, path, body):
    operation = document["paths"][path]["get" if body is None else "post"]
    reply = call(url, path, body)
    check(
        document, operation["responses"].get(str(reply.status), operation["responses"]["default"]), reply.json
    )
    return operation, reply


@pytest.fixture(scope="module")
def server():
    server = ScriptedServer(agent_tokenizer())
    server.runner.say(
        f"{THOUGHT}Wait.{written_call('weather', city='Oslo')}{written_call('patch', input='a')}"
    )
    yield server
    server.close()


def test_the_version_is_the_package_s(server):
    assert call(server.url, "/version").json == {"version": kvrelay.__version__}


@pytest.mark.parametrize("path", REQUESTS)
def test_bodies_replies_and_errors_fit_their_schemas(server, path):
    document, body = call(server.url, "/openapi.json").json, REQUESTS[path]
    operation, reply = check_route(document, server.url, path, body)
    assert reply.status == 200 and operation["summary"]
    if body is not None:
        check(document, operation["requestBody"], body)
        assert check_route(document, server.url, path, body | {"model": "other"})[1].status == 404


def test_a_cluster_describes_its_operations_too(tiny_cluster):
    tiny_cluster.greedy([5, 6, 7], 2)
    document = call(tiny_cluster.url, "/openapi.json").json
    OpenAPI.model_validate(document)
    for path in ("/health", "/admin/status", "/admin/prefixes", "/admin/requests", "/admin/holders"):
        assert check_route(document, tiny_cluster.url, path, None)[1].status == 200
    assert check_route(document, tiny_cluster.url, "/admin/scale", {"prompt": "many"})[1].status == 400
    for path, operations in document["paths"].items():
        for operation in operations.values():
            for content in operation["responses"]["200"]["content"].values():
                assert (
                    content["schema"].keys() & {"$ref", "properties"} or content["schema"]["type"] == "string"
                ), path
