"""Grammars on a node: masks come from worker processes, and a slow one holds up no other request."""

import asyncio
import itertools
import json
import os
import random
import re
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from kvrelay_common.rpc import relay_errors
from kvrelay_proto.errors import Reason, RelayError
from node_runtime.grammar import mask_pool, mask_worker, worker_client
from node_runtime.grammar.step_masks import StepMasks, StepsInFlight
from node_runtime.scheduler.output import MASK_LATE
from tests.support.clusters import greedy_request
from tests.support.in_process import random_prompt, refused, until
from tests.support.recurrent_variants import VARIANTS
from tests.support.reference import greedy_tokens
from tests.support.saved_models import saved_model
from tests.support.tiny_models import tiny_model

STOP = 0  # not the tokenizer's own end of text
PROMPT = random_prompt(12, 0)
_request_ids = itertools.count(1)


async def decode_node(lab, folder=None, **settings):
    node = await lab.node("decode", folder, **settings)
    return node, await lab.driver(node)


async def run(driver, grammar, begun=(), **sampling):
    number = next(_request_ids)
    await driver.call(
        "RunDecoder",
        ticket=driver.ticket(number),
        prompt={"token_ids": PROMPT},
        sampling={"temperature": 1, "max_tokens": 40, "grammar": grammar, "stop_token_ids": [STOP]}
        | sampling,
        continuations=[{"token_ids": begun}],
    )
    tokens = list(begun)
    while STOP not in tokens and len(tokens) < sampling.get("max_tokens", 40):
        tokens.append((await driver.next_token(number)).token_id)
    return tokens


def regex(pattern):
    return LLMatcher.grammar_from_regex(pattern)


def text_of(tokens):
    return Tokenizer.from_file(str(tiny_model() / "tokenizer.json")).decode(
        tokens[: tokens.index(STOP)], False
    )


def workers_of(node):
    server = node.engine.masks.server._process
    return psutil.Process(server.pid).children() if server else []


def constrained(tokens, **fields):
    return greedy_request(PROMPT, tokens, **{"ignore_eos": False, "temperature": 1, "seed": 1} | fields)


async def test_requests_follow_their_own_grammars_and_resume_from_any_token(lab):
    _, driver = await decode_node(lab)
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}, "name": {"enum": ["北京", "Oslo"]}},
        "required": ["ok", "name"],
        "additionalProperties": False,
        "x-guidance": {"whitespace_flexible": False},
    }
    pattern = "[a-z]{12}=[0-9]{12}"
    first, free, second = await asyncio.gather(
        run(driver, LLMatcher.grammar_from_json_schema(schema)),
        run(driver, "", temperature=0, stop_token_ids=[]),
        run(driver, regex(pattern)),
    )
    assert json.loads(text_of(first))["name"] in ("北京", "Oslo")
    assert re.fullmatch(pattern, text_of(second))
    assert free == greedy_tokens(lab.folder, PROMPT, 40)
    assert await run(driver, regex(pattern), second[:5]) == second

    # min_tokens holds until the grammar can only stop.
    for pattern, min_tokens, length in [("[0-9]+", 0, 1), ("[0-9]+", 4, 4), ("[0-9]{2}", 9, 2)]:
        tokens = await run(driver, regex(pattern), min_tokens=min_tokens, logit_bias={STOP: 100})
        assert tokens.index(STOP) == length


async def test_a_failed_grammar_gives_its_own_cause(lab):
    node, driver = await decode_node(lab)
    for grammar in ("start: missing", "{", regex("(")):
        with refused(Reason.BAD_REQUEST, "the grammar is invalid"):
            await run(driver, grammar)
    with refused(Reason.BAD_REQUEST, "cannot go on after 1 tokens.*doesn't satisfy the grammar"):
        await run(driver, regex("[0-9]+"), [300])
    with refused(Reason.BAD_REQUEST, "banned or allowed tokens"):
        only = (await run(driver, regex("7")))[0]
        await run(driver, regex("7"), logit_bias={only: float("-inf")})
    await node.idle()


@pytest.mark.parametrize("vocabulary", [None, "{}"])
async def test_without_a_usable_tokenizer_only_grammars_are_refused(lab, tmp_path, vocabulary):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    node, driver = await decode_node(lab, folder)
    (folder / "tokenizer.json").unlink()
    if vocabulary:
        (folder / "tokenizer.json").write_text(vocabulary)
    node.engine.masks.server = worker_client.ForkServer(worker_client.Vocabulary.read(folder, 512, 2))
    with refused(Reason.BAD_REQUEST, "^[^/]*tokenizer cannot be read[^/]*$"):
        await run(driver, regex("a"))
    assert len(await run(driver, "", stop_token_ids=[], temperature=0)) == 40


