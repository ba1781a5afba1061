"""Compares a TransformersModel's packed, chunked and paged steps with transformers' own attention.

No list of features can foresee every model. One that mixes tokens outside attention, or that counts its
own positions, differs here.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvrelay_common.cache_sizes import CacheSizes
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.models.transformers.model import TransformersModel
from node_runtime.platforms.base import Device, ForwardPass
from node_runtime.scheduler.output import SlotLoad
from node_runtime.worker.input_batch import InputBatch
from node_runtime.worker.warmup import whole_table_tokens, whole_tables

_SEQUENCES = 2
_LENGTH = 20
_CHUNKS = (3, 7, 1, 5, 1)
# The allowance is this many times what one rounding of the embeddings does to the logits, plus _FLOOR.
_ROUNDINGS = 3
_FLOOR = 1e-4
# Rounding may send a token to another expert, so the worst few do not count.
_QUANTILE = 0.75


@dataclass(frozen=True, slots=True)
class SelfCheck:
    device: Device
    forward: ForwardPass
    input_batch: InputBatch
    sizes: CacheSizes
    blocks: int
    max_tokens: int
    max_len: int

    def obstacle(self, model: TransformersModel) -> str | None:
        """Why the model cannot be served, if it cannot."""
        count = min(_SEQUENCES, len(self.input_batch.specs), self.blocks // len(self.sizes.groups))
        length = min(_LENGTH, self.max_len, whole_table_tokens(self.sizes, self.blocks // count))
        generator = random.Random(0)
        prompts = [generator.choices(range(model.config.vocab_size), k=length) for _ in range(count)]
        # A last token far away shows whether the earlier ones depend on the longest sequence of a step.
        positions = [*range(length), self.max_len - 1]
        with self.device.step():
            theirs, jittered = (
                torch.cat([model.own_logits([*each, 0], positions, jitter)[:-1].cpu() for each in prompts])
                for jitter in (False, True)
            )
        if not theirs.isfinite().all():
            return f"overflows in {model.embeddings.dtype}, so it needs another --dtype"
        error, allowed = (
            _distance(self._paged(prompts), theirs),
            _ROUNDINGS * _distance(jittered, theirs) + _FLOOR,
        )
        if error <= allowed:
            return None
        return (
            f"failed the self-check, in which its logits over the paged cache were {error:.2%} away from "
            f"transformers' own, and rounding explains {allowed:.2%}"
        )

    def _paged(self, prompts: list[list[int]]) -> Tensor:
        count, length = len(prompts), len(prompts[0])
        with self.device.step():
            for slot, prompt in enumerate(prompts):
                self.input_batch.load(SlotLoad(slot, prompt, length, SamplingSpec(), choice=0))
                free = itertools.count(slot, count)
                self.input_batch.write_blocks(whole_tables(self.sizes, slot, length, free))
        pieces, places = [], []
        for batch in self._batches(count, length):
            with self.device.step():
                logits = self.forward.logits(self.forward.run(batch), np.arange(batch.size))
                pieces.append(logits[: batch.size].cpu())
            places.append(batch.token_slots * length + batch.positions)
        return torch.cat(pieces)[np.concatenate(places).argsort()]

    def _batches(self, count: int, length: int) -> Iterator[ForwardBatch]:
        done, chunks = [0] * count, itertools.cycle(_CHUNKS)
        while min(done) < length:
            rows, budget = [], self.max_tokens
            for slot in range(count):
                if size := min(next(chunks), length - done[slot], budget):
                    rows.append((size, slot, done[slot]))
                    done[slot] += size
                    budget -= size
            sizes, slots, starts = map(list, zip(*sorted(rows), strict=True))
            yield ForwardBatch(slots, starts, sizes)


def _distance(logits: Tensor, reference: Tensor) -> float:
    """Relative to the spread of a token's logits, since adding to all of them changes nothing."""
    logits, reference = (each.float() - each.float().mean(-1, keepdim=True) for each in (logits, reference))
    return float(
        ((logits - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(1e-30)).quantile(_QUANTILE)
    )
