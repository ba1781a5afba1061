"""Ascend's PARunner, over a kvrelay cluster. docs/reference/runners.md lists the differences."""

from __future__ import annotations

import operator
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from kvrelay.adapters.torchrun import TorchrunGroup, check_ranks
from kvrelay.api.errors import invalid, shown
from kvrelay.api.llm import LLM
from kvrelay.api.llm_arguments import LLMArguments
from kvrelay.api.lora import largest_rank
from kvrelay.api.prompts import Chat, Prompt, token_ids_of
from kvrelay.api.sampling_params import SamplingParams, asks_nothing
from kvrelay.launch.placement import usable_gpus
from kvrelay_common.settings.cluster import CLIENT_SETTINGS

_SPELLINGS = {
    "max_num_seqs": "max_batch_size",
    "max_model_len": "max_position_embeddings",
    "max_num_batched_tokens": "max_prefill_tokens",
    "lora_modules": "lora_adapter",
}
# run_pa.py passes its whole command line to the constructor, which reads none of these.
_FOR_INFER = ("input_texts", "input_ids", "input_file", "input_dict", "ignore_eos", "is_chat_model")
_WITHOUT_EFFECT = ("max_prefill_batch_size", "load_tokenizer", "enable_atb_torch", "is_flash_model")
_UNSUPPORTED = ("chat_template", "is_embedding_model", "kw_args")


