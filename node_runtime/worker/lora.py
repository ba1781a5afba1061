"""A rank's adapters: its parts of them in host memory and in slots, and which of them a step's rows use."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import numpy as np

from kvrelay_common.lora.image import check_fit, read_image
from kvrelay_proto.errors import Reason, RelayError
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.lora_slots import LoraSlots, PackedAdapter
from node_runtime.models.lora_targets import linear_parts, lora_support
from node_runtime.models.transformers.lora import add_lora_hooks
from node_runtime.models.transformers.model import TransformersModel
from node_runtime.platforms.base import Device
from node_runtime.scheduler.output import SchedulerOutput
from node_runtime.settings import EngineSettings
from node_runtime.worker.limits import check_slots_fit
from node_runtime.worker.model_loader import LoadedModel


class RankLora:
    def __init__(
        self, device: Device, slots: LoraSlots, loaded: LoadedModel, settings: EngineSettings
    ) -> None:
        """A fused model's linears have taken `slots` as they loaded."""
        model = loaded.whole or loaded.model
        if isinstance(model, TransformersModel):
            parts = add_lora_hooks(model, slots)
        else:
            assert isinstance(model, CausalLM)
            parts = linear_parts(model)
        self.support = lora_support(parts, settings)
        self.host_adapters = settings.max_cpu_loras or 2 * settings.max_loras
        check_slots_fit(device, slots.size * loaded.model.embeddings.itemsize * settings.max_loras)
        slots.allocate(loaded.model.embeddings.dtype)
        self.slots = slots
        self._device = device
        self._on_host: dict[str, PackedAdapter] = {}
        self._adapter_slots: dict[int, int] = {}  # by batch slot
        self._last_rows: tuple[list[int], list[int]] = [], []

    def begin_step(self, plan: SchedulerOutput) -> None:
        """Call it inside the device's step, before the forward pass."""
        self._adapter_slots.update((load.slot, load.adapter_slot) for load in plan.loads)
        rows = [self._adapter_slots[slot] for slot in plan.slots], plan.counts_with_drafts[:]
        if rows != self._last_rows:  # while streams only decode, they are the same
            self._last_rows = rows
            self.slots.begin_step(np.array(rows[0], np.int64).repeat(rows[1]), self._device.upload)

    # These block, and run on other threads than the steps'.

    def stage(self, digest: str, image: memoryview) -> None:
        """Keeps this rank's part of an image. Its errors complete "the adapter ..."."""
        if hashlib.sha256(image).hexdigest() != digest:
            raise RelayError(Reason.INCOMPATIBLE, "reached the node with another digest. Load it again.")
        check_fit([module for module, _ in read_image(image)], self.support)
        self._on_host[digest] = self.slots.pack(image)

    def copy_to_slot(self, digest: str, slot: int) -> None:
        self.slots.write(slot, self._on_host[digest])

    def drop(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self._on_host.pop(digest, None)
