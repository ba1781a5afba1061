"""An adapter's image: all that decides what it computes, as one run of bytes whose SHA-256 is its digest.

It has the manifest's length in 8 bytes, the manifest in JSON, and then each module's A and B in turn.
Every part is padded, so that a node can view the tensors where they lie.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1.lora_pb2 import LoraSupport

_VERSION = 1
_ALIGNMENT = 8
# By safetensors' name.
ITEM_SIZES = {"F32": 4, "F16": 2, "BF16": 2}
# More than a module's part of the manifest and its padding take.
_MOST_BYTES_BESIDE_TENSORS = 1024


class LoraModule(NamedTuple):
    """It adds scale * B @ A to a linear layer's weight. A is [rank, inputs], and B is [outputs, rank]."""

    name: str
    outputs: int
    inputs: int
    rank: int
    scale: float
    dtypes: tuple[str, str]

    @property
    def shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return (self.rank, self.inputs), (self.outputs, self.rank)

    @property
    def sizes(self) -> list[int]:
        """The bytes of A and of B."""
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return [math.prod(shape) * ITEM_SIZES[dtype] for shape, dtype in pairs]


def padding(size: int) -> bytes:
    return b" " * (-size % _ALIGNMENT)


def encode_manifest(modules: Sequence[LoraModule]) -> bytes:
    manifest = json.dumps({"version": _VERSION, "modules": modules}).encode()
    manifest += padding(len(manifest))
    return len(manifest).to_bytes(8, "little") + manifest


def read_manifest(read: Callable[[int], bytes]) -> tuple[list[LoraModule], int]:
    """`read` gives so many of an image's first bytes. Returns its modules, and where their tensors begin."""
    end = 8 + int.from_bytes(read(8), "little")
    manifest = json.loads(read(end)[8:])
    if manifest["version"] != _VERSION:
        raise RelayError(
            Reason.INCOMPATIBLE, "comes from a coordinator of another release. Upgrade the node."
        )
    return [LoraModule._make((*fields, tuple(dtypes))) for *fields, dtypes in manifest["modules"]], end


def read_image(image: memoryview) -> Iterator[tuple[LoraModule, list[memoryview]]]:
    """Each module, with the bytes of its A and B."""
    modules, offset = read_manifest(lambda size: bytes(image[:size]))
    for module in modules:
        tensors = []
        for size in module.sizes:
            tensors.append(image[offset : offset + size])
            offset += size + len(padding(size))
        yield module, tensors


def largest_image(support: LoraSupport) -> int:
    features = sum(shape.inputs + shape.outputs for shape in support.targets.values())
    return features * support.max_rank * ITEM_SIZES["F32"] + len(support.targets) * _MOST_BYTES_BESIDE_TENSORS


def misfit(modules: Sequence[LoraModule], support: LoraSupport) -> str | None:
    """Why a node cannot run the adapter, if it cannot. It completes "the adapter ..."."""
    for module in modules:
        if module.name not in support.targets:
            return f"changes {module.name}, {_why_no_target(module.name, support)}"
        shape = support.targets[module.name]
        if (module.outputs, module.inputs) != (shape.outputs, shape.inputs):
            return (
                f"is for another model: its {module.name} is {module.outputs} x {module.inputs}, and this "
                f"model's is {shape.outputs} x {shape.inputs}. Serve the model that it was trained on."
            )
    if (rank := max(module.rank for module in modules)) > support.max_rank:
        return f"has rank {rank}, and --max-lora-rank is {support.max_rank}. Raise that."
    return None


def check_fit(modules: Sequence[LoraModule], support: LoraSupport) -> None:
    if reason := misfit(modules, support):
        raise RelayError(Reason.BAD_REQUEST, reason)


def _why_no_target(name: str, support: LoraSupport) -> str:
    def in_any_layer(module: str) -> str:
        return re.sub(r"\.\d+\.", "..", module)

    if in_any_layer(name) in map(in_any_layer, support.targets):
        return "which this model lacks. Serve the model that it was trained on."
    kinds = sorted({each.rpartition(".")[2] for each in support.targets})
    return (
        f"which takes no adapter here. These do: {', '.join(kinds)}. Check the model and "
        "--lora-target-modules, or merge the adapter into the weights with PEFT's merge_and_unload()."
    )
