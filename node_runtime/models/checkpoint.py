"""Where weights come from: safetensors files, or a seeded generator."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from kvrelay_proto.errors import StartupError
from node_runtime.models.config import ModelConfig

Index = tuple[slice, ...]

_FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
_SAMPLED_ROWS = 8
_COPIED_ELEMENTS = 1 << 24


class Checkpoint(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read_into(self, target: torch.Tensor, name: str, shape: tuple[int, ...], part: Index) -> None:
        """Fills `target` with a part of a tensor whose whole has `shape`."""

    def sample(self) -> bytes:
        """Bytes that tell these weights from others, however the files are named or divided."""


def open_checkpoint(folder: Path, load_format: str, device: torch.device) -> Checkpoint:
    if load_format == "dummy":
        return DummyCheckpoint(device)
    if load_format in ("auto", "safetensors"):
        return SafetensorsCheckpoint(folder)
    raise StartupError(f"--load-format {load_format} is not supported. Use auto or dummy.")


def model_fingerprint(config: ModelConfig, checkpoint: Checkpoint) -> str:
    arithmetic = dataclasses.asdict(config)
    for name in ("max_positions", "saved_dtype", "end_token_ids"):
        del arithmetic[name]
    if config.mixture is None:
        del arithmetic["mixture"]  # keeps the fingerprints that earlier releases gave
    return hashlib.sha256(json.dumps(arithmetic, sort_keys=True).encode() + checkpoint.sample()).hexdigest()[
        :16
    ]


class SafetensorsCheckpoint:
    """Maps the files, so that a tensor goes from the page cache straight to its place."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Any] = {}
        for path in _weight_files(folder):
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"{path} cannot be read ({error}). Download it again.") from None
            self._files.update(dict.fromkeys(file.keys(), file))

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def stored(self, name: str) -> torch.Tensor:
        """The tensor as it lies in its file."""
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        return tensor

    def read_into(self, target: torch.Tensor, name: str, shape: tuple[int, ...], part: Index) -> None:
        if name not in self:
            raise StartupError(f"the weights in {self._folder} lack {name}, which config.json calls for.")
        stored = self._files[name].get_slice(name)
        if stored.get_dtype() not in _FLOAT_TYPES:
            raise StartupError(
                f"{name} is quantised to {stored.get_dtype()}, which is not supported. "
                "Use the model's float16, bfloat16 or float32 checkpoint."
            )
        if tuple(stored.get_shape()) != shape:
            raise StartupError(
                f"{name} in {self._folder} has the shape {stored.get_shape()}, "
                f"but config.json calls for {list(shape)}."
            )
        source = self._files[name].get_tensor(name)[part]
        # A change of dtype on the way to a device makes a temporary copy, so keep each piece small.
        rows = _rows_at_a_time(target)
        for piece, source_piece in zip(target.split(rows), source.split(rows), strict=True):
            piece.copy_(source_piece)

    def sample(self) -> bytes:
        digest = hashlib.sha256()
        for name, file in sorted(self._files.items()):
            tensor = torch.atleast_2d(file.get_tensor(name)).flatten(0, -2)
            rows = tensor[:: max(1, len(tensor) // _SAMPLED_ROWS)]
            digest.update(f"{name}{list(tensor.shape)}".encode())
            digest.update(rows.float().numpy().tobytes())
        return digest.digest()


class DummyCheckpoint:
    """Random weights that are the same on every device and rank.

    torch's generators differ between devices, so each row is instead a window into one run of normal
    numbers, at an offset that follows from the tensor's name.
    """

    _OFFSETS = 1 << 20
    _LONGEST_ROW = 1 << 17

    def __init__(self, device: torch.device) -> None:
        normals = np.random.RandomState(0).standard_normal(self._OFFSETS + self._LONGEST_ROW)
        self._normals = torch.from_numpy(normals.astype(np.float32)).to(device)

    def __contains__(self, name: str) -> bool:
        return True

    def read_into(self, target: torch.Tensor, name: str, shape: tuple[int, ...], part: Index) -> None:
        seed = hashlib.sha256(name.encode()).digest()
        first, stride = (int.from_bytes(word, "little") % self._OFFSETS for word in (seed[:4], seed[4:8]))
        if len(shape) == 1:
            mean = 1.0 if name.endswith("norm.weight") else 0.0
            target.copy_(self._normals[first : first + shape[0]][part] * 0.1 + mean)
            return
        # Products keep their input's variance. Sharper queries keep attention from being a plain mean.
        gain = 2.0 if "q_proj" in name else 1.0
        windows = (self._normals * (gain / shape[-1] ** 0.5)).to(target.dtype).unfold(0, shape[-1], 1)
        # An odd stride visits every offset once, so no two rows are equal.
        numbers = torch.arange(math.prod(shape[:-1]), device=target.device).view(shape[:-1])
        offsets = (first + (stride | 1) * numbers) % self._OFFSETS
        rows, columns = part[: numbers.ndim], (*part, slice(None))[numbers.ndim]
        step = _rows_at_a_time(target)
        for piece, piece_offsets in zip(target.split(step), offsets[rows].split(step), strict=True):
            piece.copy_(windows[piece_offsets, columns])

    def sample(self) -> bytes:
        return b"dummy weights 1"


def _rows_at_a_time(target: torch.Tensor) -> int:
    return max(1, _COPIED_ELEMENTS * len(target) // target.numel())


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        raise StartupError(
            f"{folder} has no {single.name} or {index.name}. "
            "Save the model as safetensors, or add --load-format dummy for random weights."
        )
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} cannot be read ({error!r}). Download it again.") from None
