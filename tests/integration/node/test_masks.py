"""Grammars on a node: masks come from worker processes, and a slow one holds up no other request."""

import asyncio
import itertools
import json
import os
import random
import re
import shutil
import signal

import psutil
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from kvrelay_common.rpc import relay_errors
from kvrelay_proto.errors import Reason, RelayError
from node_runtime.grammar import mask_pool
from tests.support.clusters import greedy_request
from tests.support.in_process import random_prompt, refused, until
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model

STOP = 0  # not the tokenizer's own end of text
PROMPT = random_prompt(12, 0)
AMBIGUOUS = "start: s\ns: s s | /[a-z ]/"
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


async def test_answers_follow_their_own_grammars_and_resume_from_any_token(lab):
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
    with refused(Reason.BAD_REQUEST, "banned tokens"):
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
    node.engine.masks.server = mask_pool.ForkServer(mask_pool.Vocabulary.read(folder, 512, 2))
    with refused(Reason.BAD_REQUEST, "^[^/]*tokenizer cannot be read[^/]*$"):
        await run(driver, regex("a"))
    assert len(await run(driver, "", stop_token_ids=[], temperature=0)) == 40


@pytest.mark.parametrize("changes", [{"vocab_size": 1000}, {"eos_token_id": None}], ids=str)
async def test_a_config_and_a_tokenizer_that_disagree_still_follow_a_grammar(lab, changes):
    _, driver = await decode_node(lab, tiny_model(**changes))
    assert re.fullmatch("[0-9]{3}", text_of(await run(driver, regex("[0-9]{3}"))))


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
async def test_late_masks_preemption_and_lost_workers_change_no_token(lab, monkeypatch, device):
    if device != "cpu" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")
    _, node = await lab.pair(decode={"kv_blocks": 14}, device=device, dtype="float32", max_num_seqs=8)
    requests = [
        constrained(
            50, constraint={"regex": "([a-m]{3}[0-9][n-z]){40}"}, seed=seed, n=n, frequency_penalty=0.5
        )
        for seed, n in enumerate((1, 2, 2, 1))
    ]

    async def answers(request):
        return [list(each.token_ids) for each in (await lab.inference.GenerateUnary(request)).choices]

    expected = [await answers(request) for request in requests]
    node.runner.pipeline_depth, chance, late = 2, random.Random(0), []
    mark = node.engine.masks.mark_late_samples
    release = mask_pool.StepMasks.release_if_complete

    def impatient(masks):
        (masks.release if chance.random() < 0.2 else lambda: release(masks))()

    def noting(batch, result):
        mark(batch, result)
        late.extend(token for token in result.tokens if token == mask_pool.MASK_LATE)

    monkeypatch.setattr(mask_pool.StepMasks, "release_if_complete", impatient)
    monkeypatch.setattr(node.engine.masks, "mark_late_samples", noting)
    generated = node.load.generated_tokens
    together = asyncio.gather(*map(answers, requests))
    await until(lambda: node.load.generated_tokens > generated + 30, "the answers have begun")
    for worker in workers_of(node):
        worker.kill()
    assert await together == expected
    assert late and node.load.preemptions
    await node.idle()


async def test_a_worker_that_hangs_holds_up_no_other_request_and_goes_with_its_own(lab):
    await lab.start_coordinator(split="never")
    node = await lab.node("decode", kv_blocks=256)
    node.runner.pipeline_depth = 2
    stuck = lab.inference.GenerateUnary(constrained(500, constraint={"regex": "[a-z]{2000}"}, n=4))
    await until(lambda: node.load.generated_tokens > 20, "the answers have begun")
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


async def test_a_grammar_over_its_budget_fails_with_that_cause(lab):
    node, driver = await decode_node(lab, kv_blocks=128)
    letter = (await run(driver, regex("a")))[0]
    with pytest.raises(RelayError, match=r"too slow: .* 50 ms of CPU time a token") as caught, relay_errors():
        await run(driver, AMBIGUOUS, [letter] * 600, max_tokens=2000, min_tokens=2000)
    assert caught.value.reason is Reason.BAD_REQUEST
    assert text_of(await run(driver, regex("abc"))) == "abc"
    await node.idle()
