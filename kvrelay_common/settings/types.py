"""The types of settings, each with the spellings that it accepts from a flag, a variable or a file."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, WithJsonSchema

from kvrelay_common.auth import checked_secret
from kvrelay_common.text_files import read_text
from kvrelay_proto.errors import RelayError

_PORT_RANGE = r"^([0-9]{1,5}) *[-–:] *([0-9]{1,5})$"
_DTYPE_SPELLINGS = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _word(value: Any) -> Any:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _dtype(value: Any) -> Any:
    name = _word(str(value)).removeprefix("torch.")
    return _DTYPE_SPELLINGS.get(name, name)


def _fp8(value: Any) -> Any:
    name = _dtype(value)
    return "fp8" if name in ("fp8-e4m3", "float8-e4m3fn") else None if name == "none" else name


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.strip().isdigit() else value


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _file(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def is_template_text(value: str) -> bool:
    return "{{" in value or "{%" in value


def _template(value: Any) -> Any:
    """A file is read at once, because the coordinator may run on another machine."""
    value = _path(value)
    if not isinstance(value, str) or is_template_text(value):
        return value
    try:
        text = read_text(Path(value).expanduser())
    except RelayError as error:
        raise ValueError(f"It must be a Jinja template or its file: {error.message.rstrip('.')}") from None
    if not is_template_text(text):
        raise ValueError("That file holds no Jinja template")
    return text


def _parser_name(value: Any) -> Any:
    return value.strip().lower() or None if isinstance(value, str) else value


def _secret(value: Any, info: ValidationInfo) -> str | None:
    return None if value is None else checked_secret(value, flag_of(info.field_name or ""))


def _one_or_more(value: Any) -> Any:
    """A variable gives a list in JSON, since a key or a name may have commas and spaces."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, list | tuple):
        return value[0] if len(value) == 1 and isinstance(value[0], str) else tuple(value)
    return value


def _secrets(value: Any, info: ValidationInfo) -> str | tuple[str, ...] | None:
    value = _one_or_more(value)
    if not isinstance(value, tuple):
        return _secret(value, info)
    return tuple(checked_secret(each, flag_of(info.field_name or "")) for each in value or [""])


def _names(value: Any) -> Any:
    value = _one_or_more(value)
    names = value if isinstance(value, tuple) else [value]
    if value not in (None, "") and not (names and all(isinstance(each, str) and each for each in names)):
        raise ValueError("It must be a name, or a list of names")
    return value


def _ports(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    text = "-".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    found = re.fullmatch(_PORT_RANGE, text.strip())
    if not found or not 0 < int(found[1]) < int(found[2]) <= 65535:
        raise ValueError("It must be FIRST-LAST, as in 20000-20099, with two ports for each rank of a host")
    return int(found[1]), int(found[2])


def _table(value: Any) -> Any:
    """A flag or variable gives it in YAML or JSON, and a repeated flag as a tuple of those."""
    if isinstance(value, tuple):
        return functools.reduce(_merged, map(_table, value), {})
    if not isinstance(value, str):
        return value
    import yaml

    try:
        return yaml.load(value, yaml.BaseLoader)
    except yaml.YAMLError:
        return value


def _merged(first: Any, second: Any) -> Any:
    if not isinstance(first, dict) or not isinstance(second, dict):
        return first if isinstance(second, dict) else second  # what is no table is kept, to be reported
    return first | {key: _merged(first[key], each) if key in first else each for key, each in second.items()}


def _ray_names(resources: dict[str, float]) -> dict[str, float]:
    """Ray would take `gpu` for a custom resource, and wait for it for ever."""
    own = {"cpu": "CPU", "gpu": "GPU", "npu": "NPU", "memory": "memory"}
    named = {own.get(name.lower(), name): amount for name, amount in resources.items()}
    for name in ("GPU", "NPU"):
        if named.get(name, 0) > 1:
            raise ValueError(f"It counts for each of a node's ranks, so {name} must be at most 1")
    return named


# Annotations that make a choice ignore letter case, and that read a table from YAML text.
AnyCase = BeforeValidator(_word)
FromYaml = BeforeValidator(_table)

Dtype = Annotated[Literal["auto", "float32", "float16", "bfloat16"], BeforeValidator(_dtype)]
Quantization = Annotated[Literal["fp8"] | None, BeforeValidator(_fp8)]
KvCacheDtype = Annotated[Literal["auto", "fp8"], BeforeValidator(_fp8)]
BlockSize = Annotated[Literal[16, 32, 64, 128] | None, BeforeValidator(_number)]
Transport = Annotated[Literal["auto", "cuda-ipc", "shm", "tcp", "nixl"], AnyCase]
Count = Annotated[int, Field(ge=1)]
BatchSize = Annotated[int, Field(ge=1, le=4096)]
TensorParallelSize = Annotated[int, Field(ge=1, le=64)]
MemoryFraction = Annotated[float, Field(gt=0, le=1)]
LeaseSeconds = Annotated[float, Field(ge=0.01)]
StallSeconds = Annotated[float, Field(gt=0)]
Names = Annotated[str | tuple[str, ...] | None, BeforeValidator(_names)]
Folder = Annotated[str | None, BeforeValidator(_path)]
File = Annotated[Annotated[str, Field(min_length=1)] | None, BeforeValidator(_file)]
Template = Annotated[str | None, BeforeValidator(_template)]
ParserName = Annotated[str | None, BeforeValidator(_parser_name)]
Secret = Annotated[str | None, BeforeValidator(_secret)]
Secrets = Annotated[str | tuple[str, ...] | None, BeforeValidator(_secrets)]
PortRange = Annotated[
    tuple[int, int] | None,
    BeforeValidator(_ports),
    WithJsonSchema({"type": "string", "pattern": _PORT_RANGE}),
]
Resources = Annotated[dict[str, Annotated[float, Field(ge=0)]], FromYaml, AfterValidator(_ray_names)]
