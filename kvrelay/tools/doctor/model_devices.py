"""The devices that a model is checked against: this machine's, and stand-ins for those that it lacks."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import cast

import torch

from kvrelay.launch.placement import engine_settings
from kvrelay.tools.gpus import GPUS
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import StartupError
from node_runtime.models.config import ModelConfig
from node_runtime.platforms.base import Device
from node_runtime.platforms.npu.limits import check_npu_model, npu_quantization_obstacle
from node_runtime.platforms.selection import open_device

KINDS = ("cpu", "cuda", "npu")


@dataclass(frozen=True, slots=True)
class Card:
    name: str
    kind: str
    memory_bytes: int
    count: int | None = None  # in this machine, if it has any


_USUAL_CARDS = tuple(Card(gpu.name, "cuda", gpu.memory_bytes) for gpu in GPUS.values())


class _AbsentDevice:
    """Answers the questions that a node asks before it loads a model, as an H100 or an NPU would."""

    def __init__(self, kind: str) -> None:
        self.torch_device = kind

    def check_model(self, config: ModelConfig) -> None:
        if self.torch_device == "npu":
            check_npu_model(config)

    def quantization_obstacle(self, name: str) -> str | None:
        return npu_quantization_obstacle(name) if self.torch_device == "npu" else None

    def default_dtype(self, saved_dtype: str | None) -> str:
        return "float16" if saved_dtype == "float16" else "bfloat16"


def find_devices(settings: ClusterSettings) -> tuple[dict[str, Device], list[Card]]:
    """A device of each kind, and the cards for which to size the model."""
    devices, cards = {kind: cast(Device, _AbsentDevice(kind)) for kind in KINDS}, []
    for kind in KINDS:
        engine = engine_settings(settings, kind).replace(threads=torch.get_num_threads())
        # `kvrelay doctor` alone says why a device does not open.
        with contextlib.suppress(StartupError, RuntimeError):
            devices[kind] = device = open_device(engine)
            if kind != "cpu":
                driver = getattr(torch, kind)
                cards.append(
                    Card(driver.get_device_name(0), kind, device.total_memory(), driver.device_count())
                )
    wanted = [card for card in cards or _USUAL_CARDS if settings.device in ("auto", card.kind)]
    return devices, wanted or (list(_USUAL_CARDS) if settings.device == "cuda" else [])
