import asyncio
import json

import pytest
from aiohttp import web

from kvrelay.tools.bench.load import LoadPlan, LoadSuites
from kvrelay.tools.loadgen.agents import AgentLoad
from kvrelay.tools.loadgen.http_client import BodyOptions, connect_http
from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay.tools.loadgen.workload import Workload
from kvrelay_common.client_access import ClientAccess
from kvrelay_proto.errors import RelayError
from tests.support.commands import kvrelay

LOOSE = Targets(1e6, 1e6)
AGENTS = AgentLoad(agents=2, turns=3, first_tokens=20, added_tokens=4, output_tokens=5, pause_seconds=0.001)


def test_a_running_server_is_loaded_with_a_traces_prefixes(tiny_cluster, tmp_path):
    lines = [(0, 600, [1, 2]), (10, 700, [1, 3]), (20, 520, [4, 5]), (30, 9000, [])]
    trace, saved, picture = tmp_path / "$t_$.jsonl", tmp_path / "results.json", tmp_path / "plot.svg"
    names = ("timestamp", "input_length", "hash_ids")
    trace.write_text("\n".join(json.dumps(dict(zip(names, line), output_length=3)) for line in lines))  # noqa: B905
    run = kvrelay(
        *("bench", "--url", f"{tiny_cluster.url}/v1/", "--trace", trace, "--concurrency", 1),
        *("--vocab-size", 512, "--api-key", "not-for-the-file", "--output", saved, "--plot", picture),
    )
    assert run.returncode == 0, run.stderr
    (figure,) = json.loads(saved.read_text())["figures"]
    details = figure["details"]
    assert (details["requests"], details["failures"], details["left_out_as_too_long"]) == (3, 0, 1)
    assert details["cached_tokens"] == 512
    assert len(figure["curves"]["first_token_ms"]) == len(figure["curves"]["percentile"])
    assert "not-for-the-file" not in saved.read_text()
    assert "Time to the first token" in picture.read_text()


@pytest.fixture
async def peer():
    """Another make of server, which `habits` bends. Yields a function that loads it."""
    habits, bodies = {}, []

    async def complete(request):
        bodies.append(body := await request.json())
        if len(bodies) in habits.get("refuses", ()):
            return web.json_response({"object": "error", "message": "too busy"}, status=429)
        if habits.get("strict") and "ignore_eos" in body:
            return web.json_response({"detail": "Unexpected fields: ignore_eos"}, status=422)
        response = web.StreamResponse()
        await response.prepare(request)
        count = body["max_tokens"] - habits.get("short_by", 0)
        usage = {"completion_tokens": count, "prompt_tokens_details": habits.get("details")}
        events = [{"choices": [{"text": " a"}]}] * count
        if len(bodies) not in habits.get("hangs_up", ()):
            events += [{"choices": [{"text": "", "finish_reason": habits.get("reason", "length")}]}]
            events += [{"choices": habits.get("last_choices", []), "usage": habits.get("usage", usage)}]
        for event in events:
            await response.write(f": ping\r\n\r\ndata:{json.dumps(event)}\r\n\r\n".encode())
        return response

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()

    async def load(suite="load", model="other", text=False, members=None, **changes):
        habits.update(changes)
        workload = Workload.of_fixed_lengths(6, 40, 5, 0, 1).at_rate(500)
        plan = LoadPlan(workload, "six", LOOSE, BodyOptions(1000, text, members or {"top_k": 3}), AGENTS)
        async with connect_http(f"127.0.0.1:{runner.addresses[0][1]}", model, ClientAccess()) as server:
            bench = LoadSuites(server, plan, lambda *_: None)
            return [figure async for figure in bench.figures([suite])][0], bodies[1:]  # noqa: RUF015

    yield load
    await runner.cleanup()


async def test_failures_of_a_peer_are_counted_and_the_rest_goes_on(peer):
    figure, bodies = await peer(text=True, refuses=[2], hangs_up=[4])
    assert (figure.details["failures"], figure.details["share_on_target"]) == (2, 4 / 6)
    assert set(figure.details["first_errors"]) == {
        "HTTP 429: too busy",
        "the stream ended without a finish_reason.",
    }
    assert figure.details["cached_tokens"] == "not reported"
    assert len({body["prompt"] for body in bodies}) == 6
    assert all(
        len(body["prompt"].split()) == 40 and body["ignore_eos"] and body["top_k"] == 3 for body in bodies
    )


@pytest.mark.parametrize(
    ("habit", "words"),
    [
        ({"short_by": 1}, "ignore_eos"),
        ({"details": {"cached_tokens": 16}}, "cached"),
        ({"usage": None, "reason": "stop"}, "had fewer"),
        ({"usage": {"completion_tokens": 4, "prompt_tokens": 31}}, "read 31 tokens of a prompt of 32"),
        ({"strict": True}, 'HTTP 422: Unexpected fields.*"ignore_eos": null'),
        ({"refuses": range(9)}, "too busy"),
    ],
)
async def test_a_run_that_measured_something_else_is_void(peer, habit, words):
    with pytest.raises(BenchError, match=words):
        await peer(**habit)


@pytest.mark.parametrize("text", [False, True])
async def test_each_turn_of_an_agent_extends_its_last(peer, text):
    figure, bodies = await peer("agents", text=text)
    prompts = [body["prompt"].split() if text else body["prompt"] for body in bodies]
    assert sorted(map(len, prompts)) == [20, 20, 29, 29, 38, 38, 47, 47] and figure.details["requests"] == 6
    assert all(prompt[:-9] in prompts for prompt in prompts[2:])


async def test_a_peer_needs_neither_ignore_eos_nor_usage(peer):
    figure, _ = await peer(strict=True, usage=None, members={"ignore_eos": None})
    assert figure.details["failures"] == 0 and "prompt_tokens_per_s" not in figure.details
    assert figure.value == pytest.approx(5 * figure.details["requests_per_s"])


async def test_an_empty_chunk_after_the_end_is_not_a_token(peer, monkeypatch):
    chunks = []
    monkeypatch.setattr(Targets, "met_by", lambda _, timing: chunks.append(len(timing.arrivals)) or True)
    await peer(last_choices=[{"text": "", "finish_reason": None}])
    assert chunks[1:] == [5] * 6


async def test_a_server_that_never_misses_gives_a_lower_bound(peer):
    figure, _ = await peer("goodput")
    assert figure.value == pytest.approx(500) and "lower bound" in figure.details["note"]


async def test_a_server_that_cannot_be_used_is_named(peer):
    with pytest.raises(RelayError, match="give --model"):
        await peer(model=None)
    listener = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1")
    async with listener:
        with pytest.raises(RelayError, match="nothing answers"):
            async with connect_http(
                f"127.0.0.1:{listener.sockets[0].getsockname()[1]}", None, ClientAccess()
            ):
                pass