@pytest.mark.parametrize("changes", [{"vocab_size": 1000}, {"eos_token_id": None}], ids=str)
async def test_a_config_and_a_tokenizer_that_disagree_still_follow_a_grammar(lab, changes):
    _, driver = await decode_node(lab, tiny_model(**changes))
    assert re.fullmatch("[0-9]{3}", text_of(await run(driver, regex("[0-9]{3}"))))


async def test_late_masks_preemption_and_lost_workers_change_no_token(lab, monkeypatch):
    await assert_disturbances_change_no_token(lab, monkeypatch, "cpu")


async def assert_disturbances_change_no_token(lab, monkeypatch, device):
    _, node = await lab.pair(decode={"kv_blocks": 14}, device=device, dtype="float32", max_num_seqs=8)
    requests = [
        constrained(
            50, constraint={"regex": "([a-m]{3}[0-9][n-z]){40}"}, seed=seed, n=n, frequency_penalty=0.5
        )
        for seed, n in enumerate((1, 2, 2, 1))
    ]

    async def choices(request):
        return [list(each.token_ids) for each in (await lab.inference.GenerateUnary(request)).choices]

    expected = [await choices(request) for request in requests]
    node.runner.pipeline_depth, chance, late = 2, random.Random(0), []
    mark = node.engine.masks.on_result
    release = StepMasks.release_if_complete

    def impatient(masks):
        (masks.release if chance.random() < 0.2 else lambda: release(masks))()

    def noting(batch, result):
        mark(batch, result)
        late.extend(token for token in result.tokens if token == MASK_LATE)

    monkeypatch.setattr(StepMasks, "release_if_complete", impatient)
    monkeypatch.setattr(node.engine.masks, "on_result", noting)
    generated = node.load.generated_tokens
    together = asyncio.gather(*map(choices, requests))
    await until(lambda: node.load.generated_tokens > generated + 30, "the choices have begun")
    for worker in workers_of(node):
        worker.kill()
    assert await together == expected
    assert late and node.load.preemptions
    await node.idle()


async def test_a_late_mask_restarts_a_recurrent_stream_from_its_saved_state(lab, monkeypatch):
    node, driver = await decode_node(lab, saved_model(VARIANTS["qwen3.5"]), kv_blocks=256)
    monkeypatch.setattr(sys.modules[__name__], "PROMPT", random_prompt(170, 0))
    grammar = regex("([a-m]{3}[0-9][n-z]){40}")
    expected, computed = await run(driver, grammar, seed=1), node.load.prefill_tokens

    def late_if_launched_ahead(batch, on_planned=node.engine.masks.on_planned):
        on_planned(batch)
        if batch.rows[0].pending_tokens > 1:
            batch.plan.masks.late_samples.append(0)

    node.runner.pipeline_depth = 2
    monkeypatch.setattr(StepsInFlight, "window_seconds", 60)  # so that every worker counts as quick
    monkeypatch.setattr(node.engine.masks, "on_planned", late_if_launched_ahead)
    assert await run(driver, grammar, seed=1) == expected
    assert node.load.preemptions == 1 and node.load.prefill_tokens - computed < 170
    await node.idle()


async def test_a_worker_that_hangs_holds_up_no_other_request_and_goes_with_its_own(lab):
    await lab.start_coordinator(split="never")
    node = await lab.node("decode", kv_blocks=256)
    node.runner.pipeline_depth = 2
    stuck = lab.inference.GenerateUnary(constrained(500, constraint={"regex": "[a-z]{2000}"}, n=4))
    await until(lambda: node.load.generated_tokens > 20, "the choices have begun")
    (worker,) = workers_of(node)
    os.kill(worker.pid, signal.SIGSTOP)

    plain = await lab.greedy(PROMPT, 30)
    assert list(plain.choices[0].token_ids) == greedy_tokens(lab.folder, PROMPT, 30)
    other = await lab.inference.GenerateUnary(constrained(30, constraint={"regex": "[0-9]{9}"}))
    assert re.fullmatch("[0-9]{9}", other.choices[0].text)
    await until(lambda: not node.engine.scheduler.in_flight, "the stuck rows sit out")
    assert not stuck.done()

    stuck.cancel()
    await until(lambda: not worker.is_running(), "the worker has been killed")
    await node.idle()


@pytest.fixture
def small_budget(monkeypatch):
    """A slow worker has a low priority, so on a busy machine the real budget takes long to use up."""
    monkeypatch.setattr(mask_worker, "DEDICATED_LIMITS", mask_worker.MaskLimits(0.005, 0.1, 0.2, True))


