"""Takes a tiny checkpoint through the split in every way, and compares each answer with transformers'.

A fallback gives the same text, so every check also asserts what was moved, found in a cache or computed.
"""

import asyncio
import contextlib

import numpy as np
import pytest
import torch

from kvrelay.adapters.llm_engine import LLMReq
from kvrelay.tools.node_driver import attach_to
from kvrelay_common.cache_sizes import CacheSizes
from kvrelay_proto.layout import block_bytes, groups_of, hand_off_bytes, page_bytes, tensor_bytes
from kvrelay_proto.v1 import admin_pb2, node_pb2
from tests.integration.adapters.llm_engines import BATCH, BLOCKS, Pair, attached
from tests.support.fixed_costs import SplitAtHead
from tests.support.in_process import random_prompt, until
from tests.support.reference import all_logits
from tests.support.split_logits import through_the_split

BLOCK, CHUNK = 16, 64
# Past every tiny model's window and top-k, over three chunks, and long enough for a state to be saved.
LONG = 203
# Past every window and top-k too, but in one chunk.
SHORT = 59
# A state is saved up to this many tokens before a prompt's end.
STATE_TAIL = 32
TOLERANCE = 1e-3
SETTINGS = {"dtype": "float32", "kv_blocks": 1024, "max_num_batched_tokens": CHUNK, "max_model_len": 512}
HOT = 50.0  # so that choices differ, however sure of itself a random model is
SCORED = {"logprobs": 5}


def assert_right(folder, prompt, result, count, greedy=True):
    """Each choice has transformers' log probabilities for its tokens and their rivals."""
    for choice in result.choices:
        tokens = list(choice.token_ids)
        expected = all_logits(folder, [*prompt, *tokens[:-1]])[len(prompt) - 1 :].log_softmax(-1)
        assert len(tokens) == len(choice.logprobs) == count
        assert not greedy or tokens == expected.argmax(-1).tolist()
        ids = torch.tensor([[each.token_id, *each.top_token_ids] for each in choice.logprobs])
        scores = torch.tensor([[each.logprob, *each.top_logprobs] for each in choice.logprobs])
        torch.testing.assert_close(scores, expected.gather(1, ids), atol=TOLERANCE, rtol=0)


def assert_logits(folder, tokens, logits):
    torch.testing.assert_close(logits, all_logits(folder, tokens)[-len(logits) :], atol=TOLERANCE, rtol=0)


