"""`kvrelay serve` with every guard on, and each of our clients."""

import dataclasses
import json
import signal
import ssl
import threading
from types import SimpleNamespace

import openai
import psutil
import pytest

from kvrelay import LLM, AsyncClient, Client
from kvrelay.adapters.llm_engine import INVALID_ID, LLMEngine
from kvrelay_proto.errors import Reason, RelayError
from tests.integration.adapters.llm_engines import BLOCKS, Pair, attached, fails
from tests.support.commands import Background, kvrelay
from tests.support.in_process import refused
from tests.support.tiny_models import tiny_model

SECRETS = {
    "KVRELAY_CLUSTER_TOKEN": "t0ken-3f9",
    "KVRELAY_API_KEY": "ap1-77c",
    "KVRELAY_ADMIN_KEY": "adm1n-b41",
}
TOKEN, API_KEY, ADMIN_KEY = SECRETS.values()
WRONG_KEY = "wr0ng-e02"
PROMPT = "the confidential xylophone merger"


@pytest.fixture(scope="module")
def served(certs):
    """Whatever the module's tests do, the log at its most talkative must then hold no secret or prompt."""
    with Background(
        *("serve", tiny_model(), "--device", "cpu", "--port", 0, "--grpc-port", 0, "--kv-blocks", 64),
        *("--split", "always", "--kv-transport", "tcp", "--tls-dir", certs, "--log-level", "debug"),
        *("--cluster-token", TOKEN, "--api-key", API_KEY, "--admin-key", ADMIN_KEY),
    ) as server:
        url, grpc_address = server.read_until(r"at (https://\S+), and over gRPC at (\S+)\.\n").groups()
        reader = threading.Thread(target=lambda: setattr(server, "rest", server.process.stderr.read()))
        reader.start()
        try:
            ca_file = str(certs / "ca.pem")
            yield SimpleNamespace(url=url, grpc=grpc_address, ca_file=ca_file, pid=server.process.pid)
        finally:
            server.process.send_signal(signal.SIGINT)
            reader.join()
    log = server.log + server.rest
    assert "over tcp" in log
    assert not [each for each in (*SECRETS.values(), WRONG_KEY, "xylophone") if each in log], log


def test_the_client_presents_each_key_to_its_own_calls(served, monkeypatch):
    for url in (served.url, f"grpcs://{served.grpc}", served.grpc):
        with Client(url, api_key=API_KEY, admin_key=ADMIN_KEY, ssl_ca_certs=served.ca_file) as client:
            output = client.generate(PROMPT, max_tokens=3, ignore_eos=True)
            assert len(output.outputs[0].token_ids) == 3 and output.route.prompt_node
            assert list(client.stream(PROMPT, max_tokens=3))
            client.release_prefix(client.preload_prefix(PROMPT * 3))
            with refused(Reason.TOO_LONG):
                client.generate(PROMPT * 500)
            status = json.dumps(client.status())
            assert "decode-0" in status and not any(secret in status for secret in SECRETS.values())
    for url in (served.url, f"grpcs://{served.grpc}"):
        with refused(Reason.UNAUTHENTICATED, "--ssl-ca-certs"), Client(url, api_key=API_KEY) as client:
            client.model_info()
    for url in (served.url.replace("https", "http"), f"grpc://{served.grpc}"):
        with refused(Reason.NOT_SERVING, "https://"), Client(url, api_key=API_KEY) as client:
            client.model_info()

    monkeypatch.setenv("KVRELAY_SSL_CA_CERTS", served.ca_file)
    for key, fault in ((None, "missing"), (WRONG_KEY, "wrong")):
        with (
            Client(served.url, api_key=key) as client,
            refused(Reason.UNAUTHENTICATED, f"API key is {fault}"),
        ):
            client.generate(PROMPT)
    monkeypatch.setenv("KVRELAY_API_KEY", API_KEY)
    with Client(served.url) as client:
        assert client.tokenize(PROMPT)
        with refused(Reason.UNAUTHENTICATED, "admin key is missing"):
            client.status()


