"""What a node must know of its model before TensorRT-LLM loads it: a checkpoint's or an engine's shape."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay_proto.built_engines import ENGINE_LINK
from kvrelay_proto.errors import StartupError
from kvrelay_proto.layout import COMPUTE_DTYPES, DTYPE_BYTES, LAYOUT_VERSION
from kvrelay_proto.model_files import config_fingerprint
from kvrelay_proto.v1.node_pb2 import KvLayout

_SAMPLES, _SAMPLE_BYTES = 16, 4096


@dataclass(frozen=True, slots=True)
class BuildLimits:
    """What was fixed when an engine was built."""

    max_batch_size: int
    max_input_len: int
    max_num_tokens: int | None
    block_size: int
    can_chunk: bool


@dataclass(frozen=True, slots=True)
class Model:
    path: Path
    vocab_size: int
    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    max_positions: int
    weight_bytes: int
    digest: str
    build: BuildLimits | None

    @property
    def reuses_blocks(self) -> bool:
        return not self.build or self.build.can_chunk

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * DTYPE_BYTES[self.dtype]

    def layout(self, block_size: int, library_version: str) -> KvLayout:
        """Only equal releases of the library can exchange KV, so the release is part of the fingerprint."""
        return KvLayout(
            version=LAYOUT_VERSION,
            model_fingerprint=f"{self.digest}+trtllm{library_version}",
            layers=self.layers,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            dtype=self.dtype,
            block_size=block_size,
            width=1,
            head_count=self.kv_heads,
        )


def read_model(folder: Path, dtype: str, load_format: str) -> Model:
    path = folder / "config.json"
    try:
        return _parse(folder, json.loads(path.read_bytes()), dtype, load_format)
    except KeyError as error:
        raise StartupError(f"{path} lacks {error}. Restore it from the model.") from None
    except (OSError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(f"{path} cannot be read ({error}). Restore it from the model.") from None


def _parse(folder: Path, written: dict[str, Any], dtype: str, load_format: str) -> Model:
    build = written.get("build_config")
    shape = written["pretrained_config"] if build else written
    saved_dtype = shape.get("dtype") or shape.get("torch_dtype") or "float16"
    if dtype not in ("auto", saved_dtype):  # the library takes a dtype argument, and ignores it
        raise StartupError(
            f"--dtype is {dtype}, but TensorRT-LLM runs this {'engine' if build else 'model'} in "
            f"{saved_dtype}, as its config.json says. Leave --dtype out."
        )
    if saved_dtype not in COMPUTE_DTYPES:
        raise StartupError(f"the model's dtype, {saved_dtype}, is not one of {', '.join(COMPUTE_DTYPES)}.")
    path = (folder / ENGINE_LINK).resolve() if build else folder
    files = [] if load_format == "dummy" else sorted(path.glob("*.engine" if build else "model*.safetensors"))
    heads = shape["num_attention_heads"]
    return Model(
        path=path,
        vocab_size=int(shape["vocab_size"]),
        layers=int(shape["num_hidden_layers"]),
        kv_heads=int(shape.get("num_key_value_heads") or heads),
        head_dim=int(shape.get("head_dim") or shape.get("head_size") or shape["hidden_size"] // heads),
        dtype=saved_dtype,
        max_positions=int(build["max_seq_len"] if build else shape["max_position_embeddings"]),
        weight_bytes=sum(file.stat().st_size for file in files),
        digest=_digest(folder, files),
        build=_build_limits(build) if build else None,
    )


def _build_limits(build: dict[str, Any]) -> BuildLimits:
    plugins = build["plugin_config"]
    return BuildLimits(
        max_batch_size=int(build["max_batch_size"]),
        max_input_len=int(build["max_input_len"]),
        max_num_tokens=build.get("max_num_tokens"),
        block_size=int(plugins["tokens_per_block"]),
        can_chunk=bool(plugins.get("use_paged_context_fmha")),
    )


def _digest(folder: Path, files: list[Path]) -> str:
    """Samples the files as bytes, since they may hold any quantisation that the library can read."""
    digest = hashlib.sha256(config_fingerprint(folder).encode())
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for index in range(_SAMPLES):
                file.seek(size * index // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
