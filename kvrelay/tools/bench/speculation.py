"""Speculative decoding against plain decoding, on one node's engine in this process.

Real weights answer real prompts. Random weights say nothing about acceptance, so there the drafter runs and
the verifier is made to accept its drafts at a given rate, which measures what steps cost.
"""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import json
import math
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from decode_node.policy import DecodePolicy
from kvrelay.launch.placement import device_name, engine_settings
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.bench.speculation_prompts import PROMPTS
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay_common.model_overrides import model_folder
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_common.settings.speculation import MOST_DRAFTS
from kvrelay_common.tokenizer import load_tokenizer
from kvrelay_proto.v1 import node_pb2
from node_runtime.engine.core import Engine
from node_runtime.engine.sessions import Request
from node_runtime.models.drafters.mtp import mtp_names
from node_runtime.models.registry import FusedArchitecture, resolve_architecture
from node_runtime.scheduler.draft_lengths import MOST_VERIFIED
from node_runtime.scheduler.sequence import Purpose
from node_runtime.scheduler.sequence import Sequence as Stream
from node_runtime.scheduler.speculation import Speculator
from node_runtime.step_costs.cost_estimator import StepCostEstimator
from node_runtime.worker.cost_probe import probe_costs
from node_runtime.worker.hardware_info import describe_hardware
from node_runtime.worker.model_runner import ModelRunner

