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
from kvrelay_common.settings.speculation import SpeculativeConfig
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


def _json_object(value: Any) -> Any:
    """A flag or variable gives it as text, and a repeated flag as a tuple of those."""
    if isinstance(value, tuple):
        return functools.reduce(merged, map(_json_object, value), {})
    try:
        # Writing a dict out finds what is not JSON, such as a date from YAML.
        value = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f'It must be JSON, as in {{"key": 1}}: {error}') from None
    if not isinstance(value, dict):
        raise ValueError('It must be a JSON object, as in {"key": 1}')
    return value


def _speculative(given: dict[str, Any]) -> dict[str, Any]:
    SpeculativeConfig.read(given)
    return given


def names_generation_file(value: Any) -> bool:
    return isinstance(value, str) and value not in ("auto", "vllm") and not value.lstrip().startswith("{")


def _generation_config(value: Any) -> Any:
    """A file is read at once, because the coordinator may run on another machine."""
    if names_generation_file(value := _path(value)):
        path = Path(value).expanduser()
        try:
            value = read_text(path / "generation_config.json" if os.path.isdir(path) else path)  # noqa: PTH112
        except RelayError as error:
            cause = error.message.rstrip(".")
            raise ValueError(
                f"It must be auto, vllm or a folder with a generation_config.json: {cause}"
            ) from None
    return value if value in ("auto", "vllm") else _json_object(value)


def _origins(value: Any) -> Any:
    origins: list[Any] = []
    for each in value if isinstance(value, list | tuple) else [value]:
        listed = _one_or_more(each)
        origins += listed if isinstance(listed, tuple) else str(listed).split(",")
    origins = [str(each).strip().lower().removesuffix("/") for each in origins]
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^\s/*]+", each) for each in origins):
        raise ValueError("Each must be * or a scheme and a host, as in https://example.com:8080")
    # Browsers leave the scheme's own port out.
    return tuple(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", each) for each in origins)


def _tokens(value: Any) -> Any:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if isinstance(value, str) and (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", value.strip())):
        return round(float(found[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[found[2]])
    return value


def _context_length(value: Any) -> Any:
    return None if _word(value) in ("auto", "-1", -1) else _tokens(value)


def _load_format(value: Any) -> Any:
    return "auto" if _word(value) in ("safetensors", "hf") else _word(value)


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
        return functools.reduce(merged, map(_table, value), {})
    if not isinstance(value, str):
        return value
    import yaml

    try:
        return yaml.load(value, yaml.BaseLoader)
    except yaml.YAMLError:
        return value


def merged(first: Any, second: Any) -> Any:
    if not isinstance(first, dict) or not isinstance(second, dict):
        return first if isinstance(second, dict) else second  # what is no table is kept, to be reported
    return first | {key: merged(first[key], each) if key in first else each for key, each in second.items()}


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
Quantization = Annotated[Literal["fp8", "fp8-block", "mxfp4", "nvfp4", "int4"] | None, BeforeValidator(_fp8)]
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
JsonObject = Annotated[dict[str, Any], BeforeValidator(_json_object)]
Speculative = Annotated[JsonObject, AfterValidator(_speculative)]
GenerationConfig = Annotated[str | dict[str, Any], BeforeValidator(_generation_config)]
Origins = Annotated[tuple[str, ...], BeforeValidator(_origins)]
TokenCount = Annotated[Count, BeforeValidator(_tokens)]
ContextLength = Annotated[Annotated[int, Field(ge=2)] | None, BeforeValidator(_context_length)]
LoadFormat = Annotated[Literal["auto", "dummy"], BeforeValidator(_load_format)]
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
