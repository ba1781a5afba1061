"""Where weights come from: safetensors files, or a seeded generator."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import logging
import math
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from kvrelay_common.model_files import weight_files
from kvrelay_common.tensor_names import OTHER_MODELS, RENAMED, usual_name
from kvrelay_proto.errors import StartupError
from node_runtime.models.config import ModelConfig
from node_runtime.models.shard import MatrixPart
from node_runtime.models.weight_digests import WeightDigests, fingerprint

logger = logging.getLogger(__name__)

Index = tuple[slice, ...]

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
_COPIED_ELEMENTS = 1 << 24
_MOST_MAPPED_BYTES = 8 << 20
# Rope's frequencies, which old releases of transformers saved. They follow from config.json.
_DERIVED = re.compile(r"rotary_emb\.inv_freq$")
# Scales of activations, which not every format uses, and of KV, which only an FP8 pool needs.
_OPTIONAL_SCALES = re.compile(r"[._](input(_global)?|output|q|k|v|kv|prob|activation)_scale(_ub)?$")
_EXPERT = re.compile(r"\.experts\.\d+\.")
_NAMED_TENSORS = 4
# Vectors that scale features, and so are near 1 in dummy weights.
_GAINS = re.compile(r"(norm(_\d)?\.weight|layer_scalar|router\.(per_expert_)?scale)$")


class Checkpoint(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None if the tensor is missing, or can have any shape."""

    def read_into(self, target: torch.Tensor, name: str, shape: tuple[int, ...], part: Index) -> None:
        """Fills `target` with a part of a tensor whose whole has `shape`."""

    def release(self) -> None:
        """Unmaps what has been read, whose pages would otherwise count as this process's memory."""

    def hashing(self) -> contextlib.AbstractContextManager[object]:
        """Hashes the weights in the background, while the block loads them."""

    def tie_head(self) -> bool:
        """Makes EMBEDDINGS serve as the head too, unless a different head is stored."""

    def skip(self, prefix: str) -> None:
        """Marks the tensors whose names begin so as ones that the model does without."""

    def unread(self) -> list[str]:
        """The names of the weights that have not been read."""

    def digests(self) -> Mapping[str, str]:
        """Each weight's digest, however the files are named or sharded. Call it after the last read."""


def open_checkpoint(
    folder: Path, load_format: str, device: torch.device, reader: Callable[[Path], Checkpoint] | None = None
) -> Checkpoint:
    """`reader` opens a quantised checkpoint's files."""
    if load_format == "dummy":
        return DummyCheckpoint(device)
    if load_format in ("auto", "safetensors"):
        return (reader or SafetensorsCheckpoint)(folder)
    raise StartupError(f"--load-format {load_format} is not supported. Use auto or dummy.")


def read_matrix(checkpoint: Checkpoint, target: torch.Tensor, part: MatrixPart) -> None:
    """Fills `target`, which is [row, column]. For a stacked part, it may be [expert, row, column]."""
    shape: tuple[int, ...] = part.shape
    index: Index = part.slices
    if part.transposed:
        target, shape, index = target.mT, shape[::-1], index[::-1]
    if part.stacked:
        first, count = part.stacked
        target = target if target.ndim == 3 else target[None]
        shape, index = (count, *shape), (slice(first, first + len(target)), *index)
    checkpoint.read_into(target, part.name, shape, index)


def model_fingerprint(config: ModelConfig, checkpoint: Checkpoint) -> str:
    arithmetic = dataclasses.asdict(config)
    for name in ("max_positions", "saved_dtype", "end_token_ids", "mtp_layers"):
        del arithmetic[name]
    return fingerprint(arithmetic, checkpoint.digests())


def report_unused(folder: Path, names: Collection[str]) -> None:
    if names:
        more = f" and {len(names) - _NAMED_TENSORS} more" if len(names) > _NAMED_TENSORS else ""
        logger.warning(
            "%s stores %s%s, for which the model in its config.json has no place. They are left out, as "
            "transformers leaves them out. If they belong to the model, correct config.json.",
            folder,
            ", ".join(sorted(names)[:_NAMED_TENSORS]),
            more,
        )


