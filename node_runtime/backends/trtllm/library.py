"""Every call into TensorRT-LLM."""

from __future__ import annotations

import dataclasses
import importlib
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgpack

from kvrelay_proto.errors import NodeFault, Reason, RelayError, StartupError
from node_runtime.backends.trtllm.arguments import Limits, llm_arguments
from node_runtime.backends.trtllm.model import TrtllmModel
from node_runtime.settings import EngineSettings

# In the first candidates for 1.2.0, get_stats returns only once the steps pause. 1.3 runs no engine.
_RELEASES = re.compile(r"1\.2\.[1-9]")
_STATS_SECONDS = 0.05
# The library drops its end token from the output, and the coordinator needs it. So no token is the end
# token, and each of ours is a stop token that is kept.
_FIXED_SAMPLING = {"end_id": -1, "pad_id": 0, "include_stop_str_in_output": True, "detokenize": False}
_INSTALL = (
    "Set up an environment as docs/guides/tensorrt-llm.md shows, "
    'and run this in kvrelay\'s checkout: pip install ".[trtllm]"'
)


class Run:
    """One request in the library. The library accumulates its output, and this returns the new part."""

    def __init__(self, library: Library, result: Any) -> None:
        self._library = library
        self._result = result
        self._given = 0
        library.live.add(self)

    @property
    def finished(self) -> bool:
        return bool(self._result.finished)

    @property
    def cached_tokens(self) -> int:
        return int(self._result.cached_tokens)

    @property
    def kv_bytes(self) -> int:
        """What a generation_only run has fetched."""
        metrics = self._result.outputs[0].request_perf_metrics
        return int(metrics.timing_metrics.kv_cache_size) if metrics else 0

    @property
    def state(self) -> bytes | None:
        """What a finished context_only run hands off. After a stop it has kept no KV, and gives None."""
        output = self._result.outputs[0]
        params = output.disaggregated_params
        if output.finish_reason not in ("length", "not_finished") or not params or not params.opaque_state:
            return None
        # Releases add fields, so whichever are set are passed on.
        fields = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
        return msgpack.packb({name: value for name, value in fields.items() if value is not None})

    async def next_tokens(self) -> list[int]:
        """Waits for the next response. Call only while not finished."""
        try:
            await anext(self._result)
        except Exception as error:
            raise self._library.translated(error) from None
        self._library.progress += 1
        output = self._result.outputs[0]
        if output.finish_reason in ("cancelled", "timeout"):
            raise RelayError(Reason.INTERNAL_ERROR, f"TensorRT-LLM ended the request: {output.finish_reason}")
        tokens, self._given = output.token_ids[self._given :], len(output.token_ids)
        return tokens

    def close(self) -> None:
        """Aborts what is left. A request that was still queued gets no last response, so none is awaited."""
        self._library.live.discard(self)
        if not self.finished:
            try:
                self._result.abort()
            except Exception as error:
                self._library.translated(error)


