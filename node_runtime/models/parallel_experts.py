"""A layer's routed experts, where other ranks hold some of them or have tokens of their own for them.

A replica's tensor-parallel ranks all have its tokens. So a rank exchanges tokens only with the ranks that
have its place in the other replicas, and the layer's usual all-reduce adds up the rest.
"""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.models.config import MoEConfig
from node_runtime.models.forward_batch import StepSize
from node_runtime.models.kernels import Experts
from node_runtime.models.shard import Shard

# A rank receives at most this many tokens at once, however many replicas there are. This bounds its memory.
MOST_RECEIVED_TOKENS = 16384
_NO_EXPERT = -1


class TokenExchange(Protocol):
    # None while all replicas are known to run the same shape, as when graphs are captured.
    largest_step: StepSize | None

    def all_to_all(
        self, sent: Tensor, sent_rows: list[int] | None = None, received_rows: list[int] | None = None
    ) -> Tensor: ...

    def all_gather(self, own: Tensor) -> Tensor: ...

    def reduce_scatter(self, terms: Tensor, own: Tensor) -> None: ...


class ParallelExperts:
    """It returns this rank's term of the output, for this replica's tokens."""

    def __init__(
        self,
        experts: Experts,
        moe: MoEConfig,
        shard: Shard,
        exchange: TokenExchange | None,
        no_states: Tensor,
    ) -> None:
        """`experts` has this rank's. `no_states` is an input of no tokens."""
        self._experts, self._exchange, self._no_states = experts, exchange, no_states
        self._top_k, self._first = moe.top_k, shard.experts(moe.num_experts).start
        held = shard.experts_of_replicas(moe.num_experts)
        self._replicas = len(held)
        edges = [[each.start for each in held], [each.stop for each in held]]
        self._starts, self._stops = (
            torch.tensor(edges, dtype=torch.int32).to(no_states.device).view(2, -1, 1, 1)
        )

    def __call__(self, states: Tensor, blocks: Tensor | None, router_states: Tensor | None = None) -> Tensor:
        weights, chosen = self._experts.route(states if router_states is None else router_states, blocks)
        if not self._exchange:
            return self._experts.run(states, weights, chosen - self._first)
        # A token's state and its routing make one row of words, so that one collective moves them all.
        words = (each.contiguous().view(torch.int32) for each in (states, weights, chosen.int()))
        return self._exchanged(self._exchange, torch.cat(tuple(words), 1))

    def run_idle(self) -> None:
        """Serves the other replicas' tokens, in a step for which this one has none."""
        assert self._exchange
        words = self._no_states.view(torch.int32)
        self._exchanged(self._exchange, words.new_empty(0, words.shape[1] + 2 * self._top_k))

    def _exchanged(self, exchange: TokenExchange, rows: Tensor) -> Tensor:
        largest = exchange.largest_step or StepSize(len(rows), prefill_rows=0)
        output = self._no_states.new_empty(max(len(rows), largest.tokens), self._no_states.shape[1])
        dispatch = self._dispatch_exactly if largest.prefill_rows else self._dispatch_padded
        at_once = max(1, MOST_RECEIVED_TOKENS // self._replicas)
        for first in range(0, largest.tokens, at_once):
            some = slice(first, min(first + at_once, largest.tokens))
            dispatch(exchange, rows[some], output[some])
        return output[: len(rows)]

    def _dispatch_padded(self, exchange: TokenExchange, rows: Tensor, output: Tensor) -> None:
        """Every shape is fixed, so nothing waits for the host.

        All of a replica's tokens may choose one rank, so an all-to-all of fixed size would have a place for
        each token in each message. These two collectives move the same, but cross a network once a host.
        """
        if len(rows) < len(output):
            rows = functional.pad(rows, (0, 0, 0, len(output) - len(rows)), value=_NO_EXPERT)
        exchange.reduce_scatter(self._run(exchange.all_gather(rows)), output)

    def _dispatch_exactly(self, exchange: TokenExchange, rows: Tensor, output: Tensor) -> None:
        """A token goes only to the ranks that have its experts. The host reads how many each gets."""
        chosen = rows[:, -self._top_k :]
        is_wanted = ((chosen >= self._starts) & (chosen < self._stops)).any(2)  # [replica, token]
        counts = is_wanted.sum(1, dtype=torch.int32)
        sent_rows, received_rows = torch.stack([counts, exchange.all_to_all(counts)]).cpu().tolist()
        replicas, tokens = is_wanted.nonzero(as_tuple=True)
        received = exchange.all_to_all(rows.index_select(0, tokens), sent_rows, received_rows)
        # Adding the terms as they came would need atomics, whose order changes the rounding.
        terms = self._no_states.new_zeros(self._replicas, len(rows), self._no_states.shape[1])
        terms[replicas, tokens] = exchange.all_to_all(self._run(received), received_rows, sent_rows)
        torch.sum(terms, 0, out=output[: len(rows)])

    def _run(self, rows: Tensor) -> Tensor:
        if not len(rows):
            return self._no_states
        states, weights, chosen = rows.tensor_split([-2 * self._top_k, -self._top_k], 1)
        return self._experts.run(
            states.contiguous().view(self._no_states.dtype),
            weights.contiguous().view(torch.float32),
            chosen - self._first,
        )
