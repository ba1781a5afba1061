"""Reads the folder that PEFT saves a LoRA adapter in, and refuses what kvrelay would compute differently."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from kvrelay_common.lora.image import ITEM_SIZES, LoraModule, encode_manifest, padding
from kvrelay_common.model_files import download_files
from kvrelay_common.settings.lora import may_be_on_hub
from kvrelay_common.tensor_names import OTHER_MODELS, usual_name
from kvrelay_proto.errors import Reason, RelayError, StartupError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PICKLED_FILE = "adapter_model.bin"
_MOST_JSON_BYTES = 32 << 20
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# A number whose exponent has all these bits is NaN or infinity.
_EXPONENTS = {"F32": 0x7F800000, "F16": 0x7C00, "BF16": 0x7F80}

_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole trained modules",
    "lora_bias": "trained biases",
    "target_parameters": "LoRA on experts or other bare parameters",
    "trainable_token_indices": "trained token embeddings",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
}
# PEFT names its variants use_* and *_config. These few leave the arithmetic of a saved adapter plain.
_PLAIN_OPTIONS = ("use_rslora", "eva_config", "megatron_config", "runtime_config")
# With these, PEFT changes the base model's weights too, each time that it loads the adapter.
_BASE_CHANGING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_INIT_OPTIONS = tuple(f"{name}_config" for name in _BASE_CHANGING_INITS)
_MERGE = "Merge it into the weights with PEFT's merge_and_unload(), and serve that model."


class _Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file
    size: int


@contextlib.contextmanager
def about_adapter(name: str, path: str = "") -> Iterator[None]:
    """Completes the errors that are raised inside, whose messages lack their subject."""
    try:
        yield
    except RelayError as error:
        subject = f"the adapter {name!r}" + (f" at {path!r}" if path else "")
        raise RelayError(error.reason, f"{subject} {error.message}", error.field) from None


def find_adapter(source: str, download_dir: str | None = None) -> Path:
    """The folder for a folder, or for a name on the hub."""
    folder = Path(source).expanduser()
    if os.path.lexists(folder) or not may_be_on_hub(source):
        return folder.absolute()
    try:
        return download_files(source, download_dir, [CONFIG_FILE, WEIGHTS_FILE])
    except StartupError as error:
        raise _refusal(f"is no folder, and was not downloaded: {error}") from None


class PeftFiles:
    """An adapter whose configuration and header have been checked."""

    def __init__(self, config: Mapping[str, Any], weights: BinaryIO) -> None:
        self._weights = weights
        self._tensors = _pair_tensors(config, _read_header(weights))
        self.modules = list(self._tensors)

    def image(self) -> Iterator[bytes]:
        """Its image, in parts. The same weights give the same image, however the files are written."""
        yield encode_manifest(self.modules)
        for module, tensors in self._tensors.items():
            for tensor in tensors:
                content = os.pread(self._weights.fileno(), tensor.size, tensor.start)
                if len(content) != tensor.size:
                    raise _damaged(WEIGHTS_FILE, "it is cut short")
                if not _is_finite(content, tensor.dtype):
                    raise _refusal(f"has NaN or infinity in {module.name}. Use another checkpoint.")
                yield content + padding(tensor.size)


class PeftFolder:
    """Use it inside `about_adapter`. With `allowed`, every file must lie in one of those folders."""

    def __init__(self, folder: Path, allowed: Sequence[Path] | None = None) -> None:
        self.path = folder
        self._allowed = None if allowed is None else [Path(os.path.realpath(each)) for each in allowed]
        self._resolve(folder)

    def modules(self) -> list[LoraModule]:
        with self.opened() as files:
            return files.modules

    @contextlib.contextmanager
    def opened(self) -> Iterator[PeftFiles]:
        with self._open(CONFIG_FILE) as file:
            config = _json_object(file.read(_MOST_JSON_BYTES), CONFIG_FILE)
        _check_config(config)
        with self._open(WEIGHTS_FILE) as weights:
            yield PeftFiles(config, weights)

    def _resolve(self, path: Path) -> Path:
        """It is judged before it is touched, so that a refusal tells nothing about what exists."""
        real = Path(os.path.realpath(path))
        if self._allowed is not None and not any(map(real.is_relative_to, self._allowed)):
            where = "is" if path == self.path else f"has a link, {path.name}, that leads"
            raise RelayError(
                Reason.FORBIDDEN,
                f"{where} outside the folders that --allowed-lora-dirs names. Move it into one of them.",
            )
        return real

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        real = self._resolve(self.path / name)
        try:
            descriptor = os.open(real, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait for a writer
        except (FileNotFoundError, NotADirectoryError):
            if name == WEIGHTS_FILE and os.path.lexists(self.path / _PICKLED_FILE):
                raise _refusal(
                    f"has pickled weights ({_PICKLED_FILE}), which are not supported. Save it as safetensors."
                ) from None
            raise _refusal(f"has no {name}. Give the folder that PEFT's save_pretrained() wrote.") from None
        except OSError as error:
            raise _refusal(f"cannot be read: {name}: {error.strerror}.") from None
        try:
            opened = os.fstat(descriptor)
            # A link that was swapped in meanwhile could have led elsewhere.
            is_same = self._resolve(self.path / name) == real and os.path.samestat(opened, real.lstat())
            if not (is_same and stat.S_ISREG(opened.st_mode)):
                raise _damaged(name, "it is not a plain file")
            with open(descriptor, "rb", closefd=False) as file:
                yield file
        finally:
            os.close(descriptor)


def _check_config(config: Mapping[str, Any]) -> None:
    if str(kind := config.get("peft_type", "LORA")).upper() != "LORA":
        raise _unsupported(f"peft_type {kind}")
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
        raise _refusal(f"is for task_type {task}, which is not supported. Use one for CAUSAL_LM.")
    if config.get("bias") not in (None, "none"):
        raise _unsupported(f"trained biases (bias is {config['bias']!r})")
    if str(init := config.get("init_lora_weights")).lower().startswith(_BASE_CHANGING_INITS):
        raise _refusal(
            f"uses init_lora_weights {init!r}, which changes the base model too, and is not supported. "
            "Save it with PEFT's path_initial_model_for_weight_conversion, or merge it into the weights."
        )
    for key in (key for key, value in config.items() if value):
        if key in _UNSUPPORTED:
            raise _unsupported(f"{_UNSUPPORTED[key]} ({key})")
        if (key.startswith("use_") or key.endswith("_config")) and key not in _PLAIN_OPTIONS + _INIT_OPTIONS:
            raise _unsupported(key)


def _read_header(weights: BinaryIO) -> dict[str, _Tensor]:
    """safetensors' own reader would hold the GIL while it copied, and needs torch for bfloat16."""
    length = int.from_bytes(weights.read(8), "little")
    if length > _MOST_JSON_BYTES:
        raise _damaged(WEIGHTS_FILE, "it is not in the safetensors format, and may be a pointer of Git LFS")
    header = _json_object(weights.read(length), WEIGHTS_FILE)
    header.pop("__metadata__", None)
    data_bytes, tensors = os.fstat(weights.fileno()).st_size - 8 - length, {}
    try:
        for key, entry in header.items():
            start, stop = map(int, entry["data_offsets"])
            if not 0 <= start <= stop <= data_bytes:
                raise _damaged(WEIGHTS_FILE, "it is cut short")
            shape = tuple(map(int, entry["shape"]))
            tensors[key] = _Tensor(str(entry["dtype"]), shape, 8 + length + start, stop - start)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise _damaged(WEIGHTS_FILE, "its header is not valid") from None
    return tensors