class Library:
    """Create it on a thread, because that takes minutes. Use `submit` and each Run on the event loop."""

    def __init__(
        self,
        model: TrtllmModel,
        limits: Limits,
        settings: EngineSettings,
        role: str,
        progress: Callable[[str], object],
    ) -> None:
        self.live: set[Run] = set()
        self.progress = 0  # grows while the library makes progress
        self.on_fault: Callable[[NodeFault], object] = lambda fault: None
        os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")
        _select_gpu(settings.device)
        progress("importing TensorRT-LLM")
        self.version = usable_release()
        self._api = _imported("tensorrt_llm.llmapi")
        llm_type = _imported("tensorrt_llm._tensorrt_engine").LLM if model.build else self._api.LLM
        arguments = llm_arguments(self._api, model, limits, settings, role)
        progress("loading the model into TensorRT-LLM")
        try:
            self._llm = llm_type(**arguments)
        except Exception as error:
            raise StartupError(f"TensorRT-LLM cannot load {model.path}: {_cause(error)}") from None

    def submit(self, tokens: Iterable[int], salt: str, sampling: dict[str, Any], **options: Any) -> Run:
        """Prefills and generates here."""
        try:
            # Always a new SamplingParams: the library overwrites max_tokens in the one that it is given.
            params = self._api.SamplingParams(**_FIXED_SAMPLING, **sampling)
            options = {"streaming": True, "cache_salt": salt or None, **options}
            return Run(self, self._llm.generate_async(list(tokens), params, **options))
        except ValueError as error:
            raise RelayError(Reason.BAD_REQUEST, f"TensorRT-LLM refused the request: {error}") from None
        except Exception as error:
            raise self.translated(error) from None

    def submit_context(self, tokens: Iterable[int], salt: str, sampling: dict[str, Any]) -> Run:
        """Prefills, samples one token, and keeps the KV until it is fetched or the transfer times out."""
        params = self._api.DisaggregatedParams(request_type="context_only")
        return self.submit(tokens, salt, sampling, streaming=False, disaggregated_params=params)

    def submit_generation(
        self, tokens: Iterable[int], salt: str, sampling: dict[str, Any], state: bytes
    ) -> Run:
        """Fetches a context_only run's KV and goes on from it. The output repeats that run's token."""
        try:
            fields = msgpack.unpackb(state) | {"request_type": "generation_only"}
            params = self._api.DisaggregatedParams(**fields)
        except (TypeError, ValueError) as error:
            raise RelayError(Reason.LINK_FAILED, f"the hand-off state cannot be read: {error}") from None
        sampling = sampling | {"return_perf_metrics": True}  # for the bytes fetched
        return self.submit(tokens, salt, sampling, disaggregated_params=params)

    async def touch(self, tokens: Iterable[int], salt: str = "", priority: int | None = None) -> None:
        """Computes tokens into the cache. Among unused blocks, low priorities are evicted first."""
        retention = None
        if priority is not None:
            config = self._api.KvCacheRetentionConfig
            # The binding's default for directory is None, which its own type refuses.
            retention = config([config.TokenRangeRetentionConfig(0, None, priority)], directory="")
        run = self.submit(tokens, salt, {"max_tokens": 1, "top_k": 1}, kv_cache_retention_config=retention)
        try:
            while not run.finished:
                await run.next_tokens()
        finally:
            run.close()

    def read_blocks(self) -> tuple[int, int] | None:
        """Blocks briefly. The pool's size and the blocks in use, or None if no new step has run."""
        for iteration in reversed(self._llm.get_stats(timeout=_STATS_SECONDS)):
            if pool := iteration.get("kvCacheStats"):
                return pool["maxNumBlocks"], pool["usedNumBlocks"]
        return None

    def translated(self, error: Exception) -> RelayError:
        """After any error but a RequestError, the library has shut itself down."""
        if isinstance(error, self._api.RequestError):
            return RelayError(Reason.INTERNAL_ERROR, f"TensorRT-LLM failed the request: {_cause(error)}")
        fault = NodeFault(f"TensorRT-LLM has stopped: {_cause(error)}")
        self.on_fault(fault)
        return RelayError(Reason.NOT_SERVING, str(fault))

    def shutdown(self) -> None:
        self._llm.shutdown()


def usable_release() -> str:
    """Imports the library. Raises StartupError if that fails, or if it is a release that cannot be used."""
    release: str = _imported("tensorrt_llm").__version__
    if not _RELEASES.match(release):
        raise StartupError(
            f"--backend trtllm needs TensorRT-LLM 1.2.1 or a later 1.2, not {release}. {_INSTALL}"
        )
    return release


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:  # without its CUDA or MPI libraries, it raises all kinds
        raise StartupError(f"TensorRT-LLM cannot be imported ({_cause(error)}). {_INSTALL}") from None


def _select_gpu(device: str) -> None:
    """The library takes the first visible GPU."""
    if index := int(device.partition(":")[2] or 0):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index].strip() if visible else str(index)


def _cause(error: BaseException) -> str:
    """The library wraps its worker process's error in one that gives no detail."""
    error = error.__cause__ or error
    return str(error).strip().partition("\n")[0] or type(error).__name__
