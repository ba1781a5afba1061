"""Picks the candidate nodes for a request, and estimates the cost of local, remote and partial prefill.

A cost is in seconds: the request's own wait, plus the delay that its work brings on others, plus a penalty
for coming near the first-token target.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from coordinator.routing.node_view import NodeView
from coordinator.routing.request import RoutingRequest
from kvrelay_common.cost_model.token_budget import PATIENCE, SHARED_PREFILL_TOKENS, prompt_node_step

# The calls that a hand-off adds, besides the pull.
_HAND_OFF_SECONDS = 0.002
# What a second of prefill on a decode node costs its streams: those that may come, and those that it has.
_IDLE_DECODE_PRICE = 0.25
_STREAMS_PRICE = 0.5
_MOST_PRESSURE = 0.99
# What a second of prefill costs later prompts, for each one that is queued on that node now.
_QUEUE_PRICE = 0.5
# Predictions err, so a first token counts as late from this share of the target on.
_SAFE_SHARE = 0.7
_LATE_PRICE = 8.0
# A step that is at most this much slower than its streams alone carries its prompt tokens nearly free.
_FREE_STRETCH = 1.25
# Only the newest prefills are looked at, so that a long queue does not make each decision slow.
_PASSABLE_PREFILLS = 256
# The cost of a token with no free block, which must wait for sequences to end.
MISSING_TOKEN_COST = 8
# The cost of pulling a token, relative to computing it: its transfer, and an unshared block.
_PULLED_TOKEN_COST = 0.25
# With a queue on every node, a token that need not have been computed delays about this many requests.
_BUSY_WORK_PRICE = 10.0
# A fetch's two calls, besides the pull.
_FETCH_SECONDS = 0.002
# What a fetched token costs beside its transfer, relative to computing it: the cluster then keeps it twice.
_FETCHED_TOKEN_COST = 0.05


class Candidate(NamedTuple):
    node: NodeView
    cached: int  # leading tokens of the prompt that it need not compute, or need not pull if it is to pull
    brought: int = 0  # of those, the tokens that must first come into its pool, from a tier or from `source`
    seconds: float = 0.0  # that this takes, or that it waits for another prompt to compute them
    source: NodeView | None = None

    @property
    def in_pool(self) -> int:
        return self.cached - self.brought


def _candidate(node: NodeView, keys: list[int], blocks: int) -> Candidate:
    return Candidate(node, blocks * node.block_size, *node.load_of(keys, blocks))


def _fetching(own: Candidate, peer: Candidate, weight: float) -> Candidate:
    """The candidate with what the peer has beyond it, if a fetch costs less than `weight` times computing."""
    node, count, costs = own.node, peer.cached - own.cached, own.node.token_budget.costs
    if count <= 0 or not node.local_transport or peer.node.epoch in node.unreachable:
        return own
    size = node.cache.bytes_moved(own.cached, peer.cached, peer.cached)
    seconds = _FETCH_SECONDS + peer.seconds + node.link_from(peer.node).seconds(size)
    computing = count * costs.token_seconds + costs.pairs(own.cached, count) * costs.pair_seconds
    if seconds >= (weight - _FETCHED_TOKEN_COST) * computing:
        return own
    return Candidate(node, peer.cached, own.brought + count, own.seconds + seconds, peer.node)


def price_of_work(nodes: Sequence[NodeView]) -> float:
    """What a second of prefill costs later requests. While nodes stand idle, it is next to nothing."""
    busy_share = len([node for node in nodes if node.prefills]) / len(nodes)
    return _BUSY_WORK_PRICE * busy_share**4


def cheapest(
    nodes: Sequence[NodeView],
    request: RoutingRequest,
    computes: bool,
    work_price: float = 0.0,
    peer: Candidate | None = None,
    leader: Candidate | None = None,
) -> Candidate:
    """The best node to compute the prompt, or else to pull it. Nodes of equal cost take turns.

    A node that computes may first fetch the prefix that `peer` has. `leader` is computing a longer one.
    """
    keys, tokens = request.keys, request.prompt_tokens
    best, best_cost = Candidate(nodes[0], 0), math.inf
    hardware, token_seconds, leading = None, 0.0, leader and leader.node
    speeds: dict[str, float] = {}
    for node in nodes:
        if node.hardware != hardware:
            hardware = node.hardware
            token_seconds = speeds.setdefault(hardware, node.token_budget.costs.token_seconds)
        weight = node.slowdown if computes else _PULLED_TOKEN_COST
        load = node.stream_load + weight * node.queue_load
        if request.adapter:
            load += node.adapters.cost(request.adapter)
        weight += work_price
        # To match the best so far it must have this much cached, which one look-up rules out for most.
        needed_tokens = tokens - (best_cost / token_seconds - load) / weight - 1e-6
        if needed_tokens > (max(0.0, peer.cached - _FETCH_SECONDS / token_seconds / weight) if peer else 0):
            last = math.ceil(needed_tokens / node.block_size) - 1
            if (last >= len(keys) or not _may_have(node, keys[last])) and node is not leading:
                continue
        blocks = node.resumable_blocks(keys, tokens) if computes else node.cached_blocks(keys)
        own = _candidate(node, keys, blocks)
        option = _fetching(own, peer, weight) if peer else own
        if leader and node is leading and leader.cached > option.cached:
            own = option = leader._replace(seconds=0.0)  # its wait is part of `load`
        fetched, missing = option.cached - own.cached, node.missing_tokens(tokens, option.in_pool)
        cost = load + weight * (tokens - option.cached) + _FETCHED_TOKEN_COST * fetched
        cost = (cost + MISSING_TOKEN_COST * missing) * token_seconds + (option.seconds if computes else 0.0)
        if cost < best_cost or (cost == best_cost and node.last_chosen < best.node.last_chosen):
            best, best_cost = option, cost
    return leader if leader and (best.node, best.cached) == (leading, leader.cached) else best


def most_cached(nodes: Sequence[NodeView], request: RoutingRequest, more_than: int) -> Candidate | None:
    """The node with the longest cached prefix, if that has over `more_than` tokens."""
    keys, size = request.keys, nodes[0].block_size
    best, blocks = None, more_than // size
    for node in nodes:
        if blocks >= len(keys):
            break
        may_have_more = _may_have(node, keys[blocks])
        if may_have_more and (found := node.resumable_blocks(keys, request.prompt_tokens)) > blocks:
            best, blocks = node, found
    return _candidate(best, keys, blocks) if best else None


def most_computing(nodes: Sequence[NodeView], request: RoutingRequest, more_than: int) -> Candidate | None:
    """The node whose queued prefills share the longest prefix with the prompt, if that is well over so many.

    Without it, a burst of prompts with one new prefix would have every node compute that prefix.
    """
    keys, size = request.keys, nodes[0].block_size
    marks = nodes[0].marked_blocks(more_than + SHARED_PREFILL_TOKENS, len(keys) * size)
    best, count = None, 0
    for node in nodes if marks else ():
        while count < len(marks) and keys[marks[count]] in node.computing:
            best, count = node, count + 1
    if not best:
        return None
    seconds = best.queue_load * best.slowdown * best.token_budget.costs.token_seconds
    return Candidate(best, (marks[count - 1] + 1) * size, seconds=seconds)


def _may_have(node: NodeView, key: int) -> bool:
    return key in node.cached_keys or node.may_have_in_tier(key) or not node.cache.full_groups


class Estimate(NamedTuple):
    cost: float
    seconds: float  # until the request has its first token and can join the decode node's steps
    first_token_seconds: float
    decode: Candidate
    prompt: Candidate | None = None
    head: int = 0  # the leading tokens that the prompt node supplies


class CostEstimator:
    """Estimates the costs for one request."""

    def __init__(self, request: RoutingRequest, ttft_seconds: float, work_price: float = 0.0) -> None:
        self.work_price = work_price
        self._request = request
        self._tokens = request.prompt_tokens
        self._safe_seconds = _SAFE_SHARE * ttft_seconds

    def local(self, decode: Candidate) -> Estimate:
        seconds, delay_to_others = self._on_decode_node(decode.node, min(decode.cached, self._tokens - 1))
        seconds += self._wait_for_room(decode) + decode.seconds
        return Estimate(self._cost(seconds, delay_to_others, decode.node), seconds, seconds, decode)

    def remote(self, prompt: Candidate, decode: Candidate) -> Estimate:
        computed, arrived, delay_to_others = self._on_prompt_node(prompt, decode, self._tokens)
        if self._request.max_tokens == 1:
            cost = self._cost(computed, delay_to_others, decode.node)
            return Estimate(cost, computed, computed, decode, prompt, self._tokens)
        room = self._wait_for_room(decode)
        # Like a prompt that is computed there, the request first waits for the steps in flight.
        seconds = room + arrived + decode.node.decode_seconds * (decode.node.pipeline_depth - 0.5)
        cost = self._cost(seconds, delay_to_others, decode.node)
        # The second token waits for the rest of the transfer and for the steps in flight. A partial split
        # has no such gap: its first token comes from the decode node.
        node = decode.node
        gap = arrived - computed + _step_beside_prompts(node) * (node.pipeline_depth + 0.5)
        cost += _LATE_PRICE * max(0.0, gap - node.token_budget.target_seconds)
        return Estimate(cost, seconds, room + computed, decode, prompt, self._tokens)

    def partial(self, prompt: Candidate, decode: Candidate, head: int) -> Estimate:
        _, arrived, head_harm = self._on_prompt_node(prompt, decode, head)
        node = decode.node
        if head == self._tokens - 1 and node.streams:  # it joins the next step, like a stream
            seconds, tail_harm = _step_beside_prompts(node) * (node.pipeline_depth + 0.5), 0.0
        else:
            seconds, tail_harm = self._on_decode_node(node, head)
        seconds += arrived + self._wait_for_room(decode)
        cost = self._cost(seconds, head_harm + tail_harm, node)
        return Estimate(cost, seconds, seconds, decode, prompt, head)

    def heads(self, prompt: Candidate, decode: Candidate, computes: bool) -> set[int]:
        """The splits worth trying: after a cached head, and before a tail that adds no time to a step.

        A tail of one token costs the decode node only a row, and still spares the stream its hand-off.
        """
        node, tokens, heads = decode.node, self._tokens, []
        if self._request.has_prompt_logprobs:
            return set()
        # The blocks of a longer tail are not reserved, so there must be no doubt that it gets them.
        if not node.missing_tokens(tokens, decode.in_pool, node.streams):
            heads.append(min(prompt.cached, tokens - 1))
            if computes:
                heads.append(min(tokens - _free_tokens(node) + node.block_size, tokens) - 1)
            heads = [head - head % node.block_size for head in heads]
        if computes and not node.cache.state_blocks:  # a state is saved only at a block's edge
            heads.append(tokens - 1)
        # Before the state that the prompt node has saved, it would have to compute the head again.
        least = max(self.resumable(decode) + 1, prompt.cached if node.cache.state_blocks else 0)
        return {head for head in heads if least <= head < tokens}

    def resumable(self, reader: Candidate) -> int:
        """The tokens that the node which is to pull would not have to compute by itself."""
        node = reader.node
        return node.resumable_blocks(self._request.keys, self._tokens) * node.block_size

    def _cost(self, seconds: float, delay_to_others: float, decode: NodeView) -> float:
        streams = (
            decode.stream_load * decode.token_budget.costs.token_seconds
            if self._request.max_tokens > 1
            else 0
        )
        return seconds + delay_to_others + streams + _LATE_PRICE * max(0.0, seconds - self._safe_seconds)

    def _wait_for_room(self, decode: Candidate) -> float:
        node = decode.node
        missing = node.missing_tokens(self._tokens, decode.in_pool)
        return MISSING_TOKEN_COST * missing * node.token_budget.costs.token_seconds

    def _on_decode_node(self, node: NodeView, start: int) -> tuple[float, float]:
        """The seconds that the prompt takes there from `start` on, and the harm to others."""
        costs, count = node.token_budget.costs, self._tokens - start
        attention = costs.pairs(start, count) * costs.pair_seconds
        if not node.streams:
            own = costs.prefill_seconds(start, count, node.step_tokens)
            added = own - costs.curve_seconds[0]
            step = costs.gemm_seconds(min(node.prefill_tokens, node.step_tokens)) if node.prefills else 0.0
        else:
            rows = node.step_rows
            mixed_tokens = node.token_budget.prompt_tokens(
                rows, node.read_tokens, node.step_tokens, attention / count
            )
            steps = -(-count // max(1, mixed_tokens))
            step = costs.step_seconds(rows - (-count // steps), rows, node.read_tokens) + attention / steps
            own = steps * step
            added = own - steps * node.decode_seconds
            step = step if node.prefills else node.decode_seconds
        # Near the target, longer steps keep more streams running, and those make the steps longer still.
        crowding = max(_odds(node.pressure), _odds(_share_of_target(node, self._tokens)) ** 2)
        price = (_IDLE_DECODE_PRICE + _STREAMS_PRICE * crowding) * node.lockstep_replicas
        delay_to_others = max(0.0, added) * (price + _queue_price(node, count) * node.slowdown)
        work = self._work(node, start, count) * node.lockstep_replicas
        return _wait(node, count, step) + own, delay_to_others + work

    def _on_prompt_node(self, prompt: Candidate, decode: Candidate, head: int) -> tuple[float, float, float]:
        """When the head is computed, when the decode node has it, and the harm to others."""
        node, costs = prompt.node, prompt.node.token_budget.costs
        start = min(prompt.cached, head - (head == self._tokens))
        count, chunk = head - start, prompt_node_step(node.step_tokens)
        own = costs.prefill_seconds(start, count, chunk) * node.slowdown
        step = costs.gemm_seconds(min(node.prefill_tokens, chunk)) if node.prefills else 0.0
        began = prompt.seconds + _wait(node, count, step)
        computed = arrived = began + own
        if meter := decode.node.sources.get(node.epoch):
            link, cache = meter.cost, decode.node.cache
            # Bytes flow once there are some that the reader lacks, and the last chunk's only after its step.
            unsent = min(count, max(0, decode.cached - start) + chunk)
            flowing = began + (own * unsent / count if count and start <= decode.cached else 0.0)
            arrived = _HAND_OFF_SECONDS + max(
                flowing + link.seconds(cache.bytes_moved(decode.cached, head, head)),
                computed
                + link.seconds(cache.bytes_moved(max(decode.cached, start, head - chunk), head, head)),
                decode.seconds,
            )
        return computed, arrived, own * _queue_price(node, count) + self._work(node, start, count)

    def _work(self, node: NodeView, start: int, count: int) -> float:
        costs = node.token_budget.costs
        return self.work_price * (
            count * costs.token_seconds + costs.pairs(start, count) * costs.pair_seconds
        )


def _wait(node: NodeView, tokens: int, step_seconds: float) -> float:
    """For the steps in flight, and for the queued prefills that one of `tokens` will not pass."""
    costs, ahead_tokens, ahead_pairs, later = (
        node.token_budget.costs,
        node.prefill_tokens,
        node.prefill_pairs,
        0,
    )
    for work in node.prefills[: -_PASSABLE_PREFILLS - 1 : -1]:
        later += work.prefill_tokens
        if PATIENCE * (work.prefill_tokens - tokens) > later:
            ahead_tokens -= work.prefill_tokens
            ahead_pairs -= work.prefill_pairs
    ahead = ahead_tokens * costs.token_seconds + ahead_pairs * costs.pair_seconds
    return max(ahead * node.slowdown, step_seconds * (node.pipeline_depth - 0.5))


def _step_beside_prompts(node: NodeView) -> float:
    """A decode node's steps are full if they mix in prompts. Tails of one token are mere rows."""
    mixes = node.streams and node.prefill_tokens > len(node.prefills)
    return node.token_budget.target_seconds if mixes else node.decode_seconds


def _share_of_target(node: NodeView, tokens: int) -> float:
    """What a step without prompts takes, once a stream of `tokens` has joined it."""
    costs, target = node.token_budget.costs, node.token_budget.target_seconds
    if costs.curve_seconds[0] >= target:  # no choice of the router's can meet it
        return 0.0
    if not node.streams:
        return costs.curve_seconds[0] / target
    return (node.decode_seconds + costs.context(tokens) * costs.context_seconds / node.stages) / target


def _odds(pressure: float) -> float:
    pressure = min(pressure, _MOST_PRESSURE)
    return pressure / (1 - pressure)


def _queue_price(node: NodeView, tokens: int) -> float:
    """The queue shows what else comes to the node. Much shorter prompts would pass this one."""
    return _QUEUE_PRICE * min(len(node.prefills), node.prefill_tokens / max(1, tokens))


def _free_tokens(node: NodeView) -> int:
    if not node.streams:
        return 0
    costs = node.token_budget.costs
    products = (
        costs.gemm_seconds(node.step_rows)
        + (_FREE_STRETCH - 1) * node.decode_seconds / node.lockstep_replicas
    )
    return max(0, int(costs.tokens_within(products)) - node.step_rows)
