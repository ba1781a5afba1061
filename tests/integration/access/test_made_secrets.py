"""The secrets that kvrelay makes: who finds them, and who is sent them."""

import http.server
import json
import os
import signal
import stat
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import psutil
import pytest

from coordinator.access import Access
from kvrelay import Client
from kvrelay.api.admin_client import AdminClient
from kvrelay.launch.secrets import with_made_secrets
from kvrelay.tools.node_driver import attach_to
from kvrelay_common.credentials import Credentials, PeerAccess
from kvrelay_common.rpc import open_blocking_channel
from kvrelay_common.secret_store import find_secret, local_token, make_secret, own_address, recorded
from kvrelay_common.settings.cluster import ClusterSettings, ServeSettings, read_settings
from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1 import admin_pb2, admin_pb2_grpc, node_pb2, node_pb2_grpc
from tests.support.clusters import wait_until
from tests.support.commands import Background, kvrelay
from tests.support.tiny_models import tiny_model


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return tmp_path / "state" / "kvrelay"


def get(url, key, body=None):
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        error.close()
        return error.code


def code_of(call, request):
    with pytest.raises(grpc.RpcError) as caught:
        next(call(request)) if isinstance(request, node_pb2.NodeInfo) else call(request)
    return caught.value.code()


async def test_with_only_api_keys_the_owner_operates_and_nobody_else_does(folder, monkeypatch, tmp_path):
    flags = ["--port", 0, "--grpc-port", 0, "--prompt-nodes", 0, "--device", "cpu", "--kv-blocks", 64]
    with monkeypatch.context() as launching:
        launching.setenv("KVRELAY_API_KEY", '["sk-one", "sk-two"]')
        launching.setenv("HF_TOKEN", "sk-hub")
        serve = Background("serve", tiny_model(), *flags, "--served-model-name=a", "--served-model-name=b")
    with serve:
        cluster = serve.cluster()
        url, (node,) = cluster.url, cluster.status()["nodes"]
        address = f"{node['host']}:{node['port']}"
        for key, model in (("sk-one", "a"), ("sk-two", "b")):
            assert get(f"{url}/v1/completions", key, {"model": model, "prompt": [5], "max_tokens": 1}) == 200
            assert get(f"{url}/admin/status", key) == get(f"{url}/metrics", key) == 401
        for offered in (None, "sk-one"):
            with open_blocking_channel(cluster.grpc_address, Credentials(offered)) as channel:
                codes = [
                    code_of(admin_pb2_grpc.AdminStub(channel).GetStatus, admin_pb2.GetStatusRequest()),
                    code_of(node_pb2_grpc.MembershipStub(channel).Join, node_pb2.NodeInfo()),
                ]
            with open_blocking_channel(address, Credentials(offered)) as channel:
                codes.append(code_of(node_pb2_grpc.NodeStub(channel).Describe, node_pb2.DescribeRequest()))
            assert set(codes) == {grpc.StatusCode.UNAUTHENTICATED}

        with Client(url.replace("127.0.0.1", "localhost"), api_key="sk-one") as client:
            assert client.status()["serving"]
        async with attach_to(address) as driver:
            assert driver.info.id == "decode-0"
        link = kvrelay("dashboard", "--url", url).stdout.strip()
        page, _, admin_key = link.partition("#admin-key=")
        assert page == f"{url}/" and get(f"{url}/admin/status", admin_key) == 200
        assert get(f"{url}/v1/models", admin_key) == 401
        stranger = kvrelay("status", "--url", url, XDG_STATE_HOME=str(tmp_path / "other"))
        assert stranger.returncode == 1 and "admin key is missing" in stranger.stderr

        children = psutil.Process(serve.process.pid).children(recursive=True)
        shown = f"{[(child.environ(), child.cmdline()) for child in children]} {serve.log}"
        assert children and not any(each in shown for each in ("sk-one", "sk-hub", admin_key, local_token()))
        for path in (folder, *folder.iterdir()):
            assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path == folder else 0o600)
            assert path == folder or "sk-one" not in path.read_text()
        cluster.channel.close()
        os.kill(node["pid"], signal.SIGSTOP)  # even a frozen node ends with `serve`
    wait_until(lambda: not find_secret(address, "cluster_token"), "the node's record is no longer held")


