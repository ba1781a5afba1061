"""The gated delta rule and Mamba2 in plain torch, each with its convolution and its gated norm.

Both keep a matrix S for each value head. A token decays it and adds an outer product to it, and then a query
reads it: S = exp(g) S + u k^T, and output = S q. In Mamba2, u is the token's value. The delta rule first
subtracts what the decayed S already gives for the key: u = beta (v - exp(g) S k). The arithmetic is float32.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.models.hybrid_config import RecurrentLayer
from node_runtime.models.kernels import rms_norm
from node_runtime.models.kv_pool import StepCache

# Within a chunk a prompt's tokens attend to each other, and only between chunks do they go through the state.
_CHUNK_TOKENS = 64
# What decays further is lost in rounding anyway, and would become subnormal, which a CPU multiplies slowly.
_LEAST_LOG_DECAY = -30.0
_UNIT_LENGTH_EPSILON = 1e-6


class Tokens(NamedTuple):
    """What tokens do to a state. A key head serves a run of value heads, which is the axis `head`."""

    queries: Tensor  # [token, key head, key feature]
    keys: Tensor
    values: Tensor  # [token, key head, head, value feature]
    log_decays: Tensor  # g: [token, key head, head]
    betas: Tensor | None = None  # like `log_decays`; None if nothing is subtracted


def causal_convolution(inputs: Tensor, history: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolves each channel of [row, token, channel], and applies SiLU. `weight` is [tap, channel].

    `history` has the inputs before these, as [row, channel, token], and is advanced in place.
    """
    count = inputs.shape[1]
    window = torch.cat((history.mT, inputs), 1)
    history.copy_(window[:, count:].mT)
    output = window[:, :count] * weight[0]
    for tap in range(1, len(weight)):
        output.addcmul_(window[:, tap : tap + count], weight[tap])
    return functional.silu(output if bias is None else output.add_(bias), inplace=True)


def recurrent_step(tokens: Tokens, states: Tensor) -> Tensor:
    """Advances each of `states` in place by its own token, and returns outputs like `tokens.values`.

    `states` is [token, key head, head, value feature, key feature].
    """
    queries, keys, values, log_decays, betas = tokens
    # A key head's value heads are read as the rows of one matrix.
    matrices = states.mul_(log_decays.exp()[..., None, None]).flatten(2, 3)
    if betas is not None:
        recalled = (keys[:, :, None] @ matrices.mT).view_as(values)
        values = (values - recalled).mul_(betas[..., None])
    states.addcmul_(values[..., None], keys[:, :, None, None])
    return (queries[:, :, None] @ matrices.mT).view_as(values)


