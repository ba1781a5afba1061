"""Validates requests and starts their jobs."""

from __future__ import annotations

import asyncio
import functools
import itertools
import secrets
import time
from collections.abc import Mapping, Sequence

from coordinator import limits
from coordinator.access import caller, calling_team
from coordinator.bad_input import bad_request, check_count, quoted, unknown_prefix
from coordinator.cluster.adapters import ADAPTERS
from coordinator.frontend.admission import FrontendCapacity, ReplySize, Reservation
from coordinator.frontend.grammar.cache import GrammarCache
from coordinator.frontend.offload import INLINE_SIZE, offload
from coordinator.frontend.output_processor import OutputProcessor, PromptOutput, TextRules
from coordinator.frontend.output_stream import OutputStream
from coordinator.frontend.prompts import (
    Prompt,
    PromptSource,
    after_prefix,
    check_token_ids,
    only_source,
    read_prompt,
    source_size,
)
from coordinator.frontend.sampling import apply_resume, choice_count, shared_spec, spec_for_prompt
from coordinator.frontend.tokenizer import ModelTokenizer
from coordinator.job import Job, JobRunner, Origin, outcome_of
from coordinator.live_requests import LiveRequests, Opening, RequestDirectory
from coordinator.snapshots import Snapshots
from coordinator.teams import team_of_salt, team_salt
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_common.settings.lora import MOST_NAME_CHARS
from kvrelay_common.tracing import COORDINATOR, Span, caller_traceparent, start_span
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import inference_pb2, lora_pb2, node_pb2

# A batch of prompts is submitted this many at a time, with a turn of the loop in between.
_SUBMITS_IN_TURN = 16
# Even an empty prompt takes as long to prepare as this many characters do.
_SIZE_OF_ANY_PROMPT = 32


