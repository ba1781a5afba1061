"""What a node must know of its model before TensorRT-LLM loads it: a checkpoint's or an engine's shape."""

from __future__ import annotations

import importlib.metadata
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay_common.built_engines import ENGINE_LINK
from kvrelay_common.model_files import weight_files, without_provenance
from kvrelay_proto.errors import StartupError
from kvrelay_proto.layout import COMPUTE_DTYPES, DTYPE_BYTES, LAYOUT_VERSION
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.models.rope import check_rope_kept
from node_runtime.models.weight_digests import WeightDigests, fingerprint

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True, slots=True)
class BuildLimits:
    """What was fixed when an engine was built."""

    max_batch_size: int
    max_input_len: int
    max_num_tokens: int | None
    block_size: int
    can_chunk: bool


@dataclass(frozen=True, slots=True)
class TrtllmModel:
    path: Path
    vocab_size: int
    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    max_positions: int
    weight_bytes: int
    settings: Mapping[str, Any]  # everything but the weights that decides what it computes
    digests: WeightDigests
    build: BuildLimits | None

    @property
    def reuses_blocks(self) -> bool:
        return not self.build or self.build.can_chunk

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * DTYPE_BYTES[self.dtype]

    def layout(self, block_size: int, library_version: str) -> KvLayout:
        """Call it once the library has loaded the model. It waits for the digests.

        Only equal releases of the library can exchange KV, so the release is part of the fingerprint.
        """
        digests = self.digests.finish()
        tied = self.settings.get("tie_word_embeddings") and _EMBEDDINGS in digests
        if tied and digests.pop(_HEAD, digests[_EMBEDDINGS]) != digests[_EMBEDDINGS]:
            raise StartupError(
                f"{self.path} stores its own {_HEAD}, but config.json ties the head to the embeddings. "
                "Set tie_word_embeddings to false."
            )
        return KvLayout(
            version=LAYOUT_VERSION,
            model_fingerprint=f"{fingerprint(self.settings, digests)}+trtllm{library_version}",
            layers=self.layers,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            dtype=self.dtype,
            block_size=block_size,
            width=1,
            head_count=self.kv_heads,
        )


def read_model(folder: Path, dtype: str, load_format: str) -> TrtllmModel:
    path = folder / "config.json"
    try:
        return _parse(folder, json.loads(path.read_bytes()), dtype, load_format)
    except KeyError as error:
        raise StartupError(f"{path} lacks {error}. Restore it from the model.") from None
    except (OSError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(f"{path} cannot be read ({error}). Restore it from the model.") from None


def _parse(folder: Path, written: dict[str, Any], dtype: str, load_format: str) -> TrtllmModel:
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
    settings = without_provenance(written)
    if build:
        files = sorted(
            [*path.glob("*.engine"), *path.glob("*.safetensors")]
        )  # the latter are managed weights
    else:
        _check_rope(written)
        files = [] if load_format == "dummy" else _checkpoint_files(folder)
        if (quantization := folder / "hf_quant_config.json").is_file():
            settings[quantization.name] = json.loads(quantization.read_bytes())
    heads = shape["num_attention_heads"]
    return TrtllmModel(
        path=path,
        vocab_size=int(shape["vocab_size"]),
        layers=int(shape["num_hidden_layers"]),
        kv_heads=int(shape.get("num_key_value_heads") or heads),
        head_dim=int(shape.get("head_dim") or shape.get("head_size") or shape["hidden_size"] // heads),
        dtype=saved_dtype,
        max_positions=int(build["max_seq_len"] if build else shape["max_position_embeddings"]),
        weight_bytes=sum(file.stat().st_size for file in files if file.exists()),
        settings=settings,
        digests=WeightDigests(files),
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


def _checkpoint_files(folder: Path) -> list[Path]:
    """The library reads no index: it loads every safetensors file that is not a consolidated copy."""
    files = weight_files(folder)
    loaded = {path for path in folder.glob("*.safetensors") if "consolidated" not in path.name}
    if strays := loaded - set(files):
        raise StartupError(
            f"TensorRT-LLM would load {min(strays)}, which is not part of the model. Move it elsewhere."
        )
    return files


def _check_rope(written: dict[str, Any]) -> None:
    parameters, theta = written.get("rope_parameters"), written.get("rope_theta")
    check_rope_kept(written, {"rope_theta": theta})
    if parameters and importlib.metadata.version("transformers").startswith("4."):
        is_scaled = parameters.get("rope_type", "default") != "default"
        if theta != parameters.get("rope_theta") or (is_scaled and not written.get("rope_scaling")):
            raise StartupError(
                "config.json has rope_parameters, which TensorRT-LLM's transformers 4 does not read. "
                "Give the same values as rope_theta and, if the rope is scaled, rope_scaling."
            )
