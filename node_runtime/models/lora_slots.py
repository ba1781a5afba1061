"""One rank's adapters on its device, and the plain torch form of applying them.

A slot is one run of numbers, so an adapter moves in one copy, and only as many bytes as its ranks need.
A table says where each projection's A and B lie in it. Both are [rank, features], and B has the scale.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay_common.lora.image import read_image
from node_runtime.models.base import AddingLinear, Linear
from node_runtime.models.shard import MatrixPart, as_slice
from node_runtime.settings import EngineSettings

# Every matrix begins at a multiple of so many numbers.
MATRIX_ALIGNMENT = 64
# A projection's entry in the table: its rank, and the offsets of A and B. The last word only aligns it.
ENTRY_WORDS = 4
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

# Takes a linear's input and its result, and adds each token's adapter's term to that in place.
AddLora = Callable[[Tensor, Tensor], None]


class Projection(NamedTuple):
    """A run of a GEMM's outputs that come from one module, such as the keys among a fused QKV."""

    module: str
    first_output: int  # in the GEMM's result
    rows: tuple[range, ...]  # this rank's, of the module's B
    columns: range  # this rank's, of its A

    @property
    def outputs(self) -> int:
        return sum(map(len, self.rows))


def projections_of(parts: Sequence[MatrixPart]) -> list[Projection]:
    projections, first = [], 0
    for name, run in itertools.groupby(parts, attrgetter("name")):
        rows = tuple(part.rows for part in run)
        projections.append(Projection(name.removesuffix(".weight"), first, rows, parts[0].columns))
        first += projections[-1].outputs
    return projections


class PackedAdapter(NamedTuple):
    """A rank's part of an adapter in host memory, as it will lie in a slot."""

    weights: Tensor
    entries: np.ndarray  # [projection, ENTRY_WORDS]; the rank is 0 where it changes nothing


class LoraSlots:
    """Wrap each linear as it loads, and then `allocate`. A platform may subclass it with kernels."""

    weights: Tensor  # [slot, number]

    def __init__(self, settings: EngineSettings, device: torch.device) -> None:
        self._settings = settings
        self._device = device
        self._projections: list[Projection] = []
        self._entries: list[list[list[int]]] = [[] for _ in range(settings.max_loras)]
        # For each slot that the step uses: its tokens, or None if it has them all.
        self._tokens_by_slot: list[tuple[int, Tensor | None]] = []

    def wrap(self, parts: Sequence[MatrixPart], gemm: Linear) -> Linear:
        if not (add_lora := self.for_linear(parts)):
            return gemm
        return (
            _AddingLoraLinear(gemm, add_lora)
            if isinstance(gemm, AddingLinear)
            else LoraLinear(gemm, add_lora)
        )

    def for_linear(self, parts: Sequence[MatrixPart]) -> AddLora | None:
        """None if the linear has no target."""
        projections = [each for each in projections_of(parts) if self._settings.is_lora_target(each.module)]
        first = len(self._projections)
        self._projections += projections
        return self._bind(first, projections) if projections else None

    @property
    def size(self) -> int:
        """The numbers in one slot."""
        rank = self._settings.max_lora_rank
        return sum(
            _aligned(rank * len(each.columns)) + _aligned(rank * each.outputs) for each in self._projections
        )

    def allocate(self, dtype: torch.dtype) -> None:
        self.weights = torch.empty(self._settings.max_loras, self.size, dtype=dtype, device=self._device)

    # Paging. Any thread may do this while steps run.

    def pack(self, image: memoryview) -> PackedAdapter:
        modules = {module.name: (module, tensors) for module, tensors in read_image(image)}
        entries, size = np.zeros((len(self._projections), ENTRY_WORDS), np.int64), 0
        changed = [(place, each) for place, each in enumerate(self._projections) if each.module in modules]
        for place, projection in changed:
            rank = modules[projection.module][0].rank
            b_offset = size + _aligned(rank * len(projection.columns))
            entries[place, :3] = rank, size, b_offset
            size = b_offset + _aligned(rank * projection.outputs)
        packed = PackedAdapter(torch.zeros(size, dtype=self.weights.dtype), entries)
        for place, projection in changed:
            module, tensors = modules[projection.module]
            a, b = (
                torch.frombuffer(content, dtype=_DTYPES[dtype]).view(shape)
                for content, dtype, shape in zip(tensors, module.dtypes, module.shapes, strict=True)
            )
            own_a, own_b = _matrices(packed.weights, projection, entries[place].tolist())
            own_a.copy_(a[:, as_slice(projection.columns)])
            own_b.copy_(torch.cat([b[as_slice(rows)] for rows in projection.rows]).float().t() * module.scale)
        return packed

    def write(self, slot: int, adapter: PackedAdapter) -> None:
        """Returns when the slot can be used. No step may use it meanwhile.

        The copy is not on the steps' stream, so neither waits for the other.
        """
        torch.get_device_module(self._device).set_device(self._device)  # a new thread starts on device 0
        self.weights[slot, : len(adapter.weights)].copy_(adapter.weights)
        self._write_entries(slot, adapter.entries)

    def _write_entries(self, slot: int, entries: np.ndarray) -> None:
        self._entries[slot] = entries.tolist()

    # Steps

    def begin_step(self, token_slots: np.ndarray, upload: Callable[..., Tensor]) -> None:
        """Takes each token's slot, or -1 for the base model. It holds until the next call."""
        slots = np.unique(token_slots).tolist()
        self._tokens_by_slot = [
            (slot, upload(np.flatnonzero(token_slots == slot)) if len(slots) > 1 else None)
            for slot in slots
            if slot >= 0
        ]

    def _bind(self, first: int, projections: list[Projection]) -> AddLora:
        """`first` is the place of the first of a linear's projections in the table."""

        def add_lora(states: Tensor, result: Tensor) -> None:
            for slot, tokens in self._tokens_by_slot:
                entries = self._entries[slot][first : first + len(projections)]
                changed = [pair for pair in zip(projections, entries, strict=True) if pair[1][0]]
                own_states = states[tokens] if changed and tokens is not None else states
                for projection, entry in changed:
                    a, b = _matrices(self.weights[slot], projection, entry)
                    outputs = result.narrow(1, projection.first_output, b.shape[1])
                    if tokens is None:
                        outputs.add_(own_states @ a.t() @ b)
                    else:
                        outputs.index_add_(0, tokens, (own_states @ a.t() @ b).to(result.dtype))

        return add_lora


class LoraLinear:
    """It hides those of the GEMM's fusions that keep its input or its result from memory."""

    def __init__(self, base: Linear, add_lora: AddLora) -> None:
        self.base, self._add_lora = base, add_lora

    def __call__(self, states: Tensor) -> Tensor:
        self._add_lora(states, result := self.base(states))
        return result


class _AddingLoraLinear(LoraLinear, AddingLinear):
    base: AddingLinear

    def add_to(self, residual: Tensor, states: Tensor) -> Tensor | None:
        update = self.base.add_to(residual, states)
        self._add_lora(states, residual if update is None else update)
        return update


def _aligned(size: int) -> int:
    return size + -size % MATRIX_ALIGNMENT


def _matrices(weights: Tensor, projection: Projection, entry: list[int]) -> tuple[Tensor, Tensor]:
    rank, a_offset, b_offset, _ = entry
    a = weights[a_offset : a_offset + rank * len(projection.columns)]
    return a.view(rank, -1), weights[b_offset : b_offset + rank * projection.outputs].view(rank, -1)