class RequestProcessor:
    def __init__(
        self,
        tokenizer: ModelTokenizer,
        runner: JobRunner,
        model_names: str | Sequence[str],
        model_source: str,
        directory: RequestDirectory | None = None,
        settings: ClusterSettings | None = None,
        snapshots: Snapshots | None = None,
        first_number: int = 1,
    ) -> None:
        """Requests and jobs are numbered from `first_number`, which keeps those of front ends apart."""
        self._settings = settings or ClusterSettings()
        self._directory = directory or LiveRequests(self._settings.seed)
        self.snapshots = snapshots or Snapshots()
        self.tokenizer = tokenizer
        self.model_names = (model_names,) if isinstance(model_names, str) else (*dict.fromkeys(model_names),)
        # Requests may use any of the names, and replies give the first.
        self.model_name = self.model_names[0]
        self._runner = runner
        self._outputs = OutputProcessor(runner)
        self._numbers = itertools.count(first_number)
        self._model_source = model_source
        self._grammars = GrammarCache(tokenizer)
        self._capacity = FrontendCapacity()
        self._live: dict[int, OutputStream] = {}  # by number

    def model_info(self) -> inference_pb2.ModelInfo:
        return inference_pb2.ModelInfo(
            name=self.model_name,
            max_model_len=self._runner.max_model_len,
            vocab_size=self.tokenizer.vocab_size,
            eos_token_ids=self.tokenizer.eos_token_ids,
            source=self._model_source,
            tokenizer_source=self._settings.tokenizer,
            sampling_defaults=self.tokenizer.defaults.of_sampling(),
            adapters={name: adapter.path for name, adapter in self.adapters.items()},
        )

    @property
    def adapters(self) -> Mapping[str, lora_pb2.Adapter]:
        return self.snapshots.get(ADAPTERS) or {}

    def check_model(self, name: str | None) -> None:
        if name and name not in self.model_names and name not in self.adapters:
            served = ", ".join(map(repr, self.model_names))
            served += ", and the adapters that /v1/models lists" * bool(self.adapters)
            raise RelayError(
                Reason.UNKNOWN_MODEL,
                f"the model {quoted(name)} does not exist here. This cluster serves {served}.",
                "model",
            )

    def reply_name(self, stream: OutputStream) -> str:
        """The model that a reply names."""
        return stream.adapter.name if stream.adapter else self.model_name

    def _adapter_of(self, request: inference_pb2.GenerateRequest) -> lora_pb2.AdapterRef | None:
        """A resumed stream goes on with the adapter that it began with, whatever its name means now."""
        if request.model and request.resume.adapter_digest:
            return lora_pb2.AdapterRef(
                name=request.model[:MOST_NAME_CHARS], digest=request.resume.adapter_digest
            )
        self.check_model(request.model)
        adapter = self.adapters.get(request.model)
        return lora_pb2.AdapterRef(name=adapter.name, digest=adapter.digest) if adapter else None

    @property
    def live_requests(self) -> int:
        return len(self._live)

    async def cancel_own(self, request_id: str) -> bool:
        """Cancels the caller's request with this id, whichever front end has it."""
        return await self._directory.cancel_own(caller.get(), request_id)

    async def _cancel(self, number: int) -> bool:
        if (stream := self._live.get(number)) is None:
            return False
        was_running = not stream.outcome
        stream.cancel()
        return was_running

    async def start(
        self,
        request: inference_pb2.GenerateRequest,
        batch: Sequence[PromptSource] = (),
        timeout: float | None = None,
        is_streamed: bool = False,
        may_rename: bool = False,
    ) -> OutputStream:
        """Starts all of a request or none of it. `batch`, if given, replaces the request's prompt.

        With `may_rename`, a request whose id is taken gets another.
        """
        adapter = self._adapter_of(request)
        check_count("request_id", len(request.request_id), limits.MAX_REQUEST_ID_CHARS, "characters")
        request_id = request.request_id or secrets.token_hex(16)
        chat = request.chat if request.HasField("chat") else None
        sources = batch or [only_source(request.prompt, request.prompt_token_ids, chat)]
        span = start_span(COORDINATOR, "request", caller_traceparent.get())
        origin = Origin(next(self._numbers), request_id, span.traceparent, time.monotonic(), calling_team())
        on_close = functools.partial(self._forget, origin.number, span)
        stream = OutputStream(origin, self._outputs, Reservation(self._capacity), on_close)
        stream.adapter = adapter
        self._live[origin.number] = stream
        if timeout is not None:  # the time runs while a prompt is tokenized or a grammar compiled, too
            stream.fail_after(timeout, _timed_out(timeout))
        try:
            prompts = min(len(sources), limits.MAX_PROMPTS)
            opening = Opening(origin, caller.get(), may_rename, prompts, request.priority)
            opened = await self._directory.open(opening, self._cancel)
            stream.origin = origin._replace(request_id=opened.request_id)
            await self._submit(stream, request, sources, opened.seeds, is_streamed)
        except BaseException as error:
            if isinstance(error, Exception):
                stream.note_outcome(outcome_of(error) if isinstance(error, RelayError) else "internal_error")
            stream.close()
            raise
        return stream

    def _forget(self, number: int, span: Span, outcome: str) -> None:
        stream = self._live.pop(number)
        origin = stream.origin
        error = "" if outcome in ("finished", "cancelled") else outcome
        span.end(error, request_id=origin.request_id, model=self.reply_name(stream), outcome=outcome)
        self._directory.close(origin, outcome)

    async def prompt_ids(self, text: str, token_ids: Sequence[int], salt: str = "") -> list[int]:
        """The ids that a request with this text, or with these ids, would run."""
        source, limit = only_source(text, token_ids), self._max_model_len()
        if not source:
            raise _empty_prompt()
        prompt = await offload(
            source_size(source), lambda: read_prompt(self.tokenizer, source, None, limit, salt)
        )
        return list(prompt.token_ids[:])

    async def tokenize(self, source: PromptSource, add_special_tokens: bool | None) -> list[int]:
        limit, salt = limits.MAX_TOKENIZED_TOKENS, team_salt(calling_team(), "")
        try:
            prompt = await offload(
                source_size(source),
                lambda: read_prompt(self.tokenizer, source, add_special_tokens, limit, salt),
            )
        except RelayError as error:
            if error.reason is not Reason.TOO_LONG:
                raise
            raise RelayError(
                Reason.TOO_LARGE, f"the text has more than {limit} tokens. Send it in parts."
            ) from None
        return list(prompt.token_ids[:])

    async def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        check_count("tokens", len(token_ids), limits.MAX_TOKENIZED_TOKENS)

        def decode() -> str:
            check_token_ids("tokens", token_ids, self.tokenizer.vocab_size)
            return self.tokenizer.decode(token_ids, skip_special_tokens)

        return await offload(len(token_ids), decode)

    def _max_model_len(self) -> int:
        if not self._runner.max_model_len:
            raise RelayError(
                Reason.NOT_SERVING, "no node has joined yet. Try again when /health answers 200."
            )
        return self._runner.max_model_len

    async def _submit(
        self,
        stream: OutputStream,
        request: inference_pb2.GenerateRequest,
        sources: Sequence[PromptSource],
        seeds: Sequence[int],
        is_streamed: bool,
    ) -> None:
        has_default_limit = request.fit_max_tokens or not request.sampling.HasField("max_tokens")
        if resumes := request.HasField("resume"):
            apply_resume(request, self.tokenizer.vocab_size)
        sampling = request.sampling
        choices = choice_count(sampling)
        check_count("prompt", len(sources), limits.MAX_PROMPTS, "prompts")
        check_count(
            "prompt", len(sources) * choices, limits.MAX_CHOICES_OVER_PROMPTS, "choices (prompts times n)"
        )
        check_count("cache_salt", len(request.cache_salt), limits.MAX_CACHE_SALT_CHARS, "characters")
        shared = shared_spec(sampling, self.tokenizer)
        team, prefix = stream.origin.team, node_pb2.Prefix()
        if request.HasField("prefix_id"):
            prefix = await self._runner.prefix(request.prefix_id)
            if team_of_salt(prefix.cache_salt) != team:
                raise unknown_prefix(request.prefix_id)
        check_count(
            "prompt",
            len(sources) * len(prefix.token_ids),
            limits.MAX_PREFIX_TOKENS_OVER_PROMPTS,
            "tokens of prefix over all its prompts",
        )
        max_model_len = self._max_model_len()
        salt = team_salt(team, request.cache_salt)

        def prepare(source: PromptSource) -> tuple[Prompt, node_pb2.Prompt]:
            if stream.outcome:  # a thread cannot be interrupted, so it looks between prompts
                raise RelayError(Reason.REQUEST_CANCELLED, "the request was cancelled.")
            prompt = self._prepare_prompt(request, source, prefix.token_ids, max_model_len, salt)
            kv_salt = salt if request.cache_salt else prefix.cache_salt or salt
            if not self._settings.enable_prefix_caching:
                kv_salt = secrets.token_hex(16)  # only the prompt's own nodes and choices share its blocks
            return prompt, node_pb2.Prompt(
                token_ids=prompt.token_ids,
                cache_salt=kv_salt,
                priority=request.priority,
                adapter=stream.adapter,
            )

        size = sum(source_size(source) + len(prefix.token_ids) + _SIZE_OF_ANY_PROMPT for source in sources)
        preparing = offload(size, lambda: [prepare(source) for source in sources])
        prepared = await (preparing if size <= INLINE_SIZE else stream.run_stage(preparing))
        reply_format = stream.reply_format = prepared[0][0].reply_format

        reply_size = ReplySize(request, [len(each.token_ids) for each, _ in prepared], choices, is_streamed)
        # A max_tokens that cannot fit the context gets that error instead, further on.
        least = max(1, sampling.min_tokens) if has_default_limit else sampling.max_tokens
        reply_size.check(least if least < max_model_len else 0)
        stream.reservation.take_reply_bytes(reply_size.prompt_bytes)

        if sampling.HasField("constraint") or reply_format.tools:
            compiling = self._grammars.compile(sampling.constraint, reply_format, team)
            grammar = await stream.run_stage(compiling)
            shared.grammar = grammar.serialised
            if grammar.check is not None:
                stream.check_outputs(grammar.check, request.resume.answers)
        check_count(
            "prompt",
            len(sources) * shared.ByteSize(),
            limits.MAX_GRAMMAR_BYTES_OVER_PROMPTS,
            "bytes of grammar and token lists over all its prompts",
        )

        rules = TextRules(sampling, self.tokenizer, reply_format, bool(shared.grammar))
        jobs: list[Job] = []
        for place, (prompt, message) in enumerate(prepared):
            spec = spec_for_prompt(
                shared, request, self.tokenizer, len(prompt.token_ids), max_model_len, reply_size.most_tokens
            )
            spec.seed = sampling.seed if sampling.HasField("seed") else seeds[place]
            stream.spec = spec
            indices = range(place * choices, (place + 1) * choices)
            echo = (prompt.text or "") if sampling.echo else ""
            output = PromptOutput(stream, rules, message.token_ids, echo, indices)
            stream.prompts.append(output)
            resumed = {}
            if resumes:
                _check_same_prompt(request.resume, len(message.token_ids))
                spec.ClearField("prompt_logprobs")  # the client has them
                resumed = output.replay(request.resume, spec)
            job_id = next(self._numbers)
            jobs.append(Job(job_id, stream.origin, place, message, spec, choices, has_default_limit, resumed))
        for count, job in enumerate(jobs, start=1):
            stream.submit(job)
            if count % _SUBMITS_IN_TURN == 0:
                await asyncio.sleep(0)
        await stream.until_accepted()

    def _prepare_prompt(
        self,
        request: inference_pb2.GenerateRequest,
        source: PromptSource,
        prefix: Sequence[int],
        max_model_len: int,
        salt: str,
    ) -> Prompt:
        keep = _tokens_to_keep(request, max_model_len)
        add_special_tokens = request.add_special_tokens if request.HasField("add_special_tokens") else None
        limit = max_model_len if keep is None else limits.MAX_TOKENIZED_TOKENS
        prompt = read_prompt(self.tokenizer, source, add_special_tokens, limit, salt)
        if keep is not None and len(prompt.token_ids) > keep:
            prompt = Prompt(prompt.token_ids[-keep:], None, prompt.reply_format)
        if prefix:
            prompt = after_prefix(self.tokenizer, prefix, prompt)
        elif not source or not prompt.token_ids:
            raise _empty_prompt()
        if request.sampling.echo and prompt.text is None:
            return Prompt(prompt.token_ids, self.tokenizer.decode(prompt.token_ids), prompt.reply_format)
        return prompt


