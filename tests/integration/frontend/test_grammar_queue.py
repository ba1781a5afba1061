"""Slow and abandoned grammars do not hold up the others."""

import asyncio

import psutil
import pytest

from coordinator import limits
from coordinator.frontend.chat.reply_format import PLAIN
from coordinator.frontend.grammar import compiler_pool
from coordinator.frontend.grammar.cache import GrammarCache
from kvrelay_common.auth import caller
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1.inference_pb2 import Constraint
from tests.support.model_tokenizers import model_tokenizer


@pytest.fixture(scope="module")
def grammars():
    return GrammarCache(model_tokenizer("base"))


@pytest.fixture
async def start(grammars, monkeypatch):
    monkeypatch.setattr(limits, "MAX_GRAMMAR_SECONDS", 600)
    monkeypatch.setattr(compiler_pool, "QUICK_SECONDS", 0.1)
    tasks = []

    def compile_in_task(constraint):
        tasks.append(asyncio.create_task(grammars.compile(constraint, PLAIN)))
        return tasks[-1]

    yield compile_in_task
    for task in tasks:
        task.cancel()
    await until(lambda: not forks())


def slow(name):
    rules = [f'r{place} ::= "a" | "b" r{place + 1}' for place in range(8000)]
    return Constraint(grammar="\n".join(["root ::= r0", *rules, f'r8000 ::= "{name}"']))


def forks():
    return [fork for child in compilers() for fork in child.children()]


def compilers():
    running = (each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE)
    return [each for each in running if "grammar_process" in " ".join(each.cmdline())]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def test_a_small_grammar_passes_slow_ones_and_cancelling_ends_them(start):
    waiting = [start(slow(name)) for name in range(6)]
    await until(forks)
    assert "yes|no" in (await start(Constraint(regex="yes|no"))).serialised
    assert not any(task.done() for task in waiting)


async def test_a_shared_compilation_outlives_one_of_its_requests(start, grammars):
    first, second = start(Constraint(regex="shared")), start(Constraint(regex="shared"))
    await asyncio.sleep(0)
    assert len(grammars._compiling) == 1
    first.cancel()
    assert "shared" in (await second).serialised
    assert not grammars._compiling


async def test_a_full_queue_refuses_the_largest(start, monkeypatch):
    monkeypatch.setattr(compiler_pool, "MAX_WAITING_QUICK", 2)
    large = [start(slow(name)) for name in "ab"]
    assert (await start(Constraint(regex="small"))).serialised
    with pytest.raises(RelayError, match="already waiting") as refusal:
        await large[1]
    assert refusal.value.reason is Reason.OVERLOADED
    assert not large[0].done()


async def test_a_team_that_fills_the_queue_neither_shuts_out_nor_holds_up_another(start, monkeypatch):
    monkeypatch.setattr(compiler_pool, "QUICK_SECONDS", 600)
    monkeypatch.setattr(compiler_pool, "MAX_WAITING_QUICK", 4)
    ended, tasks = [], []
    for team, regex in [*(("large", each) for each in "abcd"), ("small", "the last and the longest")]:
        caller.set(f"team {team}")
        tasks.append(start(Constraint(regex=regex)))
        tasks[-1].add_done_callback(lambda task, regex=regex: ended.append((regex[0], not task.exception())))
    await asyncio.wait(tasks)
    assert ended == [("d", False), ("a", True), ("t", True), ("b", True), ("c", True)]


async def test_a_compiler_that_was_killed_starts_again(start, grammars):
    await start(Constraint(regex="before"))
    process, _ = grammars._pool._quick._process._running
    process.kill()
    process.wait()
    assert "after" in (await start(Constraint(regex="after"))).serialised
