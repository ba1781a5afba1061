import asyncio
import fcntl
import json
import time

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvrelay.cli import generate
from kvrelay.cli.main import run
from kvrelay.tools.batch import sender
from kvrelay.tools.batch.files import BatchRequest, read_requests
from kvrelay_proto.errors import RelayError
from tests.support.commands import Background, kvrelay
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model


def completion(name, prompt=(5, 6, 7), **options):
    body = {"prompt": list(prompt), "max_tokens": 4, "temperature": 0, "ignore_eos": True} | options
    return {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body}


def write(path, lines, encoding="utf-8", newline="\n"):
    text = "".join((each if isinstance(each, str) else json.dumps(each)) + newline for each in lines)
    path.write_bytes(text.encode(encoding))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def run_batch(monkeypatch, capsys, tmp_path, out, tiny_cluster):
    def run_lines(lines, url=tiny_cluster.url, **how):
        requests = write(tmp_path / "requests.jsonl", lines, **how)
        arguments = ["-i", str(requests), "-o", str(out), *(["--url", url] if url else [])]
        monkeypatch.setattr("sys.argv", ["kvrelay", "run-batch", *arguments])
        with pytest.raises(SystemExit) as caught:
            run()
        return caught.value.code, capsys.readouterr().err

    monkeypatch.setattr(generate, "EmbeddedCluster", lambda *_: pytest.fail("a cluster was started"))
    return run_lines


def test_results_are_transformers_tokens_in_the_order_of_the_requests(run_batch, out):
    prompts = [[9 + place] * (1 + place) for place in range(12)]
    lines = [
        completion(f"é{place}", prompt, max_tokens=12 - place, return_token_ids=True, stream=True)
        for place, prompt in enumerate(prompts)
    ]
    status, log = run_batch(["", *lines, "  "], encoding="utf-16", newline="\r\n")
    assert status == 0 and "12 of 12 requests succeeded" in log
    assert [(each["custom_id"], each["response"]["status_code"], each["error"]) for each in read(out)] == [
        (f"é{place}", 200, None) for place in range(12)
    ]
    assert [each["response"]["body"]["choices"][0]["token_ids"] for each in read(out)] == [
        greedy_tokens(tiny_model(), prompt, 12 - place) for place, prompt in enumerate(prompts)
    ]


def test_a_bad_line_fails_alone_and_only_its_correction_runs_next_time(run_batch, out):
    lines = [
        completion("good"),
        "{oops",
        completion("good"),
        completion("embedding") | {"url": "/v1/embeddings"},
        completion("hot", temperature=-1),
        {"body": {}},
        {"Custom_ID": 7, "URL": "v1/completions/", "method": "post", "body": completion("")["body"]},
    ]
    status, log = run_batch(lines)
    first = read(out)
    assert status == 1 and "2 of 7 requests succeeded. 5 failed." in log
    causes = ["not JSON", "line 1 has the same custom_id", "/v1/chat/completions", "temperature", "custom_id"]
    for line, (result, cause) in enumerate(zip(first[1:6], causes, strict=True), start=2):
        assert cause in result["error"]["message"] and result["error"]["line"] == line
        assert f"line {line}: " in log
    assert first[4]["response"]["status_code"] == 400

    status, log = run_batch([lines[0], completion("hot"), lines[6]])
    assert status == 0 and "2 of them in an earlier run" in log
    # A reply has a random id, so an equal one was not made again.
    assert [each if each["custom_id"] != "hot" else each["error"] for each in read(out)] == [
        first[0],
        None,
        first[6],
    ]


def test_a_finished_batch_needs_no_cluster_and_a_torn_last_line_is_run_again(run_batch, out):
    lines = [completion("a"), completion("b")]
    run_batch(lines)
    whole = out.read_bytes()
    assert run_batch(lines, url=None)[0] == 0 and out.read_bytes() == whole
    out.write_bytes(whole[:-9])
    assert run_batch(lines)[0] == 0
    assert [each["custom_id"] for each in read(out)] == ["a", "b"]
    assert read(out)[0] == json.loads(whole.splitlines()[0])


