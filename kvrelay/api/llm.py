"""`LLM`: TensorRT-LLM's interface, over an embedded cluster or a running one."""

from __future__ import annotations

import functools
import os
import tempfile
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kvrelay.api.client import Client
from kvrelay.api.engine_folders import refuse_built_engine, route_built_engine
from kvrelay.api.errors import invalid, shown
from kvrelay.api.failover import Urls
from kvrelay.api.llm_arguments import LLMArguments
from kvrelay.api.lora import AdapterLoader
from kvrelay.api.ordered_run import OrderedRun, PromptProgress
from kvrelay.api.pending import ChunkQueue, PendingOutput, StreamReaders
from kvrelay.api.prompts import Chat, Prompt, split_chat
from kvrelay.api.requests import generate_request
from kvrelay.api.results import RequestOutput
from kvrelay.api.sampling_params import SamplingParams
from kvrelay.launch.display import LoadingDisplay
from kvrelay.launch.embedded import EmbeddedCluster
from kvrelay_common.built_engines import is_built_engine
from kvrelay_common.model_overrides import model_folder
from kvrelay_common.settings.cluster import CLIENT_SETTINGS, SECRET_SETTINGS
from kvrelay_proto.errors import RelayError, StartupError
from kvrelay_proto.v1 import inference_pb2

# TensorRT-LLM's further arguments of generate, which may be passed as None.
_UNSUPPORTED_IN_GENERATE = (
    "prompt_adapter_request",
    "kv_cache_retention_config",
    "disaggregated_params",
    "scheduling_params",
)


