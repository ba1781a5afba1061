"""Chooses a request's nodes and its split. No I/O and no clock: it sees only numbers.

One pass over each pool picks a few candidates, and the cost of each split among them is then estimated.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from coordinator.routing.cost_estimator import (
    Candidate,
    CostEstimator,
    Estimate,
    cheapest,
    most_cached,
    most_computing,
    price_of_work,
)
from coordinator.routing.node_view import NodeView, Work
from coordinator.routing.request import RoutingRequest
from coordinator.routing.shortlist import RankedPool, is_large

__all__ = ["SHORT_PROMPT_TOKENS", "Placement", "Router", "RoutingRequest"]

# Where nodes report no costs, a prompt with no more uncached tokens than this stays on the decode node.
SHORT_PROMPT_TOKENS = 256
# Whatever the costs, a decode node mixes this many into a step or two.
_TINY_PROMPT_TOKENS = 32

_NO_WORK = Work()
_by_cost = attrgetter("cost")


@dataclass(slots=True)
class Placement:
    reason: str
    prompt: NodeView | None = None
    prompt_work: Work = _NO_WORK
    decode: NodeView | None = None
    decode_work: Work = _NO_WORK
    # The leading tokens that the prompt node supplies. If that is not all, the decode node computes the rest.
    head_tokens: int = 0
    first_token_seconds: float | None = None  # as predicted, if the nodes report their costs
    # The node from which the first of the two fetches a prefix, before it computes, and that prefix's tokens.
    peer: NodeView | None = None
    peer_tokens: int = 0


class Router:
    def __init__(self, split: str, ttft_slo_ms: float = 2000.0, cache_aware: bool = True) -> None:
        """Without `cache_aware` it takes the least loaded nodes, whatever they have cached."""
        self.split = split
        self._ttft_seconds = ttft_slo_ms / 1000
        self._cache_aware = cache_aware
        self._turns = itertools.count(1)
        self._prompt_pool = self._decode_pool = RankedPool(())

    def place(
        self, request: RoutingRequest, prompt_nodes: Sequence[NodeView], decode_nodes: Sequence[NodeView]
    ) -> Placement | None:
        """None if no decode node could finish the request."""
        if not self._cache_aware or request.has_prompt_logprobs:
            request = dataclasses.replace(request, keys=[])
        neighbours = itertools.chain(prompt_nodes, decode_nodes)  # few decisions read them, and none twice
        prompts_compute = prompt_nodes and self.split != "never"
        price = None
        if is_large(prompt_nodes) or is_large(decode_nodes):
            prompts = self._prompt_pool = self._prompt_pool.renewed(prompt_nodes)
            decodes = self._decode_pool = self._decode_pool.renewed(decode_nodes)
            price = (prompts if prompts_compute else decodes).work_price
            prompt_nodes = _or_all(
                prompts.shortlist(request), prompt_nodes, request, request.prompt_tokens + 1
            )
            decode_nodes = _or_all(decodes.shortlist(request), decode_nodes, request, request.needed_tokens)
        if not (able := _that_can_hold(decode_nodes, request, request.needed_tokens)):
            return None
        if price is None:
            price = price_of_work(prompt_nodes if prompts_compute else able)
        estimator = CostEstimator(request, self._ttft_seconds, price)
        lenders = [node for node in (*prompt_nodes, *decode_nodes) if node.local_transport]
        peer = most_cached(lenders, request, more_than=0) if len(lenders) > 1 else None
        leader = most_computing(lenders, request, peer.cached if peer else 0) if lenders else None
        best_to_compute = functools.partial(
            cheapest, request=request, computes=True, work_price=price, peer=peer, leader=leader
        )
        if self.split == "never":
            reason = "--split never"
        elif not request.may_split:
            reason = "continued on the decode node after a failure or a displacement"
        elif not prompt_nodes:
            reason = "no prompt node is ready"
        else:
            reader = cheapest(able, request, computes=False)
            sources = _that_can_hold(prompt_nodes, request, request.prompt_tokens + 1)
            if request.max_tokens > 1:
                links = reader.node.sources
                sources = [node for node in sources if node.epoch in links]
            if sources and self.split == "always":
                remote = estimator.remote(best_to_compute(sources), reader)
                return self._settle(request, remote, "--split always")
            if sources:
                # What one of these has cached, it supplies in a partial split.
                local = estimator.local(
                    best_to_compute(able, peer=None if peer and peer.node in sources else peer)
                )
                return self._settle(
                    request,
                    *_choose_split(request, estimator, local, reader, sources, neighbours, best_to_compute),
                )
            reason = "no prompt node is linked and large enough"
        return self._settle(request, estimator.local(best_to_compute(able)), reason)

    def place_move(self, request: RoutingRequest, decode_nodes: Sequence[NodeView]) -> Placement | None:
        """Places a running request. Its stream pauses meanwhile, so the node must have room at once."""

        def has_room(node: NodeView) -> bool:
            tokens = request.prompt_tokens + request.generated_tokens
            # Each choice has a partial block and one to grow into; each stream there needs one too.
            cache = node.cache
            blocks = cache.paged_groups * (2 * request.choices + node.streams)
            blocks += cache.full_groups * (tokens // node.block_size)
            blocks += request.choices * cache.blocks_apart(tokens)
            return node.streams + request.choices <= node.max_num_seqs and blocks <= node.spare_blocks

        able = _that_can_hold(decode_nodes, request, request.needed_tokens)
        if not (candidates := [node for node in able if has_room(node)]):
            return None
        target = cheapest(candidates, request, computes=False)
        work = _decode_work(target, request, request.prompt_tokens, request.generated_tokens)
        return Placement("moved from a draining node", decode=target.node, decode_work=work)

    def _settle(self, request: RoutingRequest, option: Estimate, reason: str) -> Placement:
        turn, decode, head = next(self._turns), option.decode, option.head
        measured = decode.node.is_measured and (not option.prompt or option.prompt.node.is_measured)
        seconds = option.first_token_seconds if measured else None
        first = option.prompt or decode
        placement = Placement(
            reason,
            head_tokens=head,
            first_token_seconds=seconds,
            peer=first.source,
            peer_tokens=min(first.cached, head or first.cached) if first.source else 0,
        )
        if option.prompt:
            source, start = option.prompt.node, min(option.prompt.cached, head)
            source.last_chosen, count = turn, head - start
            source.adapters.expect(request.adapter)
            blocks = source.cache.blocks_held(head, min(option.prompt.in_pool, head) // source.block_size)
            pairs = int(source.token_budget.costs.pairs(start, count))
            marks = _marks(source, request, start, head)
            placement.prompt = source
            placement.prompt_work = Work(count, blocks=blocks, prefill_pairs=pairs, marks=marks)
            if request.max_tokens == 1 and head == request.prompt_tokens:
                placement.reason = "one token needs no decode node"
                return placement
        decode.node.last_chosen = turn
        decode.node.adapters.expect(request.adapter)
        placement.decode = decode.node
        placement.decode_work = _decode_work(decode, request, head or decode.cached, awaited=head)
        return placement


def _choose_split(
    request: RoutingRequest,
    estimator: CostEstimator,
    local: Estimate,
    reader: Candidate,
    sources: list[NodeView],
    neighbours: Iterable[NodeView],
    best_to_compute: Callable[[Sequence[NodeView]], Candidate],
) -> tuple[Estimate, str]:
    """The best of local, remote and partial prefill, and why."""
    uncached = request.prompt_tokens - local.decode.cached
    measured = local.decode.node.is_measured and reader.node.is_measured
    if uncached <= (_TINY_PROMPT_TOKENS if measured else SHORT_PROMPT_TOKENS):
        return local, f"a short prompt (uncached tokens: {uncached})"
    apart = _apart_from(reader.node, sources, neighbours) if measured else sources
    prompt = best_to_compute(apart) if apart else None
    remote = prompt and estimator.remote(prompt, reader)
    if prompt and remote and not (measured and prompt.node.is_measured):
        return remote, f"a long prompt (uncached tokens: {uncached})"

    # A prompt node that is too busy to compute, or that shares the device, can still send what it has cached.
    known = max(estimator.resumable(reader), prompt.cached if prompt else 0)
    cache_holder = most_cached(sources, request, more_than=known)
    partials = [
        estimator.partial(source, reader, head)
        for source in (prompt, cache_holder)
        if source and source.node.is_measured and source.node.epoch in reader.node.sources
        for head in estimator.heads(source, reader, computes=source is prompt)
    ]
    partial = min(partials, key=_by_cost, default=None)
    best = min(filter(None, (local, remote, partial)), key=_by_cost)
    if best is local and prompt and (meter := reader.node.sources.get(prompt.node.epoch)):
        meter.pass_over()
    return best, _explain(request, best, {"local": local, "partial": partial, "remote": remote})


def _explain(request: RoutingRequest, best: Estimate, options: dict[str, Estimate | None]) -> str:
    chosen = next(name for name, option in options.items() if option is best)
    known = {name: option for name, option in options.items() if option}
    if best.seconds > min(option.seconds for option in known.values()):
        why = "it delays other requests least"
    else:
        why = "it is soonest"
    if not options["remote"]:
        why = "the nodes share a device"
    if chosen == "partial":
        assert best.prompt
        lent = ", which are cached there" if best.prompt.cached >= best.head else ""
        chosen += f" ({best.head} of {request.prompt_tokens} tokens from the prompt node{lent})"
    figures = ", ".join(f"{name} {option.seconds * 1000:.0f} ms" for name, option in known.items())
    return f"{chosen}: {why}. Predicted: {figures}"


def _that_can_hold(nodes: Sequence[NodeView], request: RoutingRequest, tokens: int) -> list[NodeView]:
    if request.adapter:
        nodes = [node for node in nodes if node.adapters.can_run(request.adapter)]
    choices = request.choices  # `can_hold`, written out because it runs for every node
    return [node for node in nodes if tokens <= node.token_limit and choices <= node.max_num_seqs]


def _or_all(
    shortlist: Sequence[NodeView], pool: Sequence[NodeView], request: RoutingRequest, tokens: int
) -> Sequence[NodeView]:
    """The whole pool, if the request is too large for some of the listed nodes."""
    return shortlist if len(_that_can_hold(shortlist, request, tokens)) == len(shortlist) else pool


def _apart_from(decode: NodeView, sources: list[NodeView], neighbours: Iterable[NodeView]) -> list[NodeView]:
    """The prompt nodes that do not compete with the decode node for a device."""
    if not (device := decode.device_id) or all(node.device_id != device for node in sources):
        return sources
    taken = decode.device_share + sum(
        node.device_share
        for node in neighbours
        if node.device_id == device and node is not decode and (node.streams or node.prefills)
    )
    return [
        node
        for node in sources
        if node.device_id != device
        or taken + (0 if node.streams or node.prefills else node.device_share) < 1.001
    ]


def _decode_work(
    decode: Candidate, request: RoutingRequest, start: int, generated: int = 0, awaited: int = 0
) -> Work:
    """The work of a decode node that computes the prompt from `start` on."""
    count, cache = request.prompt_tokens - start, decode.node.cache
    blocks = cache.blocks_held(request.prompt_tokens + generated, decode.in_pool // cache.block_size)
    return Work(
        prefill_tokens=count,
        streams=request.choices,
        context_tokens=request.prompt_tokens * request.choices,
        blocks=blocks + (request.choices - 1) * cache.state_blocks,
        prefill_pairs=int(decode.node.token_budget.costs.pairs(start, count)),
        awaited_tokens=awaited,
        marks=_marks(decode.node, request, start, request.prompt_tokens),
    )


def _marks(node: NodeView, request: RoutingRequest, start: int, end: int) -> tuple[int, ...]:
    blocks = node.marked_blocks(start, end)
    return tuple(request.keys[blocks.start : blocks.stop : blocks.step])
