"""`kvrelay apply` on one real deployment, under load. Each test leaves it for the next."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml
from tokenizers import Tokenizer

from kvrelay.api.admin_client import AdminClient
from kvrelay_common.client_access import ClientAccess
from kvrelay_common.settings.tenants import key_hash
from kvrelay_proto.errors import Reason, StartupError
from tests.support.clusters import greedy_request, wait_until
from tests.support.commands import COMMAND, Background, is_gone, kvrelay_here
from tests.support.http_calls import COMPLETIONS, call
from tests.support.in_process import random_prompt, refused
from tests.support.lora_adapters import adapter, peft_logprobs
from tests.support.reference import greedy_tokens
from tests.support.steady_load import SteadyLoad
from tests.support.tiny_models import tiny_model

PROMPT, TOKENS = random_prompt(50, "apply", vocab=300), 12
PREFIX = "The same words under either tokenizer. " * 3


def new_model():
    """Another architecture, with another tokenizer."""
    return tiny_model("qwen3", vocab_size=384)


def text_of(model):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    return tokenizer.decode(greedy_tokens(model, PROMPT, TOKENS))


def held_back(body, until):
    """The limit only ends a hang."""
    for _ in itertools.takewhile(lambda _: not until(), range(2000)):
        yield b" "
        time.sleep(0.1)
    yield json.dumps(body).encode()


class Deployment:
    def __init__(self, folder, stack):
        self.file = folder / "cluster.yaml"
        self.values = {"model": str(tiny_model()), "device": "cpu", "kv_blocks": 160, "enable_lora": True}
        self.values |= {"prompt_nodes": 0, "decode_nodes": 1, "split": "always", "api_server_count": 1}
        self.values |= {"speculative_config": {"method": "none"}, "allowed_lora_dirs": [str(folder)]}
        self.write()
        self.serve = stack.enter_context(
            Background("serve", "--config", self.file, "--port", 0, "--grpc-port", 0)
        )
        self.cluster = self.serve.cluster()
        stack.callback(self.cluster.channel.close)
        self.flags = ("--config", self.file, "--url", self.cluster.url)

    def write(self, **changes):
        self.values |= changes
        self.file.write_text(yaml.safe_dump(self.values))

    def apply(self, *flags, **changes):
        self.write(**changes)
        return kvrelay_here("apply", *self.flags, *flags)

    def pids(self):
        status = self.cluster.status()
        return {"coordinator": status["pid"]} | {node["id"]: node["pid"] for node in status["nodes"]}

    def ask(self, key, **fields):
        body = {"prompt": PROMPT, "max_tokens": 1} | fields
        return call(self.cluster.url, COMPLETIONS, body, {"authorization": f"Bearer {key}"}).status

    def text(self, model):
        body = {"model": model, "prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
        reply = call(self.cluster.url, COMPLETIONS, body, {"authorization": "Bearer hunter-new"})
        return reply.json["choices"][0]["text"]

    def load_and_delete(self, name, model):
        """Returns the adapter's answer. No node has it yet, so only a coordinator's copy can give that."""
        folder = shutil.copytree(adapter(model, "rs"), self.file.parent / name)
        kvrelay_here("lora", "load", name, folder, "--url", self.cluster.url)
        shutil.rmtree(folder)
        tokens = []
        for _ in range(TOKENS):
            tokens.append(int(peft_logprobs(model, adapter(model, "rs"), PROMPT, [*tokens, 0])[-1].argmax()))
        answer = Tokenizer.from_file(str(model / "tokenizer.json")).decode(tokens)
        assert answer != text_of(model)
        return answer


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Deployment(tmp_path_factory.mktemp("apply"), stack)


def test_only_the_owner_may_apply_even_where_operations_are_open(deployment, tiny_cluster):
    body = {"settings": deployment.values, "dry_run": True}
    assert call(deployment.cluster.url, "/admin/apply", body).status == 401
    assert deployment.apply() == "Nothing to change.\n"
    with refused(Reason.CANNOT_SCALE, "kvrelay serve"):
        kvrelay_here("apply", "--config", deployment.file, "--url", tiny_cluster.url)
    with refused(Reason.BAD_REQUEST, "log_format cannot change from text to json"):
        deployment.apply(log_format="json")
    deployment.write(log_format="text")


def test_keys_teams_and_adapters_change_with_no_restart(deployment):
    before = deployment.pids()
    teams = {"teams": {"search": {"keys": [key_hash("hunter-team")]}}}
    changes = {"api_key": "hunter-old", "tenants": teams, "lora_modules": {"sql": str(adapter(tiny_model()))}}
    with SteadyLoad(deployment.cluster, PROMPT, TOKENS, key="hunter-old") as load:
        shown = deployment.apply("--dry-run", **changes)
        assert all(each in shown for each in ("api_key", "tenants.search", "lora_modules.sql", "dry run"))
        assert deployment.ask("anyone") == 200
        shown += deployment.apply()
        assert [deployment.ask(key, model="sql") for key in ("anyone", "hunter-team")] == [401, 200]
        shown += deployment.apply(api_key=["hunter-old", "hunter-new"])
        load.key = "hunter-new"
        load.next_texts()
        shown += deployment.apply(api_key="hunter-new")
        assert deployment.ask("hunter-old") == 401 and load.next_texts() == {text_of(tiny_model())}
    assert "hunter" not in shown and deployment.pids() == before
    assert deployment.apply() == "Nothing to change.\n"
    with refused(Reason.UNAUTHENTICATED):
        AdminClient(deployment.cluster.url, ClientAccess(admin_key="hunter-new")).call(
            "POST", "/admin/apply", {}
        )


def test_a_crashed_coordinator_is_back_at_its_address_with_what_was_applied(deployment):
    admin, before = AdminClient(deployment.cluster.url), deployment.pids()
    answer = deployment.load_and_delete("by-hand", tiny_model())
    admin.call("PATCH", "/admin/access", {"api_key": ["hunter-new", "hunter-by-hand"]})
    wait_until(lambda: "1 removed" in deployment.apply("--dry-run"), "the launcher has heard of the key")
    coordinator = psutil.Process(before.pop("coordinator"))
    coordinator.kill()
    wait_until(lambda: is_gone(coordinator), "it has gone")
    assert deployment.ask("hunter-team", model="sql") == 200  # this connection waits for the next one
    assert [deployment.ask(key) for key in ("hunter-old", "hunter-by-hand")] == [401, 200]
    assert deployment.text("by-hand") == answer
    after = deployment.pids()
    assert after.pop("coordinator") != coordinator.pid and after == before
    assert "Applied." in deployment.apply() and deployment.ask("hunter-by-hand") == 401


def test_a_version_that_cannot_start_leaves_the_old_one_serving(deployment, tmp_path):
    broken = shutil.copytree(tiny_model(), tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{}")
    before = deployment.pids()
    with SteadyLoad(deployment.cluster, PROMPT, TOKENS, key="hunter-new") as load:
        with pytest.raises(StartupError, match=r"did not start.*serves with its earlier settings"):
            deployment.apply(model=str(broken))
        assert load.next_texts() == {text_of(tiny_model())}
    assert deployment.pids() == before
    assert deployment.apply(model=str(tiny_model())) == "Nothing to change.\n"


def test_another_model_and_token_take_over_and_each_request_has_one_version(deployment):
    cluster, old, new = deployment.cluster, text_of(tiny_model()), text_of(new_model())
    kvrelay_here("prefix", "preload", PREFIX, "--id", 7, "--url", cluster.url)
    before = [psutil.Process(pid) for pid in deployment.pids().values()]
    deployment.write(model=str(new_model()), cluster_token="hunter-token", prompt_nodes=1, lora_modules={})
    with SteadyLoad(cluster, PROMPT, TOKENS, key="hunter-new") as load, ThreadPoolExecutor() as threads:
        # This one reaches the old version, and generates only when the new one has the address.
        body = {"prompt": PROMPT, "max_tokens": 400, "temperature": 0, "ignore_eos": True, "stream": True}
        has_tried_commands = threading.Event()
        upload = held_back(body, until=lambda: has_tried_commands.is_set() and new in load.texts["whole"])
        late = threads.submit(call, cluster.url, COMPLETIONS, upload, {"authorization": "Bearer hunter-new"})
        # Its command is killed, and the change goes on.
        with subprocess.Popen(
            [*COMMAND, "apply", *map(str, deployment.flags)], stderr=subprocess.PIPE
        ) as first:
            assert first.stderr.readline()
            first.kill()
        for command in (
            ("scale", "--decode", 2),
            ("prefix", "release", 7),
            ("prefix", "preload", PREFIX),
            ("lora", "unload", "sql"),
        ):
            with refused(Reason.CANNOT_SCALE, "being applied"):
                kvrelay_here(*command, "--url", cluster.url)
        has_tried_commands.set()
        assert "being applied already" in deployment.apply()
        assert load.next_texts() == {new}
        assert "".join(each["choices"][0]["text"] for each in late.result().events).startswith(old[:-1])
    for texts in load.texts.values():
        assert texts == sorted(texts, key=[old, new].index) and old in texts
    assert all(map(is_gone, before)) and set(deployment.pids()) == {"coordinator", "prompt-0", "decode-1"}
    assert deployment.ask("hunter-new", model=str(tiny_model())) == 200
    (prefix,) = json.loads(kvrelay_here("prefix", "list", "--json", "--url", cluster.url))["prefixes"]
    assert prefix["tokens"] == len(Tokenizer.from_file(str(new_model() / "tokenizer.json")).encode(PREFIX))
    assert prefix["nodes"] == ["decode-1", "prompt-0"]
    assert deployment.apply() == "Nothing to change.\n"


def test_a_rollout_of_the_coordinator_keeps_the_nodes(deployment):
    cluster, before = deployment.cluster, deployment.pids()
    answer = deployment.load_and_delete("by-hand", new_model())
    with SteadyLoad(cluster, PROMPT, TOKENS, key="hunter-new") as load:
        assert "coordinators are replaced" in kvrelay_here("rollout", "coordinators", "--url", cluster.url)
        assert load.next_texts() == {text_of(new_model())}
    after = deployment.pids()
    assert deployment.text("by-hand") == answer
    assert not psutil.pid_exists(before.pop("coordinator")) and after.pop("coordinator") and after == before
    key = [("authorization", "Bearer hunter-new")]
    assert cluster.inference.GenerateUnary(
        greedy_request(random_prompt(40, 1, 300), 2), metadata=key
    ).route.kv_bytes


def test_killing_serve_after_all_that_leaves_nothing(deployment):
    children = psutil.Process(deployment.serve.process.pid).children(recursive=True)
    os.kill(deployment.pids()["coordinator"], signal.SIGSTOP)
    deployment.serve.process.kill()
    wait_until(lambda: all(map(is_gone, children)), "every process has gone")
    log = deployment.serve.log + deployment.serve.process.stderr.read()
    assert "Traceback" not in log and "hunter" not in log