def pooled_workers(node):
    return [worker for workers in node.engine.masks._workers.values() for worker in workers]


async def test_a_slow_request_fails_alone_among_those_with_its_grammar(lab, small_budget):
    node, driver = await decode_node(lab, kv_blocks=128)
    letter, digit = [(await run(driver, regex(text)))[0] for text in "a7"]
    grammar = "start: /[0-9]{400}/ | s\ns: s s | /[a-z ]/"  # it is slow only after letters
    expected = await run(driver, grammar, [digit], max_tokens=100)
    shared = pooled_workers(node)[-1]

    neighbour = asyncio.create_task(run(driver, grammar, [digit], max_tokens=100))
    await until(lambda: shared.rows, "the neighbour is in the shared worker")
    with pytest.raises(RelayError, match=r"too slow: .* 5 ms of CPU time a token") as caught, relay_errors():
        await run(driver, grammar, [letter] * 600, max_tokens=2000, min_tokens=2000)
    assert caught.value.reason is Reason.BAD_REQUEST
    assert await neighbour == expected
    assert shared in pooled_workers(node)
    await node.idle()


async def test_nobody_is_blamed_when_a_shared_worker_runs_out_of_time(lab):
    node, driver = await decode_node(lab)
    request = asyncio.create_task(run(driver, regex("[0-9]{60}"), max_tokens=100))
    await until(lambda: node.load.generated_tokens > 2, "the request has begun")
    (process,) = workers_of(node)
    process.send_signal(signal.SIGPROF)
    assert re.fullmatch("[0-9]{60}", text_of(await request))


async def test_a_worker_that_gets_no_cpu_time_uses_none_of_its_budget(lab, small_budget):
    node, driver = await decode_node(lab)
    request = asyncio.create_task(run(driver, regex("[0-9]{150}"), max_tokens=200))
    await until(lambda: node.load.generated_tokens > 5, "the request has begun")
    (process,), (worker,) = workers_of(node), pooled_workers(node)
    for _ in range(3):
        process.suspend()
        await asyncio.sleep(0.4)  # longer than either kind of worker allows
        process.resume()
        await asyncio.sleep(0.005)
    assert re.fullmatch("[0-9]{150}", text_of(await request))
    assert pooled_workers(node) == [worker]


async def test_many_distinct_grammars_take_a_bounded_number_of_workers(lab, monkeypatch):
    monkeypatch.setattr(worker_client, "MAX_COMPILES", 2)
    monkeypatch.setattr(mask_pool, "_MAX_IDLE_WORKERS", 3)
    node, driver = await decode_node(lab, max_num_seqs=4)
    fork, counts = node.engine.masks.server.fork, []

    async def counting_fork():
        workers = pooled_workers(node)
        compiling = sum(bool(each._transport) and not each.is_compiled for each in workers)
        counts.append((len(workers), compiling + 1))
        return await fork()

    monkeypatch.setattr(node.engine.masks.server, "fork", counting_fork)
    texts = [str(1000 + number) for number in range(40)]
    assert list(map(text_of, await asyncio.gather(*(run(driver, regex(text)) for text in texts)))) == texts
    most_workers, most_compiles = map(max, zip(*counts, strict=True))
    assert len(counts) == len(texts) and most_workers <= 2 * 4 + 3 and most_compiles <= 2
    await until(lambda: len(workers_of(node)) == 3, "only the idle workers are left")
    if sys.platform == "linux":
        assert {Path(f"/proc/{each.pid}/oom_score_adj").read_text() for each in workers_of(node)} == {
            "1000\n"
        }
        assert {each.nice() for each in workers_of(node)} == {os.nice(0)}


async def test_an_urgent_grammar_does_not_wait_for_the_rows_that_a_queue_has_taken(lab):
    await lab.start_coordinator()
    node = await lab.node("decode", max_num_seqs=1)
    endless = constrained(400, constraint={"regex": "a{5000}"}, priority=1)
    gate = lab.gate(node.runner, "launch")
    bulk = [lab.inference.GenerateUnary(endless) for _ in range(3)]
    masks, scheduler = node.engine.masks, node.engine.scheduler
    await gate.reached()
    await until(lambda: len(node.requests) == 3, "all have come")
    masks.start(scheduler.waiting)
    assert len(masks._rows) == 2
    urgent = lab.inference.GenerateUnary(constrained(2, constraint={"regex": "a{5000}"}))
    await until(lambda: len(node.requests) == 4, "it has come")
    masks.start(scheduler.waiting)
    assert sorted(each.priority for each in masks._rows) == [0, 1, 1]
    gate.open()
    await urgent
    for call in bulk:
        call.cancel()