def _pair_tensors(
    config: Mapping[str, Any], tensors: Mapping[str, _Tensor]
) -> dict[LoraModule, tuple[_Tensor, _Tensor]]:
    halves: dict[str, dict[str, _Tensor]] = {}
    for key, tensor in tensors.items():
        if {"embed_tokens", "lm_head", "lora_embedding_A", "lora_embedding_B"} & {*key.split(".")}:
            raise _unsupported(f"trained embeddings or a trained lm_head ({key})")
        if ".experts." in key:
            raise _unsupported(f"LoRA on routed experts ({key})")
        if not (found := _TENSOR.fullmatch(key)):
            raise _unsupported(f"a tensor that is neither a lora_A nor a lora_B ({key})")
        if tensor.dtype not in ITEM_SIZES:
            raise _refusal(f"has {key} in {tensor.dtype}. Save it in float32, float16 or bfloat16.")
        if not OTHER_MODELS.match(found[1]):  # text never passes through those
            halves.setdefault(found[1], {})[found[2]] = tensor
    if not halves:
        raise _refusal("changes nothing in the text model. Check how it was saved.")
    modules = {}
    for name, pair in halves.items():
        if len(pair) < 2 or any(len(each.shape) != 2 or min(each.shape) < 1 for each in pair.values()):
            raise _damaged(WEIGHTS_FILE, f"{name} has no pair of matrices")
        a, b = pair["A"], pair["B"]
        rank, scale = _rank_and_scale(config, name)
        if (a.shape[0], b.shape[1]) != (rank, rank):
            raise _refusal(
                f"has rank {a.shape[0]} in {name}, but its {CONFIG_FILE} says {rank}. Save it again."
            )
        module = LoraModule(usual_name(name), b.shape[0], a.shape[1], rank, scale, (a.dtype, b.dtype))
        if module.sizes != [a.size, b.size]:
            raise _damaged(WEIGHTS_FILE, "its header is not valid")
        modules[module] = a, b
    return dict(sorted(modules.items()))


def _rank_and_scale(config: Mapping[str, Any], module: str) -> tuple[int, float]:
    def setting(key: str, patterns_key: str) -> Any:
        """The first pattern that matches the end of the module's name wins. PEFT's default for both is 8."""
        patterns = (config.get(patterns_key) or {}).items()
        matches = (value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", module))
        return next(matches, config.get(key, 8))

    try:
        rank, alpha = int(setting("r", "rank_pattern")), float(setting("lora_alpha", "alpha_pattern"))
        if math.isfinite(scale := alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)):
            return rank, scale
    except (AttributeError, TypeError, ValueError, ArithmeticError, re.error):
        pass
    raise _damaged(CONFIG_FILE, "r, lora_alpha, rank_pattern or alpha_pattern is not valid")


def _is_finite(content: bytes, dtype: str) -> bool:
    bits, exponent = np.frombuffer(content, f"<u{ITEM_SIZES[dtype]}"), _EXPONENTS[dtype]
    return not (bits & exponent == exponent).any()


def _json_object(content: bytes, file: str) -> dict[str, Any]:
    try:
        return {**json.loads(content)}
    except (ValueError, TypeError, RecursionError) as error:
        raise _damaged(file, str(error)) from None


def _refusal(predicate: str) -> RelayError:
    return RelayError(Reason.BAD_REQUEST, predicate)


def _unsupported(feature: str) -> RelayError:
    return _refusal(f"uses {feature}, which is not supported. {_MERGE}")


def _damaged(file: str, cause: str) -> RelayError:
    return _refusal(f"has a damaged {file} ({cause}). Save or download it again.")
