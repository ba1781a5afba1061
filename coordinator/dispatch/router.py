"""Chooses a request's nodes and its split. No I/O: it sees only numbers.

Costs are in prompt tokens' worth of time, so a cached prefix weighs directly against queued work.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from coordinator.pools.view import NodeView, Work

# A decode step has the spare arithmetic for this many prompt tokens, so moving them gains nothing.
SHORT_PROMPT_TOKENS = 256
# What a decode node's present streams cost a new one: a row in each step, and the KV that they read.
_STREAM_COST = 32
_CONTEXT_TOKEN_COST = 0.125
# A token that has no block waits for whole answers to end.
_MISSING_TOKEN_COST = 8

_NO_WORK = Work()


@dataclass(frozen=True, slots=True)
class Demand:
    prompt_tokens: int
    max_tokens: int
    choices: int
    keys: list[int]  # of the prompt's full blocks
    may_split: bool = True
    generated_tokens: int = 0  # over all its answers


@dataclass(frozen=True, slots=True)
class Placement:
    reason: str
    prompt: NodeView | None = None
    prompt_work: Work = _NO_WORK
    decode: NodeView | None = None
    decode_work: Work = _NO_WORK


class Router:
    def __init__(self, split: str) -> None:
        self.split = split
        self._turns = itertools.count(1)

    def place(
        self, demand: Demand, prompt_nodes: Sequence[NodeView], decode_nodes: Sequence[NodeView]
    ) -> Placement | None:
        """None if no decode node could finish the request."""
        longest = demand.prompt_tokens + demand.max_tokens
        decode_nodes = [node for node in decode_nodes if _fits(node, demand, longest)]
        if not decode_nodes:
            return None
        decode, missing = _cheapest(decode_nodes, demand)
        one_token = demand.max_tokens == 1
        sources = [
            node
            for node in prompt_nodes
            if _fits(node, demand, demand.prompt_tokens + 1) and (one_token or node.epoch in decode.sources)
        ]
        stream = _work(decode, demand, missing, prefills=False)
        if reason := self._reason_not_to_split(demand, missing, bool(prompt_nodes), bool(sources)):
            decode.last_chosen = next(self._turns)
            return Placement(reason, decode=decode, decode_work=_work(decode, demand, missing, prefills=True))
        prompt, uncached = _cheapest(sources, demand)
        prompt.last_chosen = next(self._turns)
        prefill = Work(prefill_tokens=uncached, blocks=-(-uncached // prompt.block_size))
        if one_token:
            return Placement("one token needs no decode node", prompt, prefill)
        decode.last_chosen = prompt.last_chosen
        reason = "--split always" if self.split == "always" else f"a long prompt (uncached tokens: {missing})"
        return Placement(reason, prompt, prefill, decode, stream)

    def place_move(self, demand: Demand, decode_nodes: Sequence[NodeView]) -> Placement | None:
        """For a running request. None unless a node has room now, since its stream pauses meanwhile."""

        def has_room(node: NodeView) -> bool:
            tokens = demand.prompt_tokens + demand.generated_tokens
            # Each answer has a partial block and one to grow into; each stream there needs one too.
            blocks = tokens // node.block_size + 2 * demand.choices + node.streams
            return node.streams + demand.choices <= node.max_num_seqs and blocks <= node.spare_blocks

        longest = demand.prompt_tokens + demand.max_tokens
        candidates = [node for node in decode_nodes if _fits(node, demand, longest) and has_room(node)]
        if not candidates:
            return None
        decode, missing = _cheapest(candidates, demand)
        work = _work(decode, demand, missing + demand.generated_tokens, prefills=False)
        return Placement("moved from a draining node", decode=decode, decode_work=work)

    def _reason_not_to_split(self, demand: Demand, missing: int, any_ready: bool, any_usable: bool) -> str:
        if self.split == "never":
            return "--split never"
        if not demand.may_split:
            return "continued on the decode node after a failure"
        if not any_usable:
            return "no prompt node is linked and large enough" if any_ready else "no prompt node is ready"
        if self.split == "auto" and missing <= SHORT_PROMPT_TOKENS:
            return f"a short prompt (uncached tokens: {missing})"
        return ""


def _fits(node: NodeView, demand: Demand, tokens: int) -> bool:
    return tokens <= node.token_limit and demand.choices <= node.max_num_seqs


def _cheapest(nodes: Sequence[NodeView], demand: Demand) -> tuple[NodeView, int]:
    """The node, and the prompt tokens that it lacks. Equals take turns."""
    keys, tokens = demand.keys, demand.prompt_tokens
    best, best_cost, best_uncached = nodes[0], math.inf, tokens
    for node in nodes:
        load = node.prefill_tokens + _STREAM_COST * node.streams + _CONTEXT_TOKEN_COST * node.context_tokens
        # To match the best so far it must have this much cached, which one look-up rules out for most.
        if (needed_tokens := tokens + load - best_cost) > 0:
            last = math.ceil(needed_tokens / node.block_size) - 1
            if last >= len(keys) or keys[last] not in node.cached_keys:
                continue
        uncached = tokens - node.cached_blocks(keys) * node.block_size
        cost = uncached + load + _MISSING_TOKEN_COST * max(0, uncached - node.spare_blocks * node.block_size)
        if (cost, node.last_chosen) < (best_cost, best.last_chosen):
            best, best_cost, best_uncached = node, cost, uncached
    return best, best_uncached


def _work(decode: NodeView, demand: Demand, missing: int, prefills: bool) -> Work:
    return Work(
        prefill_tokens=missing if prefills else 0,
        streams=demand.choices,
        context_tokens=demand.prompt_tokens * demand.choices,
        blocks=-(-missing // decode.block_size),
    )
