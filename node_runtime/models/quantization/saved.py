"""Reads the tensors in which quantisers save a matrix, whichever way they spell them, as a PackedWeight."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from abc import ABC, abstractmethod
from pathlib import Path

import torch
from torch import Tensor

from kvrelay_proto.errors import StartupError
from node_runtime.models.checkpoint import Index, SafetensorsCheckpoint, module_names
from node_runtime.models.quantization import schemes
from node_runtime.models.quantization.fp4 import Mxfp4Weight, Nvfp4Weight
from node_runtime.models.quantization.fp8 import FP8, BlockFp8Weight
from node_runtime.models.quantization.int4 import SYMMETRIC_ZERO, Int4Weight
from node_runtime.models.quantization.packed import PackedWeight, pack_nibbles, row_pieces, unpack_nibbles
from node_runtime.models.quantization.schemes import QuantConfig, Scheme
from node_runtime.models.shard import MatrixPart, as_slice

# What stands in for "X.weight", or follows the name of a stack of experts, when the values are packed.
_PACKED = ("weight_packed", "qweight", "blocks")
# Both multiply the values, whatever the second's name suggests.
_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scale_inv", "scales")
_INPUT_SCALES = ("input_scale", "activation_scale")
# Which nibble of an int32 has each of eight neighbouring outputs.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_ONE_IN_EACH_NIBBLE = 0x11111111


class QuantizedCheckpoint(SafetensorsCheckpoint):
    """Safetensors files in which some matrices are quantised. Their tensors tell which, and how."""

    def __init__(self, folder: Path, config: QuantConfig) -> None:
        super().__init__(folder)
        self.config = config
        self._schemes: dict[str, Scheme] = {}
        self._last: tuple[object, PackedWeight] | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._places or self.companion(name, *_PACKED) is not None

    def companion(self, name: str, *suffixes: str) -> str | None:
        """The first tensor that is stored beside the weight `name` under one of these last words."""
        stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        return next((stem + suffix for suffix in suffixes if stem + suffix in self._places), None)

    def scheme(self, part: MatrixPart) -> Scheme:
        if part.name not in self._schemes:
            saved = self._open(part)
            self._schemes[part.name] = saved.scheme if saved else schemes.UNQUANTIZED
        return self._schemes[part.name]

    def packed(self, part: MatrixPart) -> PackedWeight:
        """The whole matrix, on the host. A GEMM may take many parts of one, so the last is kept."""
        key = part.name, part.stacked
        if not self._last or self._last[0] != key:
            saved = self._open(part)
            assert saved
            self._last = key, saved.load()
        return self._last[1]

    def input_scale(self, part: MatrixPart) -> float:
        return float(_Tensors(self, part).scales(*_INPUT_SCALES).max())

    def read_into(self, target: Tensor, name: str, shape: tuple[int, ...], part: Index) -> None:
        """Dequantises a matrix that a layer needs in the model's dtype."""
        matrix = MatrixPart(name, (shape[0], shape[1]), range(0), range(0)) if len(shape) == 2 else None
        if not matrix or self.scheme(matrix) == schemes.UNQUANTIZED:
            super().read_into(target, name, shape, part)
            return
        weight, columns = self.packed(matrix).rows(part[0]), (*part, slice(None))[1]
        order = weight.order if isinstance(weight, Int4Weight) else None
        for rows in map(as_slice, row_pieces(range(len(target)), shape[1], weight.values.device)):
            exact = weight.rows(rows).dequantize()
            target[rows].copy_((exact if order is None else exact[:, order.argsort()])[:, columns])

    def release(self) -> None:
        self._last = None
        super().release()

    def unread(self) -> list[str]:
        """AutoGPTQ gives every layer a bias, which is zero if the model has none."""
        return [name for name in super().unread() if not name.endswith(".bias") or self.stored(name).any()]

    def _open(self, part: MatrixPart) -> _Saved | None:
        tensors = _Tensors(self, part)
        if (values := tensors.find(*_PACKED)) is None:
            if part.name not in self or self.stored(part.name).dtype not in (FP8, torch.uint8):
                return None
            values = tensors.read(part.name)
        if name := self.companion(part.name, "pre_quant_scale"):
            raise schemes.unsupported_scheme(f"a scale for each input ({name})")
        declared = self.config.scheme_for(*module_names(part.name))
        if declared == schemes.UNQUANTIZED:  # the configuration may call the module by another name
            declared = self.config.schemes[0]
        if values.dtype == FP8:
            return _SavedFp8(tensors, values, declared)
        if values.dtype == torch.uint8:
            return _SavedFp4(tensors, values, declared)
        if values.dtype != torch.int32:
            raise schemes.unsupported_scheme(f"{part.name}, which is packed in {values.dtype},")
        saved = _SavedTransposedInt4 if self.companion(part.name, "qweight") else _SavedPackedInt4
        return saved(tensors, values, declared)


