"""Drives the sampler with made-up logits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.platforms.base import Device
from node_runtime.scheduler.output import SlotLoad
from node_runtime.worker.sampling.sampler import SampledTokens, Sampler
from tests.support.runner_driver import grammar_mask


def with_options(spec: SamplingSpec, **options) -> SamplingSpec:
    return SamplingSpec(**{field.name: value for field, value in spec.ListFields()} | options)


def random_logits(rows: int, vocab_size: int, spread: float = 2.0, seed: int = 0) -> torch.Tensor:
    return torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(seed)) * spread


def with_bad_words(spec: SamplingSpec) -> SamplingSpec:
    """Three tokens are allowed, and none twice in a row. The bias makes one want to repeat."""
    words = [{"token_ids": [token, token]} for token in (11, 12, 13)] + [{"token_ids": [11, 12, 11]}]
    return with_options(spec, allowed_token_ids=[11, 12, 13], bad_words=words, logit_bias={11: 50.0})


class SamplingRig:
    """Slot n holds the nth spec, and each slot has the same history."""

    def __init__(
        self,
        device: Device,
        vocab_size: int,
        specs: Sequence[SamplingSpec],
        prompt: Sequence[int] = (3,),
        generated: Sequence[int] = (),
    ) -> None:
        self._device = device
        self._slots = np.arange(len(specs))
        history = np.array([*prompt, *generated], np.int32)
        self.position = len(history)
        self._constrained = {
            n: (spec.grammar, list(generated)) for n, spec in enumerate(specs) if spec.grammar
        }
        with device.step():
            self.tokens = torch.full((len(specs), 128), -7, dtype=torch.int32, device=device.torch_device)
            self._sampler = Sampler(device, self.tokens, vocab_size)
            for slot, spec in enumerate(specs):
                device.upload(history, into=self.tokens[slot, : len(history)])
                self._sampler.load(SlotLoad(slot, history, len(prompt), spec, choice=0), history)

    def sample(self, logits: torch.Tensor) -> list[int]:
        """One row of logits serves every slot."""
        logits = logits.expand(len(self._slots), -1).contiguous()
        masks = {slot: grammar_mask(*state, logits.shape[1]) for slot, state in self._constrained.items()}
        with self._device.step():
            positions = np.full(len(self._slots), self.position)
            tokens = self._sampler.sample(logits.to(self._device.torch_device), self._slots, positions, masks)
            sampled = SampledTokens(tokens, self._device)
        self.position += 1
        for slot, (_, generated) in self._constrained.items():
            generated.append(sampled.all()[slot])
        return sampled.all()