def test_a_program_that_takes_the_port_later_is_sent_no_secret(folder):
    offered = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            offered.append(self.headers["authorization"])
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n{}")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        port, key = server.server_port, make_secret("test")
        admin = AdminClient(f"localhost:{port}")
        with recorded("127.0.0.1", port, admin_key=key):
            admin.status()
        crash = f"r = recorded('127.0.0.1', {port}, admin_key={key!r}); r.__enter__(); os._exit(0)"
        subprocess.run([sys.executable, "-c", f"import os; from {recorded.__module__} import *; {crash}"])
        (stale,) = folder.glob(f"*_{port}.json")
        with recorded("127.0.0.1", port + 1, admin_key=key):
            assert not stale.exists()
            admin.status()
        subprocess.run([sys.executable, "-c", f"import os; from {recorded.__module__} import *; {crash}"])
        admin.status()
        server.shutdown()
    assert offered == [f"Bearer {key}", None, None] and stale.exists()


def test_a_record_answers_only_for_the_addresses_that_reach_its_listener(folder):
    """Nothing here opens a socket."""
    token, credentials = local_token(), PeerAccess().credentials
    with recorded("127.0.0.1", 1, cluster_token=token), recorded("0.0.0.0", 2, cluster_token=token):
        assert credentials.secret_at("127.0.0.1:1") == credentials.secret_at("127.0.0.2:2") == token
        for other in ("127.0.0.2:1", "[::1]:1", "[::1]:2", "localhost:1", "198.51.100.1:2", "llm.example:2"):
            assert credentials.secret_at(other) is None
        assert own_address("localhost:1") == "127.0.0.1:1"
    assert credentials.secret_at("127.0.0.1:1") is None


def test_secrets_outlast_a_restart_and_differ_between_clusters(folder):
    def made(**given):
        return with_made_secrets(ServeSettings(**given))

    assert (made().cluster_token, made().admin_key) == (local_token(), None)
    assert made(api_key="k") == made(api_key="k")
    clusters = [
        made(api_key="k", **each) for each in ({}, {"port": 1, "host": "::"}, {"ray_address": "auto"})
    ]
    assert len({secret for each in clusters for secret in (each.admin_key, each.cluster_token)}) == 6
    given = made(api_key="k", admin_key="a", cluster_token="t")
    assert (given.admin_key, given.cluster_token) == ("a", "t")
    with pytest.raises(StartupError, match="needs a cluster token or an API key"):
        made(host="0.0.0.0")
    (folder / "secrets.json").write_text("{")
    with pytest.raises(StartupError, match=r"secrets\.json is damaged"):
        made()
    (folder / "secrets.json").unlink()
    assert made().cluster_token != clusters[0].cluster_token


def test_a_home_that_cannot_be_written_still_gives_secrets(folder, tmp_path, caplog):
    folder.parent.write_text("a file is in the way")
    token = local_token()
    with recorded("127.0.0.1", 1, cluster_token=token):
        assert find_secret("127.0.0.1:1", "cluster_token") == token
    second = Path(os.environ["TMPDIR"], f"kvrelay-{os.geteuid()}")
    second.symlink_to(second.rename(tmp_path / "elsewhere"))
    assert local_token() == local_token() != token and "cannot keep secrets" in caplog.text


@pytest.mark.parametrize("other", ["admin_key", "cluster_token"])
def test_an_api_key_cannot_be_another_secret_too(other):
    with pytest.raises(StartupError, match="its own secret"):
        Access(ClusterSettings(api_key=read_settings(api_key=["a", "b"]).api_key, **{other: "b"}))