def chunked_scan(tokens: Tokens, state: Tensor) -> Tensor:
    """Advances one state in place by all the tokens in turn, and returns outputs like `tokens.values`.

    `state` is [key head, head, value feature, key feature].
    """
    count = len(tokens.values)
    chunks = -(-count // _CHUNK_TOKENS)
    size = -(-count // chunks)

    def chunked(tensor: Tensor) -> Tensor:
        """[chunk, key head, head, token, feature]. A token of zeros neither decays a state nor adds to it."""
        padded = functional.pad(tensor, (0, 0, 0, 0, 0, 0, 0, chunks * size - count))
        return padded.unflatten(0, (chunks, size)).movedim(1, 3).contiguous()

    queries, keys = chunked(tokens.queries[:, :, None]), chunked(tokens.keys[:, :, None])
    values, log_decays = chunked(tokens.values), chunked(tokens.log_decays[..., None])
    # The decay from token j to a later token i. Differences of running sums would lose the small terms.
    between = log_decays.expand(-1, -1, -1, -1, size).tril(-1).cumsum(-2)
    between = between.clamp_(min=_LEAST_LOG_DECAY).exp_().tril_()
    from_start, to_end = log_decays.cumsum(-2).clamp_(min=_LEAST_LOG_DECAY).exp_(), between[..., -1, :, None]

    corrections = None
    if tokens.betas is not None:
        # Each u depends on the chunk's earlier ones, which makes a triangular system of equations.
        betas = chunked(tokens.betas[..., None])
        system = (keys @ keys.mT * between).mul_(betas)
        corrections = torch.linalg.solve_triangular(
            system, betas[..., 0].diag_embed(), upper=False, unitriangular=True
        )

    outputs = torch.empty_like(values)
    for chunk in range(chunks):
        if corrections is not None:
            recalled = (keys[chunk] @ state.mT).mul_(from_start[chunk])
            values[chunk] = corrections[chunk] @ (values[chunk] - recalled)
        outputs[chunk] = queries[chunk] @ state.mT
        state.mul_(from_start[chunk, :, :, -1:]).add_((values[chunk] * to_end[chunk]).mT @ keys[chunk])
    outputs.mul_(from_start).add_((queries @ keys.mT * between) @ values)
    return outputs.movedim(3, 1).flatten(0, 1)[:count]


class _TorchRecurrence(ABC):
    """One step's back end for a kind of recurrent layer. A platform replaces a subclass with its kernels."""

    def __init__(self, cache: StepCache) -> None:
        self._cache = cache

    def __call__(self, layer: RecurrentLayer, qkv: Tensor, rates: Tensor, gate: Tensor) -> Tensor:
        """Advances each row's state by its tokens, and returns the normed and gated outputs.

        The tensors are [token, feature]. `qkv` has the convolution's inputs, and `rates` what sets each value
        head's decay. Tokens beyond the batch's own are padding, which touches no state.
        """
        output = gate.new_zeros(gate.shape, dtype=torch.float32)
        draft_rows = self._cache.batch.draft_rows.tolist()
        for rows, own in self._groups(layer):
            history, states = self._cache.read_state(layer, rows)
            inputs = qkv[own].unflatten(0, (len(states), -1))
            mixed = causal_convolution(inputs, history, layer.conv_weight, layer.conv_bias).flatten(0, 1)
            queries, keys, values = mixed.split(layer.qkv_sizes, 1)
            by_key_head = (len(mixed), len(layer.key_heads), -1)
            values = values.view(*by_key_head, layer.config.value_dim)
            tokens = self._tokens(
                layer, queries.view(by_key_head), keys.view(by_key_head), values, rates[own]
            )
            matrices = states.unflatten(1, by_key_head[1:])
            if len(mixed) == len(states):
                outputs = recurrent_step(tokens, matrices)
            else:
                outputs = chunked_scan(tokens, matrices[0])
            if rows.start in draft_rows:
                advance = partial(self._advance, layer, rows, inputs, tokens)
                self._cache.held_back.append((draft_rows.index(rows.start), advance))
            else:
                self._cache.write_state(layer, rows, (history, states))
            if layer.skip is not None:
                outputs.addcmul_(values, layer.skip.view(len(layer.key_heads), -1, 1))
            output[own] = outputs.flatten(1)
        return self._gated_norm(layer, output, functional.silu(gate.float())).to(gate.dtype)

    def _advance(
        self, layer: RecurrentLayer, row: slice, inputs: Tensor, tokens: Tokens, count: Tensor
    ) -> None:
        """Advances a row's state by its first `count` tokens, without reading that number on the host."""
        history, states = self._cache.read_state(layer, row)
        window = torch.cat((history, inputs.mT), 2)
        history = window.index_select(2, count + torch.arange(history.shape[2], device=count.device))
        is_rejected = torch.arange(inputs.shape[1], device=count.device) >= count
        kept = (
            each if each is None else each.masked_fill(is_rejected.view(-1, *[1] * (each.ndim - 1)), 0)
            for each in tokens
        )
        chunked_scan(Tokens._make(kept), states[0].unflatten(0, (len(layer.key_heads), -1)))
        self._cache.write_state(layer, row, (history, states))

    def _groups(self, layer: RecurrentLayer) -> Iterator[tuple[slice, slice]]:
        """Rows that advance in one call, and their tokens: several rows that decode, or one other."""
        batch, config = self._cache.batch, layer.config
        state_bytes = 4 * len(layer.value_heads) * config.value_dim * config.key_dim
        most = max(1, self._cache.state_bytes_at_once // state_bytes)
        for first in range(0, batch.decode_rows, most):
            rows = slice(first, min(first + most, batch.decode_rows))
            yield rows, rows
        for row in range(batch.decode_rows, len(batch.slots)):
            first = int(batch.first_tokens[row])
            yield slice(row, row + 1), slice(first, first + int(batch.counts[row]))

    @abstractmethod
    def _tokens(
        self, layer: RecurrentLayer, queries: Tensor, keys: Tensor, values: Tensor, rates: Tensor
    ) -> Tokens: ...

    @abstractmethod
    def _gated_norm(self, layer: RecurrentLayer, output: Tensor, gate: Tensor) -> Tensor: ...


class TorchGatedDeltaRule(_TorchRecurrence):
    """`rates` has each value head's b, whose sigmoid is beta, and then each one's a."""

    def _tokens(
        self, layer: RecurrentLayer, queries: Tensor, keys: Tensor, values: Tensor, rates: Tensor
    ) -> Tokens:
        b, a = rates.float().chunk(2, 1)
        log_decays = functional.softplus(a + layer.step_bias).mul_(layer.decay_rate)
        queries = _unit_length(queries).mul_(layer.config.key_dim**-0.5)
        shape = values.shape[:3]
        return Tokens(queries, _unit_length(keys), values, log_decays.view(shape), b.sigmoid().view(shape))

    def _gated_norm(self, layer: RecurrentLayer, output: Tensor, gate: Tensor) -> Tensor:
        heads = output.unflatten(1, (-1, layer.config.value_dim))
        return rms_norm(heads, layer.norm_weight, layer.norm_epsilon).flatten(1).mul_(gate)


class TorchMamba2(_TorchRecurrence):
    """The queries, keys and values are Mamba's C, B and x. `rates` has each head's dt."""

    def _tokens(
        self, layer: RecurrentLayer, queries: Tensor, keys: Tensor, values: Tensor, rates: Tensor
    ) -> Tokens:
        steps = functional.softplus(rates + layer.step_bias).clamp_(*layer.config.step_limits)
        shape = values.shape[:3]
        return Tokens(queries, keys, values * steps.view(*shape, 1), (steps * layer.decay_rate).view(shape))

    def _gated_norm(self, layer: RecurrentLayer, output: Tensor, gate: Tensor) -> Tensor:
        """The gate comes first, and one norm covers all the heads of a group."""
        config, own = layer.config, slice(layer.key_heads.start, layer.key_heads.stop)
        groups = output.mul_(gate).unflatten(1, (len(layer.key_heads), -1))
        squares = groups.square().sum(-1, keepdim=True)
        if layer.all_reduce:
            of_all_ranks = squares.new_zeros(len(squares), config.key_heads, 1)
            of_all_ranks[:, own] = squares
            layer.all_reduce(of_all_ranks)
            squares = of_all_ranks[:, own]
        group_size = config.value_heads * config.value_dim // config.key_heads
        scales = (squares / group_size).add_(layer.norm_epsilon).rsqrt_()
        return groups.mul_(scales).flatten(1).mul_(layer.norm_weight)


def _unit_length(vectors: Tensor) -> Tensor:
    return vectors * vectors.square().sum(-1, keepdim=True).add_(_UNIT_LENGTH_EPSILON).rsqrt_()