_SESSION = _EPOCH = 1
_ANSWER_TOKENS = 160
# A run is timed once every stream has so many tokens, by when the draft lengths have settled.
_SETTLING_TOKENS = 16
_LONGEST_TAIL = 2 * (MOST_DRAFTS + 1)
_EAGLE_VOCABULARY = 32000
# Sampled evenly from so few tokens, a text has matches everywhere that predict nothing.
_MISLEADING_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Cases:
    batches: Sequence[int]
    context: int
    accepted_length: float  # tokens a step, if every draft that the drafter can make is verified
    timed_steps: int = 96

    def lengths(self, batch: int) -> list[float]:
        """The tokens a step to force. The largest batches have no room for drafts."""
        return [self.accepted_length, 1.0] if 2 * batch <= MOST_VERIFIED else [1.0]

    def answer_tokens(self, batch: int, tokens_a_step: float) -> int:
        """Streams that are prefilled first have a head start of a token for every few that follow."""
        return math.ceil((_SETTLING_TOKENS + self.timed_steps + batch // 4) * tokens_a_step)


@dataclass(slots=True)
class _Run:
    answers: list[list[int]]
    tokens: int = 0
    steps: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0


@dataclass(slots=True)
class _Comparison:
    plain: list[_Run] = field(default_factory=list)
    drafted: list[_Run] = field(default_factory=list)

    def figure(self, name: str, description: str) -> Figure:
        def total(runs: list[_Run], of: str) -> float:
            return float(sum(getattr(each, of) for each in runs))

        def gain(of: str) -> tuple[float, float]:
            plain, ours = (total(runs, "tokens") / total(runs, of) for runs in (self.plain, self.drafted))
            return ours, ours / plain

        (rate, of_plain), tokens = gain("seconds"), total(self.drafted, "tokens")
        steps = max(1.0, tokens - total(self.drafted, "accepted"))
        details = {
            "of_plain": of_plain,
            "plain": rate / of_plain,
            "of_plain_by_cpu_time": gain("cpu_seconds")[1],
            "tokens_a_step": tokens / steps,
            "drafts_a_step": total(self.drafted, "drafted") / steps,
            # On an accelerator, the host holds it back if these two come close.
            "step_ms": 1000 * total(self.drafted, "seconds") / total(self.drafted, "steps"),
            "cpu_ms_a_step": 1000 * total(self.drafted, "cpu_seconds") / total(self.drafted, "steps"),
        }
        return Figure(f"speculation_{name}", description, rate, "tokens/s", details=details)


class BenchNode:
    """A decode node without its gRPC. It can leave out the drafter, so that one load serves both ways."""

    def __init__(self, runner: ModelRunner, thread: ThreadPoolExecutor, itl_slo_ms: float | None) -> None:
        assert runner.speculation
        hardware = describe_hardware(runner.device_name, runner.max_num_batched_tokens, runner.parallel)
        costs = StepCostEstimator(thread.submit(probe_costs, runner, hardware).result(), itl_slo_ms)
        self.runner, self.speculation, self._proposer = runner, runner.speculation, runner.launcher.proposer
        self.engine = Engine(runner, thread, DecodePolicy(), _EPOCH, costs)
        self._events = self.engine.attach(_SESSION, _EPOCH, None).events
        self._request_ids = itertools.count(1)
        self._thread = thread
        self._chances: torch.Tensor | None = None  # that each draft is reached and accepted

    @property
    def tail_tokens(self) -> int:
        """What two steps in flight may add to a stream."""
        return 2 * (self.speculation.most_drafts + 1)

    def force_acceptance(self, tokens_a_step: float) -> None:
        """Each draft is then accepted with one chance, whatever it is, so the text means nothing."""
        most, chances = self.speculation.most_drafts, np.linspace(0, 1, 10001)
        chance = np.interp(tokens_a_step, sum(chances**depth for depth in range(most + 1)), chances)
        reached = torch.from_numpy(chance ** np.arange(1, most + 1)[:, None])
        if self._chances is None:
            self._chances = reached.to(self.runner.device_name, torch.float32)
            self._force(self._chances)
        self._chances.copy_(reached)

    def _force(self, chances: torch.Tensor) -> None:
        """Evenly spread numbers give the mean within a few steps, where random ones would take thousands."""
        spread = (torch.arange(self.speculation.most_verified) * math.sqrt(2) % 1).to(chances.device)

        def matches(sampled: torch.Tensor, drafts: torch.Tensor) -> torch.Tensor:
            return spread.add_((math.sqrt(5) - 1) / 2).frac_()[: drafts.shape[1]] < chances[: len(drafts)]

        assert self.runner.launcher.verifier
        self._thread.submit(self.runner.launcher.verifier.accept_by, matches).result()

    def speculate(self, method: str | None) -> None:
        """With the loaded method or a lookup, or with none. The node learns afresh how drafts fare."""
        speculation = dataclasses.replace(self.speculation, method=method) if method else None
        self.engine.scheduler.speculator = (
            Speculator(speculation, self.engine.kv_cache) if speculation else None
        )
        self.runner.launcher.proposer = self._proposer if speculation and speculation.has_drafter else None

    def _open(
        self, prompts: list[list[int]], sampling: node_pb2.SamplingSpec, salt: str = ""
    ) -> dict[Request, Stream]:
        engine, validator, streams = self.engine, self.engine.validator, {}
        for prompt in prompts:
            ticket = node_pb2.Ticket(owner=_SESSION, node_epoch=_EPOCH, request_id=next(self._request_ids))
            sampling.seed, asked = ticket.request_id, node_pb2.Prompt(token_ids=prompt, cache_salt=salt)
            choices = validator.choices(Purpose.GENERATE, asked, sampling, validator.first_choices(1))
            streams[engine.open(ticket, choices)] = choices[0]
        return streams

    async def _end(self, streams: dict[Request, Stream]) -> None:
        for request in streams:
            self.engine.end(request)
        await self.engine.wait_for_writes(list(streams.values()))

    async def cache(self, prompts: list[list[int]]) -> None:
        """Prompts are prefilled slowly beside streams, so the first would end before the last began."""
        streams = self._open(prompts, node_pb2.SamplingSpec(max_tokens=1))
        while not all(each.ended for each in streams.values()):
            await self._next_event()
        await self._end(streams)

    async def run(
        self, prompts: list[list[int]], sampling: node_pb2.SamplingSpec, settling: int = 1, salt: str = ""
    ) -> _Run:
        """It is timed from when each stream has `settling` tokens, until the first nears its limit or ends.

        There a stream's drafts are cut short, which would weigh far more than in an answer of a usual length.
        """
        streams, counters = self._open(prompts, sampling, salt), self.engine.scheduler.counters
        run, began, sequences = _Run([]), None, list(streams.values())
        last_timed = sampling.max_tokens - self.tail_tokens if settling > 1 else math.inf
        while not any(each.ended or each.generated >= last_timed for each in sequences):
            event = await self._next_event()
            if began:
                run.tokens += len(event.tokens.token_ids)
                run.drafted += sum(each.drafted for each in event.drafts)
                run.accepted += sum(each.accepted for each in event.drafts)
            elif all(each.generated >= settling for each in sequences):
                began = time.perf_counter(), time.process_time(), counters.steps
        if not (began and run.tokens):
            raise BenchError(
                "a stream ended before the others had begun. Use a smaller --batch or --context."
            )
        run.seconds, run.cpu_seconds = time.perf_counter() - began[0], time.process_time() - began[1]
        run.steps = counters.steps - began[2]
        run.answers = [each.tokens[each.prompt_length :].tolist() for each in sequences]
        await self._end(streams)
        return run

    async def _next_event(self) -> node_pb2.NodeEvent:
        taking, failure = asyncio.ensure_future(self._events.take()), self.engine.steps.failure
        await asyncio.wait((taking, failure), return_when=asyncio.FIRST_COMPLETED)
        if failure.done():
            taking.cancel()
            raise failure.result()
        event = taking.result()
        assert event
        if event.failures:
            raise BenchError(event.failures[0].message)
        return event


async def figures(
    settings: ClusterSettings, cases: Cases, announce: Callable[[str], None]
) -> AsyncIterator[Figure]:
    announce("loading the model")
    with ThreadPoolExecutor(1) as thread:
        folder = model_folder(settings)
        node = BenchNode(
            thread.submit(load_runner, settings, folder, cases).result(), thread, settings.itl_slo_ms
        )
        try:
            if settings.load_format == "dummy":
                for batch in cases.batches:
                    announce(f"decoding {batch} at a time")
                    async for figure in forced_figures(node, batch, cases):
                        yield figure
            else:
                for kind, texts in PROMPTS.items():
                    announce(f"answering {kind} prompts")
                    yield await real_figure(node, folder, kind, texts)
        finally:
            node.engine.steps.close()


def load_runner(settings: ClusterSettings, folder: Path, cases: Cases) -> ModelRunner:
    """With random weights, the default drafter is the model's MTP head, or else an EAGLE-3 head."""
    if settings.layout.ranks > 1:
        raise BenchError("the speculation suite measures one device. Leave out the parallel sizes.")
    engine, config = engine_settings(settings, device_name(settings)), dict(settings.speculative_config)
    with tempfile.TemporaryDirectory() as drafter:
        if settings.load_format == "dummy":
            longest = {
                batch: cases.context + cases.answer_tokens(batch, cases.lengths(batch)[0]) + _LONGEST_TAIL
                for batch in cases.batches
            }
            engine = engine.replace(
                max_num_seqs=max(longest),
                max_model_len=max(longest.values()),
                kv_tokens=max((batch + 1) * (tokens + 32) for batch, tokens in longest.items()),
            )
            if not config.keys() & {"method", "model"}:
                config |= _random_drafter(folder, Path(drafter))
        runner = ModelRunner(folder, engine.replace(speculative_config=config))
    if not runner.speculation:
        raise BenchError("--speculative-config turns speculation off. Name a method.")
    return runner


def _random_drafter(folder: Path, drafter: Path) -> dict[str, str]:
    architecture = resolve_architecture(folder)
    config = architecture.config
    if isinstance(architecture, FusedArchitecture) and mtp_names(architecture.family, config):
        return {"method": "mtp"}
    layer = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "num_attention_heads": config.query_heads,
        "num_key_value_heads": config.kv_heads,
        **{
            key: getattr(config, key)
            for key in ("vocab_size", "hidden_size", "intermediate_size", "head_dim")
        },
    }
    values = {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": layer,
        "draft_vocab_size": min(_EAGLE_VOCABULARY, config.vocab_size),
        "eagle_aux_hidden_state_layer_ids": [0, config.layers // 2, config.layers],
    }
    (drafter / "config.json").write_text(json.dumps(values))
    return {"model": str(drafter)}


async def forced_figures(node: BenchNode, batch: int, cases: Cases) -> AsyncIterator[Figure]:
    """The prompts are prefilled once, and then found in the prefix cache. Lookup shares a drafter's load."""
    vocab_size, method = node.runner.vocab_size, node.speculation.method
    prompts = np.random.default_rng(0).integers(vocab_size, size=(batch, cases.context)).tolist()
    # Lookup watches the text, so the text itself must mislead it.
    misleading = node_pb2.SamplingSpec(temperature=100, allowed_token_ids=range(_MISLEADING_TOKENS))
    trials = [(method, misleading, [1.0])]
    if node.speculation.has_drafter:
        trials = [(method, node_pb2.SamplingSpec(), cases.lengths(batch)), ("ngram", misleading, [1.0])]

    async def run(method: str | None, sampling: node_pb2.SamplingSpec, tokens_a_step: float) -> _Run:
        node.speculate(method)
        node.force_acceptance(tokens_a_step)
        sampling.max_tokens = cases.answer_tokens(batch, tokens_a_step) + node.tail_tokens
        return await node.run(prompts, sampling, _SETTLING_TOKENS)

    node.speculate(method)  # so that the cached blocks have the drafter's part
    await node.cache(prompts)
    for method, sampling, lengths in trials:
        plain = await run(None, sampling, 1)
        for length in lengths:
            forced = "nothing accepted" if length == 1 else f"{length:g} tokens a step forced"
            yield _Comparison([plain], [await run(method, sampling, length)]).figure(
                f"{method}_{batch}_{'rejected' if length == 1 else 'forced'}",
                f"Decode with {method}, {batch} x {cases.context:,} context, {forced}",
            )


async def real_figure(node: BenchNode, folder: Path, kind: str, texts: Sequence[str]) -> Figure:
    """One stream at a time, greedily. The two ways take turns, so that a busy machine slows both."""
    tokenizer, comparison = load_tokenizer(folder), _Comparison()
    sampling = node_pb2.SamplingSpec(
        max_tokens=_ANSWER_TOKENS, stop_token_ids=node.runner.model.config.end_token_ids
    )
    for text in texts:
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
        )
        prompt = tokenizer.encode(chat, add_special_tokens=False)
        for method, runs in ((None, comparison.plain), (node.speculation.method, comparison.drafted)):
            node.speculate(method)
            runs.append(await node.run([prompt], sampling, salt=f"{method}"))
    figure = comparison.figure(kind, f"Decode with {node.speculation.method}, one stream, {kind} prompts")
    pairs = zip(comparison.plain, comparison.drafted, strict=True)
    figure.details["same_answers"] = (
        f"{sum(one.answers == other.answers for one, other in pairs)} of {len(texts)}"
    )
    return figure
