"""What the quantised formats share: a weight of small numbers and their scales, and how it is loaded."""

from __future__ import annotations

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.models.base import Linear
from node_runtime.models.checkpoint import read_matrix
from node_runtime.models.quantization.base import QuantMethod
from node_runtime.models.shard import ExpertParts, MatrixPart, as_slice

# Gives a run of zeros a scale whose inverse is finite.
MIN_AMAX = 1e-20

# A weight is loaded, and widened for a plain GEMM, a few rows at a time. On a CPU they stay in its cache.
_CPU_PIECE_ELEMENTS = 1 << 19
_PIECE_ELEMENTS = 1 << 23

Packed = TypeVar("Packed", bound="PackedWeight")


@dataclasses.dataclass(frozen=True)
class PackedWeight(ABC):
    """A matrix of [output, input], or a stack of experts' matrices, which has one more axis in front."""

    values: Tensor
    scales: Tensor

    # Of two 4-bit numbers in a byte, the even column's is the low one.
    per_byte: ClassVar[int] = 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[-2], self.values.shape[-1] * self.per_byte

    @abstractmethod
    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor: ...

    @abstractmethod
    def columns(self: Packed, own: range) -> Packed:
        """A rank's inputs of one matrix."""

    def rows(self: Packed, some: slice) -> Packed:
        """Some outputs of one matrix. Each tensor of the result has a row for each of them."""
        return self.map(lambda tensor: tensor[some])

    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}

    def map(self: Packed, change: Callable[[Tensor], Tensor]) -> Packed:
        return dataclasses.replace(self, **{name: change(each) for name, each in self.tensors().items()})

    def to(self: Packed, device: torch.device | str) -> Packed:
        return self.map(lambda tensor: tensor.to(device))

    def __getitem__(self: Packed, expert: int) -> Packed:
        return self.map(lambda tensor: tensor[expert])


def pack_nibbles(numbers: Tensor) -> Tensor:
    return numbers[..., 0::2] | (numbers[..., 1::2] << 4)


def unpack_nibbles(values: Tensor) -> Tensor:
    return torch.stack([values & 15, values >> 4], -1).flatten(-2)


def in_groups(matrix: Tensor, group: int) -> Tensor:
    """[..., column] as [..., group, column in it]. Zeros fill a partial last group."""
    missing = -matrix.shape[-1] % group
    return (functional.pad(matrix, (0, missing)) if missing else matrix).unflatten(-1, (-1, group))


def scale_groups(numbers: Tensor, scales: Tensor, group: int) -> Tensor:
    """Multiplies each run of `group` columns by its scale, in place if it can."""
    return in_groups(numbers, group).mul_(scales[..., None]).flatten(-2)[..., : numbers.shape[-1]]


def regroup(scales: Tensor, group: int, own: range, finer: int) -> Tensor:
    """The scales of the columns `own` in groups of `finer`, none of which may cross an old group's edge."""
    if finer == group:
        return scales[..., own.start // group : -(-own.stop // group)]
    return scales[..., torch.arange(own.start, own.stop, finer, device=scales.device) // group]


def row_pieces(rows: range, columns: int, device: torch.device, multiple: int = 1) -> Iterator[range]:
    elements = _CPU_PIECE_ELEMENTS if device.type == "cpu" else _PIECE_ELEMENTS
    step = max(1, elements // (columns * multiple)) * multiple
    return (rows[first : first + step] for first in range(0, len(rows), step))


def widening_linear(weight: PackedWeight, bias: Tensor | None, states: Tensor) -> Tensor:
    """The GEMM for a device without a kernel. Only a few rows of the weight are ever in the states' dtype."""
    outputs, inputs = weight.shape
    pieces = (weight.rows(as_slice(rows)) for rows in row_pieces(range(outputs), inputs, states.device))
    result = torch.cat([functional.linear(states, piece.dequantize(states.dtype)) for piece in pieces], 1)
    return result if bias is None else result.add_(bias)


class PackedMethod(QuantMethod[Any], Generic[Packed]):
    """Keeps a quantised checkpoint's own numbers, and rounds any other's to the nearest as it loads."""

    @abstractmethod
    def quantize(self, matrix: Tensor) -> Packed:
        """`matrix` is float32, and has whole rows."""

    def finish(self, weight: Packed, parts: Sequence[MatrixPart], experts: int = 0) -> Any:
        """The form that kernels take, from one with scales for each row. `parts` are all that it holds."""
        return weight

    def read(self, parts: Sequence[MatrixPart]) -> Any:
        return self.finish(self._fused(parts), parts)

    def read_experts(self, experts: Sequence[ExpertParts]) -> tuple[Any, Any]:
        def stacked(parts: list[MatrixPart]) -> Any:
            stack = self._fused(parts).map(lambda tensor: tensor.unflatten(0, (len(experts), -1)))
            return self.finish(stack, parts, len(experts))

        gate_and_up = stacked([part for expert in experts for part in expert.gate_and_up])
        return gate_and_up, stacked([expert.down for expert in experts])

    def unbind(self, stacked: Any) -> Iterable[Any]:
        return (stacked[expert] for expert in range(len(stacked.values)))

    def torch_linear(self, weight: Any, bias: Tensor | None) -> Linear:
        return functools.partial(widening_linear, weight, bias)

    def _fused(self, parts: Sequence[MatrixPart]) -> Packed:
        outputs, filled, fused = sum(len(part.rows) for part in parts), 0, None
        for part in parts:
            for piece in self._pieces(part):
                if fused is None:
                    fused = piece.map(
                        lambda each: torch.empty(
                            outputs, *each.shape[1:], dtype=each.dtype, device=self.device
                        )
                    ).to(self.device)
                places, sources = slice(filled, filled := filled + len(piece.values)), piece.tensors()
                for name, target in fused.tensors().items():
                    target[places].copy_(sources[name])
        assert fused is not None
        return fused

    def _pieces(self, part: MatrixPart) -> Iterator[Packed]:
        """It quantises whole rows and blocks, so the numbers are the same at any tensor-parallel size."""
        (outputs, inputs), height = part.shape, self.scheme.block[0]
        if self.saved:
            yield self.saved.packed(part).rows(part.slices[0]).columns(part.columns)
            return
        for rows in row_pieces(part.rows, inputs, self.device, height):
            whole, wanted = rows, slice(None)
            if height > 1:
                whole = range(rows[0] // height * height, min(outputs, (rows[-1] // height + 1) * height))
                wanted = slice(rows[0] - whole.start, rows[-1] + 1 - whole.start, rows.step)
            exact = torch.empty(len(whole), inputs, dtype=torch.float32, device=self.device)
            read_matrix(self.checkpoint, exact, part._replace(rows=whole, columns=range(inputs)))
            yield self.quantize(exact).rows(wanted).columns(part.columns)
