"""Opens the device that the settings name."""

from __future__ import annotations

import importlib.util
import re

import torch

from kvrelay_proto.errors import StartupError
from node_runtime.hardware.npu_probe import check_npu_settings, look_for_npus
from node_runtime.platforms.base import Device
from node_runtime.settings import EngineSettings


def open_device(settings: EngineSettings) -> Device:
    """Imports only the chosen device's code, so that a CPU node needs no Triton."""
    if settings.device == "cpu":
        from node_runtime.platforms.cpu.device import CpuDevice

        return CpuDevice(settings)
    if match := re.fullmatch(r"cuda(?::(\d+))?", settings.device):
        index = int(match[1] or 0)
        _require_cuda(index)
        from node_runtime.platforms.cuda.device import CudaDevice

        return CudaDevice(settings, index)
    if match := re.fullmatch(r"npu(?::(\d+))?", settings.device):
        index = int(match[1] or 0)
        _require_npu(settings, index)
        from node_runtime.platforms.npu.device import NpuDevice

        return NpuDevice(settings, index)
    raise StartupError(f"--device {settings.device} is not supported. Use cpu, cuda, cuda:N, npu or npu:N.")


def _require_npu(settings: EngineSettings, index: int) -> None:
    check_npu_settings(settings.dtype, settings.block_size, settings.enforce_eager)
    report = look_for_npus()
    if report.problem:
        raise StartupError(f"--device npu cannot run: {report.problem}")
    if index >= (count := len(report.names)):
        raise StartupError(f"there is no npu:{index}. The last visible device is npu:{count - 1}.")


def _require_cuda(index: int) -> None:
    if torch.version.cuda is None:
        raise StartupError(
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build, or use --device cpu."
        )
    if not torch.cuda.is_available():
        raise StartupError(
            "no CUDA device is visible. Check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    if index >= (count := torch.cuda.device_count()):
        raise StartupError(f"there is no cuda:{index}. The last visible device is cuda:{count - 1}.")
    if importlib.util.find_spec("triton") is None:
        raise StartupError("--device cuda needs Triton. Run: pip install triton")