class FamilyChecks:
    """One lab serves all the checks, so each uses prompts of its own. Those that end nodes come last."""

    def __init__(self, lab, source, decode, **settings):
        self.lab, self.folder, self.source, self.decode = lab, lab.folder, source, decode
        self.settings = settings
        self.sizes = CacheSizes(groups_of(self.layout), BLOCK)

    @classmethod
    async def start(cls, lab, folder, **settings):
        lab.folder, settings = folder, SETTINGS | settings
        return cls(lab, *await lab.pair(**settings), **settings)

    @property
    def layout(self):
        return self.decode.info.layout

    async def split(self, prompt, count=2, staged=0, greedy=True, **fields):
        """A whole hand-off to a decode node that has the first `staged` tokens."""
        result = await self.lab.greedy(prompt, count, **SCORED, **fields)
        assert_right(self.folder, prompt, result, count, greedy)
        route, staged = result.route, staged if self.sizes.paged_groups else 0
        assert (route.attempts, route.decode_prefill_tokens, route.decode_cached_tokens) == (1, 0, staged)
        assert route.kv_bytes == hand_off_bytes(self.layout, len(prompt), staged)
        assert self.settings.get("kv_transport", route.transport) == route.transport
        return result

    async def cold_warm_and_branched(self):
        limits = [group.window or each.top_k for group in groups_of(self.layout) for each in group.tensors]
        assert max(limits) < SHORT, "give the tiny model a window and a top-k that the prompts pass"
        prompt, has_state = random_prompt(LONG, "cold"), self.sizes.state_blocks
        cold = await self.split(prompt, count=8)  # its answer goes into another block
        assert (cold.usage.cached_tokens, self.source.load.prefill_tokens) == (0, LONG)
        assert self.source.load.steps > LONG / CHUNK

        further_turn = [*prompt, *cold.choices[0].token_ids, *random_prompt(20, "turn")]
        for again, staged in ((prompt, LONG), (further_turn, LONG + 7)):
            result = await self.split(again, staged=staged // BLOCK * BLOCK)
            assert result.usage.cached_tokens >= LONG - (STATE_TAIL if has_state else BLOCK)

        # A state is saved where a prompt leaves the cached pages, so it serves the branch after that one.
        shared = 9 * BLOCK
        for branch, hit in enumerate((0 if has_state else shared, shared if self.sizes.paged_groups else 0)):
            staged = shared if self.sizes.full_groups else 0  # every window has left that part
            result = await self.split(prompt[:shared] + random_prompt(SHORT, branch), staged=staged)
            assert result.usage.cached_tokens == hit

    async def at_the_edges(self):
        for length in (1, BLOCK, CHUNK + 1):
            await self.split(random_prompt(length, "edge"))

    async def with_several_choices(self):
        prompt = random_prompt(SHORT, "choices")
        result = await self.split(prompt, count=4, greedy=False, n=3, temperature=HOT, seed=1)
        assert len({tuple(choice.token_ids) for choice in result.choices}) == 3

    async def pinned(self):
        prefix = random_prompt(3 * BLOCK + 5, "pinned")
        await self.lab.admin.PreloadPrefix(admin_pb2.PreloadPrefixRequest(prefix_id=1, token_ids=prefix))
        for node in self.source, self.decode:  # everything else is evicted
            with blocks_taken(node, leaving=0):
                assert node.load.blocks.pinned and not node.load.blocks.cached
        result = await self.split([*prefix, 7, 8, 9], staged=3 * BLOCK)
        assert result.usage.cached_tokens == 3 * BLOCK
        await self.lab.admin.ReleasePrefix(node_pb2.ReleasePrefixRequest(prefix_id=1))

    async def partially_split(self):
        dispatcher, prompt, head = self.lab.coordinator.dispatcher, random_prompt(150, "partial"), 6 * BLOCK
        if self.sizes.windows and not self.sizes.state_blocks:
            head = 149  # the router may end a head within a block, unless the model has states
        usual, dispatcher.router = dispatcher.router, SplitAtHead(head)
        result = await self.lab.greedy(prompt, 2, **SCORED)
        dispatcher.router = usual
        assert_right(self.folder, prompt, result, 2)
        route = result.route
        assert (route.attempts, route.prompt_node_tokens, route.decode_prefill_tokens) == (
            1,
            head,
            150 - head,
        )
        assert route.kv_bytes == hand_off_bytes(self.layout, head)

    async def preempted(self):
        """Each stream soon needs another block, and the pool has none to spare."""
        if not self.sizes.paged_groups:
            return  # a state does not grow
        decode, prompts = self.decode, [random_prompt(2 * BLOCK - 2, each) for each in range(3)]
        gate, before = self.lab.gate(decode.runner, "launch"), decode.load.preemptions
        calls = [self.lab.greedy(prompt, 5, **SCORED) for prompt in prompts]
        await until(lambda: len(decode.engine.scheduler.running) == len(prompts), "all of them run")
        with blocks_taken(decode, leaving=0):
            gate.open()
            results = await asyncio.gather(*calls)
        assert decode.load.preemptions > before
        for prompt, result in zip(prompts, results, strict=True):
            assert_right(self.folder, prompt, result, 5)
            assert (result.route.attempts, result.route.kv_bytes) == (
                1,
                hand_off_bytes(self.layout, len(prompt)),
            )

    async def corrupted(self):
        await check_damage_is_noticed(self.folder, self.source.address, self.decode)

    async def through_llm_engine(self):
        """PullKv, MergeKv and manual steps, in which the caller also feeds tokens that were not sampled."""
        before = self.decode.load
        prompts = [random_prompt(length, "manual") for length in (SHORT + 3, BLOCK)]
        for tokens, logits in await asyncio.to_thread(self._step_manually, prompts):
            assert_logits(self.folder, tokens, logits)
        after = self.decode.load
        moved = sum(hand_off_bytes(self.layout, len(prompt)) for prompt in prompts)
        assert after.kv_bytes_received - before.kv_bytes_received == moved
        assert after.prefill_tokens == before.prefill_tokens

    def _step_manually(self, prompts):
        options = {BATCH: len(prompts), BLOCKS: self.settings["kv_blocks"] // 2}
        with (
            attached(self.source.address, "Prompt", options) as prompter,
            attached(self.decode.address, "Decoder", options) as decoder,
        ):
            pair, ids, logits = Pair(prompter, decoder), list(range(len(prompts))), []
            rows = [[*prompt, pair.seat(index, prompt, index)] for index, prompt in enumerate(prompts)]
            for step in range(5):
                outputs = decoder.RunDecoder(ids, [row[-1] for row in rows], return_logits=True)
                logits.append(torch.tensor(np.array(outputs.logits)))
                for row, token in zip(rows, outputs.token_ids, strict=True):
                    row.append(token if step % 3 else 3 + step)
            for index in ids:
                decoder.LLMReqComplete(LLMReq(index))
            pair.wait_all_free()
        return zip((row[:-1] for row in rows), torch.stack(logits, dim=1), strict=True)

    async def drained(self):
        """Two choices move in mid-stream, at a length that is no whole number of blocks."""
        leaving, prompt = self.decode, random_prompt(SHORT, "drained")
        gate, lend = self.lab.gate(leaving.runner, "launch", passes=2), leaving.hosted.node.backend.lend

        async def lend_in_mid_step(call):
            gate.open()
            return await lend(call)

        leaving.hosted.node.backend.lend = lend_in_mid_step
        call = self.lab.greedy(prompt, 10, **SCORED, n=2, temperature=HOT, seed=2)
        await gate.reached()
        self.decode = await self.lab.node("decode", **self.settings)
        await self.lab.admin.DrainNode(admin_pb2.DrainNodeRequest(node_id=leaving.info.id))
        result = await call
        assert_right(self.folder, prompt, result, 10, greedy=False)
        assert (result.route.moves, result.route.attempts, self.decode.load.prefill_tokens) == (1, 1, 0)
        assert self.decode.load.kv_bytes_received >= hand_off_bytes(self.layout, len(prompt))
        await leaving.idle()

    async def killed(self):
        dying, prompt = self.decode, random_prompt(SHORT, "killed")
        gate = self.lab.gate(dying.runner, "launch", passes=2)
        call = self.lab.greedy(prompt, 6, **SCORED)
        await gate.reached()
        self.decode = await self.lab.node("decode", **self.settings)
        await dying.stop()
        gate.open()
        result = await call
        assert_right(self.folder, prompt, result, 6)
        assert (result.route.attempts, result.route.decode_node) == (2, self.decode.info.id)
        assert dying.load.kv_bytes_received and self.decode.load.generated_tokens < 6

    async def run(self, every_feature):
        """The further checks depend on the kinds of cache, and little on the family."""
        checks = [self.cold_warm_and_branched, self.preempted, self.corrupted]
        if every_feature:
            checks += [self.at_the_edges, self.with_several_choices, self.partially_split, self.pinned]
            checks += [self.through_llm_engine, self.drained]
        for check in (*checks, self.killed):
            await check()
            await asyncio.gather(self.source.idle(), self.decode.idle())


@contextlib.contextmanager
def blocks_taken(node, leaving):
    """Shrinks a running node's pool, by holding all but some of its available blocks."""
    kv_cache = node.engine.kv_cache
    blocks = kv_cache.pool.allocate(kv_cache.available - leaving)
    yield
    kv_cache.pool.release(blocks)


async def check_damage_is_noticed(folder, source_address, decode):
    """The whole logits are right, and wrong once any one kind of tensor in any one group is damaged.

    Returns the transport, and the number of hand-offs.
    """
    groups = enumerate(groups_of(decode.info.layout))
    kinds = sorted({(number, tensor.name) for number, group in groups for tensor in group.tensors})
    async with attach_to(source_address) as source, attach_to(decode.address) as reader:
        link = await reader.link(source)
        run = await through_the_split(source, reader, 0, random_prompt(SHORT, "sound"), count=3)
        assert_logits(folder, *run)
        for number, kind in enumerate(kinds, start=1):
            prompt = random_prompt(SHORT, kind)
            tokens, logits = await through_the_split(
                source, reader, number, prompt, lambda kind=kind: negate_staged(decode, *kind), count=3
            )
            assert_logits(folder, prompt, logits[:1])  # the prompt node's
            with pytest.raises(AssertionError):
                assert_logits(folder, tokens, logits)
                print(f"damage to {kind} went unnoticed")
    return link.transport, 1 + len(kinds)


def negate_staged(node, number, name):
    """Flips the sign of one group's tensors of that name, in the blocks that have just been pulled."""
    layout, (staging,) = node.info.layout, node.engine.scheduler.staging
    group, blocks = groups_of(layout)[number], [block for block in staging.kv.tables[number] if block >= 0]
    pool = node.runner.region.bytes.view(torch.float32).view(
        -1, node.runner.array_blocks, page_bytes(layout) // 4
    )
    signs = torch.ones(max(1, group.state_blocks) * block_bytes(layout) // 4)
    for tensor in group.tensors:
        if tensor.name == name:
            signs[tensor.offset // 4 :][: tensor_bytes(tensor) // 4] = -1
    with torch.inference_mode():
        pool[:, blocks] *= signs.view(-1, len(pool), pool.shape[2]).transpose(0, 1).to(pool.device)
    pool[0, 0, 0].item()  # waits for the device
