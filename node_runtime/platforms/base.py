"""What a device must supply to the model runner."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
import torch

from node_runtime.models.config import ModelConfig
from node_runtime.models.decoder import LayerKernels, Linear, Model
from node_runtime.models.forward_batch import ForwardBatch, SlotTables
from node_runtime.models.fp8 import Fp8Tensor
from node_runtime.platforms.sampling import LogitAdjustments, SamplingMetadata


class Kernels(LayerKernels, Protocol):
    def sample(
        self, logits: torch.Tensor, metadata: SamplingMetadata, state: LogitAdjustments, tokens: torch.Tensor
    ) -> torch.Tensor:
        """Draws an int32 token, NO_TOKEN or BAD_LOGITS from each of the first `len(draws)` rows of `logits`.

        It leaves `logits` as they are. It counts each token in `state` and stores it in the slot's row
        of `tokens`, where 0 stands in for those two so that a step launched ahead can still run.
        """


class ForwardPass(Protocol):
    """The decoder, bound to a pool."""

    def prepare(self, progress: Callable[[str], None]) -> None:
        """Does whatever compiling, planning and capturing a step would otherwise wait for."""

    def run(self, batch: ForwardBatch) -> torch.Tensor:
        """The hidden state of each token, perhaps followed by padding. The next run may overwrite it."""

    def logits(self, hidden: torch.Tensor, tokens: np.ndarray) -> torch.Tensor:
        """The scores after the tokens at these places in the batch, perhaps followed by padding."""


class Device(ABC):
    torch_device: torch.device
    kernels: Kernels
    # Steps that may be unfinished at once.
    pipeline_depth: int
    default_max_num_seqs: int
    default_max_num_batched_tokens: int
    # The end of an error message about too little memory.
    memory_advice: str
    # The order of the pool's axes: a key of `layout.POOL_AXES`.
    page_order = ""
    # Blocks at the pool's end that the scheduler does not know, for padding rows to write to.
    spare_blocks = 0
    # Whether not even a rehearsal may write two tokens to one place.
    writes_each_place_once = False

    def check_model(self, config: ModelConfig) -> None:  # noqa: B027
        """Raises StartupError if the kernels cannot compute it."""

    def fp8_obstacle(self) -> str | None:
        """Why neither weights nor the pool can be in FP8 here, or None if both can."""
        return "this kind of device has no FP8 kernels"

    def pack_fp8(self, weight: Fp8Tensor, bias: torch.Tensor | None) -> Linear:
        """A product that quantises each token of its input. Only for a device without an obstacle."""
        raise NotImplementedError

    @abstractmethod
    def default_dtype(self, saved_dtype: str | None) -> str: ...

    @abstractmethod
    def bind(self, model: Model, pool: torch.Tensor, tables: SlotTables, max_tokens: int) -> ForwardPass:
        """`pool` has the axes of `page_order`."""

    # Queueing work. Nothing here waits for the device.

    @abstractmethod
    def step(self) -> AbstractContextManager[object]:
        """Surrounds all work on the device. What is queued inside runs in order, after earlier steps."""

    @abstractmethod
    def upload(self, array: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        """The caller must not change `array` during this step."""

    @abstractmethod
    def download(self, tensor: torch.Tensor) -> np.ndarray:
        """The array is valid from the step's next fence until `pipeline_depth` more steps have begun."""

    def copy_block(self, pool: torch.Tensor, source: int, target: int) -> None:
        pool[:, target] = pool[:, source]

    def zero_block(self, pool: torch.Tensor, block: int) -> None:
        pool.view(torch.uint8)[:, block].zero_()

    @abstractmethod
    def fence(self) -> Callable[[], None]:
        """A function, for any thread, that waits for all the work queued so far."""

    # Memory, in bytes.

    @abstractmethod
    def memory_for_weights(self) -> int: ...

    @abstractmethod
    def memory_for_kv(
        self, model: Model, weights: int, max_tokens: int, run_largest_step: Callable[[], None]
    ) -> int:
        """The largest pool that fits beside all else. `run_largest_step` runs the most demanding step."""

    @abstractmethod
    def default_pool_bytes(self, room: int, context_bytes: int, max_num_seqs: int) -> int:
        """`context_bytes` hold one sequence of the greatest length."""

    @abstractmethod
    def finish_start(self, run_largest_step: Callable[[], None]) -> None:
        """Takes now whatever memory serving will need."""

    def watch_memory(self) -> Callable[[], int]:
        """A function that gives the most memory taken since now, or 0 if the device cannot tell."""
        return lambda: 0

    @abstractmethod
    def total_memory(self) -> int: ...

    @abstractmethod
    def held_memory(self) -> int:
        """All that this process holds on the device. Any thread may ask."""
