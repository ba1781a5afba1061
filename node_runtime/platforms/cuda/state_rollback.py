"""Rolls back recurrent states after drafts, without copies of the states.

The forward pass reads the state of a row with drafts, but does not write it, and keeps each layer's inputs.
Once the drafts are verified, the same kernels run again over the accepted tokens alone, and do write it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay_common.settings.speculation import MOST_DRAFTS
from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.models.hybrid_config import RecurrentLayer
from node_runtime.models.torch_recurrence import TorchGatedDeltaRule, TorchMamba2
from node_runtime.platforms.base import Device
from node_runtime.platforms.cuda.recurrent import PagedRecurrence
from node_runtime.platforms.cuda.shapes import pad
from node_runtime.platforms.cuda.side_stream import side_by_side
from node_runtime.platforms.cuda.step_inputs import RUN_WORDS, describe_steps

_ROW_TOKENS = MOST_DRAFTS + 1


class StateRollback:
    def __init__(self, device: Device, recurrence: PagedRecurrence, most_tokens: int) -> None:
        self._device = device
        self._recurrence = recurrence
        self._most_tokens = most_tokens
        self._row_sizes = [1 << power for power in range((most_tokens // 2 - 1).bit_length() + 1)]
        self._runs = torch.zeros(
            self._row_sizes[-1], RUN_WORDS, dtype=torch.int32, device=device.torch_device
        )
        # By a layer's index: the layer, whether it is the delta rule, and its inputs. A first run fills it.
        self._held: dict[int, tuple[RecurrentLayer, bool, Tensor, Tensor]] = {}
        self._graphs: dict[int, Callable[[], object]] = {}

    def backends(self, runs: Tensor) -> dict[Any, Callable[..., Tensor]]:
        """For ForwardContext.backends, in a step of short rows. A row of one token advances at once."""
        return {
            TorchGatedDeltaRule: functools.partial(self._verify, runs, True),
            TorchMamba2: functools.partial(self._verify, runs, False),
        }

    def compile(self) -> None:
        """Call it after a step of short rows."""
        self._runs.zero_()
        self._advance(1)

    def capture(self) -> None:
        for rows in reversed(self._row_sizes):
            self._graphs[rows] = self._device.capture(functools.partial(self._advance, rows))

    def advance(self, batch: ForwardBatch, accepted: Tensor) -> None:
        rows = pad(len(accepted), self._row_sizes)
        runs = np.zeros((rows, RUN_WORDS), np.int32)
        describe_steps(batch, batch.draft_rows, runs)
        self._device.upload(runs, into=self._runs[:rows])
        torch.add(accepted, 1, out=self._runs[: len(accepted), 0])
        if replay := self._graphs.get(rows):
            replay()
        else:
            self._advance(rows)

    def _verify(
        self, runs: Tensor, delta: bool, layer: RecurrentLayer, qkv: Tensor, rates: Tensor, gate: Tensor
    ) -> Tensor:
        if layer.index not in self._held:
            held_qkv, held_rates = (each.new_empty(self._most_tokens, each.shape[1]) for each in (qkv, rates))
            self._held[layer.index] = layer, delta, held_qkv, held_rates
        for held, inputs in zip(self._held[layer.index][2:], (qkv, rates), strict=True):
            held[: len(inputs)].copy_(inputs)
        recurrence, mixed, output = self._recurrence, qkv.new_empty(qkv.shape), gate.new_empty(gate.shape)
        recurrence.convolve(layer, qkv, mixed, runs, _ROW_TOKENS, holds_back=True)
        recurrence.step(layer, delta, mixed, rates, output, runs, several=True, holds_back=True)
        recurrence.gated_norm(layer, delta, output, gate)
        return output

    def _advance(self, rows: int) -> None:
        """The layers do not depend on each other here, and each is too short to fill the device."""
        runs, held = self._runs[:rows].view(-1), list(self._held.values())
        with side_by_side(runs.device, True) as beside:
            self._advance_layers(runs, held[::2])
            with beside:
                self._advance_layers(runs, held[1::2])

    def _advance_layers(self, runs: Tensor, held: list[tuple[RecurrentLayer, bool, Tensor, Tensor]]) -> None:
        for layer, delta, qkv, rates in held:
            mixed, unused = torch.empty_like(qkv), qkv.new_empty(len(qkv), layer.qkv_sizes[2])
            self._recurrence.convolve(layer, qkv, mixed, runs, _ROW_TOKENS)
            self._recurrence.step(layer, delta, mixed, rates, unused, runs, several=True)
