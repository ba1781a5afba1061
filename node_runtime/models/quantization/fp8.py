"""FP8 (e4m3) weights with a scale for each output channel. A GEMM quantises each token of its input."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay_proto.errors import StartupError
from node_runtime.models.base import Linear
from node_runtime.models.checkpoint import Index, SafetensorsCheckpoint, read_matrix
from node_runtime.models.quantization.base import QuantMethod
from node_runtime.models.quantization.schemes import unsupported_scheme
from node_runtime.models.shard import ExpertParts, MatrixPart, as_slice

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# Gives a row of zeros a scale whose inverse is finite.
MIN_AMAX = 1e-20

# A weight is loaded a few rows at a time, so that it is never on the device in a wider dtype.
_LOADED_ELEMENTS = 1 << 21
# The plain GEMM widens a weight in pieces that stay in a CPU's cache.
_WIDENED_ELEMENTS = 1 << 19
# float16 has an exponent bias of 15, and e4m3 of 7.
_WIDENING_LOSS = 2.0**8
# Both multiply the values, whatever the second's name suggests.
_SCALE_SUFFIXES = ("_scale", "_scale_inv")


class Fp8Tensor(NamedTuple):
    """A matrix whose rows are `values` times `scales`. A row is a token, or a weight's output channel."""

    values: Tensor
    scales: Tensor  # float32


def quantize(rows: Tensor) -> Fp8Tensor:
    """Each row's largest magnitude becomes FP8_MAX."""
    exact = rows.float()
    scales = exact.abs().amax(-1).clamp_(min=MIN_AMAX).mul_(1 / FP8_MAX)
    return Fp8Tensor((exact * scales.reciprocal()[:, None]).to(FP8), scales)


def fp8_linear(weight: Fp8Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    """The GEMM for a device without FP8 instructions: it widens both sides to float32."""
    values, scales = quantize(states)
    tokens = values.float()
    pieces = weight.values.split(max(1, _WIDENED_ELEMENTS // weight.values.shape[1]))
    result = torch.cat([tokens @ _widened(piece).t() for piece in pieces], 1)
    result.mul_(scales[:, None] * _WIDENING_LOSS).mul_(weight.scales)
    return (result if bias is None else result.add_(bias)).to(states.dtype)


def _widened(values: Tensor) -> Tensor:
    """Finite values divided by _WIDENING_LOSS. Moving the bits is much faster than torch's conversion."""
    bits = values.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float()


class Fp8Checkpoint(SafetensorsCheckpoint):
    """Safetensors files in which some matrices are FP8, each beside its scales."""

    def holds_fp8(self, name: str) -> bool:
        return name in self and self.stored(name).dtype == FP8

    def read_into(self, target: Tensor, name: str, shape: tuple[int, ...], part: Index) -> None:
        """Dequantises an FP8 matrix, for a GEMM that does not run in FP8."""
        if not self.holds_fp8(name):
            super().read_into(target, name, shape, part)
            return
        whole = self.stored_fp8(name, shape)
        values, scales = whole.values[part], whole.scales[part[0], None]
        for rows in map(as_slice, _row_pieces(range(len(values)), values.shape[1])):
            target[rows].copy_(values[rows].float().mul_(scales[rows]))

    def stored_fp8(self, name: str, shape: tuple[int, ...]) -> Fp8Tensor:
        """A whole matrix as it is in its file. A scale for the tensor is repeated for each channel."""
        values = self.stored(name)
        if values.shape != shape or len(shape) != 2:
            raise StartupError(
                f"{name} in {self._folder} is FP8 of the shape {list(values.shape)}, "
                f"but config.json calls for {list(shape)}, and only matrices may be FP8."
            )
        scale_name = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in self), None)
        if scale_name is None:
            raise StartupError(f"the weights in {self._folder} lack {name}_scale. Download them again.")
        return Fp8Tensor(values, saved_scales(self, scale_name, len(values)))


def saved_scales(checkpoint: SafetensorsCheckpoint, name: str, count: int) -> Tensor:
    """Reads `count` float32 scales from a tensor that has either as many or one."""
    stored = checkpoint.stored(name)
    if stored.numel() != 1 and not stored.numel() == len(stored) == count:
        raise unsupported_scheme(f"block-scaled FP8 ({name} has the shape {list(stored.shape)})")
    scales = stored.float().flatten()
    if not stored.is_floating_point() or not (scales.isfinite() & (scales >= 0)).all():
        raise StartupError(f"{name} holds no valid scales. Download the model again.")
    return scales.expand(count)


class Fp8Method(QuantMethod[Fp8Tensor]):
    """Keeps an FP8 checkpoint's own values and scales, and quantises any other checkpoint as it loads."""

    name = "fp8"
    checkpoint_class = Fp8Checkpoint

    def covers(self, parts: Sequence[MatrixPart]) -> bool:
        """What an FP8 checkpoint leaves unquantised stays so, and so does whatever is fused with it."""
        checkpoint = self.checkpoint
        return not isinstance(checkpoint, Fp8Checkpoint) or all(
            checkpoint.holds_fp8(part.name) and not part.stacked for part in parts
        )

    def weight_bytes(self, parts: Sequence[MatrixPart]) -> int:
        return sum(len(part.rows) * len(part.columns) for part in parts)

    def read(self, parts: Sequence[MatrixPart]) -> Fp8Tensor:
        outputs = sum(len(part.rows) for part in parts)
        fused = Fp8Tensor(
            torch.empty(outputs, len(parts[0].columns), dtype=FP8, device=self.device),
            torch.empty(outputs, dtype=torch.float32, device=self.device),
        )
        filled = 0
        for part in parts:
            for rows in _row_pieces(part.rows, part.shape[1]):
                values, scales = self._read_rows(part, rows)
                places = slice(filled, filled := filled + len(values))
                fused.values[places].copy_(values[:, part.slices[1]])
                fused.scales[places].copy_(scales)
        return fused

    def read_experts(self, experts: Sequence[ExpertParts]) -> tuple[Fp8Tensor, Fp8Tensor]:
        def stacked(parts: list[MatrixPart]) -> Fp8Tensor:
            return Fp8Tensor(*(each.unflatten(0, (len(experts), -1)) for each in self.read(parts)))

        gate_and_up = stacked([part for expert in experts for part in expert.gate_and_up])
        return gate_and_up, stacked([expert.down for expert in experts])

    def unbind(self, stacked: Fp8Tensor) -> Iterable[Fp8Tensor]:
        return (Fp8Tensor(*each) for each in zip(*stacked, strict=True))

    def torch_linear(self, weight: Fp8Tensor, bias: Tensor | None) -> Linear:
        return functools.partial(fp8_linear, weight, bias)

    def _read_rows(self, part: MatrixPart, rows: range) -> Fp8Tensor:
        """It reads whole rows, so that a weight has the same values at any tensor-parallel size."""
        if isinstance(self.checkpoint, Fp8Checkpoint):
            values, scales = self.checkpoint.stored_fp8(part.name, part.shape)
            return Fp8Tensor(values[as_slice(rows)], scales[as_slice(rows)])
        exact = torch.empty(len(rows), part.shape[1], dtype=torch.float32, device=self.device)
        read_matrix(self.checkpoint, exact, part._replace(rows=rows, columns=range(part.shape[1])))
        return quantize(exact)


def _row_pieces(rows: range, columns: int) -> Iterator[range]:
    step = max(1, _LOADED_ELEMENTS // columns)
    return (rows[first : first + step] for first in range(0, len(rows), step))
