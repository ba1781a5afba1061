"""Makes LLMEngine's calls in random orders, and compares every status, token and block with a model."""

import functools
import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from kvrelay.adapters.llm_engine import INVALID_ID, LLMException, LLMReq, LLMStatusCode
from tests.integration.adapters.llm_engines import BATCH, BLOCKS, SUCCESS, Answers, Engines, engines_on
from tests.support.clusters import wait_until
from tests.support.in_process import random_prompt
from tests.support.reference import next_logits
from tests.support.tiny_models import tiny_model

SIZE, BLOCK = 2, 16
PREFIXES = [random_prompt(20, "prefix"), random_prompt(32, "prefix")]

picks = st.integers(0, 5)
prefix_ids = st.sampled_from([0, 1])
lengths = st.sampled_from([1, 15, 16, 40])


@functools.cache
def likeliest(text):
    return int(next_logits(tiny_model(), text).argmax())


def attempt(call, *arguments):
    """The status without its prefix, and the outputs."""
    try:
        return "SUCCESS", call(*arguments)
    except LLMException as error:
        return error.status_code.name.removeprefix("LLM_"), None


def blocks_of(texts, prefixes=()):
    """Full blocks are shared by the texts that begin alike. A prefix keeps only its full ones."""
    full = {text[:end] for text in [*texts, *prefixes] for end in range(BLOCK, len(text) + 1, BLOCK)}
    return len(full) + sum(len(text) % BLOCK > 0 for text in texts)


