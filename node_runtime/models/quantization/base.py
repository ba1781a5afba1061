"""What a weight format must supply."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from node_runtime.models.base import Linear
from node_runtime.models.checkpoint import Checkpoint
from node_runtime.models.config import MoEConfig
from node_runtime.models.kernels import Experts, ExpertVectors, ExpertWeights, Kernels, TorchExperts
from node_runtime.models.quantization.schemes import UNQUANTIZED, Scheme
from node_runtime.models.shard import ExpertParts, MatrixPart

# A matrix on the device, in the format's own form.
Weight = TypeVar("Weight")


class SavedWeights(Protocol):
    """A checkpoint whose files are quantised."""

    def packed(self, part: MatrixPart) -> Any:
        """The whole matrix, as the PackedWeight of its format."""

    def input_scale(self, part: MatrixPart) -> float: ...


class QuantMethod(ABC, Generic[Weight]):
    """Loads, shards, sizes and applies one weight format, for linears and for experts."""

    # The `format` of its schemes, and its key in a platform's tables of kernels.
    name: ClassVar[str]

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
        scheme: Scheme = UNQUANTIZED,
        saved: SavedWeights | None = None,
    ) -> None:
        """`saved` is the checkpoint again, if its files are quantised."""
        self.checkpoint, self.kernels, self.dtype, self.device = checkpoint, kernels, dtype, device
        self.scheme, self.saved = scheme, saved

    @property
    def column_multiple(self) -> int:
        """A rank's inputs must begin and end at a multiple of this."""
        return 1

    def kind(self, parts: Sequence[MatrixPart]) -> Hashable:
        """Equal for two GEMMs of one shape if they run the same kernels."""
        return replace(self.scheme, act_order=bool(self.scheme.act_order))

    @abstractmethod
    def weight_bytes(self, parts: Sequence[MatrixPart]) -> int:
        """The size of these parts once they are loaded."""

    @abstractmethod
    def read(self, parts: Sequence[MatrixPart]) -> Weight:
        """Loads one matrix that has the rows of all the parts, in order."""

    @abstractmethod
    def read_experts(self, experts: Sequence[ExpertParts]) -> tuple[Weight, Weight]:
        """Loads `gate_and_up` and `down` of ExpertWeights."""

    @abstractmethod
    def unbind(self, stacked: Weight) -> Iterable[Weight]:
        """Each expert's matrix, from one of the results of `read_experts`."""

    @abstractmethod
    def torch_linear(self, weight: Weight, bias: Tensor | None) -> Linear:
        """The GEMM in plain torch, for a platform that has no kernel for this format."""

    def linear(self, weight: Weight, bias: Tensor | None) -> Linear:
        kernel = self.kernels.linear_kernels.get(self.name)
        return (kernel(weight, bias) if kernel else None) or self.torch_linear(weight, bias)

    def experts(
        self,
        moe: MoEConfig,
        router: Tensor,
        parts: Sequence[ExpertParts],
        vectors: ExpertVectors,
        use: Tensor,
    ) -> Experts:
        weights = ExpertWeights(router, *self.read_experts(parts), vectors)
        kernel = self.kernels.expert_kernels.get(self.name)
        if kernel and self.kernels.fuses_experts(moe) and (fused := kernel(moe, weights, use)):
            return fused

        def linears(stack: Weight, biases: Tensor | None) -> list[Linear]:
            matrices = enumerate(self.unbind(stack))
            return [self.linear(each, None if biases is None else biases[place]) for place, each in matrices]

        gemms = (
            linears(weights.gate_and_up, vectors.gate_and_up_bias),
            linears(weights.down, vectors.down_bias),
        )
        return TorchExperts(self.kernels, moe, router, *gemms, use, vectors)
