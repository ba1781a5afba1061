"""`LLM`: vLLM's interface, over an embedded cluster or a running one."""

from __future__ import annotations

import difflib
import functools
import itertools
import os
import random
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from kvrelay.adapters.vllm.outputs import RequestOutput, request_output
from kvrelay.adapters.vllm.sampling_params import SamplingParams
from kvrelay.api import llm as native
from kvrelay.api.errors import invalid, shown
from kvrelay.api.failover import Urls
from kvrelay.api.llm_arguments import LLMArguments
from kvrelay.api.prompts import Chat, Prompt
from kvrelay_common.settings import vllm_options
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.v1 import inference_pb2


class TextPrompt(TypedDict, total=False):
    prompt: str
    cache_salt: str


class TokensPrompt(TypedDict, total=False):
    prompt_token_ids: list[int]
    # It is only returned, as the output's `prompt`.
    prompt: str
    cache_salt: str


_Params = SamplingParams | Sequence[SamplingParams] | None
_Messages = Sequence[Mapping[str, Any]]
_TOKENIZATION_OPTIONS = ("add_special_tokens", "truncate_prompt_tokens")


class _Cluster(native.LLM):
    def _request(
        self, prompt: Prompt, params: Any, options: Mapping[str, Any]
    ) -> inference_pb2.GenerateRequest:
        request = super()._request(prompt, params, options)
        request.fit_max_tokens = True  # vLLM's offline interface ends an answer where the context ends
        return request