async def test_the_async_client_and_llm_present_keys(served):
    access = {"api_key": API_KEY, "admin_key": ADMIN_KEY, "ssl_ca_certs": served.ca_file}
    async with AsyncClient(served.url, **access) as client:
        assert [chunk async for chunk in client.stream(PROMPT, max_tokens=2)]
        assert (await client.status())["serving"]
    async with AsyncClient(served.url, ssl_ca_certs=served.ca_file) as client:
        with refused(Reason.UNAUTHENTICATED):
            await client.generate(PROMPT)
    with LLM(url=served.url, **access) as llm:
        assert llm.generate(PROMPT, max_tokens=2, use_tqdm=False).outputs[0].token_ids
    with pytest.raises(RelayError, match="printable ASCII") as caught:
        Client(served.url, api_key="hunter2\0")
    assert "hunter2" not in str(caught.value)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openais_client_works_over_https(served):
    http = openai.DefaultHttpxClient(
        verify=ssl.create_default_context(cafile=served.ca_file), trust_env=False
    )
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key=API_KEY, http_client=http) as client:
        request = {"model": client.models.list().data[0].id, "prompt": PROMPT, "max_tokens": 2}
        assert client.completions.create(**request).usage.completion_tokens
        with pytest.raises(openai.BadRequestError):
            client.completions.create(**request, temperature=-1)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key=WRONG_KEY).completions.create(**request)


def test_commands_take_keys_as_flags_and_variables(served, certs):
    at = ("--url", served.url, "--ssl-ca-certs", served.ca_file)
    result = kvrelay("status", *at)
    assert result.returncode == 1 and "--admin-key" in result.stderr
    assert "decode-0" in kvrelay("status", *at, "--admin-key", ADMIN_KEY).stdout
    result = kvrelay("prefix", "list", "--url", served.url, KVRELAY_TLS_DIR=str(certs), **SECRETS)
    assert "No prefix" in result.stdout
    result = kvrelay("generate", PROMPT, *at, "--api-key", API_KEY, "--max-tokens", 2, "--json")
    assert json.loads(result.stdout)["token_ids"]


def test_llm_engines_host_attach_and_link_with_the_token_and_tls(served, certs, monkeypatch):
    with Client(served.url, api_key=API_KEY, admin_key=ADMIN_KEY, ssl_ca_certs=served.ca_file) as client:
        (node,) = (each for each in client.status()["nodes"] if each["role"] == "decode")
        expected = client.generate([5] * 40, max_tokens=2, ignore_eos=True).outputs[0].token_ids
    hosted = {"llm.Role": "Prompt", BLOCKS: 16, "kvrelay.Device": "cpu"}
    with fails("PARAM_INVALID", "kvrelay.ClusterToken"):
        exposed = {"llm.ClusterInfo": {"listen_ip_info": [{"ip": "0.0.0.0", "port": 0}]}}
        LLMEngine(1).LLMEngineInitialize([tiny_model()], hosted | exposed)

    monkeypatch.setenv("KVRELAY_TLS_DIR", str(certs))
    with LLMEngine(1) as prompter:
        prompter.LLMEngineInitialize([tiny_model()], hosted | {"kvrelay.ClusterToken": TOKEN})
        with fails("FAILED", "cluster token is missing"):
            attached("{}:{}".format(*prompter.listen_ip_infos[0]), "Prompt")
        monkeypatch.setenv("KVRELAY_CLUSTER_TOKEN", TOKEN)
        with attached(f"{node['host']}:{node['port']}", "Decoder", {BLOCKS: 8}) as decoder:
            first = Pair(prompter, decoder).seat(1, [5] * 40, 0)
            second = decoder.RunDecoder([1, INVALID_ID, INVALID_ID], [first, 0, 0]).token_ids[0]
    assert [first, second] == expected


def test_no_secret_is_in_a_childs_command_line_or_in_the_help(served):
    children = psutil.Process(served.pid).children(recursive=True)
    shown = kvrelay("serve", "--help", **SECRETS).stdout + str([child.cmdline() for child in children])
    assert len(children) >= 2 and "--cluster-token" in shown
    assert not any(secret in shown for secret in SECRETS.values())


def test_llm_reaches_its_own_cluster_whatever_name_the_certificate_has(certs, monkeypatch):
    monkeypatch.setenv("KVRELAY_API_KEY", API_KEY)
    files = {"ssl_certfile": certs / "member.pem", "ssl_keyfile": certs / "member-key.pem"}
    with LLM(tiny_model(), device="cpu", prompt_nodes=0, kv_blocks=64, **files) as llm:
        assert llm.url.startswith("https://")
        assert llm.generate(PROMPT, max_tokens=2, use_tqdm=False).outputs[0].token_ids
        unkeyed = dataclasses.replace(llm._cluster.access, api_key=None)
        with (
            Client._with_access(llm._cluster.grpc_url, unkeyed) as client,
            refused(Reason.UNAUTHENTICATED),
        ):
            client.model_info()