def _timed_out(seconds: float) -> RelayError:
    return RelayError(
        Reason.TIMED_OUT,
        f"the request did not finish within its timeout of {seconds:g} s. Raise it, or ask for fewer tokens.",
        "timeout",
    )


def _check_same_prompt(resume: inference_pb2.Resume, prompt_tokens: int) -> None:
    if prompt_tokens != resume.prompt_tokens:
        raise bad_request(
            f"the prompt has {prompt_tokens} tokens here, and had {resume.prompt_tokens} when the "
            "stream began. Send the same request, to a coordinator of the same model.",
            "resume.prompt_tokens",
        )


def _empty_prompt() -> RelayError:
    return bad_request("the prompt is empty. Send at least one token.", "prompt")


def _tokens_to_keep(request: inference_pb2.GenerateRequest, max_model_len: int) -> int | None:
    field = "truncate_prompt_tokens"
    if not request.HasField("truncate_prompt_tokens"):
        return None
    if request.HasField("prefix_id"):
        raise bad_request(f"{field} cannot be used with prefix_id, because it would cut the prefix.", field)
    if request.truncate_prompt_tokens == -1:
        return max(1, max_model_len - max(1, request.sampling.max_tokens))
    if request.truncate_prompt_tokens < 1:
        raise bad_request(f"{field} must be -1 or at least 1.", field)
    return request.truncate_prompt_tokens
