import json
import os
import re
import signal
import subprocess
import threading
from subprocess import PIPE

import psutil
import pytest

from kvrelay import Client
from kvrelay.api.blocking import BlockingConnection
from kvrelay.api.ordered_run import OrderedRun
from kvrelay.api.requests import generate_request
from kvrelay.cli import generate as command
from kvrelay.cli.main import run
from tests.support.clusters import TINY_BLOCK_BYTES, wait_until
from tests.support.programs import KVRELAY
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model


@pytest.fixture
def generate(monkeypatch, capsys):
    """Runs the command in this process, where it may not start a cluster."""

    def run_generate(*arguments):
        monkeypatch.setattr("sys.argv", ["kvrelay", "generate", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            run()
        return caught.value.code, *capsys.readouterr()

    monkeypatch.setattr(command, "EmbeddedCluster", lambda *_: pytest.fail("a cluster was started"))
    return run_generate


def records(printed):
    return [json.loads(line) for line in printed.split("\n") if line]


def test_it_prints_the_text_and_then_the_route(generate, smollm_cluster):
    status, text, route = generate("The capital of France is", "--url", smollm_cluster.url, "--max-tokens", 2)
    assert (status, text) == (0, " Paris.\n")
    assert re.fullmatch(
        r"\s*route +prompt-0 -> decode-0\n"
        r"queue +[\d,.]+ ms\n"
        r"prefill +[\d,.]+ ms  5 tokens on prompt-0\n"
        r"transfer +[\d,.]+ ms  720.0 KiB of KV over (shm|tcp)\n"
        r"decode +[\d,.]+ ms  2 tokens on decode-0.*\n",
        route,
    )


def test_json_follows_the_flags_and_keeps_the_order(generate, tiny_cluster):
    flags = (
        "--url",
        tiny_cluster.url,
        "--json",
        "--chat",
        "--max-tokens",
        9,
        "--temperature",
        1,
        "--seed",
        0,
    )
    status, printed, errors = generate("[b]one", "二", *flags)
    with Client(tiny_cluster.url) as client:
        for record, prompt in zip(records(printed), ("[b]one", "二"), strict=True):
            chat = [{"role": "user", "content": prompt}]
            (answer,) = client.chat(chat, max_tokens=9, temperature=1, seed=0).outputs
            assert (record["prompt"], record["text"], record["token_ids"]) == (
                prompt,
                answer.text,
                answer.token_ids,
            )
            assert (record["finish_reason"], record["route"]["prompt_node"]) == (
                answer.finish_reason,
                "prompt-0",
            )
    assert (status, errors) == (0, "")


def test_prefix_id(generate, tiny_cluster, monkeypatch):
    monkeypatch.setenv("KVRELAY_URL", tiny_cluster.url)
    monkeypatch.setenv("KVRELAY_MODEL", "meant for kvrelay serve")
    with Client(tiny_cluster.url) as client:
        prefix_id = client.preload_prefix(range(200, 232))
        try:
            status, printed, _ = generate("a", "--json", "--prefix-id", prefix_id, "--max-tokens", 1)
        finally:
            client.release_prefix(prefix_id)
    assert (status, records(printed)[0]["usage"]["cached_tokens"]) == (0, 32)


def test_bad_lines_are_numbered_and_the_others_run(generate, tiny_cluster, tmp_path):
    lines = [
        b"{broken",
        b'{"prompt_token_ids": [5, 6], "max_tokens": 40, "id": "slow"}',
        b"",
        b'{"prompt": "\xff"}',
        b'{"prompt": [9999]}',
        b'{"prompt": "a", "temprature": 1}',
        b'{"messages": [{"role": "user", "content": "hi"}], "n": 2, "top_k": 9, "logprobs": 1}',
    ]
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(b"\n".join(lines))
    flags = ("--url", tiny_cluster.url, "--json", "--max-tokens", 3, "--ignore-eos")
    status, printed, errors = generate("--input", path, *flags)
    results = records(printed)

    assert status == 1
    assert [each["line"] for each in results] == [1, 2, 4, 5, 6, 7]
    assert [each["line"] for each in results if "error" in each] == [1, 4, 5, 6]
    assert re.findall(r"prompts.jsonl, line (\d):", errors) == ["1", "4", "5", "6"]
    assert "5/5" in errors and "4 of the prompts failed" in errors
    assert (results[1]["id"], results[1]["token_ids"]) == ("slow", greedy_tokens(tiny_model(), [5, 6], 40))
    assert [len(each["logprobs"]) for each in results[-1]["outputs"]] == [3, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give either prompts"),
        (("a", "--input", "empty.txt"), "give either prompts"),
        (("a", ""), "the prompt is empty"),
        (("a", "--max-tokens", 0), "--max-tokens must be at least 1"),
        (("a", "--temperature", "nan"), "--temperature is nan"),
        (("a", "--top-p", 2), "--top-p is 2"),
        (("a", "--block-size", 7), "--block-size is 7"),
        (("a", "--prefix-id", 0), "--prefix-id needs the --url"),
        (("a", "--url", "grpc://127.0.0.1:1", "--model", "m", "--split", "never"), "--model, --split would"),
        (("a", "--url", "nowhere"), "Give http://HOST:PORT"),
        (("a", "--model", "."), "original Hugging Face checkpoint"),
        (("--input", "absent.txt"), "cannot read absent.txt"),
        (("--input", "."), "cannot read ."),
        (("--input", "empty.txt"), "has no prompts"),
        (("--input", "bad.jsonl"), "bad.jsonl, line 1: the line is not JSON"),
    ],
)
def test_bad_input_fails_before_a_cluster_starts(generate, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name, content in (("empty.txt", "\n \n"), ("bad.jsonl", "text"), ("rank0.engine", "")):
        (tmp_path / name).write_text(content)
    status, printed, errors = generate(*arguments)
    assert (status, printed) == (1, "")
    assert message in errors


def test_a_slow_reader_bounds_what_is_read_ahead(tiny_cluster):
    taken, finished = [], []

    def endless():
        while True:
            taken.append(threading.current_thread())
            yield len(taken), generate_request([5], None, {"max_tokens": 1})

    connection = BlockingConnection(tiny_cluster.url)
    with OrderedRun(connection, endless(), concurrency=2, on_finish=lambda: finished.append(1)) as results:
        assert [next(results)[0] for _ in range(3)] == [1, 2, 3]
        wait_until(lambda: len(finished) == 3 + 16, "the results that may be held have come")
    taken[0].join()
    connection.close()
    assert len(taken) == 3 + 16 + 1


def test_a_closed_pipe_is_quiet(tiny_cluster):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = ["generate", "a", "--url", tiny_cluster.url, "--max-tokens", "2000", "--ignore-eos"]
    done = subprocess.run([*KVRELAY, *arguments], stdout=writer, stderr=PIPE, text=True, check=False)
    os.close(writer)
    assert done.stderr.strip() == ""
    tiny_cluster.wait_idle()


def test_its_own_cluster_answers_each_line_as_it_comes_and_ctrl_c_leaves_no_process():
    flags = ["--model", tiny_model(), "--device", "cpu", "--split", "always", "--max-tokens", "5"]
    arguments = [*KVRELAY, "generate", "--input", "-", "--json", "--ignore-eos", *flags]
    with subprocess.Popen(arguments, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True) as process:
        for prompt in ([7, 8, 9], [10]):
            print(json.dumps({"prompt": prompt}), file=process.stdin, flush=True)
            record = json.loads(process.stdout.readline())
            assert record["token_ids"] == greedy_tokens(tiny_model(), prompt, 5)
            assert record["route"]["kv_bytes"] == TINY_BLOCK_BYTES
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert "Traceback" not in process.stderr.read()
    assert len(children) >= 3
    assert not [child for child in children if child.is_running()]
