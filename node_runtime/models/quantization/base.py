"""What a weight format must supply."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from node_runtime.models.base import Linear
from node_runtime.models.checkpoint import Checkpoint, SafetensorsCheckpoint
from node_runtime.models.config import MoEConfig
from node_runtime.models.kernels import Experts, ExpertVectors, ExpertWeights, Kernels, TorchExperts
from node_runtime.models.shard import ExpertParts, MatrixPart

# A matrix on the device, in the format's own form.
Weight = TypeVar("Weight")


class QuantMethod(ABC, Generic[Weight]):
    """Loads, shards, sizes and applies one weight format, for linears and for experts."""

    # Its value of --quantization, and its key in a platform's tables of kernels.
    name: ClassVar[str]
    # Reads files that are saved in this format. Its `read_into` must dequantise.
    checkpoint_class: ClassVar[type[SafetensorsCheckpoint]] = SafetensorsCheckpoint

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.checkpoint, self.kernels, self.dtype, self.device = checkpoint, kernels, dtype, device

    def covers(self, parts: Sequence[MatrixPart]) -> bool:
        """Whether a GEMM over these matrices runs in this format. If not, they are loaded unquantised."""
        return True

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
        return self.kernels.linear_kernels.get(self.name, self.torch_linear)(weight, bias)

    def experts(
        self,
        moe: MoEConfig,
        router: Tensor,
        parts: Sequence[ExpertParts],
        vectors: ExpertVectors,
        use: Tensor,
    ) -> Experts:
        weights = ExpertWeights(router, *self.read_experts(parts), vectors)
        if (kernel := self.kernels.expert_kernels.get(self.name)) and self.kernels.fuses_experts(moe):
            return kernel(moe, weights, use)

        def linears(stack: Weight, biases: Tensor | None) -> list[Linear]:
            matrices = enumerate(self.unbind(stack))
            return [self.linear(each, None if biases is None else biases[place]) for place, each in matrices]

        gemms = (
            linears(weights.gate_and_up, vectors.gate_and_up_bias),
            linears(weights.down, vectors.down_bias),
        )
        return TorchExperts(self.kernels, moe, router, *gemms, use, vectors)
