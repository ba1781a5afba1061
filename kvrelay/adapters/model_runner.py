"""TensorRT-LLM's ModelRunnerCpp and ModelRunner, over a kvrelay cluster. See docs/reference/runners.md."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from kvrelay.adapters.runner_batch import Batch
from kvrelay.adapters.runner_sampling import SamplingConfig, plan_prompts
from kvrelay.api.errors import InvalidInputError, invalid, shown
from kvrelay.api.llm import LLM
from kvrelay.api.llm_arguments import LLMArguments
from kvrelay.api.lora import LoRARequest, largest_rank
from kvrelay.api.prompts import token_ids_of
from kvrelay.api.sampling_params import asks_nothing
from kvrelay_common.client_access import FilePath
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import Reason

__all__ = ["ModelRunner", "ModelRunnerCpp", "SamplingConfig"]

_AnyRunner = TypeVar("_AnyRunner", bound="_Runner")

# Arguments of from_dir that tune TensorRT's engine, and cannot change the output.
_WITHOUT_EFFECT = (
    *("debug_mode", "gpu_weights_percent", "stream", "use_gpu_direct_storage"),
    *("enable_chunked_context", "multi_block_mode", "use_runtime_defaults"),
    *("enable_context_fmha_fp32_acc", "is_orchestrator_mode", "mm_embedding_offloading"),
    "fail_fast_on_attention_window_too_large",
)
# Not supported, with the values besides None at which they ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "rank": (0,),
    "lora_ckpt_source": ("hf",),
    "max_beam_width": (1,),
    "sink_token_length": (0,),
    "device_ids": ([0],),
    **dict.fromkeys(("is_enc_dec", "gather_generation_logits", "use_variable_beam_width_search"), (False,)),
    **dict.fromkeys(("max_attention_window_size", "cross_kv_cache_fraction", "logits_processor_map"), ()),
    **dict.fromkeys(("medusa_choices", "lookahead_config", "eagle_choices", "eagle_posterior_threshold"), ()),
    "eagle_use_dynamic_tree": (False,),
    "eagle_dynamic_tree_max_top_k": (),
}
_NO_LORA = "-1"
_SPELLINGS = {
    "max_model_len": "max_input_len + max_output_len",
    "kv_tokens": "max_tokens_in_paged_kv_cache",
    "gpu_memory_utilization": "kv_cache_free_gpu_memory_fraction",
}


class _OverLimitError(InvalidInputError, RuntimeError):
    """TensorRT-LLM raises RuntimeError for these."""


class _Runner:
    _DEFAULTS: ClassVar[Mapping[str, Any]]

    max_beam_width = 1
    gather_context_logits = False
    gather_generation_logits = False

    def __init__(
        self, llm: LLM, max_batch_size: int | None, max_input_len: int | None, max_output_len: int | None
    ) -> None:
        self.llm = llm
        self._lora_models: dict[str, str | None] = {_NO_LORA: None}  # by uid
        model = llm.client.model_info()
        self._eos_token_ids: list[int] = model["eos_token_ids"]
        self.vocab_size = self.vocab_size_padded = model["vocab_size"]
        self.max_batch_size = max_batch_size
        self.max_input_len: int = max_input_len or model["max_model_len"] - 1
        self.max_seq_len: int = model["max_model_len"]
        if max_output_len:
            self.max_seq_len = min(self.max_seq_len, self.max_input_len + max_output_len)
        self.max_sequence_length = self.max_seq_len

    @classmethod
    def from_dir(
        cls: type[_AnyRunner],
        engine_dir: str | os.PathLike[str] | None = None,
        *,
        lora_dir: Sequence[FilePath] | FilePath | None = None,
        max_batch_size: int | None = None,
        max_input_len: int | None = None,
        max_output_len: int | None = None,
        kv_cache_free_gpu_memory_fraction: float | None = None,
        max_tokens_in_paged_kv_cache: int | None = None,
        kv_cache_enable_block_reuse: bool | None = None,
        cuda_graph_mode: bool | None = None,
        url: str | None = None,
        **arguments: Any,
    ) -> _AnyRunner:
        """`engine_dir` is a built engine or a Hugging Face model. With `url`, the runner joins that cluster.

        `arguments` are TensorRT-LLM's others, and the flags of `kvrelay serve` spelt with underscores.
        """
        settings = cls._settings_among(arguments)
        limits = {
            "max_batch_size": max_batch_size,
            "max_input_len": max_input_len,
            "max_output_len": max_output_len,
        }
        for name, limit in limits.items():
            if limit is not None and (not isinstance(limit, int) or limit < 1):
                raise invalid(f"{name} is {shown(limit)}. It must be a whole number of at least 1.", name)
        spellings = {setting: name for setting, name in _SPELLINGS.items() if setting not in settings}
        adapters = _lora_paths(lora_dir)
        if adapters and url is None:
            settings = {"enable_lora": True, "max_lora_rank": largest_rank(adapters), **settings}
        if url is None:
            settings = {
                "max_model_len": max_input_len + max_output_len if max_input_len and max_output_len else None,
                "enforce_eager": cuda_graph_mode is False,
                "kv_cache_config": {
                    "max_tokens": max_tokens_in_paged_kv_cache,
                    "free_gpu_memory_fraction": kv_cache_free_gpu_memory_fraction,
                },
                **settings,
            }
        settings.setdefault("kv_cache_config", {})["enable_block_reuse"] = kv_cache_enable_block_reuse
        llm = LLM._for_adapter(engine_dir, url, LLMArguments(settings, spellings), needs_text=False)
        runner = cls(llm, **limits)
        try:
            runner._load_adapters(adapters)
        except BaseException:
            runner.shutdown()
            raise
        return runner

    def generate(
        self,
        batch_input_ids: Any,
        *,
        sampling_config: SamplingConfig | None = None,
        lora_uids: Sequence[str | int] | None = None,
        streaming: bool = False,
        **arguments: Any,
    ) -> Any:
        """An int32 tensor [batch, sequences, length]: each prompt, its output, then `end_id` as padding.

        With `return_dict` it is the "output_ids" of a dict. With `streaming`, these are yielded as they grow.
        """
        if not isinstance(sampling_config, SamplingConfig | None):
            raise invalid("sampling_config must be a kvrelay.adapters.model_runner.SamplingConfig.")
        given = {name: value for name, value in arguments.items() if value is not None}
        asked = {**(vars(sampling_config) if sampling_config else self._DEFAULTS), **given}
        prompts = _prompts(batch_input_ids)
        if lora_uids is not None:
            asked["model"] = self._models_of(lora_uids, len(prompts))
        plans = plan_prompts(prompts, asked)
        longest, params = max(map(len, prompts)), plans[0].params
        new_tokens = params.max_tokens or 0
        self._check_limits(len(prompts), longest, new_tokens)
        end_ids = self._eos_token_ids if params.end_id is None else [params.end_id]
        padded_length = self._padded_length(longest + new_tokens)

        def results() -> Iterator[Any]:
            batch = Batch(self.llm, plans, end_ids, end_ids[0] if end_ids else params.pad_id or 0)
            with contextlib.closing(batch.steps()) as steps:
                for _ in steps:
                    if streaming:
                        yield batch.tensors(padded_length, asked)
            if not streaming:
                yield batch.tensors(padded_length, asked)

        return results() if streaming else next(results())

    def shutdown(self) -> None:
        self.llm.shutdown()

    def __enter__(self: _AnyRunner) -> _AnyRunner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _padded_length(self, longest_sequence: int) -> int:
        return longest_sequence

    def _load_adapters(self, paths: list[str]) -> None:
        """Their uids count from "0". A name follows from its path, so runners that share a cluster agree."""
        names = (f"lora-{zlib.crc32(os.fsencode(os.path.realpath(path))):08x}" for path in paths)
        requests = [LoRARequest(name, uid, paths[uid]) for uid, name in enumerate(names)]
        self._lora_models |= {str(uid): model for uid, model in enumerate(self.llm._models_for(requests))}

    def _models_of(self, lora_uids: Any, prompts: int) -> list[str | None]:
        if not isinstance(lora_uids, list | tuple) or len(lora_uids) != prompts:
            raise invalid(
                f"lora_uids is {shown(lora_uids)}. Give a list with one for each prompt.", "lora_uids"
            )
        for uid in map(str, lora_uids):
            if uid not in self._lora_models:
                raise invalid(
                    f"lora_uids has {shown(uid)}. Choose from {', '.join(self._lora_models)}: each is a "
                    f"place in from_dir's lora_dir, and {_NO_LORA} is the base model.",
                    "lora_uids",
                )
        return [self._lora_models[str(uid)] for uid in lora_uids]

    @classmethod
    def _settings_among(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        settings = {name: value for name, value in arguments.items() if name in ClusterSettings.model_fields}
        for name, value in arguments.items():
            if name in settings or name in _WITHOUT_EFFECT:
                continue
            if name not in _NEUTRAL:
                own = inspect.signature(cls.from_dir).parameters
                known = [*own, *_WITHOUT_EFFECT, *_NEUTRAL, *ClusterSettings.model_fields]
                (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
                raise TypeError(
                    f"from_dir() has no argument {name!r}. Leave it out; the nearest is {nearest!r}."
                )
            if not asks_nothing(value, _NEUTRAL[name]):
                fix = "Run one process, with rank=0." if name == "rank" else "Leave it out."
                raise invalid(f"{name}={shown(value)} is not supported. {fix}", name)
        return settings

    def _check_limits(self, batch_size: int, longest: int, new_tokens: int) -> None:
        for what, amount, name, limit in (
            ("the batch has {} prompts", batch_size, "max_batch_size", self.max_batch_size),
            ("the longest prompt has {} tokens", longest, "max_input_len", self.max_input_len),
            (
                "the longest prompt and max_new_tokens make {}",
                longest + new_tokens,
                "max_seq_len",
                self.max_seq_len,
            ),
        ):
            if limit is not None and amount > limit:
                message = (
                    f"{what.format(amount)}, which exceeds the runner's {name} of {limit}. Ask for less."
                )
                raise _OverLimitError(Reason.TOO_LONG, message)


class ModelRunnerCpp(_Runner):
    """Generates one token unless told otherwise, and pads each sequence to `max_seq_len`."""

    _DEFAULTS: ClassVar[Mapping[str, Any]] = {"max_new_tokens": 1}

    def _padded_length(self, longest_sequence: int) -> int:
        return self.max_seq_len


class ModelRunner(_Runner):
    """Has SamplingConfig's defaults, and pads each sequence to the longest prompt plus `max_new_tokens`."""

    _DEFAULTS: ClassVar[Mapping[str, Any]] = vars(SamplingConfig(None, None))


def _lora_paths(lora_dir: Any) -> list[str]:
    paths = lora_dir if isinstance(lora_dir, list | tuple) else [lora_dir] if lora_dir else []
    if not all(isinstance(each, str | os.PathLike) for each in paths):
        raise invalid(f"lora_dir is {shown(lora_dir)}. It must be a list of folders.", "lora_dir")
    return list(map(os.fspath, paths))


def _prompts(batch_input_ids: Any) -> list[list[int]]:
    rows = batch_input_ids.tolist() if hasattr(batch_input_ids, "tolist") else batch_input_ids
    if not isinstance(rows, list | tuple) or not rows or isinstance(rows[0], int | str):
        raise invalid(
            "batch_input_ids must be a list of 1-D tensors of token ids, or a 2-D tensor. "
            "Put a single prompt in a list.",
            "batch_input_ids",
        )
    # Older programs give each prompt as [1, length].
    return [token_ids_of(row[0] if getattr(row, "shape", ())[:-1] == (1,) else row) for row in rows]