class Calls(RuleBasedStateMachine):
    def __init__(self, cluster, seen):
        super().__init__()
        self.engines, self.seen = Engines(cluster), seen
        self.ids, self.serials = [0], itertools.count()
        self.linked, self.prefixes, self.lent, self.staged, self.slots = True, {}, {}, None, {}
        self.completed_prompts, self.completed_decodes = set(), set()

    @initialize(blocks=st.sampled_from([4, 7, 64]))
    def attach(self, blocks):
        self.pair = self.engines.pair({BATCH: SIZE, BLOCKS: blocks})
        self.prompter, self.decoder, self.blocks = self.pair.prompter, self.pair.decoder, blocks

    def teardown(self):
        with self.engines:
            for req_id in self.ids if hasattr(self, "pair") else ():
                self.prompter.LLMReqComplete(req_id)
                self.decoder.LLMReqComplete(req_id)
            for prefix_id in self.prefixes:
                self.prompter.ReleasePromptPrefix(LLMReq(prefix_id=prefix_id))
            if hasattr(self, "pair"):
                self.pair.wait_all_free()

    def recent(self, pick):
        return self.ids[-1 - max(pick - 2, 0) % len(self.ids)]

    def expect(self, status, refusals, may_be_full=False):
        """`refusals` holds each status that is due, in order. Returns whether the call succeeded."""
        due = next((name for name, applies in refusals.items() if applies), "SUCCESS")
        assert status == due or (due, status, may_be_full) == ("SUCCESS", "NO_FREE_BLOCK", True)
        self.seen.add(status)
        return status == "SUCCESS"

    @property
    def prompt_blocks(self):
        return blocks_of(self.lent.values(), self.prefixes.values())

    @property
    def decoder_blocks(self):
        return blocks_of([text for _, text in [*self.slots.values(), *filter(None, [self.staged])]])

    def slot_of(self, req_id):
        return next((slot for slot, (each, _) in self.slots.items() if each == req_id), None)

    @rule(link=st.sampled_from([True, True, False]))
    def link_or_unlink(self, link):
        status, _ = (self.decoder.LinkClusters if link else self.decoder.UnlinkClusters)([self.pair.peer])
        assert status is (LLMStatusCode.LLM_ALREADY_LINK if link and self.linked else SUCCESS)
        self.linked = link

    @rule(prefix_id=prefix_ids)
    def preload(self, prefix_id):
        status, _ = attempt(
            self.prompter.PreloadPromptPrefix, LLMReq(prefix_id=prefix_id), PREFIXES[prefix_id]
        )
        tight = self.prompt_blocks + 2 > self.blocks
        if self.expect(status, {"PREFIX_ALREADY_EXIST": prefix_id in self.prefixes}, tight):
            self.prefixes[prefix_id] = tuple(PREFIXES[prefix_id])

    @rule(prefix_id=prefix_ids)
    def release(self, prefix_id):
        status, _ = attempt(self.prompter.ReleasePromptPrefix, LLMReq(prefix_id=prefix_id))
        self.expect(status, {"PREFIX_NOT_EXIST": self.prefixes.pop(prefix_id, None) is None})

    @rule(pick=picks, length=lengths, prefix_id=st.just(INVALID_ID) | prefix_ids)
    def prompt(self, pick, length, prefix_id):
        if pick < 4:
            self.ids.append(len(self.ids))
        req_id, tail = self.recent(0 if pick < 5 else 3), [10 + next(self.serials), *[7] * (length - 1)]
        text = (*self.prefixes.get(prefix_id, ()), *tail)
        status, outputs = attempt(
            self.prompter.RunPrompt, [self.pair.req(req_id, prefix_id=prefix_id)], [tail]
        )
        refusals = {
            "PREFIX_NOT_EXIST": prefix_id not in (INVALID_ID, *self.prefixes),
            "REQUEST_ALREADY_COMPLETED": req_id in self.completed_prompts,
            "REPEAT_REQUEST": req_id in self.lent,
        }
        if self.expect(status, refusals, self.prompt_blocks + blocks_of([text]) > self.blocks):
            assert outputs.token_ids == [likeliest(text)]
            self.lent[req_id] = text

    @rule(length=lengths)
    def complete_a_prompt_under_way(self, length):
        req_id, answers = 1000 + next(self.serials), Answers()
        self.prompter.RunPromptAsync(LLMReq(req_id), [5] * length, answers)
        self.prompter.LLMReqComplete(req_id)
        assert answers.next()[0].name[4:] in ("SUCCESS", "REQUEST_ALREADY_COMPLETED", "NO_FREE_BLOCK")

    @rule(pick=picks)
    def pull(self, pick):
        req_id = self.recent(pick)
        status, _ = attempt(self.decoder.PullKv, self.pair.req(req_id))
        refusals = {
            "REPEAT_REQUEST": self.slot_of(req_id),
            "NOT_YET_LINK": not self.linked,
            "KV_CACHE_NOT_EXIST": req_id not in self.lent,
        }
        tight = self.decoder_blocks + blocks_of([self.lent.get(req_id, ())]) > self.blocks
        if self.expect(status, refusals, tight):
            self.staged = req_id, self.lent.pop(req_id)
            self.completed_decodes.discard(req_id)

    @rule(pick=picks, index=st.integers(0, SIZE), batch_id=st.integers(0, 1))
    def merge(self, pick, index, batch_id):
        req_id = self.recent(pick)
        status, _ = attempt(self.decoder.MergeKv, req_id, index, batch_id)
        absent = index < SIZE and (not self.staged or self.staged[0] != req_id)
        taken = index == SIZE or (batch_id, index) in self.slots
        if self.expect(status, {"KV_CACHE_NOT_EXIST": absent, "PARAM_INVALID": taken}):
            self.slots[batch_id, index], self.staged = self.staged, None

    @rule(length=lengths, index=st.integers(0, SIZE - 1), batch_id=st.integers(0, 1))
    def seat(self, length, index, batch_id):
        self.prompt(0, length, next(iter(self.prefixes), INVALID_ID))
        self.pull(0)
        self.merge(0, index, batch_id)

    @rule(batch_id=st.integers(0, 1), paused=st.integers(0, 4), token=st.sampled_from([5, 6]))
    def step(self, batch_id, paused, token):
        rows = {index: each for (at, index), each in self.slots.items() if at == batch_id and index != paused}
        listed = [rows[index][0] if index in rows else INVALID_ID for index in range(SIZE)]
        status, outputs = attempt(self.decoder.RunDecoder, listed, [token] * SIZE)
        wanted = sum(len(text) % BLOCK == 0 for _, text in rows.values())
        if self.expect(status, {"NO_FREE_BLOCK": self.decoder_blocks + wanted > self.blocks}):
            for index, (req_id, text) in rows.items():
                self.slots[batch_id, index] = req_id, (*text, token)
                assert outputs.token_ids[index] == likeliest((*text, token))
                self.seen.add("a token")

    @rule(pick=picks)
    def step_a_request_that_is_not_there(self, pick):
        req_id = self.recent(pick)
        if (slot := self.slot_of(req_id)) is None or slot[1] != 0:
            status, _ = attempt(self.decoder.RunDecoder, [req_id, INVALID_ID], [5, 5])
            self.expect(
                status, {"REQUEST_ALREADY_COMPLETED": req_id in self.completed_decodes, "PARAM_INVALID": True}
            )

    @rule(pick=picks)
    def complete_at_the_prompter(self, pick):
        self.prompter.LLMReqComplete(req_id := self.recent(pick))
        self.completed_prompts.add(req_id)
        self.lent.pop(req_id, None)

    @rule(pick=picks)
    def complete_at_the_decoder(self, pick):
        self.decoder.LLMReqComplete(req_id := self.recent(pick))
        self.completed_decodes.add(req_id)
        self.slots.pop(self.slot_of(req_id), None)
        if self.staged and self.staged[0] == req_id:
            self.staged = None

    @invariant()
    def no_block_is_held_but_those_of_the_model(self):
        for engine, held in ((self.prompter, self.prompt_blocks), (self.decoder, self.decoder_blocks)):
            self.wait_for_free(engine, self.blocks - held)

    def wait_for_free(self, engine, free):
        wait_until(lambda: engine.FetchLLMEngineStatus().num_free_blocks == free, f"{free} are free", 20)


def test_calls_in_any_order_leak_nothing_and_give_the_right_tokens(tiny_cluster):
    seen = set()
    with engines_on(tiny_cluster):
        run_state_machine_as_test(
            lambda: Calls(tiny_cluster, seen),
            settings=settings(max_examples=24, stateful_step_count=40, database=None),
        )
    assert seen >= {"a token", "NO_FREE_BLOCK", "NOT_YET_LINK", "REPEAT_REQUEST", "REQUEST_ALREADY_COMPLETED"}
