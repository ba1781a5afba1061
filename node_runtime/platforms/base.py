"""What a device must supply to the model runner."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np
import torch

from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.kv_cache.groups import PoolPlan
from node_runtime.models.base import Model
from node_runtime.models.config import ModelConfig
from node_runtime.models.forward_batch import ForwardBatch, SlotTables
from node_runtime.models.kernels import Kernels
from node_runtime.models.kv_pool import KVPool
from node_runtime.platforms.sampling import LogitAdjustments, SamplingMetadata

# Blocks are copied through a temporary tensor of at most this size.
_COPY_BYTES = 32 << 20


class StepKinds(NamedTuple):
    """The steps for which a forward pass prepares. It runs others too, but perhaps more slowly."""

    most_drafts: int = 0  # of a row
    most_verified: int = 0  # the tokens of a step with short rows
    most_rows: int = 0  # if a step can have more rows than there are slots
    only_stores: bool = False  # as in ForwardBatch, for every step
    graphs_prompts: bool = True  # whether steps with prompts replay from graphs too


class ForwardPass(Protocol):
    """A model that is bound to a KV pool."""

    def prepare(self, progress: Callable[[str], None]) -> None:
        """Does whatever compiling, planning and capturing a step would otherwise wait for."""

    def run(self, batch: ForwardBatch) -> torch.Tensor:
        """The hidden state of each token, perhaps followed by padding. The next run may overwrite it.

        A batch that runs twice in a row must not change in between, but the tables' offsets may.
        """

    def logits(self, hidden: torch.Tensor, tokens: np.ndarray) -> torch.Tensor:
        """The logits of the tokens at these indices in the batch, perhaps followed by padding."""

    def advance_states(self, batch: ForwardBatch, accepted: torch.Tensor) -> None:
        """Takes the last batch's `draft_rows` over their first tokens and so many drafts each."""


class Device(ABC):
    torch_device: torch.device
    kernels: Kernels
    # How many steps may be unfinished at once.
    pipeline_depth: int
    default_max_num_seqs: int
    default_max_num_batched_tokens: int
    # The end of an error message about too little memory.
    memory_advice: str
    # The order of the pool's axes: a key of `layout.POOL_AXES`.
    page_order = ""
    # Blocks at the pool's end that the scheduler does not know, for padding rows to write to.
    spare_blocks = 0
    # Whether two tokens of a step must not write their KV to the same place, even in a dummy run.
    writes_each_place_once = False
    # Whether its kernels apply `SlotTables.offsets`. If not, no step is launched behind one with drafts.
    applies_offsets = True
    uses_graphs = False  # whether `capture` makes one

    def check_model(self, config: ModelConfig) -> None:  # noqa: B027
        """Raises StartupError if the kernels cannot compute it."""

    def quantization_obstacle(self, name: str) -> str | None:
        """Why weights or KV cannot be in this format here, or None if they can."""
        return f"this kind of device has no {name.upper()} kernels"

    @abstractmethod
    def default_dtype(self, saved_dtype: str | None) -> str: ...

    def view_pool(self, memory: torch.Tensor, plan: PoolPlan, layout: KvLayout) -> KVPool:
        """Views of flat bytes in this device's page order."""
        return KVPool(memory, plan)

    @abstractmethod
    def bind(
        self, model: Model, pool: KVPool, tables: SlotTables, max_tokens: int, kinds: StepKinds
    ) -> ForwardPass: ...

    def padded_sizes(self, largest: int) -> list[int]:
        """The numbers of rows for which a head is prepared. Empty if it takes any number."""
        return []

    def capture(self, run: Callable[[], object]) -> Callable[[], object]:
        """A function that queues again what `run` does, on the same tensors.

        `run` must compile nothing, upload nothing, and leave its results in tensors that exist already.
        """
        return run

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

    def copy_blocks(self, pool: KVPool, pairs: Sequence[tuple[int, int]]) -> None:
        """Each pair is a source and its target, and no block is both."""
        if not pool.has_states:  # then there are only a few
            for source, target in pairs:
                pool.numbers[:, target] = pool.numbers[:, source]
            return
        words, most = pool.bytes.view(torch.int32), max(1, _COPY_BYTES // pool.plan.block_bytes)
        sources, targets = self.upload(np.array(pairs, np.int64).T.copy())
        for some_sources, some_targets in zip(sources.split(most), targets.split(most), strict=True):
            words.index_copy_(1, some_targets, words.index_select(1, some_sources))

    def zero_blocks(self, pool: KVPool, blocks: Sequence[int]) -> None:
        if pool.has_states:
            pool.bytes.view(torch.int32).index_fill_(1, self.upload(np.array(blocks, np.int64)), 0)
            return
        for block in blocks:
            pool.bytes[:, block].zero_()

    @abstractmethod
    def fence(self) -> Callable[[], None]:
        """A function, for any thread, that waits for all the work queued so far."""

    @abstractmethod
    def sample(
        self, logits: torch.Tensor, metadata: SamplingMetadata, state: LogitAdjustments, tokens: torch.Tensor
    ) -> torch.Tensor:
        """Samples an int32 token, NO_TOKEN or BAD_LOGITS from each of the first `len(metadata)` rows.

        It leaves `logits` unchanged. It counts each token in `state` and stores it in the slot's row of
        `tokens`. A failed sample is stored as 0, so that a step that was launched ahead can still run.
        """

    # Memory, in bytes.

    @abstractmethod
    def memory_for_weights(self) -> int: ...

    @abstractmethod
    def memory_for_kv(
        self, model: Model, weights: int, max_tokens: int, run_largest_step: Callable[[], None]
    ) -> int:
        """The size of the largest KV pool that fits beside the weights and a step's working memory."""

    @abstractmethod
    def default_pool_bytes(self, room: int, context_bytes: int, max_num_seqs: int) -> int:
        """`context_bytes` is the size of the KV of the longest sequence."""

    @abstractmethod
    def finish_start(self, run_largest_step: Callable[[], None]) -> None:
        """Reserves whatever memory serving will need."""

    def watch_memory(self) -> Callable[[], int]:
        """A function that gives the most memory taken since now, or 0 if the device cannot tell."""
        return lambda: 0

    @abstractmethod
    def total_memory(self) -> int: ...

    @abstractmethod
    def held_memory(self) -> int:
        """All that this process holds on the device. Any thread may ask."""
