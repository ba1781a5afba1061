"""The flags of `kvrelay bench load`, `goodput` and `agents`, and the plan that they make."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvrelay_common.settings.cluster import ClusterSettings, flag_of
from kvrelay_proto.errors import Reason, RelayError

if TYPE_CHECKING:
    from kvrelay.tools.bench.load import LoadPlan
    from kvrelay.tools.traces import TraceRequest

_LENGTHS = ("input_len", "output_len", "prefix_len", "prefixes")
AGENT_FLAGS = ("turns", "turn_len", "pause")
_AGENTS = 16


def _option(text: str, *names: str, **bounds: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="The load, goodput and agents suites", **bounds)


@dataclass(frozen=True, slots=True)
class LoadOptions:
    url: Annotated[str | None, _option("Any OpenAI-compatible server. Default: a cluster of its own.")] = None
    input_len: Annotated[int, _option("Tokens in a prompt, or an agent's first.", min=1, max=10**7)] = 1024
    output_len: Annotated[int, _option("Tokens in an output.", min=1, max=10**7)] = 128
    prefix_len: Annotated[int, _option("How many of a prompt's tokens are a shared prefix.", min=0)] = 0
    prefixes: Annotated[int, _option("How many different prefixes there are.", min=1)] = 1
    concurrency: Annotated[
        int | None, _option("Keep this many requests or agents going.", min=1, max=10_000)
    ] = None
    rate: Annotated[float | None, _option("Requests a second. Default: 1, or the trace's.", min=0.001)] = None
    turns: Annotated[int, _option("An agent's turns after its first.", min=1, max=10_000)] = 8
    turn_len: Annotated[int, _option("New tokens in each of those.", min=1, max=10**7)] = 256
    pause: Annotated[float, _option("An agent's mean seconds between turns.", min=0, max=3600)] = 1.0
    sampling: Annotated[str, _option('JSON to add to each request, such as {"top_p": 0.9}.')] = "{}"
    text: Annotated[bool, _option("Send words, for a server that takes no token ids.", "--text")] = False
    vocab_size: Annotated[int, _option("With --url, token ids stay below this.", min=2, max=10**7)] = 32_000

    def changed(self) -> list[str]:
        return [each.name for each in dataclasses.fields(self) if getattr(self, each.name) != each.default]

    def plan(
        self, settings: ClusterSettings, count: int, trace: list[TraceRequest], trace_name: str, speed: float
    ) -> LoadPlan:
        from kvrelay.tools.bench.load import LoadPlan
        from kvrelay.tools.loadgen.agents import AgentLoad
        from kvrelay.tools.loadgen.http_client import BodyOptions
        from kvrelay.tools.loadgen.summary import Targets
        from kvrelay.tools.loadgen.workload import Workload

        self._check(bool(trace), speed)
        if trace:
            workload = Workload(trace).sped_up(speed)
            description = f"{len(trace):,} requests of {trace_name}"
        else:
            lengths = self.input_len, self.output_len, self.prefix_len, self.prefixes
            workload = Workload.of_fixed_lengths(count, *lengths).at_rate(speed)
            shared = f" ({self.prefix_len:,} shared)" if self.prefix_len else ""
            description = f"{count:,} requests, {self.input_len:,} in{shared} and {self.output_len:,} out"
        return LoadPlan(
            Workload((workload.at_rate(self.rate) if self.rate else workload).requests, self.concurrency),
            description,
            Targets(settings.ttft_slo_ms, settings.itl_slo_ms),
            BodyOptions(self.vocab_size, self.text, self._sampling()),
            AgentLoad(
                self.concurrency or _AGENTS,
                self.turns,
                self.input_len,
                self.turn_len,
                self.output_len,
                self.pause,
            ),
        )

    def _check(self, has_trace: bool, speed: float) -> None:
        if sum((self.concurrency is not None, self.rate is not None, speed != 1)) > 1:
            raise _bad("--concurrency, --rate and --speed each set the pace. Give only one.")
        if not math.isfinite(self.rate or speed):
            raise _bad("the pace must be a finite number. To send all at once, use --concurrency.")
        if math.isnan(self.pause):
            raise _bad("--pause must be a number of seconds.")
        if has_trace and (lengths := [name for name in self.changed() if name in _LENGTHS]):
            raise _bad(f"a trace has its own lengths and prefixes. Leave {flag_of(lengths[0])} out.")
        if self.prefix_len >= self.input_len:
            raise _bad(f"--prefix-len is part of --input-len, so it must be below {self.input_len}.")

    def _sampling(self) -> dict[str, Any]:
        try:
            members = json.loads(self.sampling)
        except ValueError:
            members = None
        if not isinstance(members, dict) or members.get("n", 1) != 1:
            raise _bad('--sampling must be a JSON object without "n", such as \'{"temperature": 1}\'.')
        return members


def _bad(message: str) -> RelayError:
    return RelayError(Reason.BAD_REQUEST, message)