class LLM:
    """Starts a cluster for `model`, or joins the one at `url`, which may name several coordinators.

    `arguments` are the flags of `kvrelay serve`, spelt with underscores, and TensorRT-LLM's own.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        tokenizer: object = None,
        *,
        url: Urls | None = None,
        engine_dir: str | os.PathLike[str] | None = None,
        **arguments: Any,
    ) -> None:
        if model is not None and engine_dir is not None:
            raise invalid("model and engine_dir name the same thing. Give one of them.", "engine_dir")
        self._open(engine_dir if model is None else model, url, LLMArguments(arguments), tokenizer)

    @classmethod
    def _for_adapter(
        cls, model: object, url: Urls | None, arguments: LLMArguments, needs_text: bool = True
    ) -> LLM:
        llm = cls.__new__(cls)
        llm._open(model, url, arguments, None, needs_text)
        return llm

    def _open(
        self,
        model: object,
        url: Urls | None,
        arguments: LLMArguments,
        tokenizer: object,
        needs_text: bool = True,
    ) -> None:
        if not isinstance(model, str | os.PathLike | None) or (model is None and url is None):
            raise invalid("give the model as a Hugging Face name or a folder, or a cluster's url.", "model")
        name = None if model is None else os.fspath(model)
        self._reuses_blocks = arguments.reuses_blocks
        self._cluster: EmbeddedCluster | None = None
        inherited = {
            each: os.environ.get(f"KVRELAY_{each.upper()}")
            for each in SECRET_SETTINGS - set(arguments.values)
        }
        self._settings = arguments.settings(model=name, **inherited)
        if name is not None and url is None and is_built_engine(Path(name).expanduser()):
            self._settings = route_built_engine(
                self._settings, tokenizer, needs_text and arguments.needs_text
            )
        elif name is not None:
            refuse_built_engine(name)
            if url is None and tokenizer is not None:
                self._settings = arguments.settings(model=name, tokenizer=_source_of(tokenizer), **inherited)
        self._inbox: tempfile.TemporaryDirectory[str] | None = None
        if url is None:
            if self._settings.enable_lora:
                self._inbox = tempfile.TemporaryDirectory(prefix="kvrelay-adapters-")
                allowed = (*self._settings.allowed_lora_dirs, self._inbox.name)
                self._settings = self._settings.replace(allowed_lora_dirs=allowed)
            try:
                with LoadingDisplay() as loading:
                    self._cluster = EmbeddedCluster(self._settings, loading)
            except StartupError as error:
                raise StartupError(arguments.reworded(str(error))) from None
        elif starters := [name for name in arguments.names() if name not in CLIENT_SETTINGS]:
            raise invalid(
                f"{', '.join(starters)} would start a cluster, and url names a running one. Leave one out.",
                "url",
            )
        urls = self._cluster.url if self._cluster else url or ""
        if self._cluster:
            self.client = Client._with_access(self._cluster.grpc_url, self._cluster.access)
        else:
            self.client = Client(urls, **self._settings.model_dump(include=set(CLIENT_SETTINGS)))
        self.url: str = ",".join(urls) if isinstance(urls, list | tuple) else str(urls)
        self._connection = self.client._connection
        self._readers = StreamReaders(self._connection)
        self._adapters = AdapterLoader(self.client, Path(self._inbox.name) if self._inbox else None)
        served = self.client.model_info()
        self._source: str = served["source"]
        self._tokenizer_source: str = served["tokenizer_source"] or self._source
        if url is None:
            return
        if name is not None and name != served["name"] and not _same_model(name, self._source):
            raise invalid(f"the cluster at {url} serves {served['name']!r}, not {name!r}.", "model")
        if tokenizer is not None:
            source = _source_of(tokenizer)
            if source != name and not _same_model(source, self._tokenizer_source):
                raise invalid(
                    f"tokenizer is {shown(source)}, but the cluster uses {self._tokenizer_source!r}. "
                    "Leave it out.",
                    "tokenizer",
                )

    def generate(
        self,
        inputs: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        **options: Any,
    ) -> Any:
        """One RequestOutput for one prompt, and a list of them, in order, for a list.

        `options` change fields of `sampling_params`. If a prompt fails, the rest are cancelled.
        """
        prompts, is_batch = as_batch(inputs)
        each_params = for_each("sampling_params", sampling_params, len(prompts))
        salts = for_each("cache_salt", options.pop("cache_salt", None), len(prompts))
        models = self._models_for(for_each("lora_request", options.pop("lora_request", None), len(prompts)))
        work = []
        for place, (prompt, params) in enumerate(zip(prompts, each_params, strict=True)):
            own = {"cache_salt": salts[place], "model": models[place]}
            try:
                work.append(
                    (place, self._request(prompt, params, options | {k: v for k, v in own.items() if v}))
                )
            except RelayError as error:
                raise _placed(error, place, is_batch) from None
        outputs: list[RequestOutput] = []
        with (
            PromptProgress(len(work), use_tqdm) as progress,
            OrderedRun(self._connection, work, on_finish=progress.count_one) as results,
        ):
            for place, result in results:
                if isinstance(result, RelayError):
                    raise _placed(result, place, is_batch)
                outputs.append(result)
        return outputs if is_batch else outputs[0]

    def generate_async(
        self,
        inputs: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        streaming: bool = False,
        **options: Any,
    ) -> PendingOutput:
        """Returns at once. Iterate the output, await it, or call its `result`, `aresult` or `abort`."""
        if model := self._models_for([options.pop("lora_request", None)])[0]:
            options["model"] = model
        request = self._request(inputs, sampling_params, options)
        self._connection.check_open()
        chunks = ChunkQueue(request)
        self._readers.submit(chunks)
        return PendingOutput(request, chunks, streaming, self)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        **options: Any,
    ) -> Any:
        """As `generate`, for one conversation or a list of them. `options` may also be fields of Chat."""
        chat, others = split_chat(messages, options)
        if isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple):
            chats = [split_chat(conversation, options)[0] for conversation in messages]
            return self.generate(chats, sampling_params, use_tqdm, **others)
        return self.generate(chat, sampling_params, use_tqdm, **others)

    def start_profile(self, pool: str | None = None, **options: Any) -> list[str]:
        """As Client.start_profile. The cluster needs `profiler_dir`, or a variable that names the folder."""
        return self.client.start_profile(pool, **options)

    def stop_profile(self, pool: str | None = None) -> list[dict[str, Any]]:
        """As Client.stop_profile."""
        return self.client.stop_profile(pool)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, as the cluster loads it. Its files must be reachable from here."""
        # First, or load_tokenizer would import it without torch, which the caller may go on to use.
        import transformers  # noqa: F401

        from kvrelay_common.tokenizer import load_tokenizer

        settings = self._settings.replace(model=self._source, tokenizer=self._tokenizer_source)
        tokenizer = load_tokenizer(model_folder(settings, weights=False))
        tokenizer.chat_template = settings.chat_template or tokenizer.chat_template
        return tokenizer

    def shutdown(self) -> None:
        """Cancels live requests, and stops the cluster if this LLM started it."""
        self.client.close()
        if self._cluster:
            self._cluster.close()
        if self._inbox:
            self._inbox.cleanup()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _models_for(self, lora_requests: Sequence[Any]) -> list[str | None]:
        """Loads each adapter that is not loaded yet. A request that a batch repeats counts once."""
        distinct = {id(each): each for each in lora_requests if each is not None}
        if distinct and self._cluster and not self._inbox:
            raise invalid("lora_request needs LoRA. Give the LLM enable_lora=True.", "lora_request")
        models = {key: self._adapters.model_for(each) for key, each in distinct.items()}
        return [models.get(id(each)) for each in lora_requests]

    def _request(
        self, prompt: Prompt, params: Any, options: Mapping[str, Any]
    ) -> inference_pb2.GenerateRequest:
        asked = {k: v for k, v in options.items() if v is not None or k not in _UNSUPPORTED_IN_GENERATE}
        request = generate_request(prompt, params, asked)
        if not self._reuses_blocks:
            request.cache_salt = uuid.uuid4().hex
        return request


def as_batch(inputs: Any) -> tuple[list[Any], bool]:
    if hasattr(inputs, "tolist"):
        inputs = inputs.tolist()
    if isinstance(inputs, str | bytes | Mapping | Chat) or not isinstance(inputs, Iterable):
        return [inputs], False
    items = list(inputs)
    is_one_prompt = bool(items) and hasattr(items[0], "__index__") and not getattr(items[0], "ndim", 0)
    return ([items], False) if is_one_prompt else (items, True)


def for_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise invalid(f"{name} has {len(value)} items for {count} prompts. Give one, or one for each.", name)
    return value


def _placed(error: RelayError, place: int, is_batch: bool) -> RelayError:
    return type(error)(error.reason, f"prompt {place}: {error.message}", error.field) if is_batch else error


def _same_model(first: str, second: str) -> bool:
    return first == second or Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def _source_of(tokenizer: object) -> str:
    source = getattr(tokenizer, "name_or_path", tokenizer)
    if not isinstance(source, str | Path) or not source:
        raise invalid(f"tokenizer is {shown(source)}. Give a Hugging Face name or a folder.", "tokenizer")
    return str(source)