@dataclasses.dataclass(frozen=True)
class _Tensors:
    """Those that belong to one matrix. Of a stack of experts it gives one expert's, as [output, input]."""

    checkpoint: QuantizedCheckpoint
    part: MatrixPart

    def read(self, name: str) -> Tensor:
        tensor = self.checkpoint.stored(name)
        if self.part.stacked and tensor.numel() > 1:
            expert, count = self.part.stacked
            self.check(len(tensor) == count, tensor)
            tensor = tensor[expert]
        # gpt-oss transposes its experts only when they are not packed.
        transposed = self.part.transposed and not self.checkpoint.companion(self.part.name, "blocks")
        return tensor.t() if transposed and tensor.ndim == 2 else tensor

    def find(self, *suffixes: str) -> Tensor | None:
        name = self.checkpoint.companion(self.part.name, *suffixes)
        return self.read(name) if name else None

    def require(self, *suffixes: str) -> Tensor:
        if (tensor := self.find(*suffixes)) is None:
            name = f"{self.part.name.removesuffix('.weight')}.{suffixes[0]}"
            raise StartupError(f"the weights in {self.checkpoint.folder} lack {name}. Download them again.")
        return tensor

    def scales(self, *suffixes: str) -> Tensor:
        """In a float dtype of 16 or 32 bits. A byte is an exponent of two."""
        stored = self.require(*suffixes)
        if stored.itemsize == 1:
            stored = (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()
        if not stored.is_floating_point() or not stored.isfinite().all():
            name = self.checkpoint.companion(self.part.name, *suffixes)
            raise StartupError(f"{name} holds no valid scales. Download the model again.")
        return stored

    def check(self, fits: bool, tensor: Tensor) -> None:
        if not fits:
            raise StartupError(
                f"{self.part.name} in {self.checkpoint.folder} is quantised with a tensor of the shape "
                f"{list(tensor.shape)}, which does not fit: config.json calls for {list(self.part.shape)}."
            )

    def block_size(self, axis: int, scales: Tensor, declared: int) -> int:
        """How many rows or columns share one of `scales`. It is 0 if all of them do."""
        size, count = self.part.shape[axis], scales.shape[axis]
        if declared and -(-size // declared) == count:
            return declared
        self.check(size % count == 0, scales)
        return size // count if count > 1 else 0


class _Saved(ABC):
    """One matrix in its files. Opening it checks the shapes and finds the scheme, but reads little."""

    scheme: Scheme

    @abstractmethod
    def load(self) -> PackedWeight: ...


class _SavedFp8(_Saved):
    def __init__(self, tensors: _Tensors, values: Tensor, declared: Scheme) -> None:
        tensors.check(values.shape == tensors.part.shape, values)
        scales = tensors.scales(*_SCALES).float()
        if scales.ndim == 4:  # ModelOpt keeps an axis for the inside of each block
            scales = scales[:, 0, :, 0]
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        is_fp8 = declared.format.startswith("fp8")
        block = declared.block if is_fp8 else (0, 0)
        height, width = (tensors.block_size(axis, scales, block[axis]) for axis in (0, 1))
        self._weight = BlockFp8Weight(
            values, scales, (height or values.shape[0], width or values.shape[1]), declared.power_of_two
        )
        calibrated = tensors.find(*_INPUT_SCALES) is not None
        if declared.format == schemes.FP8_WEIGHTS.format or not (is_fp8 or calibrated):
            self.scheme = dataclasses.replace(schemes.FP8_WEIGHTS, block=(height or 1, width))
        elif width:
            self.scheme = Scheme(schemes.FP8_BLOCK.format, (height or 1, width), False, declared.power_of_two)
        elif calibrated and declared != schemes.FP8_DYNAMIC:
            self.scheme = schemes.FP8_STATIC
        else:
            self.scheme = schemes.FP8_DYNAMIC

    def load(self) -> PackedWeight:
        return self._weight


class _SavedFp4(_Saved):
    def __init__(self, tensors: _Tensors, values: Tensor, declared: Scheme) -> None:
        self._tensors, (outputs, inputs) = tensors, tensors.part.shape
        self._values, self._scales = values.flatten(1), tensors.require(*_SCALES)
        self.scheme = schemes.NVFP4 if self._scales.dtype == FP8 else schemes.MXFP4
        tensors.check(self._values.shape == (outputs, inputs / 2), values)
        groups = inputs / self.scheme.block[1]
        tensors.check(self._scales.shape == (outputs, groups) and self._scales.itemsize == 1, self._scales)

    def load(self) -> PackedWeight:
        tensors, scales = self._tensors, self._scales.view(torch.uint8)
        if self.scheme == schemes.MXFP4:
            return Mxfp4Weight(self._values, scales)
        if tensors.find("weight_global_scale") is None:
            whole = tensors.scales("weight_scale_2").float()
        else:  # compressed-tensors divides by it
            whole = tensors.scales("weight_global_scale").float().reciprocal()
        tensors.check(whole.numel() == 1, whole)
        return Nvfp4Weight(self._values, scales, whole.reshape(1).expand(len(scales)))


class _SavedInt4(_Saved):
    def __init__(self, tensors: _Tensors, scales: Tensor, declared: Scheme, groups: Tensor | None) -> None:
        """`scales` is [output, group]. `groups` has each column's group, if the checkpoint says so."""
        self._tensors, self._scales, self._order = tensors, scales, None
        outputs, inputs = tensors.part.shape
        tensors.check(scales.ndim == 2 and len(scales) == outputs, scales)
        group = tensors.block_size(1, scales, declared.block[1])
        self._group, checksum = group or inputs, 0
        # compressed-tensors marks an index that it never filled with -1.
        if groups is not None and (groups != -1).any():
            runs, order = groups.sort(stable=True)
            tensors.check(torch.equal(runs.long(), torch.arange(inputs) // self._group), groups)
            if not torch.equal(runs, groups):
                self._order, checksum = order.int(), zlib.crc32(order.numpy().tobytes()) | 1
        self.scheme = Scheme(schemes.INT4.format, (1, group), self.zeros is not None, act_order=checksum)

    @functools.cached_property
    def zeros(self) -> Tensor | None:
        zeros = self._read_zeros()
        if zeros is not None:
            self._tensors.check(zeros.shape == self._scales.shape, zeros)
        return zeros

    def load(self) -> PackedWeight:
        values = self._read_values()
        if self._order is not None:
            values = pack_nibbles(unpack_nibbles(values).index_select(1, self._order))
        return Int4Weight(values, self._scales, self.zeros, self._group, self._order)

    @abstractmethod
    def _read_values(self) -> Tensor: ...

    @abstractmethod
    def _read_zeros(self) -> Tensor | None: ...


class _SavedPackedInt4(_SavedInt4):
    """compressed-tensors packs values along the inputs, as we do, and zero points along the outputs."""

    def __init__(self, tensors: _Tensors, values: Tensor, declared: Scheme) -> None:
        self._values, (outputs, inputs) = values, tensors.part.shape
        tensors.check(values.shape == (outputs, -(-inputs // 8)), values)
        tensors.find("weight_shape")  # config.json tells it too
        super().__init__(tensors, tensors.scales(*_SCALES), declared, tensors.find("weight_g_idx"))

    def _read_values(self) -> Tensor:
        return _bytes(self._values)[:, : self._tensors.part.shape[1] // 2]

    def _read_zeros(self) -> Tensor | None:
        if (stored := self._tensors.find("weight_zero_point")) is None:
            return None
        if stored.dtype == torch.int8:  # early releases did not pack them
            return (stored + SYMMETRIC_ZERO).to(torch.uint8)
        return unpack_nibbles(_bytes(stored.t()))[:, : len(self._values)].t()


class _SavedTransposedInt4(_SavedInt4):
    """AWQ and GPTQ store [input, output]. AWQ packs values along the outputs, and GPTQ along the inputs."""

    def __init__(self, tensors: _Tensors, values: Tensor, declared: Scheme) -> None:
        self._values, (outputs, inputs) = values, tensors.part.shape
        self._is_awq, self._symmetric = values.shape == (inputs, outputs / 8), not declared.zero_points
        tensors.check(self._is_awq or values.shape == (inputs / 8, outputs), values)
        super().__init__(tensors, tensors.scales("scales").t(), declared, tensors.find("g_idx"))

    def _read_values(self) -> Tensor:
        if not self._is_awq:
            return _bytes(self._values.t())
        # Neighbouring inputs are paired first, so that only half as many bytes are transposed.
        even, odd = (self._unpacked(self._values[first::2]) for first in (0, 1))
        return even.bitwise_or_(odd.bitwise_left_shift_(4)).t().contiguous()

    def _read_zeros(self) -> Tensor | None:
        if (stored := self._tensors.find("qzeros")) is None and self._symmetric:
            return None
        stored = self._tensors.require("qzeros")
        # The offset was taken from whole words, so a zero point of 0 borrowed from its neighbour.
        offset = self._tensors.checkpoint.config.zero_point_offset * _ONE_IN_EACH_NIBBLE
        zeros = self._unpacked(stored + offset).t()
        return None if self._symmetric and (zeros == SYMMETRIC_ZERO).all() else zeros

    def _unpacked(self, words: Tensor) -> Tensor:
        numbers = unpack_nibbles(_bytes(words))
        return numbers.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1) if self._is_awq else numbers


def _bytes(words: Tensor) -> Tensor:
    # Flattening first gives an axis of size one the stride that a view needs.
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
