"""What the runner remembers about each batch slot from one step to the next."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from kvrelay_common.cache_sizes import CacheSizes
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.models.forward_batch import SlotTables
from node_runtime.platforms.base import Device
from node_runtime.scheduler.output import BlockWrite, SchedulerOutput, SlotLoad
from node_runtime.worker.sampling.sampler import Sampler


class InputBatch:
    def __init__(
        self,
        device: Device,
        count: int,
        max_len: int,
        sizes: CacheSizes,
        vocab_size: int,
        has_drafts: bool = False,
    ) -> None:
        self._device = device
        width = max(sizes.table_length(max_len), sizes.state_blocks)
        blocks = np.zeros((len(sizes.groups), count, width), np.int32)
        # The token that is sampled at the last position is stored too. A drafter's view begins a word later.
        tokens = torch.zeros(count * (max_len + 1) + 1, dtype=torch.int32, device=device.torch_device)
        # By slot, and one more for padding: the drafts that its last row had rejected, and its offset.
        self.rejected, self.offsets, self._signs = (tokens.new_zeros(count + 1) for _ in range(3))
        self._unverified_slots: list[int] = []
        self.tables = SlotTables(
            tokens=tokens[:-1].view(count, -1),
            blocks=torch.zeros(blocks.shape, dtype=torch.int32, device=device.torch_device),
            host_blocks=blocks,
            offsets=self.offsets if has_drafts else None,
        )
        self.sampler = Sampler(device, self.tables.tokens, vocab_size)
        self.specs = [SamplingSpec()] * count
        self.prompt_lengths = [0] * count
        self.wants_logprobs = np.zeros(count, bool)
        self.wants_logits = np.zeros(count, bool)

    def load(self, load: SlotLoad) -> np.ndarray:
        """Loads what a forward pass needs. Sampling also needs `sampler.load`, with the tokens returned."""
        tokens = np.array(load.tokens, np.int32)
        self._device.upload(tokens, into=self.tables.tokens[load.slot, : len(tokens)])
        self.specs[load.slot] = load.sampling
        self.prompt_lengths[load.slot] = load.prompt_length
        self.wants_logprobs[load.slot] = load.sampling.HasField("logprobs")
        self.wants_logits[load.slot] = load.sampling.return_logits
        return tokens

    def wants_scores(self, slots: np.ndarray) -> bool:
        return bool(self.wants_logprobs[slots].any() or self.wants_logits[slots].any())

    def set_offsets(self, plan: SchedulerOutput) -> None:
        """Moves each of the plan's unverified rows back by the drafts that the step before has rejected."""
        slots = [plan.slots[row] for row in plan.unverified]
        self.sampler.offsets = self.offsets if slots or plan.drafts else None
        if not (slots or self._unverified_slots):
            return
        if slots != self._unverified_slots:
            signs = np.zeros(len(self._signs), np.int32)
            signs[slots], self._unverified_slots = -1, slots
            self._device.upload(signs, into=self._signs)
        torch.mul(self.rejected, self._signs, out=self.offsets)

    def write_drafts(self, plan: SchedulerOutput) -> None:
        """Those that the plan gives."""
        given = [
            (plan.slots[row], position, token)
            for row, drafts in plan.drafts.items()
            for position, token in enumerate(drafts.tokens, plan.starts[row] + 1)
        ]
        if given:
            slots, positions, tokens = np.array(given, np.int64).T
            places = self.sampler.places(slots, positions, self.offsets if plan.unverified else None)
            self.tables.tokens.put_(places, self._device.upload(tokens.astype(np.int32)))

    def write_tokens(self, writes: Sequence[tuple[int, int, int]]) -> None:
        """Takes (slot, position, token). Of two writes to one place, the later counts."""
        table = self.tables.tokens
        latest = {slot * table.shape[1] + position: token for slot, position, token in writes}
        places, tokens = np.array(list(latest), np.int64), np.array(list(latest.values()), np.int32)
        table.put_(self._device.upload(places), self._device.upload(tokens))

    def write_blocks(self, writes: Sequence[BlockWrite]) -> None:
        host_blocks = self.tables.host_blocks
        _, slots, width = host_blocks.shape
        entries: list[int] = []
        written: list[int] = []
        for slot, index, blocks, group in writes:
            first = (group * slots + slot) * width + index
            entries += range(first, first + len(blocks))
            written += blocks
        if entries:
            changed = np.array(entries, np.int64)
            host_blocks.put(changed, written)
            # Read back from the host's table, so that an entry written twice has one value.
            values = self._device.upload(host_blocks.ravel()[changed])
            self.tables.blocks.put_(self._device.upload(changed), values)
