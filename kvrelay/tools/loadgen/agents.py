"""A load of agents. Each sends its whole history again after a pause, with the answer and something new."""

from __future__ import annotations

import asyncio
import random
from dataclasses import dataclass

from kvrelay.tools.loadgen.driver import gather_or_cancel
from kvrelay.tools.loadgen.http_client import BodyOptions, HttpClient, check_usage
from kvrelay.tools.loadgen.summary import Trial
from kvrelay.tools.loadgen.timing import Output, Timing
from kvrelay.tools.loadgen.workload import Prompts, Workload
from kvrelay.tools.traces import TraceRequest


@dataclass(frozen=True, slots=True)
class AgentLoad:
    agents: int
    turns: int  # of each agent, after its first
    first_tokens: int  # in its first prompt
    added_tokens: int  # new in each further turn, as a tool's result would be
    output_tokens: int
    pause_seconds: float  # the mean; each pause is from half of it to one and a half

    @property
    def longest_tokens(self) -> int:
        return self.first_tokens + self.turns * (self.added_tokens + self.output_tokens) + self.output_tokens

    def __str__(self) -> str:
        return (
            f"{self.agents} agents with {self.first_tokens:,} tokens each, in {self.turns} further turns "
            f"of {self.added_tokens:,} in and {self.output_tokens:,} out"
        )


class _Agent:
    def __init__(self, client: HttpClient, load: AgentLoad, options: BodyOptions, seed: int) -> None:
        self._client, self._load, self._options = client, load, options
        self._prompts = Prompts(options.vocab_size)
        self._pauses = random.Random(seed)
        self._text, self._token_ids = "", list[int]()

    async def turn(self, added_tokens: int) -> Timing:
        options, shape = self._options, TraceRequest(0.0, added_tokens, self._load.output_tokens)
        if options.as_text:
            self._text += " " + self._prompts.text(shape)
        else:
            self._token_ids += self._prompts.token_ids(shape)
        sampling = options.sampling if options.as_text else {"return_token_ids": True} | options.sampling
        body = self._client.body(self._text or self._token_ids, shape.output_tokens, sampling)
        timing = await self._client.send(body, Timing(output=(output := Output())))
        check_usage(shape, timing, shares_prefixes=True)
        if options.as_text:
            self._text += output.text
        else:  # random ids stand in for the answer of a server that returns none
            self._token_ids += output.token_ids or self._prompts.token_ids(
                TraceRequest(0.0, shape.output_tokens, 1)
            )
        return timing

    async def further_turns(self) -> list[Timing]:
        timings = []
        for _ in range(self._load.turns):
            await asyncio.sleep(self._load.pause_seconds * self._pauses.uniform(0.5, 1.5))
            timings.append(await self.turn(self._load.added_tokens))
        return timings


class Agents:
    def __init__(self, client: HttpClient, load: AgentLoad, options: BodyOptions) -> None:
        self._load = load
        self._agents = [_Agent(client, load, options, seed) for seed in range(load.agents)]

    async def first_turns(self) -> None:
        """No cache can help these, so they are not measured."""
        await gather_or_cancel(agent.turn(self._load.first_tokens) for agent in self._agents)

    async def further_turns(self) -> Trial:
        by_agent = await gather_or_cancel(agent.further_turns() for agent in self._agents)
        return Trial(Workload([], self._load.agents), [timing for timings in by_agent for timing in timings])
