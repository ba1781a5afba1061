"""What layers load their weights through: a checkpoint, the weight format, and the platform's kernels."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvrelay_proto.errors import StartupError
from node_runtime.models.base import AllReduce
from node_runtime.models.checkpoint import Checkpoint, module_names
from node_runtime.models.kernels import Kernels
from node_runtime.models.lora_slots import LoraSlots
from node_runtime.models.parallel_experts import TokenExchange
from node_runtime.models.quantization.base import QuantMethod
from node_runtime.models.quantization.fp4 import Mxfp4Method, Nvfp4Method
from node_runtime.models.quantization.fp8 import BlockFp8Method, Fp8Method, Fp8WeightsMethod, StaticFp8Method
from node_runtime.models.quantization.int4 import Int4Method
from node_runtime.models.quantization.mixed import MixedMethod
from node_runtime.models.quantization.saved import QuantizedCheckpoint
from node_runtime.models.quantization.schemes import FP8_DYNAMIC, UNQUANTIZED, QuantConfig, Scheme
from node_runtime.models.quantization.unquantized import UnquantizedMethod
from node_runtime.models.rope import Rope
from node_runtime.models.shard import MatrixPart, VectorPart, as_slice

QUANT_METHODS: dict[str, type[QuantMethod[Any]]] = {
    method.name: method
    for method in (
        Fp8Method,
        StaticFp8Method,
        Fp8WeightsMethod,
        BlockFp8Method,
        Mxfp4Method,
        Nvfp4Method,
        Int4Method,
    )
}


class WeightLoader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
        quantization: QuantConfig | None = None,
        all_reduce: AllReduce | None = None,
    ) -> None:
        """`all_reduce` is None if this rank has the whole model."""
        self.checkpoint, self.kernels, self.dtype, self.device = checkpoint, kernels, dtype, device
        self.all_reduce = all_reduce
        self.token_exchange: TokenExchange | None = None  # set if other replicas have some of the experts
        self.lora: LoraSlots | None = None  # set if the linears are to take adapters
        self.positions = 1  # that rope tables cover
        self._rope_tables: dict[tuple[Rope, int], Tensor] = {}
        self.expert_use = torch.zeros(2, dtype=torch.int64, device=device)
        self.unquantized = UnquantizedMethod(checkpoint, kernels, dtype, device)
        self._quantization = quantization
        self._saved = checkpoint if isinstance(checkpoint, QuantizedCheckpoint) else None
        self._methods: dict[Scheme, QuantMethod[Any]] = {UNQUANTIZED: self.unquantized}
        self._mixed = MixedMethod(self.unquantized, self._method_of)

    @property
    def has_fp8(self) -> bool:
        """Whether some GEMMs multiply in FP8."""
        formats = self._quantization.formats if self._quantization else ()
        return any(method.name in formats for method in (Fp8Method, StaticFp8Method, BlockFp8Method))

    def rounding_to_fp8(self) -> WeightLoader:
        """A loader that rounds every matrix to FP8. They must be saved unquantised."""
        rounding = copy.copy(self)
        rounding._quantization, rounding._saved = QuantConfig(((re.compile(""), FP8_DYNAMIC),)), None
        rounding._methods = {}
        return rounding

    def method_for(self, parts: Sequence[MatrixPart]) -> QuantMethod[Any]:
        """The format for a GEMM over these matrices, or for all of a layer's experts."""
        if not self._quantization:
            return self.unquantized
        first, *others = set(map(self._method_of, parts))
        return self._mixed if others else first

    def _method_of(self, part: MatrixPart) -> QuantMethod[Any]:
        assert self._quantization
        scheme = (
            self._saved.scheme(part)
            if self._saved
            else self._quantization.scheme_for(*module_names(part.name))
        )
        if scheme not in self._methods:
            arguments = self.checkpoint, self.kernels, self.dtype, self.device, scheme, self._saved
            self._methods[scheme] = QUANT_METHODS[scheme.format](*arguments)
        method, own = self._methods[scheme], part.columns
        if part.shape[1] % (multiple := method.column_multiple):  # quantisers skip such a matrix too
            return self.unquantized
        if own.start % multiple or own.stop % multiple:
            raise StartupError(
                f"{part.name} is in {method.name}, which ranks can divide only into multiples of {multiple} "
                f"inputs, not {len(own)}. Use a smaller --tensor-parallel-size."
            )
        return method

    def read_vector(self, parts: Sequence[VectorPart], dtype: torch.dtype | None = None) -> Tensor:
        """Loads one vector that has the entries of all the parts, in order."""
        sizes = [len(part.entries) for part in parts]
        fused = torch.empty(sum(sizes), dtype=dtype or self.dtype, device=self.device)
        for (name, size, entries), target in zip(parts, fused.split(sizes), strict=True):
            self.checkpoint.read_into(target, name, (size,), (as_slice(entries),))
        return fused

    def read_float32(self, parts: Sequence[VectorPart]) -> Tensor:
        return self.read_vector(parts, torch.float32)

    def read_norm(self, parts: Sequence[VectorPart], offset: float) -> Tensor:
        """A weight with an offset stays in float32, because 16 bits would round much of it away."""
        return self.read_float32(parts).add_(offset) if offset else self.read_vector(parts)

    def read_tensor(self, name: str, shape: tuple[int, ...], *part: range, exact: bool = False) -> Tensor:
        """Loads a tensor of any shape, in float32 if `exact`. `part` selects along its first axes."""
        own = (*map(len, part), *shape[len(part) :])
        tensor = torch.empty(own, dtype=torch.float32 if exact else self.dtype, device=self.device)
        self.checkpoint.read_into(tensor, name, shape, tuple(map(as_slice, part)) or (slice(None),))
        return tensor

    def rope_table(self, rope: Rope, head_dim: int) -> Tensor:
        """Layers with the same rope share one table."""
        if (rope, head_dim) not in self._rope_tables:
            self._rope_tables[rope, head_dim] = rope.table(head_dim, self.positions).to(self.device)
        return self._rope_tables[rope, head_dim]