class LLM:
    """Starts a cluster for `model`, or joins the one at `url`.

    `arguments` are vLLM's engine arguments, and the flags of `kvrelay serve`, spelt with underscores.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        url: Urls | None = None,
        seed: int | None = 0,
        **arguments: Any,
    ) -> None:
        if not isinstance(seed, int | None):
            raise invalid(f"seed is {shown(seed)}. It must be a whole number.", "seed")
        self._llm = _Cluster(model, url=url, **_settings(arguments))
        self.url = self._llm.url
        # Drawn here, because the prompts of a batch may reach the coordinator in any order.
        self._seeds = random.Random(seed)
        self._request_ids = itertools.count()
        self._cache_salt = ""
        client = self._llm.client
        self._token_text = functools.cache(lambda token_id: client.detokenize([token_id]))

    def generate(
        self,
        prompts: Any,
        sampling_params: _Params = None,
        *,
        use_tqdm: object = True,
        lora_request: object = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: object = None,
    ) -> list[RequestOutput]:
        """A list in the prompts' order, even for one prompt. If a prompt fails, the rest are cancelled."""
        if mm_processor_kwargs:
            raise invalid("kvrelay serves text only. Leave mm_processor_kwargs out.", "mm_processor_kwargs")
        tokenization = dict(tokenization_kwargs or {})
        if unknown := tokenization.keys() - set(_TOKENIZATION_OPTIONS):
            raise invalid(
                f"tokenization_kwargs has {shown(min(unknown))}. Use {', '.join(_TOKENIZATION_OPTIONS)}.",
                "tokenization_kwargs",
            )
        given, _ = native.as_batch(prompts)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        each_params = native.for_each("sampling_params", sampling_params, len(given))
        priorities = native.for_each("priority", priority, len(given))
        sources, requests = [], []
        for prompt, params, own_priority in zip(given, each_params, priorities, strict=True):
            source, salt = _read_prompt(prompt)
            sources.append(source)
            requests.append(self._native_params(params, salt, {"priority": own_priority, **tokenization}))
        loras = native.for_each("lora_request", lora_request, len(given))
        results = self._llm.generate(sources, requests, bool(use_tqdm), lora_request=loras) if sources else []
        outputs = []
        for prompt, params, lora, result in zip(given, each_params, loras, results, strict=True):
            if isinstance(prompt, Chat):
                result.prompt = self._llm.client.detokenize(result.prompt_token_ids)
            elif isinstance(prompt, Mapping):
                result.prompt = prompt.get("prompt")
            outputs.append(request_output(str(next(self._request_ids)), result, params, self._token_text))
            outputs[-1].lora_request = lora
        return outputs

    def chat(
        self,
        messages: _Messages | Sequence[_Messages],
        sampling_params: _Params = None,
        use_tqdm: object = True,
        lora_request: object = None,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: object = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them."""
        if chat_template_content_format not in ("auto", "string"):
            raise invalid("a message's content is a string here. Leave chat_template_content_format out.")
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if is_batch else [messages]
        options: dict[str, Any] = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        prompts: list[Any]
        if chat_template is None:
            prompts = [
                Chat(each, **options, chat_template_kwargs=chat_template_kwargs) for each in conversations
            ]
        else:  # a coordinator runs no template from a request, so this one is rendered here
            options |= {**(chat_template_kwargs or {}), "chat_template": chat_template, "tokenize": False}
            prompts = [self.get_tokenizer().apply_chat_template(each, **options) for each in conversations]
            tokenization_kwargs = {"add_special_tokens": False, **(tokenization_kwargs or {})}
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
            tokenization_kwargs=tokenization_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
        )

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer. Its files must be reachable from here."""
        return self._llm.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without any uses: vLLM's defaults, changed by the model's generation_config.json."""
        defaults = self._llm.client.model_info()["sampling_defaults"]
        counts = {name: int(defaults[name]) for name in ("top_k", "max_tokens") if name in defaults}
        return SamplingParams(**defaults | counts)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Later calls share no KV with earlier ones. The old blocks go when their room is needed."""
        self._cache_salt = uuid.uuid4().hex
        return True

    def start_profile(self) -> None:
        self._llm.start_profile()

    def stop_profile(self) -> None:
        self._llm.stop_profile()

    def shutdown(self) -> None:
        """Stops the cluster if this LLM started it. Garbage collection and exit do so too."""
        self._llm.shutdown()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _native_params(self, params: object, salt: str, options: dict[str, Any]) -> Any:
        if not isinstance(params, SamplingParams):
            raise invalid(
                f"sampling_params is {shown(params)}. It must be a kvrelay.adapters.vllm.SamplingParams.",
                "sampling_params",
            )
        options["cache_salt"] = (
            uuid.uuid4().hex if params.skip_reading_prefix_cache else self._cache_salt + salt
        )
        if params.seed is None:
            options["seed"] = self._seeds.getrandbits(63)
        if options.get("truncate_prompt_tokens", params.truncate_prompt_tokens) == -1:
            options["truncate_prompt_tokens"] = self._longest_prompt
        return params.to_native().replace(**options)

    @functools.cached_property
    def _longest_prompt(self) -> int:
        return int(self._llm.client.model_info()["max_model_len"]) - 1


def _settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses all the arguments that cannot be honoured in one error."""
    own = {name: value for name, value in arguments.items() if name in ClusterSettings.model_fields}
    translated, refused = vllm_options.from_vllm({k: v for k, v in arguments.items() if k not in own})
    problems = []
    for name, alternative in refused.items():
        if alternative:
            problems.append(LLMArguments({}).reworded(vllm_options.refusal(name, name, alternative)))
        else:
            nearest = difflib.get_close_matches(name, [*ClusterSettings.model_fields, *vllm_options.NAMES], 1)
            problems.append(
                f"there is no argument {name!r}." + "".join(f" The nearest is {each!r}." for each in nearest)
            )
    if problems:
        raise invalid("\n".join(problems), next(iter(refused)))
    if own.get("hf_overrides") and "hf_overrides" in translated:
        own["hf_overrides"] = (translated["hf_overrides"], own["hf_overrides"])
    return translated | {name: value for name, value in own.items() if value is not None}


def _read_prompt(prompt: Any) -> tuple[Any, str]:
    """The prompt as kvrelay.LLM takes it, and its cache salt."""
    if not isinstance(prompt, Mapping):
        return prompt, ""
    given = {name: value for name, value in prompt.items() if value is not None and name != "type"}
    if given.pop("multi_modal_data", None) or "prompt_embeds" in given:
        raise invalid("kvrelay serves text only. Give a prompt as text or token ids.", "prompt")
    if "prompt_token_ids" in given:
        given.pop("prompt", None)
    salt = str(given.pop("cache_salt", ""))
    return given, salt
