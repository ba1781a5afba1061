"""`LoRARequest` and `LoraConfig`, as TensorRT-LLM and vLLM have them, and the loading that they ask for."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvrelay.api.client import Client
from kvrelay.api.errors import invalid, shown
from kvrelay_common.lora.peft_folder import CONFIG_FILE, WEIGHTS_FILE, PeftFolder, about_adapter, find_adapter
from kvrelay_proto.errors import RelayError


@dataclasses.dataclass
class LoRARequest:
    """Names a PEFT adapter. Its first use loads it, and later ones may leave the path out."""

    lora_name: str
    # Requests with the same id use the same weights.
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    _: dataclasses.KW_ONLY
    # Reads the files again.
    load_inplace: bool = False
    lora_ckpt_source: str = "hf"
    # It has no effect.
    base_model_name: str | None = None

    def __hash__(self) -> int:
        return hash(self.lora_name)

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)


@dataclasses.dataclass(kw_only=True)
class LoraConfig:
    """TensorRT-LLM's way to turn LoRA on. None leaves a value to kvrelay."""

    max_lora_rank: int | None = None
    max_loras: int | None = None
    max_cpu_loras: int | None = None
    lora_ckpt_source: str = "hf"
    # These have no effect. TensorRT-LLM learns from them which modules take adapters, and here all do.
    lora_dir: list[str] = dataclasses.field(default_factory=list)
    lora_target_modules: list[str] = dataclasses.field(default_factory=list)
    trtllm_modules_to_hf_modules: dict[str, str] = dataclasses.field(default_factory=dict)
    swap_gate_up_proj: bool = True


@contextlib.contextmanager
def _reading(name: str, path: str = "") -> Iterator[None]:
    """A bad adapter is the caller's fault, and so a ValueError."""
    try:
        with about_adapter(name, path):
            yield
    except RelayError as error:
        raise invalid(error.message) from None


def largest_rank(paths: list[str]) -> int:
    ranks = []
    for path in paths:
        with _reading(path):
            ranks += [module.rank for module in PeftFolder(find_adapter(path)).modules()]
    return max(ranks)


class AdapterLoader:
    """Loads what a program's LoRARequests name, once each.

    A cluster that the program has started may load only from `inbox`, and each adapter is copied there for a
    moment. So the program can use any path that it can read, and the cluster's other callers cannot.
    """

    def __init__(self, client: Client, inbox: Path | None) -> None:
        self._client = client
        self._inbox = inbox
        self._loaded: dict[int, tuple[str, str]] = {}  # by id: the cluster's name for it, and its path
        self._lock = threading.Lock()

    def model_for(self, request: Any) -> str:
        """What a request's `model` must be. It takes either library's LoRARequest too."""
        name, number, path = _fields_of(request)
        reloads = bool(path and getattr(request, "load_inplace", False))
        with self._lock:
            if number in self._loaded and not reloads:
                model, first_path = self._loaded[number]
                if path not in ("", first_path):
                    raise invalid(
                        f"lora_int_id {number} stands for {first_path!r}, not {path!r}. Give each adapter "
                        "its own id, or set load_inplace.",
                        "lora_request",
                    )
                return model
            if not path:
                return name
            if self._inbox:
                model = f"{name}#{number}"  # the id alone tells adapters apart
                self._load_through_inbox(model, name, path, self._inbox)
            else:
                model, folder = name, str(Path(path).expanduser().absolute())
                if reloads or self._client.model_info()["adapters"].get(name) != folder:
                    self._client.load_adapter(name, folder, replace=reloads)
            self._loaded[number] = model, path
            return model

    def _load_through_inbox(self, model: str, name: str, path: str, inbox: Path) -> None:
        with _reading(name, path):
            PeftFolder(folder := find_adapter(path)).modules()
        with tempfile.TemporaryDirectory(dir=inbox) as copy:
            for file in (CONFIG_FILE, WEIGHTS_FILE):
                shutil.copyfile(folder / file, Path(copy, file))
            try:
                self._client.load_adapter(model, copy, replace=True)
            except RelayError as error:
                message = error.message.replace(copy, path).replace(model, name)
                raise type(error)(error.reason, message, "lora_request") from None


def _fields_of(request: Any) -> tuple[str, int, str]:
    name, number, path = (getattr(request, f"lora_{each}", None) for each in ("name", "int_id", "path"))
    if not (
        isinstance(name, str) and name and isinstance(number, int) and isinstance(path, str | os.PathLike)
    ):
        raise invalid(
            f"lora_request is {shown(request)}. It must be a LoRARequest(name, id, path).", "lora_request"
        )
    if (source := getattr(request, "lora_ckpt_source", "hf")) != "hf":
        raise invalid(
            f"lora_ckpt_source={shown(source)} is not supported. Save it with PEFT.", "lora_request"
        )
    return name, number, os.fspath(path)
