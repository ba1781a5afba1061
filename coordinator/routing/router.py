"""Chooses a request's nodes and its split. No I/O and no clock: it sees only numbers.

One pass over each pool makes a shortlist, and every way of splitting among those few is then forecast.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from coordinator.routing.cost_estimator import Forecast, Forecaster
from coordinator.routing.node_view import NodeView, Work
from coordinator.routing.request import RoutingRequest
from coordinator.routing.shortlist import Candidate, cheapest, most_cached, price_of_work
from kvrelay_common.cost_model.model import attention_pairs

__all__ = ["SHORT_PROMPT_TOKENS", "Placement", "Router", "RoutingRequest"]

# Where nodes report no costs, a prompt with no more uncached tokens than this stays on the decode node.
SHORT_PROMPT_TOKENS = 256
# Whatever the costs, this many ride along in a step or two.
_TRIFLING_TOKENS = 32

_NO_WORK = Work()
_by_cost = attrgetter("cost")


@dataclass(frozen=True, slots=True)
class Placement:
    reason: str
    prompt: NodeView | None = None
    prompt_work: Work = _NO_WORK
    decode: NodeView | None = None
    decode_work: Work = _NO_WORK
    # The leading tokens that the prompt node supplies. If that is not all, the decode node computes the rest.
    head_tokens: int = 0
    first_token_seconds: float | None = None  # as predicted, if the nodes report their costs


class Router:
    def __init__(self, split: str, ttft_slo_ms: float = 2000.0, cache_aware: bool = True) -> None:
        """Without `cache_aware` it takes the least loaded nodes, whatever they have cached."""
        self.split = split
        self._ttft_seconds = ttft_slo_ms / 1000
        self._cache_aware = cache_aware
        self._turns = itertools.count(1)

    def place(
        self, demand: RoutingRequest, prompt_nodes: Sequence[NodeView], decode_nodes: Sequence[NodeView]
    ) -> Placement | None:
        """None if no decode node could finish the request."""
        if not self._cache_aware or demand.scores_prompt:
            demand = dataclasses.replace(demand, keys=[])
        if not (able := _able(decode_nodes, demand, demand.needed_tokens)):
            return None
        price = price_of_work(prompt_nodes if prompt_nodes and self.split != "never" else able)
        forecaster = Forecaster(demand, self._ttft_seconds, price)
        if self.split == "never":
            reason = "--split never"
        elif not demand.may_split:
            reason = "continued on the decode node after a failure"
        elif not prompt_nodes:
            reason = "no prompt node is ready"
        else:
            reader = cheapest(able, demand, computes=False)
            sources = _able(prompt_nodes, demand, demand.prompt_tokens + 1)
            if demand.max_tokens > 1:
                links = reader.node.sources
                sources = [node for node in sources if node.epoch in links]
            if sources and self.split == "always":
                remote = forecaster.remote(cheapest(sources, demand, computes=True, work_price=price), reader)
                return self._settle(demand, remote, "--split always")
            if sources:
                local = forecaster.local(cheapest(able, demand, computes=True, work_price=price))
                neighbours = [*prompt_nodes, *decode_nodes]
                return self._settle(demand, *_weigh(demand, forecaster, local, reader, sources, neighbours))
            reason = "no prompt node is linked and large enough"
        return self._settle(
            demand, forecaster.local(cheapest(able, demand, computes=True, work_price=price)), reason
        )

    def place_move(self, demand: RoutingRequest, decode_nodes: Sequence[NodeView]) -> Placement | None:
        """For a running request. None unless a node has room now, since its stream pauses meanwhile."""

        def has_room(node: NodeView) -> bool:
            tokens = demand.prompt_tokens + demand.generated_tokens
            # Each answer has a partial block and one to grow into; each stream there needs one too.
            blocks = tokens // node.block_size + 2 * demand.choices + node.streams
            return node.streams + demand.choices <= node.max_num_seqs and blocks <= node.spare_blocks

        able = _able(decode_nodes, demand, demand.needed_tokens)
        if not (candidates := [node for node in able if has_room(node)]):
            return None
        target = cheapest(candidates, demand, computes=False)
        work = _decode_work(target, demand, demand.prompt_tokens, demand.generated_tokens)
        return Placement("moved from a draining node", decode=target.node, decode_work=work)

    def _settle(self, demand: RoutingRequest, way: Forecast, reason: str) -> Placement:
        turn, decode, head = next(self._turns), way.decode, way.head
        measured = decode.node.is_measured and (not way.prompt or way.prompt.node.is_measured)
        seconds = way.first_token_seconds if measured else None
        source, prefill = None, _NO_WORK
        if way.prompt:
            source, start = way.prompt.node, min(way.prompt.cached, head)
            source.last_chosen, count = turn, head - start
            blocks = -(-count // source.block_size)
            prefill = Work(count, blocks=blocks, prefill_pairs=int(attention_pairs(start, count)))
            if demand.max_tokens == 1 and head == demand.prompt_tokens:
                reason = "one token needs no decode node"
                return Placement(reason, source, prefill, head_tokens=head, first_token_seconds=seconds)
        decode.node.last_chosen = turn
        work = _decode_work(decode, demand, max(head, decode.cached), awaited=head)
        return Placement(reason, source, prefill, decode.node, work, head, seconds)


def _weigh(
    demand: RoutingRequest,
    forecaster: Forecaster,
    local: Forecast,
    reader: Candidate,
    sources: list[NodeView],
    neighbours: list[NodeView],
) -> tuple[Forecast, str]:
    """The best of local, remote and partial prefill, and why."""
    uncached = demand.prompt_tokens - local.decode.cached
    measured = local.decode.node.is_measured and reader.node.is_measured
    if uncached <= (_TRIFLING_TOKENS if measured else SHORT_PROMPT_TOKENS):
        return local, f"a short prompt (uncached tokens: {uncached})"
    apart = _apart_from(reader.node, sources, neighbours) if measured else sources
    prompt = cheapest(apart, demand, computes=True, work_price=forecaster.work_price) if apart else None
    remote = prompt and forecaster.remote(prompt, reader)
    if prompt and remote and not (measured and prompt.node.is_measured):
        return remote, f"a long prompt (uncached tokens: {uncached})"

    # A prompt node that is too busy to compute, or that shares the device, can still lend what it has cached.
    lender = most_cached(sources, demand, more_than=max(reader.cached, prompt.cached if prompt else 0))
    partials = [
        forecaster.partial(source, reader, head)
        for source in (prompt, lender)
        if source and source.node.is_measured and source.node.epoch in reader.node.sources
        for head in forecaster.heads(source, reader, computes=source is prompt)
    ]
    partial = min(partials, key=_by_cost, default=None)
    best = min(filter(None, (local, remote, partial)), key=_by_cost)
    if best is local and prompt and (meter := reader.node.sources.get(prompt.node.epoch)):
        meter.pass_over()
    return best, _explain(demand, best, {"local": local, "partial": partial, "remote": remote})


def _explain(demand: RoutingRequest, best: Forecast, ways: dict[str, Forecast | None]) -> str:
    chosen = next(name for name, way in ways.items() if way is best)
    known = {name: way for name, way in ways.items() if way}
    if best.seconds > min(way.seconds for way in known.values()):
        why = "it delays other requests least"
    else:
        why = "it is soonest"
    if not ways["remote"]:
        why = "the nodes share a device"
    if chosen == "partial":
        assert best.prompt
        lent = ", which are cached there" if best.prompt.cached >= best.head else ""
        chosen += f" ({best.head} of {demand.prompt_tokens} tokens from the prompt node{lent})"
    figures = ", ".join(f"{name} {way.seconds * 1000:.0f} ms" for name, way in known.items())
    return f"{chosen}: {why}. Predicted: {figures}"


def _able(nodes: Sequence[NodeView], demand: RoutingRequest, tokens: int) -> list[NodeView]:
    choices = demand.choices  # `can_hold`, written out because it runs for every node
    return [node for node in nodes if tokens <= node.token_limit and choices <= node.max_num_seqs]


def _apart_from(decode: NodeView, sources: list[NodeView], neighbours: list[NodeView]) -> list[NodeView]:
    """The sources whose work would not come out of the decode node's own time."""
    if not (device := decode.device_id):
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
    decode: Candidate, demand: RoutingRequest, start: int, generated: int = 0, awaited: int = 0
) -> Work:
    """For a node that computes the prompt from `start` on."""
    count = demand.prompt_tokens - start
    return Work(
        prefill_tokens=count,
        streams=demand.choices,
        context_tokens=demand.prompt_tokens * demand.choices,
        blocks=-(-(demand.prompt_tokens - decode.cached + generated) // decode.node.block_size),
        prefill_pairs=int(attention_pairs(start, count)),
        awaited_tokens=awaited,
    )