class SafetensorsCheckpoint:
    """Maps the files, so that a tensor goes from the page cache straight to its place."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._paths = weight_files(folder)
        self._digests = WeightDigests(self._paths)
        # By a tensor's usual name: its file, and its name there.
        self._places: dict[str, tuple[Path, str]] = {}
        self._read: set[str] = set()
        self._files: dict[Path, Any] = {}
        self._mapped_bytes = 0
        for path in self._paths:
            for key in self._file(path).keys():  # noqa: SIM118
                _, first = self._places.setdefault(usual_name(key), (path, key))
                if first != key and self._digests.of(first) != self._digests.of(key):
                    raise StartupError(f"{folder} stores both {first} and {key}, which differ. Remove one.")

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def shape(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._header(name).get_shape()) if name in self._places else None

    def hashing(self) -> WeightDigests:
        return self._digests

    def tie_head(self) -> bool:
        if HEAD in self:
            if HEAD not in self._places:  # it is packed
                return False
            # Of two tied tensors, a checkpoint may keep either or both.
            _, embeddings = self._places.setdefault(EMBEDDINGS, self._places[HEAD])
            if self._digests.of(embeddings) != self._digests.of(self._places[HEAD][1]):
                return False
            del self._places[HEAD]
        return True

    def skip(self, prefix: str) -> None:
        self._read.update(name for name in self._places if name.startswith(prefix))

    def unread(self) -> list[str]:
        names, needless = self._places.keys() - self._read, (_DERIVED, _OPTIONAL_SCALES, OTHER_MODELS)
        return [name for name in names if not any(pattern.search(name) for pattern in needless)]

    def digests(self) -> dict[str, str]:
        digests = self._digests.finish()
        if weight_files(self.folder) != self._paths:  # the generic path lets transformers find them anew
            raise StartupError(f"{self.folder} changed while it was loading. Start the node again.")
        return {name: digests[key] for name, (_, key) in self._places.items() if not _DERIVED.search(name)}

    def stored(self, name: str) -> torch.Tensor:
        """The tensor as it is in its file."""
        self._read.add(name)
        path, key = self._places[name]
        tensor: torch.Tensor = self._file(path).get_tensor(key)
        self._mapped_bytes += tensor.nbytes
        return tensor

    def release(self) -> None:
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._files, self._mapped_bytes = {}, 0

    def read_into(self, target: torch.Tensor, name: str, shape: tuple[int, ...], part: Index) -> None:
        if name not in self._places:
            raise StartupError(f"the weights in {self.folder} lack {name}, which config.json calls for.")
        stored = self._header(name)
        if stored.get_dtype() not in _FLOAT_TYPES:
            raise StartupError(
                f"{name} is quantised to {stored.get_dtype()}, which is not supported. "
                "Use the model's float16, bfloat16 or float32 checkpoint."
            )
        if tuple(stored.get_shape()) != shape:
            raise StartupError(
                f"{name} in {self.folder} has the shape {stored.get_shape()}, "
                f"but config.json calls for {list(shape)}."
            )
        source = self.stored(name)[part]
        # A change of dtype on the way to a device makes a temporary copy, so keep each piece small.
        rows = _rows_at_a_time(target)
        for piece, source_piece in zip(target.split(rows), source.split(rows), strict=True):
            piece.copy_(source_piece)

    def _header(self, name: str) -> Any:
        path, key = self._places[name]
        return self._file(path).get_slice(key)

    def _file(self, path: Path) -> Any:
        if path not in self._files:
            try:
                self._files[path] = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"{path} cannot be read ({error}). Download it again.") from None
        return self._files[path]


@functools.cache
def _seeded_normals(count: int) -> np.ndarray:
    return np.random.RandomState(0).standard_normal(count).astype(np.float32)


class DummyCheckpoint:
    """Random weights that are the same on every device and rank.

    torch's generators differ between devices, so each row is instead a window into one run of normal
    numbers, at an offset that follows from the tensor's name.
    """

    _OFFSETS = 1 << 20
    _LONGEST_ROW = 1 << 17

    def __init__(self, device: torch.device) -> None:
        self._normals = torch.from_numpy(_seeded_normals(self._OFFSETS + self._LONGEST_ROW)).to(device)

    def __contains__(self, name: str) -> bool:
        return True

    def read_into(self, target: torch.Tensor, name: str, shape: tuple[int, ...], part: Index) -> None:
        # A mixture of experts gets the same numbers under either of the names that checkpoints give it.
        name = re.sub(r"\.mlp(?=\.gate\.weight|\.experts\.)", ".block_sparse_moe", name)
        seed = hashlib.sha256(name.encode()).digest()
        first, stride = (int.from_bytes(word, "little") % self._OFFSETS for word in (seed[:4], seed[4:8]))
        if len(shape) == 1:
            mean = 1.0 if _GAINS.search(name) else 0.0
            # A trained router's bias balances its experts, and a large random one would do the opposite.
            spread = 0.01 if name.endswith("e_score_correction_bias") else 0.1
            target.copy_(self._normals[first : first + shape[0]][part] * spread + mean)
            return
        # Each GEMM keeps its input's variance. Larger queries keep attention from being a plain mean.
        gain = 2.0 if "q_proj" in name else 1.0
        scale, is_small = gain / shape[-1] ** 0.5, target.numel() < len(self._normals)
        # Whichever has fewer numbers is scaled, the run or the target. The result is the same.
        run = self._normals if is_small else (self._normals * scale).to(target.dtype)
        windows = run.unfold(0, shape[-1], 1)
        # An odd stride visits every offset once, so no two rows are equal.
        numbers = torch.arange(math.prod(shape[:-1]), device=target.device).view(shape[:-1])
        offsets = (first + (stride | 1) * numbers) % self._OFFSETS
        rows, columns = part[: numbers.ndim], (*part, slice(None))[numbers.ndim]
        step = _rows_at_a_time(target)
        for piece, piece_offsets in zip(target.split(step), offsets[rows].split(step), strict=True):
            chosen = windows[piece_offsets, columns]
            piece.copy_(chosen * scale if is_small else chosen)

    def shape(self, name: str) -> None:
        return None

    def hashing(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def release(self) -> None:
        """Nothing is mapped."""

    def skip(self, prefix: str) -> None:
        """Nothing is stored."""

    def tie_head(self) -> bool:
        return True

    def unread(self) -> list[str]:
        return []

    def digests(self) -> dict[str, str]:
        return {"dummy weights": "2"}  # raise it when the numbers change


def _rows_at_a_time(target: torch.Tensor) -> int:
    return max(1, _COPIED_ELEMENTS * len(target) // target.numel())


def module_names(weight: str) -> tuple[str, ...]:
    """The names by which a configuration may call the module that has this weight. Experts are all alike."""
    return _module_names(_EXPERT.sub(".experts.0.", weight).removesuffix(".weight"))


@functools.cache
def _module_names(module: str) -> tuple[str, ...]:
    forms = [f"{module}.", re.sub(r"\.experts\.(gate_)?(?=[a-z])", ".experts.0.", f"{module}.")]
    renamed = [
        stored + form.removeprefix(usual)
        for form in forms
        for stored, usual in RENAMED.items()
        if form.startswith(usual)
    ]
    return tuple(dict.fromkeys(name.removesuffix(".") for name in (*forms, *renamed)))