class PARunner:
    """Starts a cluster for `model_path`, or joins the one at `url`. `settings` are those of `LLM`.

    Under torchrun, rank 0 starts a node of `world_size` ranks, and every rank gets its outputs.
    """

    def __init__(
        self,
        *,
        model_path: str | os.PathLike[str] | None = None,
        rank: int = 0,
        local_rank: int = 0,
        world_size: int = 1,
        max_batch_size: int = 1,
        max_input_length: int = 1024,
        max_output_length: int = 20,
        max_position_embeddings: int | None = None,
        max_prefill_tokens: int = -1,
        block_size: int = 128,
        is_bf16: bool | None = None,
        use_refactor: bool = True,
        lora_adapter: str | Mapping[str, str] | None = None,
        url: str | None = None,
        **settings: Any,
    ) -> None:
        check_ranks(rank, local_rank, world_size)
        self.model_path = model_path
        self.rank, self.local_rank, self.world_size = rank, local_rank, world_size
        self.max_batch_size = _positive("max_batch_size", max_batch_size)
        self.max_input_length = _positive("max_input_length", max_input_length)
        self.max_output_length = _positive("max_output_length", max_output_length)
        self.max_position_embeddings = max_position_embeddings
        self.max_prefill_tokens = max_prefill_tokens
        self.block_size = block_size

        settings = _lora_arguments(lora_adapter) | _llm_arguments(settings)
        if url is None:
            settings = {
                "max_num_seqs": max_batch_size,
                "max_model_len": max_position_embeddings,
                # Prompts are computed in chunks, so a step need not hold a whole batch of them.
                "max_num_batched_tokens": None if max_prefill_tokens == -1 else max_prefill_tokens,
                "block_size": block_size,
                "dtype": _dtype(is_bf16, settings),
                **(_one_node(world_size, settings) if world_size > 1 else {}),
                **settings,
            }
        spellings = _SPELLINGS | ({"tensor_parallel_size": "world_size"} if world_size > 1 else {})
        self._job = TorchrunGroup(rank, world_size)
        self._connect(url, LLMArguments(settings, spellings))

    def _connect(self, url: str | None, arguments: LLMArguments) -> None:
        def start() -> str:
            self.llm = LLM._for_adapter(self.model_path, url, arguments)
            return self.llm.url

        cluster_url = self._job.on_rank_zero("start", start)
        if self.rank:
            keys = {name: arguments.values.get(name) for name in CLIENT_SETTINGS}
            self.llm = LLM._for_adapter(None, url or cluster_url, LLMArguments(keys))
        self._job.on_rank_zero("joined", lambda: None)  # or rank 0 could stop the cluster before that

    @property
    def tokenizer(self) -> Any:
        return self.llm.tokenizer

    def warm_up(self) -> None:
        """Runs one prompt of `max_input_length` tokens. The nodes allocated their pools as they started."""
        self._job.on_rank_zero("warm_up", self._warm_up)

    def _warm_up(self) -> None:
        context = self.llm.client.model_info()["max_model_len"]
        length = max(1, min(self.max_input_length, context - 2))
        self.llm.generate([1] * length, use_tqdm=False, max_tokens=min(2, context - 1), ignore_eos=True)

    def infer(
        self,
        input_texts: Any = None,
        batch_size: int = 1,
        max_output_length: int | None = None,
        ignore_eos: bool = False,
        input_ids: Any = None,
        *,
        inputs: Any = None,
        is_chat_model: bool = False,
        skip_special_tokens: bool = False,
    ) -> tuple[list[str], list[tuple[int, int]], float]:
        """Greedy texts, `(index, tokens generated up to and including it)` for each, and the seconds taken.

        One input is run `batch_size` times; several are run once each. `input_ids` come before texts.
        """
        if isinstance(input_ids, bool):  # later releases have is_chat_model in this position
            is_chat_model, input_ids = input_ids, None
        listed = next(filter(None, map(_as_list, (input_ids, inputs, input_texts))), None)
        if listed is None:
            raise invalid("there is no input. Give input_texts or input_ids.", "input_texts")
        prompts = [_prompt(each, is_chat_model) for each in listed]
        models = list(map(_adapter_of, listed))
        if len(prompts) == 1:
            prompts *= _positive("batch_size", batch_size)
            models *= len(prompts)
        length = self.max_output_length if max_output_length is None else max_output_length
        params = SamplingParams(
            max_tokens=_positive("max_output_length", length),
            ignore_eos=ignore_eos,
            skip_special_tokens=skip_special_tokens,
            include_stop_str_in_output=True,
        )
        each_params = [params.replace(model=model) for model in models]
        call = prompts, models, params.max_tokens, bool(ignore_eos), bool(skip_special_tokens)
        texts, token_nums, seconds = self._job.on_rank_zero(
            call, lambda: self._generate(prompts, each_params)
        )
        return texts, [(index, total) for index, total in token_nums], seconds

    def _generate(
        self, prompts: list[Prompt], params: list[SamplingParams]
    ) -> tuple[list[str], list[tuple[int, int]], float]:
        started = time.perf_counter()
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - started
        token_nums, total = [], 0
        for index, output in enumerate(outputs):
            total += output.outputs[0].length
            token_nums.append((index, total))
        return [output.text for output in outputs], token_nums, seconds

    def shutdown(self) -> None:
        self._job.close()
        self.llm.shutdown()

    def __enter__(self) -> PARunner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def _positive(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise invalid(f"{name} is {shown(value)}. It must be a whole number of at least 1.", name)
    return operator.index(value)


def _one_node(world_size: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The job's own devices, unless more nodes are asked for."""
    if settings.get("tensor_parallel_size", world_size) != world_size:
        raise invalid(
            "world_size and tensor_parallel_size differ. Leave tensor_parallel_size out.", "world_size"
        )
    return {"tensor_parallel_size": world_size, "prompt_nodes": 0, "decode_nodes": 1}


def _llm_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    for name in _UNSUPPORTED:
        if not asks_nothing(given.get(name), (False, "")):
            raise invalid(f"{name} is not supported. Leave it out.", name)
    return {k: v for k, v in given.items() if k not in (*_FOR_INFER, *_WITHOUT_EFFECT, *_UNSUPPORTED)}


def _lora_arguments(lora_adapter: object) -> dict[str, Any]:
    """It has the adapters' folders by name, as a dict or as JSON."""
    if not lora_adapter:
        return {}
    modules = LLMArguments({"lora_modules": lora_adapter}, _SPELLINGS).settings().lora_modules
    rank = largest_rank(list(modules.values())) if modules else None
    return {"enable_lora": True, "lora_modules": modules, "max_lora_rank": rank}


def _dtype(is_bf16: bool | None, settings: Mapping[str, Any]) -> str | None:
    if is_bf16 is None:
        return None
    if is_bf16:
        return "bfloat16"
    # Most CPUs have no float16 arithmetic.
    return "float16" if usable_gpus(LLMArguments(settings).settings()) else "float32"


def _as_list(inputs: Any) -> list[Any]:
    """One text or one sequence of ids is a batch of one."""
    inputs = inputs.tolist() if hasattr(inputs, "tolist") else inputs
    if inputs is None:
        return []
    if isinstance(inputs, str) or not isinstance(inputs, Sequence) or (inputs and isinstance(inputs[0], int)):
        return [inputs]
    return list(inputs)


def _adapter_of(given: Any) -> Any:
    name = given.get("adapter") if isinstance(given, Mapping) else None
    return None if name == "base" else name


def _prompt(given: Any, is_chat_model: bool) -> Prompt:
    if isinstance(given, Mapping):
        given = given.get("prompt")
    if isinstance(given, str):
        return Chat([{"role": "user", "content": given}]) if is_chat_model else given
    if isinstance(given, list) and given and isinstance(given[0], Mapping):
        return Chat(given)
    return token_ids_of(given[0] if getattr(given, "shape", ())[:-1] == (1,) else given)