def test_a_file_that_holds_something_else_is_left_as_it_is(run_batch, out):
    run_batch([completion("a")])
    result = read(out)[0]
    of_another_model = json.loads(json.dumps(result))
    of_another_model["response"]["body"]["model"] = "another"
    for content, lines, cause in [
        (b"my notes", [completion("a")], "line 1 of"),
        (json.dumps(result).encode() + b"\n", [completion("a", prompt=[8])], "line 1 of"),
        (json.dumps(of_another_model).encode() + b"\n", [completion("a"), completion("b")], "'another'"),
    ]:
        out.write_bytes(content)
        status, log = run_batch(lines)
        assert status == 1 and cause in log and out.read_bytes() == content
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in run_batch([completion("a")])[1]


def test_the_id_by_which_a_later_release_resumes_stays_the_same(tmp_path):
    (request,) = read_requests(write(tmp_path / "requests.jsonl", [completion("a")]))
    assert request.id == "batch_req_v1_c89f3050379439240846d8d574b2f8b2"


def test_a_killed_run_goes_on_in_a_cluster_of_its_own(tmp_path, out, tiny_cluster):
    lines = [completion(str(place), [place + 5], max_tokens=40) for place in range(40)]
    files = ["-i", write(tmp_path / "requests.jsonl", lines), "-o", out]
    with Background("run-batch", *files, "--url", tiny_cluster.url, "--concurrency", 1) as first:
        while not (out.exists() and out.read_bytes().count(b"\n") >= 2):
            assert first.process.poll() is None
            time.sleep(0.005)
    earlier = [json.loads(line) for line in out.read_bytes().split(b"\n")[:-1]]
    assert len(earlier) < 40
    second = kvrelay("run-batch", *files, "--model", tiny_model(), "--prompt-nodes", 0)
    assert second.returncode == 0 and "40/40" in second.stderr, second.stderr
    assert read(out)[: len(earlier)] == earlier
    assert [each["custom_id"] for each in read(out)] == [str(place) for place in range(40)]


async def send_to(statuses, count=1, dead_roots=(), reason="NOT_SERVING"):
    """Sends requests to a server that answers with `statuses(request number)` in turn."""
    results, scripts = {}, [iter(statuses(number)) for number in range(count)]

    async def answer(http):
        status = next(scripts[await http.json()])
        await asyncio.sleep(0.002)
        return web.json_response({"ok": 1} if status == 200 else {"error": {"reason": reason}}, status=status)

    app = web.Application()
    app.add_routes([web.post("/route", answer)])
    async with TestServer(app) as server, aiohttp.ClientSession() as session:
        roots = [f"http://{server.host}:{server.port}"]
        requests = (BatchRequest(number, "", "", "/route", str(number)) for number in range(count))
        await sender.BatchSender(
            session,
            [*dead_roots, *roots],
            lambda request, response, error: results.update({request.line: response["status_code"]}),
        ).run(requests, concurrency=2)
    return results


async def test_a_full_queue_a_restart_and_a_dead_coordinator_fail_no_request(monkeypatch, unused_tcp_port):
    monkeypatch.setattr(sender, "RETRY_AFTER_SECONDS", 0)
    dead = f"http://127.0.0.1:{unused_tcp_port}"
    assert await send_to(lambda _: [429, 429, 503, 503, 503, 503, 200], dead_roots=[dead]) == {0: 200}


async def test_a_request_that_the_cluster_gave_up_on_is_not_sent_again():
    assert await send_to(lambda number: [200] if number else [503], 3, reason="GAVE_UP") == {
        0: 503,
        1: 200,
        2: 200,
    }


@pytest.mark.parametrize(("status", "cause"), [(503, "has not served for"), (401, "--api-key")])
async def test_an_outage_or_a_wrong_key_ends_the_run(monkeypatch, status, cause):
    monkeypatch.setattr(sender, "RETRY_AFTER_SECONDS", 0)
    monkeypatch.setattr(sender, "OUTAGE_SECONDS", 0.05)
    with pytest.raises(RelayError, match=cause):
        await send_to(lambda _: [status] * 99, count=5)
